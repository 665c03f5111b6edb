"""A map with batch_size gives one value for each item, and one with lazy=True reads its values on demand."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest

import simgpu
import vacate
from simgpu import GiB
from support import note, notes, python


def invert(numbers):
    note("sizes", len(numbers))
    return [1 / number for number in numbers]


def sizes():
    found = list(map(int, notes("sizes")))
    Path("sizes").unlink(missing_ok=True)
    return found


def test_the_function_gets_a_list_for_each_argument_and_the_values_are_in_order():
    def add(first, second, scale):
        note("sizes", len(first))
        assert type(first) is type(second) is list
        return np.column_stack([first, second]) * scale

    settings = {"kwargs": {"scale": 2}, "batch_size": 4, "concurrency": 2}
    result = vacate.stage(add).map.with_report(iter(range(10)), [1] * 10, **settings)
    assert [row.tolist() for row in result.value] == [[2 * number, 2] for number in range(10)]
    assert sorted(sizes()) == [2, 4, 4] and sum(one.calls for one in result.reports) == 10


def test_a_batch_that_runs_out_is_halved_in_the_same_worker_and_later_ones_start_small(gpu, caplog):
    def embed(numbers):
        note("sizes", len(numbers))
        simgpu.free(simgpu.allocate(len(numbers) * 3 * GiB))
        return numbers

    result = vacate.stage(embed).map.with_report(range(32), batch_size=16)
    assert result.value == list(range(32)) and len(result.reports) == 1
    assert sizes() == [16, 8, *[4] * 8] and "at most 4 rows" in caplog.text


def test_so_is_one_that_the_watchdog_ends(gpu):
    def embed(numbers):
        note("sizes", len(numbers))
        address = simgpu.allocate(len(numbers) * GiB)
        threading.Event().wait(None if len(numbers) > 2 else 0)
        return simgpu.free(address) or numbers

    assert vacate.stage(embed, gpu_memory="3GiB").map(range(16), batch_size=8) == list(range(16))
    assert sizes() == [8, 4, *[2] * 8]


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda rows: rows[1:], "returned 3 values for a batch of 4"),
        (lambda rows: dict.fromkeys(rows), "returned a dict for a batch"),
        (lambda rows: "four", "returned a str for a batch"),
        (lambda rows: None, "returned a NoneType for a batch"),
    ],
)
def test_a_wrong_number_of_results_is_an_error(function, complaint):
    with pytest.raises(vacate.StageError, match=complaint):
        vacate.stage(function).map(range(8), batch_size=4)


def test_only_a_row_that_fails_alone_is_an_error(gpu):
    def work(rows):
        if "crash" in rows:
            os._exit(1)
        simgpu.allocate("1TiB" if "huge" in rows else 1)
        return invert(rows)

    rows = [1, 2, 0, 4, "crash", 5, threading.Lock(), "huge", *[10] * 16]
    values = vacate.stage(work).map(rows, batch_size=8, return_exceptions=True)
    errors = [ZeroDivisionError, vacate.StageCrashedError, vacate.StageError, vacate.MemoryLimitError]
    assert [type(values[at]) for at in (2, 4, 6, 7)] == errors
    assert [one for one in values if type(one) is float] == [1, 0.5, 0.25, 0.2, *[0.1] * 16] and sizes().count(8) == 2
    with pytest.raises(ZeroDivisionError) as caught:
        vacate.stage(invert).map([1, 1, 1, 0], batch_size=2)
    assert "vacate: that was a batch of 2 items, up to item 3." in caught.value.__notes__


def test_resume_goes_row_by_row_whatever_the_batch_size():
    def run(rows, size):
        return vacate.run(vacate.stage(invert).map.bind(rows, batch_size=size, return_exceptions=True), resume=True)

    assert run([1, 2, 4, 5, 8], 2).value == [1, 0.5, 0.25, 0.2, 0.125] and sizes() == [2, 2, 1]
    assert run([1, 2, 4, 5, 8], 3).report.status == "reused"
    assert run([10, 1, 2, 20, 4, 5, 8], 4).value == [0.1, 1, 0.5, 0.05, 0.25, 0.2, 0.125] and sizes() == [2]


def test_the_rows_of_a_batch_are_computed_again_if_its_folder_is_gone():
    def save(numbers):
        note("sizes", len(numbers))
        (path := vacate.output_dir() / "rows").write_text(str(numbers))
        return [path] * len(numbers)

    node = vacate.stage(save, publish_to="out").map.bind(range(4), batch_size=2)
    vacate.run(node, resume=True).value[3].unlink()
    assert [path.read_text() for path in vacate.run(node, resume=True).value] == ["[0, 1]"] * 2 + ["[2, 3]"] * 2
    assert sizes() == [2, 2, 2] and sorted(os.listdir("out")) == ["0", "2"]


def test_large_batches_flow_from_a_cpu_map_into_another():
    first = vacate.stage(lambda rows: rows, gpus=0).map.bind(range(700), batch_size=256)
    assert vacate.run(vacate.stage(lambda rows: rows).map.bind(first, batch_size=300)).value == list(range(700))


def test_lazy_gives_a_sequence_also_to_the_next_node_and_changing_it_recomputes_nothing():
    def run(lazy, describe):
        rows = vacate.stage(lambda number: note("sizes", 1) or [number]).map.bind(range(3), lazy=lazy)
        return vacate.run([rows, vacate.stage(describe).bind(rows)], resume=True)

    assert vacate.stage(abs).map([-1, -2], lazy=True)[1] == 2 and type(run(False, len).value[0]) is list
    again = run(True, len)
    assert [one.status for one in again.reports] == ["reused"] * 2 and sizes() == [1] * 3
    rows, kind = run(True, lambda given: type(given)).value
    assert type(rows) is kind is not list and list(rows) == [[0], [1], [2]] and rows[0] is not rows[0]


def test_results_that_do_not_fit_in_ram_suggest_lazy_and_are_then_read_with_it():
    script = """
        import psutil, resource, support, vacate
        node = lambda **more: vacate.stage(lambda _: support.note("ran") or "x" * 40_000).map.bind(range(5000), **more)
        vacate.run(node(lazy=True), resume=True)
        most = psutil.Process().memory_info().data + 320_000_000
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))
        try:
            vacate.run(node(return_exceptions=True), resume=True)
        except vacate.StageError as error:
            print(error)
        print(sum(map(len, vacate.run(node(lazy=True), resume=True).value)))
    """
    complaint, total = python(script).splitlines()
    assert "does not fit in RAM" in complaint and "lazy=True" in complaint and total == "200000000"
    assert len(notes("ran")) == 5000
