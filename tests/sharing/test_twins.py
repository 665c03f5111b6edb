"""Twins are stages of one size on one GPU. Whatever else goes wrong, neither takes the other's release for its own."""

import contextlib
import fcntl
import os
import shutil
import signal
from pathlib import Path

import pytest

import lanes
import vacate
from simgpu import GiB
from support import (
    CONTEXT,
    VIEWS,
    Gate,
    alive,
    give_back,
    hold,
    in_background,
    kill,
    lease_text,
    leases,
    suspend,
    wait_for,
)
from test_siblings import through_a_child

pytestmark = pytest.mark.filterwarnings("ignore:vacate. the watchdog cannot")
every_view = pytest.mark.parametrize("view", VIEWS)
with_sizes = pytest.mark.parametrize("view", ["own", "host_pids"])
SHARED = {"gpu_memory": "4GiB", "release_timeout": 1}


@pytest.fixture
def caller(program, tmp_path):
    """Starts a program whose stage holds 1 GiB at a gate. Gives the program, the worker's PID and the gate."""

    def start(name, then="", **options):
        options = {"name": name, "gpu_memory": "4GiB", "release_timeout": 400, **options}
        started = program(f"""
            import support, vacate
            vacate.stage(support.hold, **{options!r})("1GiB", support.Gate({str(tmp_path)!r}, {name!r}))
            {then}
        """)
        return started, (gate := Gate(tmp_path, name)).news(), gate

    return start


def wait_until_verifying(name):
    wait_for(lambda: (name, "verifying") in leases())


@contextlib.contextmanager
def between_two_readings(gpu):
    gpu.set(nvml_hangs=1)
    yield
    gpu.set(nvml_hangs=0)


@with_sizes
@pytest.mark.parametrize("twins_caller", ["waits", "is killed", "is suspended", "has a damaged lease"])
@pytest.mark.parametrize("ending", ["is killed", "times out", "has a child"])
def test_a_twins_release_just_as_a_process_ends_is_not_that_ones(
    gpu, gate, caller, samples, tmp_path, view, twins_caller, ending
):
    gpu.set(leak_bytes="all", **VIEWS[view])
    program, twin, twins_gate = caller("first")
    twins_gate.open()
    wait_until_verifying("first")
    stage = vacate.stage(through_a_child if ending == "has a child" else hold, **SHARED)
    stage = stage.options(timeout=3 if ending == "times out" else None)
    call, pid = in_background(stage.with_report, "1GiB", gate), gate.news()
    samples.wait_for_two_more()
    if twins_caller == "is killed":
        program.kill()
    elif twins_caller != "waits":
        suspend(program.pid)
    for lease in (tmp_path / "runtime/leases").iterdir() if twins_caller == "has a damaged lease" else ():
        if '"first"' in lease.read_text()[:40]:
            lease.write_text("damaged")
    with between_two_readings(gpu):
        give_back(gpu, twin)
        {"is killed": lambda: kill(pid), "times out": lambda: None, "has a child": gate.open}[ending]()
        wait_for(lambda: not alive(pid))
    report = (call.exception(60) or call.result()).report
    assert report.verdict != "released"
    assert gpu.used() == GiB + CONTEXT
    assert "stage 'first'" in report.evidence or ending == "times out"  # on a busy machine, that may come too soon


@every_view
def test_twins_are_released_together_once_all_their_memory_is_back(gpu, tmp_path, samples, view):
    gpu.set(leak_bytes="all", **VIEWS[view])
    stage, gates = vacate.stage(hold, gpu_memory="4GiB", release_timeout=400), [Gate(tmp_path, one) for one in "ab"]
    calls, pids = zip(*[(in_background(stage, "1GiB", gate), gate.news()) for gate in gates], strict=True)
    for gate in gates:
        gate.open()
    wait_for(lambda: lease_text(tmp_path).count('"verifying"') == 2)
    give_back(gpu, pids[0])
    for _ in range(5):
        samples.wait_for_two_more()
    assert not any(call.done() for call in calls)
    give_back(gpu, pids[1])
    assert tuple(call.result(60) for call in calls) == pids


@with_sizes
def test_a_waiter_does_not_take_a_twins_release_for_that_of_a_warm_worker(gpu, caller, tmp_path, view):
    gpu.set(leak_bytes="all", **VIEWS[view])
    _, twin, twins_gate = caller("first")
    twins_gate.open()
    wait_until_verifying("first")
    warm_caller, warm, warm_gate = caller("warm", "support.forever()", keep_warm=600, gpu_memory="8GiB")
    wait_for(lambda: f'"bytes":{GiB + CONTEXT}' in lease_text(tmp_path))
    warm_gate.open()
    with table_locked():
        suspend(warm_caller.pid)
    with between_two_readings(gpu):
        give_back(gpu, twin)
        kill(warm)
        wait_for(lambda: not alive(warm))
    trainer = in_background(vacate.stage(lambda: gpu.used(), gpu_memory="8GiB", queue_timeout=2))
    assert isinstance(trainer.exception(60), vacate.StageTimeoutError)
    give_back(gpu, warm)
    assert vacate.stage(lambda: gpu.used())() == 0


@every_view
def test_in_lanes_of_killed_and_lagging_twins_none_is_early_and_none_is_withheld(gpu, tmp_path, view):
    gpu.set(release_lag_ms=100, **VIEWS[view])
    assert lanes.run(gpu, tmp_path, 60) == {"right": 60}


def test_while_twins_are_in_doubt_no_newcomer_joins_them_unless_their_callers_are_suspended(gpu, caller):
    gpu.set(leak_bytes="all")
    programs, pids, gates = zip(caller("first"), caller("second"), strict=True)
    for gate, name in zip(gates, ("first", "second"), strict=True):
        gate.open()
        wait_until_verifying(name)
    gpu.set(leak_bytes=0)
    give_back(gpu, pids[0])
    newcomer = vacate.stage(hold, gpu_memory="4GiB", queue_timeout=0)
    wait_for(lambda: "to settle for its verdict" in str(in_background(newcomer, "2GiB").exception()))
    with table_locked():
        for program in programs:
            suspend(program.pid)
    assert newcomer.options(queue_timeout=60)("2GiB")
    for program in programs:
        kill(program.pid, signal.SIGCONT)
    give_back(gpu, pids[1])
    assert [program.wait(60) for program in programs] == [0, 0]


@contextlib.contextmanager
def table_locked():
    """So that no process is suspended with that lock."""
    folder = os.open(Path(os.environ["VACATE_RUNTIME_DIR"], "leases"), os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    yield
    os.close(folder)


def spoil(books, how, undo):
    files = [path for path in books.rglob("*") if path.is_file()]
    for path in [books, *books.rglob("*")] if how == "locked" else ():
        undo.callback(os.close, locked := os.open(path, os.O_RDONLY))
        fcntl.flock(locked, fcntl.LOCK_EX)
    if how in ("deleted", "replaced by a file"):
        shutil.rmtree(books)
    if how == "replaced by a file":
        books.touch()
    for path in files if how in ("garbled", "edited") else ():
        if path.suffix == ".json":
            path.write_text("[" if how == "garbled" else path.read_text().replace('"out":[{', '"out":[],"x":[{'))


@pytest.mark.parametrize("view", ["own", "nothing"])
@pytest.mark.parametrize("how", ["garbled", "edited", "deleted", "replaced by a file", "locked"])
def test_a_damaged_or_locked_book_is_no_evidence_and_stops_no_stage(gpu, stranger, caller, tmp_path, view, how):
    stranger("3GiB", listed=False)
    gpu.set(leak_bytes="all", **VIEWS[view])
    program, pid, gate = caller("first")
    gate.open()
    wait_until_verifying("first")
    gpu.set(leak_bytes=0)
    with contextlib.ExitStack() as undo:
        with table_locked():
            suspend(program.pid)
        spoil(tmp_path / "runtime/books", how, undo)
        assert vacate.stage(hold, gpu_memory="4GiB").with_report("2GiB").report.verdict == "released"
        kill(program.pid, signal.SIGCONT)
        assert vacate.stage(hold, gpu_memory="4GiB").with_report("512MiB").report.verdict == "released"
        assert "waiting up to" in program.stderr.readline() and ("first", "verifying") in leases()
        give_back(gpu, pid)
        assert program.wait(60) == 0


def test_twins_that_can_share_no_book_are_released_only_when_all_their_memory_is_back(gpu, tmp_path):
    (tmp_path / "runtime").mkdir()
    (tmp_path / "runtime/books").touch()
    gpu.set(release_lag_ms=100)
    assert lanes.run(gpu, tmp_path, 60) == {"right": 60}


def test_a_stage_that_waits_puts_a_deleted_book_back_for_its_twin(gpu, gate, stranger, caller, samples, tmp_path):
    stranger("3GiB", listed=False)
    gpu.set(leak_bytes="all")
    _, twin, twins_gate = caller("first")
    twins_gate.open()
    wait_until_verifying("first")
    (tmp_path / "runtime/books").rename(tmp_path / "gone")
    wait_for(lambda: list(tmp_path.glob("runtime/books/*/*.json")))
    call, pid = in_background(vacate.stage(hold, **SHARED), "1GiB", gate), gate.news()
    samples.wait_for_two_more()
    with between_two_readings(gpu):
        give_back(gpu, twin)
        kill(pid)
        wait_for(lambda: not alive(pid))
    assert call.exception(60).report.verdict == "unverified"
