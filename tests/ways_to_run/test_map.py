"""A map loads once for each worker, and gives its values only after every worker's verdict."""

import functools
import itertools
import operator
import os
import pickle
import signal
import tempfile
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import simgpu
import vacate
from simgpu import GiB
from support import (
    CONTEXT,
    Gate,
    alive,
    forever,
    hold,
    in_background,
    kill,
    leases,
    note,
    notebook,
    notes,
    python,
    wait_for,
)
from vacate_stages.process.tree import ProcessTree


@functools.cache
def model():
    note("loads")
    return hold("1GiB")


def embed(item, scale=1):
    """Each text names a way to go wrong."""
    note("ran", item)
    model()
    faults = {
        "raises": lambda: 1 / 0,
        "crashes": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "crashes once": lambda: notes("ran").count(item) % 2 and os._exit(1),
        "hangs": forever,
        "grows": lambda: simgpu.allocate("3GiB"),
        "unpicklable": threading.Lock,
    }
    return faults[item]() if item in faults else item * scale


def test_one_worker_loads_once_and_the_values_come_in_order_after_its_memory(gpu):
    gpu.set(release_lag_ms=200)
    result = vacate.stage(embed).map.with_report(range(40), kwargs={"scale": 2})
    assert (result.value, len(notes("loads")), gpu.holdings()) == (list(range(0, 80, 2)), 1, [])
    (report,) = result.reports
    assert (report.kind, report.calls, report.verdict, report.gpu_peak_bytes) == ("map", 40, "released", GiB + CONTEXT)
    assert not list(Path(tempfile.gettempdir()).glob("vacate*"))


def test_a_scripts_cached_helpers_and_globals_load_once():
    printed = python("""
        import functools, itertools, vacate
        loads, table = itertools.count(1), None

        @functools.cache
        def plain(): return next(loads)

        @functools.lru_cache(maxsize=4)
        def bounded(): return next(loads)

        class Model:
            @functools.cached_property
            def weights(self): return next(loads)

            def __call__(self, item):
                global table
                table = table or next(loads)
                return table, plain(), bounded(), self.weights

        print(set(vacate.stage(Model()).map(range(20))))
    """)
    assert printed == "{(1, 2, 3, 4)}\n"


def test_several_iterables_are_zipped_and_no_items_start_no_worker():
    assert vacate.stage(pow).map([2, 3], itertools.repeat(2)) == [4, 9]
    result = vacate.stage(pow).map.with_report(iter([]))
    assert (result.value, result.reports) == ([], [])


@pytest.mark.parametrize(
    ("given", "settings", "advice"),
    [
        ((), {}, "needs items"),
        (("shard.csv",), {}, "Put it in a list"),
        ((3,), {}, "single int"),
        (([1, 2], [1]), {}, "2 and 1 items"),
        (([1],), {"concurrency": 0}, "from 1 up"),
        (([1],), {"scale": 2}, "write kwargs="),
        (([1],), {"kwargs": [1]}, "must be a dict"),
    ],
)
def test_bad_arguments_are_refused_at_once(given, settings, advice):
    for way in (vacate.stage(embed).map, vacate.stage(embed).map.bind):
        with pytest.raises((TypeError, ValueError), match=advice):
            way(*given, **settings)


def test_items_are_read_only_as_they_are_needed(gate):
    read = itertools.count()
    items = (next(read) for _ in range(1000))
    call = in_background(vacate.stage(lambda item: item or gate.pass_through()).map, items)
    gate.news()
    ahead = 1000 - len(list(items))
    gate.open()
    assert len(call.result()) == ahead <= 2


def test_large_values_stay_on_disk_until_they_are_read():
    before = psutil.Process().memory_info().rss
    values = vacate.stage(lambda item: np.full(1 << 20, item[0])).map(np.full(1 << 17, float(n)) for n in range(30))
    assert psutil.Process().memory_info().rss - before < 80 << 20  # they are 240 MiB
    values[3][0] = -1
    assert [one[-1] for one in values] == list(range(30))


def test_each_gpu_gets_a_worker_and_a_slow_item_holds_up_no_other(machine, gate):
    def work(item):
        hold("2MiB", gate if item == 0 else None)
        note("ran")
        return os.environ["CUDA_VISIBLE_DEVICES"]

    machine(gpus=2)
    call = in_background(vacate.stage(work).map.with_report, range(30))
    wait_for(lambda: len(notes("ran")) == 29)
    assert not call.done()
    gate.open()
    assert set(call.result().value) == {"0", "1"}
    assert sorted(report.calls for report in call.result().reports) == [1, 29]


def test_a_map_never_waits_for_workers_that_cannot_be_admitted_and_they_block_nobody(gpu, gate, tmp_path):
    other = Gate(tmp_path, "other")
    busy = in_background(vacate.stage(hold, gpu_memory="6GiB"), "1GiB", other)
    other.news()
    stage = vacate.stage(lambda item: hold("2MiB", gate), gpu_memory="7GiB")
    call = in_background(stage.map.with_report, range(5), concurrency=3)
    gate.news()
    wait_for(lambda: len(list((tmp_path / "runtime/leases").iterdir())) == 4)
    assert vacate.stage(hold, gpu_memory="1GiB")("2MiB")
    gate.open()
    assert len(call.result(60).reports) == 1
    other.open()
    assert busy.result() and leases() == []


FAULTS = {
    "raises": ZeroDivisionError,
    "crashes": vacate.StageCrashedError,
    "hangs": vacate.StageTimeoutError,
    "grows": vacate.MemoryLimitError,
    "unpicklable": vacate.StageError,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_first_failure_names_its_item_and_is_raised_after_teardown(gpu, fault):
    gpu.set(release_lag_ms=100)
    stage = vacate.stage(embed, gpu_memory="2GiB", timeout=2 if fault == "hangs" else None)
    with pytest.raises(FAULTS[fault], match="item 200 of stage 'embed'"):
        stage.map([*range(200), fault, *range(100)])
    assert (notes("ran")[-1], gpu.holdings()) == (fault, [])


@pytest.mark.parametrize("concurrency", [1, 2])
def test_failures_can_take_their_items_places_and_a_fresh_worker_waits_for_the_last_ones_memory(gpu, concurrency):
    def work(item):
        note("seen", len([one for one in simgpu.Ledger().holdings() if one.state != "running"]))
        return embed(item)

    gpu.set(release_lag_ms=150)
    items = [one for fault in FAULTS for one in (1, fault)] + [threading.Lock(), 2]
    stage = vacate.stage(work, gpu_memory="2GiB", timeout=2)
    result = stage.map.with_report(items, return_exceptions=True, concurrency=concurrency)
    assert [type(one) for one in result.value[1:-1:2]] == list(FAULTS.values())
    assert result.value[:-2:2] + result.value[-1:] == [1] * len(FAULTS) + [2]
    assert "item 10 of" in str(result.value[-2]) and "1 / 0" in str(result.value[1].__cause__)
    assert result.value[3].signal == 9 and result.value[3].report.verdict == "released" and gpu.holdings() == []
    assert [one.status for one in result.reports].count("failed") == 3
    assert concurrency == 2 or (set(notes("seen")), len(notes("loads"))) == ({"0"}, 4)


def test_timeout_and_retries_count_for_each_item(gpu):
    stage = vacate.stage(lambda item: threading.Event().wait(0.4) or embed(item), timeout=2, retries=1)
    assert stage.map(["crashes once", 1, 2, 3, 4, 5, 6, "crashes once"]) == [0, 1, 2, 3, 4, 5, 6, 0]


def test_a_slow_iterator_does_not_use_up_the_timeout():
    items = (threading.Event().wait(1.2) or item for item in (-1, -2))
    assert [one.calls for one in vacate.stage(abs, timeout=1).map.with_report(items).reports] == [2]


@pytest.mark.parametrize("noticed", [True, False])
def test_a_worker_that_dies_between_items_costs_no_item(gate, monkeypatch, noticed):
    send, stopped = ProcessTree.send, []

    def send_and_wake_the_supervisor(tree, message):
        sent = send(tree, message)
        while stopped:
            kill(stopped.pop(), signal.SIGCONT)
        return sent

    def items():
        yield 1
        worker = psutil.Process(gate.news())
        if not noticed:
            kill(worker.ppid(), signal.SIGSTOP)
            stopped.append(worker.ppid())
        kill(worker.pid)
        wait_for(lambda: not worker.is_running() if noticed else not alive(worker.pid) and worker.num_threads() == 1)
        yield 2

    def work(item):
        if item == 1:
            threading.Timer(0.5, gate.arrive, [os.getpid()]).start()
        return item

    monkeypatch.setattr(ProcessTree, "send", send_and_wake_the_supervisor)
    assert vacate.stage(work).map(items()) == [1, 2]


@pytest.mark.parametrize("items", [[1, 2], [1, "crashes", 2]])
def test_memory_that_stays_withholds_all_values_even_with_return_exceptions(gpu, items):
    gpu.set(hold_release=1)
    with pytest.raises(vacate.MemoryNotReleasedError, match="withheld") as caught:
        vacate.stage(embed, release_timeout=0.1).map(items, return_exceptions=True)
    assert (caught.value.report.verdict, len(notes("loads"))) == ("held", 1)


def test_each_item_has_its_own_complete_output_dir():
    def write(item):
        path = vacate.output_dir() / "rows"
        if item == 1:
            threading.Timer(0.3, path.write_text, [str(item)]).start()
        elif item == 2:
            model.file = open(path, "w")  # noqa: SIM115
            model.file.write(str(item))
        else:
            path.write_text(str(item))
        return path

    assert [path.read_text() for path in vacate.stage(write).map(range(5))] == list("01234")


def test_an_iterator_that_raises_ends_the_workers_first(gpu):
    def items():
        yield 1
        wait_for(gpu.holdings)
        raise KeyError("listing")

    with pytest.raises(KeyError, match="listing"):
        vacate.stage(embed).map(items(), return_exceptions=True)
    assert gpu.holdings() == []


def test_a_stage_in_the_iterator_that_needs_the_maps_gpu_fails_and_does_not_deadlock(gpu):
    items = (wait_for(lambda: not item or notes("ran")) and vacate.stage(abs)(item) for item in range(3))  # noqa: B023
    with pytest.raises(vacate.DeviceError, match="taken by the map of 'embed'"):
        vacate.stage(embed).map(items)


@pytest.mark.parametrize("blocked", ["support.forever() if item else 0", "item"])
def test_ctrl_c_ends_the_map_and_waits_for_its_memory(gpu, gate, program, tmp_path, blocked):
    gpu.set(release_lag_ms=300)
    caller = program(f"""
        import simgpu, support, vacate
        stage = vacate.stage(lambda _: support.hold("1GiB", support.Gate({str(tmp_path)!r})))
        try:
            stage.map({blocked} for item in range(9))
        except KeyboardInterrupt:
            print(simgpu.Ledger().used())
    """)
    gate.news()
    kill(caller.pid, signal.SIGINT)
    assert caller.communicate(timeout=60)[0] == "0\n"


def test_generators_and_coroutines_can_be_mapped():
    async def double(item):
        return 2 * item

    assert vacate.stage(double).map([1, 2]) == [2, 4]
    values = vacate.stage(lambda count: (yield from range(count))).map([0, 3])
    assert pickle.loads(pickle.dumps(values)) == [[], [0, 1, 2]]


def test_a_notebook_shows_a_bar_and_keeps_a_cells_cache_and_warm_worker_until_the_cell_changes():
    code = """
import functools, os, vacate
@functools.cache
def model(): return os.urandom(8)
@vacate.stage(name="<b>", keep_warm=60)
def work(item): return model(), os.getpid(), {}
"""
    with notebook() as cell:
        cell(code.format(1))
        shown = cell("print(len(set(work.map(range(5)))), 'load')")
        assert "1 load" in shown and '<progress value="5" max="5"></progress> &lt;b&gt;: 5 of 5 items' in shown
        assert 'max="3"' in cell("vacate.run(work.map.bind(range(3)));")
        assert cell("first = work(0); print(first == work(0))") == "True\n"
        cell(code.format(2))
        assert cell("print(work(0)[2], os.path.exists(f'/proc/{first[1]}'))") == "2 False\n"


def test_a_value_that_cannot_be_read_is_named_and_the_caller_survives_it():
    printed = python("""
        import gc, vacate
        class Unreadable:
            def __reduce__(self): return int, ("x",)
        stage = vacate.stage(lambda item: Unreadable() if item == 2 else item)
        gc.collect(); gc.disable()
        try:
            stage.map(range(4))
        except vacate.StageError as error:
            print("item 2" in str(error))
        gc.collect()
        print([type(value).__name__ for value in stage.map(range(4), return_exceptions=True)])
    """)
    assert printed == "True\n['int', 'int', 'UnpicklingError', 'int']\n"


def test_a_scripts_cache_is_one_cache_in_the_worker_however_it_gets_there():
    printed = python("""
        import functools, vacate
        @functools.cache
        def model(): print("loading")
        vacate.stage(lambda step: (model(), step())).map([lambda: model()] * 3)
    """)
    assert printed == "loading\n"


@pytest.mark.parametrize("endless", [lambda: itertools.repeat(1), lambda: itertools.cycle([1])])
def test_an_iterator_that_never_ends_fits_any_length(endless):
    assert vacate.stage(operator.add).map([1, 2], endless()) == [2, 3]
    assert vacate.stage(operator.add).map(itertools.count(), iter([1, 2])) == [1, 3]


@pytest.mark.parametrize("in_a_graph", [False, True])
@pytest.mark.parametrize(
    "iterables",
    [
        lambda: ([1, 2, 3], iter(range(5))),
        lambda: (iter(range(5)), [1, 2, 3]),
        lambda: (iter(range(4)), iter(range(3))),
        lambda: ([1, 2, 3, 4], iter(range(3))),
        lambda: ([1, 2, 3], itertools.repeat(1, 5)),
        lambda: ([1, 2, 3, 4], itertools.repeat(1, 3)),
    ],
)
def test_iterators_of_unequal_length_are_refused(iterables, in_a_graph):
    add = vacate.stage(operator.add)
    with pytest.raises(ValueError, match="ended after 3 items, and another that has more"):
        vacate.run(add.map.bind(*iterables())) if in_a_graph else add.map(*iterables())


def test_a_bound_iterator_that_never_ends_fits_any_length():
    assert vacate.run(vacate.stage(operator.add).map.bind([1, 2], itertools.repeat(1))).value == [2, 3]
