"""Cleaners, killed callers and exhausted resources: nothing is booked twice, left behind or misreported."""

import errno
import fcntl
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import vacate
from support import hold, in_background, kill, python, suspend, wait_for
from vacate_stages.transport.output import Relay

DAMAGE = {
    "folder deleted": shutil.rmtree,
    "file deleted": lambda runtime: next((runtime / "leases").iterdir()).unlink(),
    "file truncated": lambda runtime: os.truncate(next((runtime / "leases").iterdir()), 0),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "holder", ["vacate.stage(support.hold)('12GiB', gate)", "with vacate.reserve(): gate.pass_through()"]
)
def test_a_lost_lease_still_holds_its_gpu_and_is_restored(gpu, gate, program, tmp_path, caplog, damage, holder):
    first = program(f"import support, vacate\ngate = support.Gate({str(tmp_path)!r})\n{holder}")
    gate.news()
    suspend(first.pid)  # so that the newcomer certainly looks before the holder can restore anything
    DAMAGE[damage](tmp_path / "runtime")
    second = in_background(vacate.stage(hold), "12GiB")
    wait_for(lambda: second.done() or "is waiting" in caplog.text)
    kill(first.pid, signal.SIGCONT)
    assert not second.done()
    wait_for(lambda: any('"running"' in path.read_text() for path in (tmp_path / "runtime/leases").iterdir()))
    gate.open()
    assert second.result() and (first.wait(), gpu.events("oom")) == (0, [])
    assert not list((tmp_path / "runtime/leases").iterdir())


def test_a_lost_lease_holds_up_no_other_gpu(machine, gate, program, tmp_path):
    rig = machine(gpus=2)
    first = program(f"import support, vacate\nvacate.stage(support.hold)('12GiB', support.Gate({str(tmp_path)!r}))")
    gate.news()
    suspend(first.pid)
    shutil.rmtree(tmp_path / "runtime")
    assert in_background(vacate.stage(hold), "12GiB").result(60) and not rig.events("oom")


def test_a_waiter_carries_on_when_the_runtime_folder_goes(gpu, gate, tmp_path, caplog):
    calls = [in_background(vacate.stage(hold), "12GiB", gate)]
    gate.news()
    calls.append(in_background(vacate.stage(hold), "12GiB"))
    wait_for(lambda: "is waiting" in caplog.text)
    (tmp_path / "runtime").rename(tmp_path / "gone")
    wait_for(lambda: calls[1].done() or len(list(tmp_path.glob("runtime/leases/*"))) == 2)
    gate.open()
    assert all(call.result() for call in calls) and not gpu.events("oom")


def test_files_in_use_are_kept_fresh_and_the_scratch_folder_is_locked(gpu, gate, tmp_path):
    call = in_background(vacate.stage(lambda _: hold("1GiB", gate)), bytes(100_000))
    gate.news()
    (scratch,) = Path(tempfile.gettempdir()).glob("vacate-*")
    paths = [scratch, *scratch.iterdir(), *(tmp_path / "runtime/leases").iterdir()]
    for path in paths:
        os.utime(path, (0, 0))
    wait_for(lambda: all(path.stat().st_mtime > time.time() - 3600 for path in paths), seconds=20)
    with pytest.raises(BlockingIOError):  # which is how systemd's cleaner asks
        fcntl.flock(folder := os.open(scratch, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(folder)
    gate.open()
    call.result()


@pytest.mark.parametrize("whole_job", [False, True])
def test_a_caller_that_is_killed_in_the_queue_leaves_no_arguments_behind(gpu, program, stranger, whole_job):
    stranger("14GiB")
    code = "import vacate; vacate.stage(len, gpu_memory='4GiB')('secret' * 10_000)"
    caller = program(code, env={**os.environ, "TMPDIR": tempfile.gettempdir()})
    assert "waiting" in caller.stderr.readline() and list(Path(tempfile.gettempdir()).glob("vacate-*/request"))
    children = [child.pid for child in psutil.Process(caller.pid).children()] * whole_job
    for pid in (*children, caller.pid):
        kill(pid)
    if whole_job:  # nothing of it is left to clean up, so a later call does
        caller.wait()
        vacate.stage(abs, gpus=0)(1)
    wait_for(lambda: not list(Path(tempfile.gettempdir()).glob("vacate-*")), seconds=20)


@pytest.mark.filterwarnings("ignore:vacate. the watchdog cannot")
def test_a_stage_alone_at_first_is_not_killed_for_a_rise_while_the_leases_cannot_be_read(gpu, gate, tmp_path, stranger):
    gpu.set(hide_processes=1)
    call = in_background(vacate.stage(hold, gpu_memory="2GiB", release_timeout=0).with_report, "1GiB", gate)
    gate.news()
    (tmp_path / "runtime/leases").rename(tmp_path / "moved")
    (tmp_path / "runtime/leases").touch()
    stranger("4GiB")
    gate.open()
    assert (call.result().report.verdict, call.result().report.gpu_peak_bytes) == ("released", None)


@pytest.mark.parametrize("method", ["pump", "close"])
def test_a_system_error_in_mid_attempt_is_reported_with_the_stages_verdict(gpu, gate, monkeypatch, method):
    def fail(*_):
        monkeypatch.setattr(Relay, method, usual)
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    usual = getattr(Relay, method)
    monkeypatch.setattr(Relay, method, fail)
    with pytest.raises(vacate.StageError, match="ulimit -n") as caught:
        vacate.stage(lambda: hold("1GiB", gate) if print("news") or method == "pump" else hold("1GiB"))()
    assert (caught.value.report.verdict, gpu.used()) == ("released", 0)


def test_a_missing_temporary_folder_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(vacate.WorkspaceError, match=r"gone.*set TMPDIR"):
        vacate.stage(abs)(1)


def test_however_few_descriptors_are_left_the_advice_is_to_raise_the_limit(gpu):
    printed = python("""
        import os, resource, support, vacate
        stage = vacate.stage(support.hold, gpu_memory="2GiB")
        used = len(os.listdir("/proc/self/fd"))
        for spare in range(0, 48):
            resource.setrlimit(resource.RLIMIT_NOFILE, (used + spare, 1024))
            for call in (lambda: stage.with_report("1GiB"), lambda: vacate.run(stage.bind("1GiB"))):
                try:
                    print(call().report.verdict)
                except vacate.VacateError as error:
                    print("ulimit" if "ulimit -n" in str(error) else repr(error))
    """)
    assert set(printed.splitlines()) == {"ulimit", "released"}
