"""`vacate status`: who has the memory, who is waiting, and what did not come back."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from vacate_monitors import drivers
from vacate_monitors.samples import TOLERANCE
from vacate_monitors.units import format_seconds, format_size

from .._machine import status as machine
from .._text import plain
from . import terminal

_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_HEADINGS = ("id", "stage", "owner", "priority", "for", "budget")


def command(
    watch: Annotated[bool, typer.Option("--watch", help="Show it again every second.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as one line of JSON.")] = False,
) -> None:
    """Show each GPU's memory, its leases and other users, and the queue."""
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            status = machine.describe(machine.look(drivers.system()))
            if as_json:
                print(json.dumps(status), flush=True)
            else:
                print(_CLEAR_SCREEN * (watch and sys.stdout.isatty()), end="")
                _show(status)
            if not watch:
                raise SystemExit(terminal.FAILED if status["problem"] else 0)
            time.sleep(1)


def _show(status: dict[str, Any]) -> None:
    if status["no_gpu"]:
        print(f"No GPU: {status['no_gpu']}.\n")
    if status["problem"]:
        print(f"Not everything can be read: {plain(status['problem'])}. Run `vacate doctor`.\n")
    for gpu in status["gpus"]:
        use = f"{format_size(gpu['used_bytes'])} of {format_size(gpu['capacity_bytes'])}"
        print(f"{gpu['label']}, {plain(gpu['name'])}: {use} in use")
        if gpu["problem"] and not status["problem"]:
            print(f"  {plain(gpu['problem'])}.")
        if gpu["leases"]:
            terminal.print_table((*_HEADINGS, "use", "state", "worker"), map(_holder, gpu["leases"]))
        print(*lines_on_others(gpu), "", sep="\n")
    if status["queue"] == []:
        print("Nobody is waiting.")
    elif status["queue"]:
        print(f"{len(status['queue'])} waiting:")
        rows = ([*_request(one), str(one["gpus"]), _progress(one)] for one in status["queue"])
        terminal.print_table((*_HEADINGS, "GPUs", "done"), rows)
    if counts := [f"{count} {verdict}" for verdict, count in (status["verdicts"] or {}).items() if count]:
        print(f"Stages so far: {', '.join(counts)}.")
    for one in (one for one in status["recent"] if one["verdict"] != "released"):
        age = format_seconds(max(1, status["time"] - one["ended"]))
        print(plain(f"  {one['stage']}: {one['verdict']}, {age} ago"))
    sys.stdout.flush()


def _request(one: dict[str, Any]) -> list[str]:
    budget = format_size(one["budget_bytes"]) if one["budget_bytes"] else "whole GPU"
    owner = f"{one['user']} (pid {one['pid']})"
    return [one["id"][:8], one["stage"], owner, str(one["priority"]), format_seconds(one["seconds"]), budget]


def _holder(one: dict[str, Any]) -> list[str]:
    state = ", ".join(filter(None, [one["state"], _progress(one)]))
    return [*_request(one), format_size(one["use_bytes"]), state, str(one["worker_pid"] or "-")]


def _progress(lease: dict[str, Any]) -> str:
    if not (progress := lease["progress"]):
        return ""
    total = "" if progress["total"] is None else f" of {progress['total']:,}"
    left = "" if progress["seconds_left"] is None else f", {format_seconds(progress['seconds_left'])} left"
    return f"{progress['done']:,}{total} items{left}"


def lines_on_others(gpu: dict[str, Any]) -> Iterator[str]:
    for one in gpu["other_processes"]:
        yield plain(
            f"  Process {one['pid']} ({one['name'] or 'not visible from here'}) holds {format_size(one['bytes'])}."
        )
    if (gpu["unowned_bytes"] or 0) > TOLERANCE:
        yield f"  {format_size(gpu['unowned_bytes'])} is in use with no listed owner."
    if holders := [f"{one['name']} (pid {one['pid']})" for one in gpu["likely_holders"]]:
        yield plain(f"  Likely holders, which have the driver open: {', '.join(holders)}.")
    if gpu["likely_left_by"]:
        yield plain(f"  Stage {gpu['likely_left_by']!r} was not seen to give its memory back.")
