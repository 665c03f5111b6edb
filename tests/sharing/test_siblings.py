"""A short stage does not wait for a long one, where its size is known."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import vacate
from simgpu import GiB, parse_size
from support import CONTEXT, Gate, hold, in_background, lease_text, wait_for, write

DRIVERS = [{}, {"pid_offset": 4_000_000}, {"hide_processes": 1}, {"usage_not_available": 1}]
shared = vacate.stage(hold, gpu_memory="4GiB", release_timeout=1)
pytestmark = pytest.mark.filterwarnings("ignore:vacate. the watchdog cannot")


def through_a_child(size, gate):
    code = f"import support; support.hold({size!r}, support.Gate(*{gate.__reduce__()[1]!r}))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("work", [hold, through_a_child])
@pytest.mark.parametrize("leak", [0, "256MiB"])
@pytest.mark.parametrize("knobs", DRIVERS, ids=str)
def test_a_stage_gets_its_verdict_while_a_later_sibling_runs_on(gpu, tmp_path, knobs, leak, work, samples):
    gpu.set(release_lag_ms=50, leak_bytes=leak, **knobs)
    first, second = Gate(tmp_path, "first"), Gate(tmp_path, "second")
    short = in_background(vacate.stage(work, gpu_memory="4GiB", release_timeout=0.3).with_report, "1GiB", first)
    pid = first.news()
    samples.wait_for_two_more()
    long = in_background(shared, "3GiB", second)
    second.news()
    wait_for(lambda: any(one.used == 4 * GiB + 2 * CONTEXT and pid in one.processes for one in samples))
    first.open()
    error = short.exception(60)
    gpu.set(leak_bytes=0)
    second.open()
    has_no_size = work is through_a_child and knobs in DRIVERS[2:]
    assert isinstance(error, vacate.MemoryNotReleasedError if leak or has_no_size else type(None)), error
    if has_no_size:
        assert error.report.verdict == "unverified" and "stage 'hold'" in error.report.evidence
    assert long.exception() is None or leak


@pytest.mark.parametrize(("size", "verdict"), [("1GiB", "unverified"), ("2GiB", "released")])
@pytest.mark.parametrize("knobs", DRIVERS, ids=str)
def test_a_stage_waits_with_a_sibling_that_waits_for_just_as_much(gpu, tmp_path, knobs, size, verdict):
    gpu.set(leak_bytes="4GiB", **knobs)
    first = in_background(vacate.stage(hold, name="first", gpu_memory="4GiB", release_timeout=80), "1GiB")
    wait_for(lambda: '"verifying"' in lease_text(tmp_path))
    gpu.set(leak_bytes=0)
    second = in_background(shared.with_report, size)
    report = (second.exception(60) or second.result()).report
    for record in Path(os.environ["SIMGPU_DIR"], "clients").iterdir():  # the leaked memory comes back
        record.unlink()
    assert first.exception(60) is None
    assert report.verdict == verdict and ("stage 'first'" in report.evidence) == (verdict == "unverified"), (
        report.evidence
    )


@pytest.mark.parametrize("size", ["512MiB", "3GiB"])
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
        env = os.environ | {"SIMGPU_CONTAINER": container, "PYTHONPATH": path}
        caller = program([*in_a_container, sys.executable, write(f"container{container}.py", code)], env=env)
        gate.news()
        return caller, gate

    in_a_container = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*in_a_container, "true"], capture_output=True).returncode:
        pytest.skip("this machine does not allow PID namespaces")
    gpu.set(release_lag_ms=100)
    short, short_gate = start("1", work, "1GiB", "7.5GiB")
    wait_for(lambda: f'"bytes":{GiB + CONTEXT}' in lease_text(tmp_path))
    long, long_gate = start("2", hold, size, "7.5GiB")
    wait_for(lambda: f'"level":{parse_size(size) + CONTEXT}' in lease_text(tmp_path), "the first to see the second")
    short_gate.open()
    assert short.wait(60) == 0, short.stderr.read()
    long_gate.open()
    assert long.wait(60) == 0, long.stderr.read()
    assert len(os.listdir(tmp_path / "runtime/books")) == 2
