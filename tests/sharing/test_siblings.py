"""A short stage does not wait for a long one, whatever the driver lists."""

import os
import subprocess
import sys

import pytest

import vacate
from simgpu import MiB
from support import Gate, deaf, hold, in_background, lease_text, wait_for
from vacate_monitors.steps import Account, Step

DRIVERS = [{}, {"pid_offset": 4_000_000}, {"hide_processes": 1}, {"usage_not_available": 1}]
shared = vacate.stage(hold, gpu_memory="4GiB", release_timeout=1)
pytestmark = pytest.mark.filterwarnings("ignore:vacate. the watchdog cannot")


def through_a_child(size, gate):
    code = f"import support; support.hold({size!r}, support.Gate(*{gate.__reduce__()[1]!r}))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("work", [hold, through_a_child])
@pytest.mark.parametrize("leak", [0, "256MiB"])
@pytest.mark.parametrize("knobs", DRIVERS, ids=str)
def test_a_stage_gets_its_verdict_while_a_later_sibling_runs_on(gpu, tmp_path, knobs, leak, work):
    gpu.set(release_lag_ms=50, leak_bytes=leak, **knobs)
    first, second = Gate(tmp_path, "first"), Gate(tmp_path, "second")
    short = in_background(vacate.stage(work, gpu_memory="4GiB", release_timeout=0.3).with_report, "1GiB", first)
    first.news()
    long = in_background(shared, "3GiB", second)
    second.news()
    first.open()
    error = short.exception(60)
    gpu.set(leak_bytes=0)
    second.open()
    assert isinstance(error, vacate.MemoryNotReleasedError if leak else type(None)), error
    assert long.exception() is None or leak


@pytest.mark.parametrize("theirs", [40 * MiB, 52 * MiB, 84 * MiB, 128 * MiB])
def test_a_worker_does_not_sign_like_a_sibling_of_its_size_that_has_just_signed(theirs):
    size, account = 1324 * MiB, Account(0, 0)
    account.record(Step(at=1, level=2 * size))
    account.record(Step(at=2, level=2 * size + theirs))
    assert account.signatures(size)
    for ours in account.signatures(size):
        signed = account.copy()
        signed.take_its_word(size, ours)
        signed.record(Step(at=3, level=size + ours))
        assert signed.total == size + ours, "the sibling's memory paid for ours"


def test_the_wait_for_a_sibling_that_cannot_say_what_it_holds_has_a_bound(gpu, tmp_path):
    gpu.set(hide_processes=1)
    first, second = Gate(tmp_path, "first"), Gate(tmp_path, "second")
    stage = vacate.stage(deaf, gpu_memory="4GiB", release_timeout=0)
    short = in_background(stage, "1GiB", first)
    first.news()
    long = in_background(stage, "3GiB", second)
    second.news()
    first.open()
    report = short.exception(60).report
    second.open()
    assert report.verdict == "unverified" and "may be that of stage 'deaf'" in report.evidence
    assert long.exception() is None


@pytest.mark.parametrize("size", ["1GiB", "3GiB"])
@pytest.mark.parametrize("work", [hold, through_a_child])
def test_siblings_in_two_containers_share_a_gpu_without_seeing_each_other(gpu, program, tmp_path, work, size):
    def start(container, function, size, budget):
        gate = Gate(tmp_path, container)
        code = f"""
            import support, test_siblings, vacate
            stage = vacate.stage(test_siblings.{function.__name__}, gpu_memory={budget!r}, release_timeout=2)
            stage({size!r}, support.Gate({str(tmp_path)!r}, {container!r}))
        """
        path = os.pathsep.join([os.environ["PYTHONPATH"], os.path.dirname(__file__)])
        caller = program(code, env=os.environ | {"SIMGPU_CONTAINER": container, "PYTHONPATH": path})
        gate.news()
        return caller, gate

    gpu.set(release_lag_ms=100)
    short, short_gate = start("1", work, "1GiB", "7.5GiB")
    wait_for(lambda: '"holds":{"GPU' in lease_text(tmp_path))
    long, long_gate = start("2", hold, size, "7.5GiB")
    short_gate.open()
    assert short.wait(60) == 0, short.stderr.read()
    long_gate.open()
    assert long.wait(60) == 0, long.stderr.read()
