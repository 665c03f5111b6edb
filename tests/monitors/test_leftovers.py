"""Memory that one stage did not give back is never taken, when it returns, for a later stage's."""

import json
import os
from pathlib import Path

import pytest

import vacate
from simgpu import GiB
from support import CONTEXT, cli, give_back, hold, in_background, published, python, wait_for

DRIVERS = [{}, {"hide_processes": 1}, {"pid_offset": 4_000_000}]


def leave_memory(gpu, size, how="held"):
    """Another program's stage ends while the driver keeps its memory. Gives the dead worker's pid."""
    known = {holding.pid for holding in gpu.holdings()}
    stage = {
        "held": f"support.hold({size!r})",
        "failed": f"support.hold({size!r}) / 0",
        "killed": f"support.hold({size!r}) and support.kill(caller) or support.forever()",
    }[how]
    code = f"""
        import contextlib, os, support, vacate
        if (caller := os.fork()) == 0:
            caller = os.getpid()
            with contextlib.suppress(Exception):
                vacate.stage(lambda: {stage}, release_timeout=0)()
        else:
            os.wait()
    """
    python(code)
    wait_for(lambda: all(one.state != "running" or one.pid in known for one in gpu.holdings()))
    (pid,) = {holding.pid for holding in gpu.holdings()} - known
    return pid


@pytest.mark.parametrize(
    ("knobs", "size", "how"),
    [
        *((knobs, size, "held") for knobs in DRIVERS for size in ("1GiB", "2GiB")),
        ({}, "2GiB", "failed"),
        ({}, "2GiB", "killed"),
    ],
    ids=str,
)
def test_an_earlier_stages_memory_coming_back_does_not_release_ours(gpu, knobs, size, how):
    gpu.set(hold_release=1, **knobs)
    earlier, events = leave_memory(gpu, "2GiB", how), []
    node = vacate.stage(hold, release_timeout=1.5).bind(size)
    run = in_background(vacate.run, node, on_event=events.append)
    wait_for(lambda: any("for its GPU memory" in event.message for event in events))
    give_back(gpu, earlier)

    assert isinstance(run.exception(), vacate.MemoryNotReleasedError) and published() == []
    with pytest.raises(vacate.MemoryNotReleasedError):
        vacate.run(vacate.stage(hold, release_timeout=0).bind(size), resume=True)
    gpu.set(hold_release=0)
    assert vacate.run(node, resume=True).report.verdict == "released"


@pytest.mark.parametrize("knobs", DRIVERS, ids=str)
def test_a_real_leak_neither_blocks_the_device_nor_fails_the_stages_after_it(gpu, knobs):
    gpu.set(leak_bytes="all", **knobs)
    leave_memory(gpu, "2GiB")
    gpu.set(leak_bytes=0)
    for size, lag in (("2GiB", 0), ("1GiB", 0), ("1GiB", 100), ("3GiB", 100)):
        gpu.set(release_lag_ms=lag)
        assert vacate.stage(hold, release_timeout=5).with_report(size).report.verdict == "released"


def test_a_stage_is_released_by_its_own_step_when_a_part_of_an_earlier_leak_comes_back_first(gpu, stranger, samples):
    gpu.set(hide_processes=1, hold_release=1)
    hidden = stranger("512MiB")
    leave_memory(gpu, "2GiB")
    events, known = [], {holding.pid for holding in gpu.holdings()}
    run = in_background(vacate.run, vacate.stage(hold, release_timeout=30).bind("1GiB"), on_event=events.append)
    wait_for(lambda: any("for its GPU memory" in event.message for event in events))
    hidden.leave()
    give_back(gpu, hidden.pid)
    samples.wait_for_two_more()
    (ours,) = {holding.pid for holding in gpu.holdings()} - known
    give_back(gpu, ours)
    assert run.result().report.verdict == "released"


def test_a_retry_does_not_erase_the_leak_of_the_try_before_it(gpu, gate, samples):
    def flaky():
        first = not Path("tried").exists()
        Path("tried").touch()
        gpu.set(leak_bytes="1GiB" if first else 0)
        hold("2GiB" if first else "2MiB")
        gate.pass_through()
        return os._exit(1) if first else "done"

    in_background(lambda: (gate.news(), samples.wait_for_two_more(), gate.open()))
    with pytest.warns(RuntimeWarning, match="1 GiB was still held"):
        result = vacate.stage(flaky, retries=1, on_unreleased="warn", release_timeout=0.1).with_report()
    assert (result.value, result.report.verdict, result.report.gpu_held_bytes) == ("done", "held", GiB)
    assert result.report.gpu_peak_bytes >= CONTEXT and json.loads(cli("status", "--json").stdout)["verdicts"]["held"]


def test_a_retry_that_cannot_start_still_reports_the_try_that_ran(gpu):
    def lose_the_gpu():
        os.rename(os.environ["VACATE_RUNTIME_DIR"], "moved")
        Path(os.environ["VACATE_RUNTIME_DIR"]).touch()
        os._exit(1)

    with pytest.raises(vacate.VacateError, match="runtime folder") as caught:
        vacate.stage(lose_the_gpu, retries=1)()
    assert caught.value.report.verdict == "released"
