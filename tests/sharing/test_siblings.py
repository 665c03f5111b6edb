"""A short stage does not wait for a long one, where its size is known."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import vacate
from simgpu import GiB, parse_size
from support import CONTEXT, Gate, hold, in_background, lease_text, wait_for
from vacate._core.running import monitor
from vacate._leases.lease import Lease
from vacate_monitors.account import Account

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
    assert report.verdict == verdict and ("stage 'first'" in report.evidence) == (verdict == "unverified")


def two_that_leak_and_end(gpu, tmp_path, knobs):
    """Their futures and PIDs. The first is dead and waits for its memory by the time that the second returns."""
    gpu.set(leak_bytes="all", **knobs)
    stage, gates = vacate.stage(hold, gpu_memory="4GiB", release_timeout=400), [Gate(tmp_path, one) for one in "ab"]
    started = [(in_background(stage, "1GiB", gate), gate.news()) for gate in gates]
    gates[0].open()
    wait_for(lambda: '"verifying"' in lease_text(tmp_path))
    gates[1].open()
    return zip(*started, strict=True)


def give_back_leak_of(pid):
    for record in Path(os.environ["SIMGPU_DIR"], "clients").glob(f"{pid}-*"):
        record.unlink(missing_ok=True)


@pytest.mark.parametrize("knobs", DRIVERS[2:], ids=str)
def test_a_worker_with_no_size_ends_only_once_its_siblings_memory_has_fallen(gpu, tmp_path, monkeypatch, knobs):
    answers, take_turn = [], Lease.take_turn
    monkeypatch.setattr(Lease, "take_turn", lambda *given: answers.append(take_turn(*given)) or answers[-1])
    monkeypatch.setattr(monitor, "_LONGEST_TURN", 100)
    runs, pids = two_that_leak_and_end(gpu, tmp_path, knobs)
    wait_for(lambda: answers.count(False) > 2 or not psutil.pid_exists(pids[1]))
    waited = psutil.pid_exists(pids[1])
    give_back_leak_of(pids[0])
    wait_for(lambda: sum(run.done() for run in runs) + lease_text(tmp_path).count('"verifying"') == 2)
    published_early = runs[1].done()
    give_back_leak_of(pids[1])
    assert tuple(run.result(60) for run in runs) == pids
    assert waited and not published_early


@pytest.mark.parametrize("knobs", DRIVERS[2:], ids=str)
def test_a_sibling_that_leaks_loses_its_turn(gpu, tmp_path, knobs):
    runs, pids = two_that_leak_and_end(gpu, tmp_path, knobs)
    wait_for(lambda: not psutil.pid_exists(pids[1]))
    published_early = any(run.done() for run in runs)
    for pid in pids:
        give_back_leak_of(pid)
    assert tuple(run.result(60) for run in runs) == pids and not published_early


@pytest.mark.parametrize("knobs", DRIVERS[:2], ids=str)
def test_an_unseen_twins_release_just_as_the_worker_dies_is_not_its_own(gpu, tmp_path, monkeypatch, knobs):
    gpu.set(leak_bytes="all", **knobs)
    stage, gates = vacate.stage(hold, gpu_memory="4GiB", release_timeout=400), [Gate(tmp_path, one) for one in "ab"]
    first, twin = in_background(stage, "1GiB", gates[0]), gates[0].news()
    gates[0].open()
    wait_for(lambda: '"verifying"' in lease_text(tmp_path))
    doubts, is_confused, look_last = [], Account.may_be_confused_with, monitor.Monitor.look_last

    def let_the_twin_finish():
        give_back_leak_of(twin)
        first.result(60)

    monkeypatch.setattr(Account, "may_be_confused_with", lambda *both: doubts.append(is_confused(*both)) or doubts[-1])
    monkeypatch.setattr(monitor, "_LONGEST_TURN", 100)
    # The worst case: no reading is taken between the last look and the death, and the twin's memory is back by then.
    monkeypatch.setattr(monitor.Monitor, "look_last", lambda *given: (look_last(*given), let_the_twin_finish()))
    monkeypatch.setattr(monitor.Monitor, "see_it_leave", lambda _: None)
    second, pid = in_background(stage, "1GiB", gates[1]), gates[1].news()
    gates[1].open()
    wait_for(lambda: doubts.count(True) > 2 or first.done())
    let_the_twin_finish()
    wait_for(lambda: second.done() or '"verifying"' in lease_text(tmp_path))
    published_early = second.done()
    give_back_leak_of(pid)
    assert second.result(60) == pid and not published_early


@pytest.mark.parametrize("twin_is_first", [False, True])
def test_a_twins_release_just_as_a_child_dies_is_not_its_own(gpu, gate, stranger, tmp_path, monkeypatch, twin_is_first):
    gpu.set(leak_bytes="all")
    options = {"gpu_memory": "4GiB", "release_timeout": 400}
    if twin_is_first:
        first = in_background(vacate.stage(hold, **options), "1GiB", early_gate := Gate(tmp_path, "first"))
        twin = early_gate.news()
        early_gate.open()
        wait_for(lambda: '"verifying"' in lease_text(tmp_path))
    monitors, waits, start, look_until = [], [], monitor.Monitor.start, monitor.Monitor._look_until
    monkeypatch.setattr(monitor.Monitor, "start", lambda one: (monitors.append(one), start(one)))
    monkeypatch.setattr(
        monitor.Monitor,
        "_look_until",
        lambda one, is_done, seconds: look_until(one, lambda: waits.append(is_done()) or waits[-1], seconds),
    )
    monkeypatch.setattr(monitor, "_LONGEST_TURN", 100)
    run, child = in_background(vacate.stage(through_a_child, **options), "1GiB", gate), gate.news()
    if not twin_is_first:
        (unlisted := stranger("1GiB", listed=False)).leave()
        twin = unlisted.pid
    wait_for(lambda: all(f'"{key}":{GiB + CONTEXT}' in lease_text(tmp_path) for key in ("base", "bytes")))
    with monitors[0]._looking:  # so that both changes come between the same two readings
        give_back_leak_of(twin)
        assert not twin_is_first or first.result(60) == twin
        gate.open()
        wait_for(lambda: not psutil.pid_exists(child))
    wait_for(lambda: run.done() or waits.count(False) > 2)
    published_early = run.done()
    give_back_leak_of(child)
    assert run.exception(60) is None and not published_early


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
        caller = program(code, env=os.environ | {"SIMGPU_CONTAINER": container, "PYTHONPATH": path})
        gate.news()
        return caller, gate

    gpu.set(release_lag_ms=100)
    short, short_gate = start("1", work, "1GiB", "7.5GiB")
    wait_for(lambda: f'"bytes":{GiB + CONTEXT}' in lease_text(tmp_path))
    long, long_gate = start("2", hold, size, "7.5GiB")
    wait_for(lambda: f'"base":{parse_size(size) + CONTEXT}' in lease_text(tmp_path), "the first to see the second")
    short_gate.open()
    assert short.wait(60) == 0, short.stderr.read()
    long_gate.open()
    assert long.wait(60) == 0, long.stderr.read()
