"""Beside programs that the driver does not show as they are: no false alarm, no false kill, and no missed leak."""

import os
import subprocess
import sys

import pytest

import simgpu
import vacate
from simgpu import GiB, MiB
from support import (
    CONTEXT,
    Gate,
    alive,
    cli,
    forever,
    give_back,
    hold,
    in_background,
    python,
    wait_for,
)

OWN, HOST_PIDS = {}, {"pid_offset": 4_000_000}
NOTHING, NO_SIZES = {"hide_processes": 1}, {"usage_not_available": 1}
KNOWN, BLIND = [OWN, HOST_PIDS], [NOTHING, NO_SIZES]

budgeted = vacate.stage(hold, gpu_memory="2GiB", release_timeout=0.5)
pytestmark = pytest.mark.filterwarnings("ignore:vacate. the watchdog cannot")


@pytest.fixture
def outsider(gpu, stranger):
    """A stranger in another container. Only a driver that lists our own PIDs leaves it out."""
    return lambda size: stranger(size, listed=any(gpu.knobs().get(name) for name in (*HOST_PIDS, *NOTHING, *NO_SIZES)))


def child(code):
    return subprocess.Popen([sys.executable, "-c", f"import simgpu, support\n{code}"])


def held(call):
    error = call.exception()
    assert isinstance(error, vacate.MemoryNotReleasedError), error or call.result().report
    return error


@pytest.mark.parametrize("lag", [0, 100])
@pytest.mark.parametrize("knobs", KNOWN + BLIND, ids=str)
def test_strangers_that_grow_shrink_come_and_go_cause_no_alarm_and_no_kill(gpu, gate, outsider, knobs, lag):
    gpu.set(**knobs)
    trainer, leaving = outsider("2GiB"), outsider("512MiB")
    call = in_background(budgeted.with_report, "1GiB", gate)
    gate.news()
    leaving.leave()
    trainer(f"free({trainer.address})")
    outsider("1536MiB")  # had it taken just the stage's size, nothing could tell whose the later fall is
    trainer("allocate('5GiB')")
    gpu.set(release_lag_ms=lag)
    gate.open()
    report = call.result().report
    assert (report.verdict, report.gpu_peak_bytes) == ("released", GiB + CONTEXT if knobs in KNOWN else None)


@pytest.mark.parametrize("change", ["allocate('1GiB')", "free({address})"])
@pytest.mark.parametrize("knobs", KNOWN + BLIND, ids=str)
def test_a_leak_of_256_mib_is_caught_whatever_a_stranger_does(gpu, gate, outsider, knobs, change):
    gpu.set(leak_bytes="256MiB", **knobs)
    other = outsider("3GiB")
    call = in_background(budgeted.with_report, "1GiB", gate)
    gate.news()
    other(change.format(address=other.address))
    gate.open()
    assert held(call).report.gpu_held_bytes == 256 * MiB or knobs in BLIND


@pytest.mark.parametrize("knobs", KNOWN + BLIND, ids=str)
def test_a_stranger_of_the_stages_own_size_does_not_pay_for_it_by_leaving(gpu, outsider, knobs):
    gpu.set(hold_release=1, **knobs)
    twin, events = outsider("1GiB"), []
    node = budgeted.options(release_timeout=1.5).bind("1GiB")
    run = in_background(vacate.run, node, on_event=events.append)
    wait_for(lambda: any(event.kind == "exited" for event in events))
    twin.leave()
    give_back(gpu, twin.pid)
    held(run)
    gpu.set(hold_release=0)
    assert vacate.run(node, resume=True).report.verdict == "released"


@pytest.mark.parametrize("seen", [True, False])
@pytest.mark.parametrize("knobs", KNOWN + BLIND, ids=str)
def test_a_leak_of_a_child_that_died_earlier_is_caught(gpu, gate, outsider, knobs, seen):
    def work():
        hold("512MiB")
        gpu.set(leak_bytes="256MiB")
        child(f"simgpu.allocate('512MiB'); support.time.sleep({0.5 * seen}); support.os._exit(0)").wait()
        gpu.set(leak_bytes=0)
        gate.pass_through()

    gpu.set(**knobs)
    other = outsider("1GiB")
    call = in_background(vacate.stage(work, release_timeout=0.3).with_report)
    gate.news()
    other("allocate('1GiB')")
    gate.open()
    held(call)


VACATE_THAT_COUNTS_ITS_READINGS = """
import runpy, sys
from vacate_monitors.account import Account

add, readings = Account.add, open(sys.argv.pop(1), "ab", buffering=0)
Account.add = lambda account, sample: (add(account, sample), readings.write(b"."))[0]
runpy.run_module("vacate", run_name="__main__")
"""


@pytest.mark.parametrize("knobs", KNOWN, ids=str)
def test_a_command_is_released_beside_a_stranger_that_has_grown(gpu, gate, outsider, program, tmp_path, knobs):
    def let_it_be_read():
        """Changes between the same two readings cannot be told apart. One reading may be under way already."""
        enough = readings.stat().st_size + 2
        wait_for(lambda: readings.stat().st_size >= enough)

    gpu.set(release_lag_ms=50, **knobs)
    trainer, code = outsider("2GiB"), f"import support; support.hold('1GiB', support.Gate({str(tmp_path)!r}))"
    (readings := tmp_path / "readings").touch()
    counting = [sys.executable, "-c", VACATE_THAT_COUNTS_ITS_READINGS, str(readings)]
    command = program([*counting, "exec", "--gpu-memory=2GiB", "--", sys.executable, "-c", code])
    gate.news()
    trainer("allocate('3GiB')")
    let_it_be_read()
    outsider("512MiB")
    let_it_be_read()
    gate.open()
    assert command.wait(60) == 0, command.stderr.read()


def test_a_child_that_uses_cuda_and_is_never_listed_must_bring_the_level_back(gpu, tmp_path):
    def work():
        hold("1GiB")
        gpu.set(leak_bytes="256MiB")
        os.environ["SIMGPU_CLIENT_KIND"] = "unlisted"
        child("simgpu.allocate('1GiB'); support.time.sleep(0.7)").wait()
        gpu.set(leak_bytes=0)

    assert "256 MiB" in held(in_background(vacate.stage(work, release_timeout=0).with_report)).report.evidence


@pytest.mark.parametrize("knobs", KNOWN + BLIND, ids=str)
def test_a_stage_that_never_loads_cuda_is_released_whatever_the_level(gpu, gate, outsider, knobs):
    gpu.set(**knobs)
    call = in_background(vacate.stage(gate.pass_through, release_timeout=0).with_report)
    gate.news()
    outsider("1GiB")
    gate.open()
    assert (call.result().report.verdict, call.result().report.gpu_peak_bytes) == ("released", 0)


@pytest.mark.parametrize("in_a_child", [False, True])
@pytest.mark.parametrize("knobs", KNOWN, ids=str)
def test_our_own_overshoot_is_stopped_beside_a_stranger(gpu, outsider, knobs, in_a_child):
    def work():
        return child("simgpu.allocate('3GiB'); support.forever()").wait() if in_a_child else (hold("3GiB"), forever())

    gpu.set(**knobs)
    outsider("1GiB")
    with pytest.raises(vacate.MemoryLimitError, match=r"peaked at 3\.29 GiB"):
        vacate.stage(work, gpu_memory="2GiB", timeout=30)()


@pytest.mark.parametrize("knobs", BLIND, ids=str)
def test_without_sizes_an_overshoot_fails_at_its_end_by_the_workers_own_count(gpu, outsider, knobs):
    gpu.set(**knobs)
    outsider("1GiB")
    with pytest.raises(vacate.MemoryLimitError, match=r"peaked at 3\.29 GiB.*by its own count"):
        budgeted("3GiB")


def test_with_the_hosts_pids_a_program_in_any_language_is_stopped(gpu, outsider):
    gpu.set(**HOST_PIDS)
    outsider("1GiB")
    code = "import simgpu, time; simgpu.allocate('3GiB'); time.sleep(600)"
    done = cli("exec", "--gpu-memory=2GiB", "--", sys.executable, "-S", "-c", code, timeout=60)
    assert done.returncode == 1 and "peaked at 3.29 GiB" in done.stderr


@pytest.mark.parametrize(("ours", "theirs"), [("1GiB", "5GiB"), ("3GiB", "512MiB")])
def test_of_two_candidates_the_stages_end_shows_which_was_ours(gpu, tmp_path, outsider, samples, ours, theirs):
    def work():
        simgpu.cuda("cuInit", 0)
        loaded.pass_through()
        hold(ours, holding)

    gpu.set(**HOST_PIDS)
    loaded, holding = Gate(tmp_path, "loaded"), Gate(tmp_path, "holding")
    call = in_background(vacate.stage(work, gpu_memory="2GiB").with_report)
    loaded.news()
    outsider(theirs)
    samples.wait_for_two_more()
    loaded.open()
    worker = holding.news()
    samples.wait_for_two_more()
    assert alive(worker)
    holding.open()
    report = (call.exception() or call.result()).report
    assert (report.verdict, report.gpu_peak_bytes) == ("released", simgpu.parse_size(ours) + CONTEXT)
    assert isinstance(call.exception(), vacate.MemoryLimitError) == (ours == "3GiB")


@pytest.mark.parametrize("exclusive", [False, True])
def test_without_sizes_a_program_is_stopped_only_on_a_device_that_is_ours_alone(gpu, exclusive):
    gpu.set(compute_mode=3 * exclusive, **NOTHING)
    code = f"import simgpu, time; simgpu.allocate('3GiB'); time.sleep({600 if exclusive else 0.5})"
    done = cli("exec", "--gpu-memory=2GiB", "--", sys.executable, "-S", "-c", code)
    assert done.returncode == exclusive
    assert ("takes one process at a time" if exclusive else "cannot enforce gpu_memory") in done.stderr


def test_it_is_said_once_that_a_budget_cannot_be_enforced(gpu):
    code = """
        import support, vacate, warnings
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            for _ in range(2):
                vacate.stage(support.hold, gpu_memory="2GiB")("1GiB")
        print(*(one.message for one in seen), sep="\\n")
    """
    for knobs, count in ((OWN, 0), (HOST_PIDS, 0), (NO_SIZES, 1)):
        gpu.clear()
        gpu.set(**knobs)
        assert python(code).count("the watchdog cannot enforce") == count


def test_the_error_names_the_kind_of_container_and_what_would_help(gpu):
    for knobs, kind, remedy in (
        (OWN, "other containers'", "--pid=host"),
        (HOST_PIDS, "another namespace", "565.57"),
        (NO_SIZES, "WSL", "nothing else uses"),
        (NOTHING, "empty or refused", "hostPID"),
    ):
        gpu.clear()
        gpu.set(leak_bytes="256MiB", **knobs)
        text = str(held(in_background(budgeted.options(release_timeout=0).with_report, "1GiB")))
        assert kind in text and remedy in text and "--on-unreleased warn" in text
