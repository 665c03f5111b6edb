"""A warm worker stays while nobody needs its room, and is verifiably gone before somebody who does starts."""

import functools
import importlib
import os
import signal
import sys
import threading

import numpy as np
import pytest

import simgpu
import vacate
from support import Gate, alive, cli, hold, in_background, kill, leases, note, notes, python, suspend, wait_for, write
from vacate._core import warm as pool
from vacate._leases.eviction import EvictionFiles
from vacate_monitors.verdict import Judgement

DRIVERS = [{}, {"hide_processes": 1}, {"pid_offset": 4_000_000}]


@functools.cache
def model():
    note("loads")
    return hold("3GiB")


@vacate.stage(gpu_memory="4GiB", keep_warm=600)
def embed(action=None, *args):
    pid = model()
    return action(*args) if action else pid


@vacate.stage
def train():
    return simgpu.Ledger().used()


def test_calls_are_answered_by_one_worker_until_it_is_released(gpu):
    gpu.set(release_lag_ms=100)
    first, second = embed.with_report(), embed.with_report()
    assert (first.value, len(notes("loads")), leases()) == (second.value, 1, [("embed", "warm")])
    assert (second.report.verdict, second.report.kind, second.report.gpu_held_bytes) == ("warm", "warm", None)
    assert embed(np.negative, np.ones(1 << 20))[0] == -1 and "warm" in cli("status").stdout
    (report,) = vacate.release()
    assert (report.verdict, report.calls, gpu.holdings(), vacate.release()) == ("released", 3, [], [])
    assert embed() != first.value and "Stages so far: 1 released." in cli("status").stdout


def test_it_ends_after_its_idle_time_and_leaves_nothing(gpu, tmp_path):
    pid = embed.options(keep_warm=0.3)()
    wait_for(lambda: not (alive(pid) or leases() or [*tmp_path.glob("tmp/vacate*"), *tmp_path.glob("runtime/warm/*")]))
    assert embed.options(keep_warm=0.001)() != pid


@pytest.mark.parametrize("knobs", DRIVERS, ids=str)
@pytest.mark.parametrize("way", ["stage", "budget", "reserve", "exec"])
def test_it_is_gone_before_whoever_needs_its_room_starts(gpu, way, knobs):
    gpu.set(release_lag_ms=150, **knobs)
    pid = embed()
    if way == "reserve":
        with vacate.reserve():
            found = gpu.used()
    elif way == "exec":
        found = int(cli("exec", "--", sys.executable, "-c", "import simgpu; print(simgpu.Ledger().used())").stdout)
    else:
        found = train.options(gpu_memory="14GiB" if way == "budget" else None)()
    assert (found, alive(pid)) == (0, False) and embed() != pid


@pytest.mark.parametrize("knobs", DRIVERS, ids=str)
def test_it_gives_way_while_its_caller_is_suspended(gpu, gate, program, tmp_path, knobs):
    gpu.set(release_lag_ms=200, **knobs)
    caller = program(f"""
        import support, vacate
        warm = vacate.stage(support.hold, keep_warm=600, release_timeout=5)
        support.Gate({str(tmp_path)!r}).pass_through(warm("1GiB"))
        warm("1GiB")
        print(*(report.verdict for report in vacate.release()))
    """)
    gate.news()
    suspend(caller.pid)
    running = Gate(tmp_path, "train")
    trainer = in_background(vacate.stage(lambda: (simgpu.Ledger().used(), hold("12GiB", running))))
    running.news()
    kill(caller.pid, signal.SIGCONT)
    gate.open()
    wait_for(lambda: ("hold", "waiting") in leases())
    running.open()
    assert trainer.result()[0] == 0 and caller.communicate(timeout=60) == ("released\n", "")


@pytest.mark.parametrize("budget", [None, "14GiB"])
def test_a_busy_one_finishes_its_call_and_a_stream_of_calls_starves_nobody(gpu, gate, budget):
    def stream():
        embed(gate.pass_through)
        while not over.is_set():
            assert embed()

    gpu.set(release_lag_ms=150)
    over = threading.Event()
    calls = in_background(stream)
    gate.news()
    trainer = in_background(train.options(gpu_memory=budget))
    wait_for(lambda: ("train", "waiting") in leases())
    gate.open()
    assert trainer.result(60) == 0
    over.set()
    assert calls.result() is None and len(notes("loads")) <= 2


@pytest.mark.parametrize(("budget", "staying"), [("3GiB", 3), ("7GiB", 2), ("11GiB", 1), (None, 0)])
def test_only_as_many_give_way_as_are_needed(gpu, budget, staying):
    gpu.set(release_lag_ms=150)
    pids = [embed.options(name=name)() for name in "abc"]
    train.options(gpu_memory=budget)()
    assert [alive(pid) for pid in pids] == [False] * (3 - staying) + [True] * staying


def test_it_stays_if_another_gpu_is_free(machine):
    machine(gpus=2)
    pid = embed()
    train()
    assert alive(pid)


def test_two_that_do_not_fit_together_take_turns(gpu):
    one, other = (embed.options(name=name, gpu_memory=None) for name in "ab")
    calls = [in_background(lambda stage=stage: [stage() for _ in range(5)]) for stage in (one, other)]
    assert all(len(call.result(90)) == 5 for call in calls) and len(gpu.holdings()) == 1


def test_other_options_environment_folder_or_constants_get_another_worker(monkeypatch, tmp_path):
    scale = [1]
    stage = vacate.stage(lambda: (os.getpid(), scale[0]), keep_warm=600)
    seen = [stage(), stage.options(timeout=60)()]
    assert stage() == stage.options(keep_warm=600)() == seen[0]
    for change in (
        lambda: monkeypatch.setenv("NEW", "1"),
        lambda: monkeypatch.chdir(tmp_path),
        lambda: scale.insert(0, 2),
    ):
        change()
        seen.append(stage())
    assert len(set(seen)) == 5 and seen[-1][1] == 2


def test_a_scripts_classes_and_caches_do_not_look_like_changed_code():
    printed = python("""
        import dataclasses, functools, os, vacate

        @dataclasses.dataclass
        class Row:
            text: str

        @functools.cache
        def model(): return os.getpid()

        @vacate.stage(keep_warm=60)
        def work(row): return model(), Row(row.text * 2)

        print(len({work(Row(text))[0] for text in "abc"}), work(Row("a"))[1] == Row("aa"))
    """)
    assert printed == "1 True\n"


def test_a_module_that_is_edited_gets_another_worker(monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())
    write("edited.py", "def work(): return 1")
    stage = vacate.stage(importlib.import_module("edited").work, keep_warm=600)
    assert stage() == 1
    write("edited.py", "def work(): return 22")
    assert stage() == 22
    del sys.modules["edited"]


def test_their_number_is_bounded(monkeypatch):
    monkeypatch.setattr(pool, "MOST_WORKERS", 2)
    pids = [vacate.stage(lambda number=number: os.getpid(), keep_warm=600)() for number in range(3)]
    assert list(map(alive, pids)) == [False, True, True]


def test_an_exception_keeps_the_worker_and_a_crash_or_a_passed_budget_ends_it(gpu):
    gpu.set(release_lag_ms=100)
    pid = embed()
    with pytest.raises(ZeroDivisionError):
        embed(divmod, 1, 0)
    assert embed() == pid
    for fault, error in (((os._exit, 1), vacate.StageCrashedError), ((hold, "2GiB"), vacate.MemoryLimitError)):
        with pytest.raises(error) as caught:
            embed(*fault)
        assert (caught.value.report.verdict, gpu.holdings()) == ("released", [])
    retried = embed.options(retries=1)
    assert [retried(lambda: note("tries") or (len(notes("tries")) % 2 and os._exit(1))) for _ in range(2)] == [0, 0]
    kill(pid := retried())
    wait_for(lambda: not alive(pid))
    assert embed() != pid


def test_each_call_has_its_own_output_dir():
    def save(text):
        (path := vacate.output_dir() / "rows").write_text(text)
        return path

    results = list(map(vacate.stage(save, keep_warm=600).with_report, "ab"))
    assert [one.value.read_text() for one in results] == ["a", "b"]
    assert [one.report.output_dir for one in results] == [one.value.parent for one in results]


def test_memory_that_stays_is_raised_by_release_and_logged_otherwise(gpu, caplog):
    gpu.set(hold_release=1)
    embed.options(release_timeout=0.1)()
    with pytest.raises(vacate.MemoryNotReleasedError, match="still held"):
        vacate.release()
    embed.options(release_timeout=0.1, keep_warm=0.1)()
    wait_for(lambda: "a warm worker has ended" in caplog.text and "still held" in caplog.text)


def test_it_ends_with_its_caller_and_with_a_stage_that_called_it(gpu):
    gpu.set(release_lag_ms=200)
    python("import support, vacate; vacate.stage(support.hold, keep_warm=600)('1GiB')")
    assert (gpu.holdings(), leases()) == ([], [])
    assert vacate.stage(lambda: embed()).with_report().report.killed_processes == () and gpu.holdings() == []


def test_a_killed_callers_worker_is_verified_by_the_next_stage(gpu, gate, program, tmp_path):
    gpu.set(release_lag_ms=200)
    caller = program(
        f"""
        import support, vacate
        support.Gate({str(tmp_path)!r}).pass_through(vacate.stage(support.hold, keep_warm=600)("1GiB"))
    """
    )
    gate.news()
    kill(caller.pid)
    assert train() == 0 and not list(tmp_path.glob("runtime/warm/*"))


def test_graphs_and_maps_always_gate(gpu):
    assert vacate.run(embed.bind()).report.verdict == embed.map.with_report([None]).report.verdict == "released"


def test_a_stage_whose_memory_cannot_be_told_from_a_warm_workers_does_not_wait_for_ever(gpu, gate):
    gpu.set(hide_processes=1)
    call = in_background(vacate.stage(hold, gpu_memory="2GiB").with_report, "1GiB", gate)
    gate.news()
    embed()
    gate.open()
    assert call.result(60).report.verdict == "released"


def test_a_changed_global_or_class_of_an_argument_replaces_the_worker():
    printed = python("""
        import vacate
        FACTOR = OFFSET = 1
        class Scale:
            def value(self): return FACTOR
        apply = vacate.stage(lambda scale: scale.value() + OFFSET, keep_warm=60)
        print(apply(Scale()))
        FACTOR = 10
        print(apply(Scale()))
        OFFSET = 5
        print(apply(Scale()), apply(Scale()), [report.calls for report in vacate.release()])
    """)
    assert printed == "2\n11\n15 15 [2]\n"


def test_a_session_does_not_wait_for_a_warm_call_that_waits_for_it(gpu):
    with vacate.stage(dict).session():
        queued = in_background(embed)
        wait_for(lambda: ("embed", "waiting") in leases())
        with pytest.raises(vacate.DeviceError, match="session 'dict'"):
            embed()
        assert vacate.release() == []
    assert queued.result()


TABLES = {
    "an array": "np.ones(1 << 20)",
    "a list": "list(range(500_000))",
    "bytes": "bytes(1 << 22)",
}


@pytest.mark.parametrize("table", TABLES)
def test_a_large_global_keeps_its_worker_until_it_changes(table):
    printed = python(f"""
        import numpy as np, vacate
        SETTINGS = {{"offset": 0, "table": {TABLES[table]}}}
        size = vacate.stage(lambda: len(SETTINGS["table"]) + SETTINGS["offset"], keep_warm=60)
        first = size()
        print(size() - first)
        SETTINGS["offset"] = 5
        print(size() - first)
        SETTINGS = {{"offset": 0, "table": SETTINGS["table"][1:]}}
        print(size() - first, size() - first, [report.calls for report in vacate.release()])
    """)
    assert printed == "0\n5\n-1 -1 [2]\n"


def test_a_large_array_that_is_changed_all_over_in_place_replaces_the_worker():
    printed = python("""
        import numpy as np, vacate
        TABLE = np.ones(1 << 20)
        first = vacate.stage(lambda: float(TABLE[0]), keep_warm=60)
        print(first())
        TABLE *= 2
        print(first())
    """)
    assert printed == "1.0\n2.0\n"


@pytest.mark.parametrize("moment", ["before", "just after"])
def test_a_waiter_that_is_late_for_a_warm_workers_end_neither_fails_nor_leaves_a_file(
    gpu, tmp_path, monkeypatch, moment
):
    def replace_and_release(*paths, replace=os.replace):
        replace(*paths)
        vacate.release()

    embed()
    (lease,) = (tmp_path / "runtime/leases").iterdir()
    files = EvictionFiles(tmp_path / "runtime", lease.stem)
    vacate.release() if moment == "before" else monkeypatch.setattr(os, "replace", replace_and_release)
    files.leave_verdict(Judgement(vacate.Verdict.RELEASED, "it is back", 0))
    assert not os.listdir(tmp_path / "runtime/warm")
    files.ask()
    assert not os.listdir(tmp_path / "runtime/warm")
