"""Memory that a stage was not seen to give back, remembered for the stages that follow on its device.

It may only be late. If it came back unnoticed during a later stage's wait, it would pass for that stage's.
It blocks nobody, and once it has stayed for longer than any known lag, it is taken for a leak and forgotten.
"""

import contextlib
import os
import time
import uuid
from pathlib import Path
from typing import Literal

import msgspec

from vacate_monitors import processes
from vacate_monitors.verdict import TOLERANCE, Leftovers

from .._errors import WorkspaceError
from .._events import log
from .._store.files import from_json, write_json
from . import runtime

REMEMBERED_SECONDS = 600.0
_MOST_AMOUNTS = 8  # the verdict tries every combination of them
_FOLDER = "leftovers"


class _Stored(msgspec.Struct):
    format: Literal[1]
    device: str
    boot: str | None
    since: float
    floor: int
    amount: int | None


def remember(device: str, floor: int, amount: int | None) -> None:
    try:
        path = runtime.subfolder(_FOLDER) / f"{uuid.uuid4().hex}.json"
        write_json(path, _Stored(1, device, processes.boot_id(), time.time(), floor, amount))
        path.chmod(0o644)
    except (OSError, WorkspaceError) as error:
        log.warning("vacate: later stages cannot be told of memory that did not come back: %s", error)


def on(device: str, level: int) -> Leftovers | None:
    """What earlier stages may still have on a device whose unowned memory is now at `level`. Raises OSError."""
    if not os.path.isdir(folder := os.path.join(runtime.folder(), _FOLDER)):
        return None
    found: dict[Path, _Stored] = {}
    for path in Path(folder).glob("*.json"):
        with contextlib.suppress(FileNotFoundError):
            stored = from_json(path.read_bytes(), _Stored)
            if time.time() - (stored.since if stored else path.stat().st_mtime) > REMEMBERED_SECONDS:
                path.unlink()
            elif stored and (stored.device, stored.boot) == (device, processes.boot_id()):
                found[path] = stored
    floor = min((stored.floor for stored in found.values()), default=level)
    if level <= floor + TOLERANCE:
        for path in found:
            path.unlink(missing_ok=True)
        return None
    amounts = [stored.amount for stored in sorted(found.values(), key=lambda stored: stored.since) if stored.amount]
    return Leftovers(floor, amounts[-_MOST_AMOUNTS:])
