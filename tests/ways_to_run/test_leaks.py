"""A worker whose memory keeps growing leaves between two items, before it would run out."""

import functools
import os

import pytest

import simgpu
import vacate
from simgpu import GiB, MiB
from support import CONTEXT, note, notes

KEPT = []


@functools.cache
def load(name=None):
    return simgpu.allocate("256MiB")


def leak(number, each=20 * MiB):
    load()
    note("ran", number)
    simgpu.free(simgpu.allocate("50MiB"))
    simgpu.allocate(each)
    return os.getpid()


def leak_ram(number):
    note("ran", number)
    KEPT.append(b"x" * (20 * MiB))
    return os.getpid()


@pytest.mark.parametrize("knobs", [{}, {"pid_offset": 4_000_000}, {"hide_processes": 1}], ids=str)
@pytest.mark.parametrize("budget", ["1.5GiB", None])
def test_a_leak_on_the_gpu_does_not_end_a_map_and_no_item_runs_twice(machine, budget, knobs, caplog):
    gpu = machine(memory="1.75GiB", release_lag_ms=50, **knobs)
    result = vacate.stage(leak, gpu_memory=budget).map.with_report(range(100), return_exceptions=True)
    assert notes("ran") == list(map(str, range(100))) and len(set(result.value)) == len(result.reports) == 3
    assert {one.verdict for one in result.reports} == {"released"} and gpu.used() == 0
    assert result.reports[0].gpu_growth_bytes == 20 * MiB
    assert "stage 'leak' keeps about 20 MiB more GPU memory after each item" in caplog.text


def test_nor_does_one_in_ram_also_in_a_graph():
    result = vacate.run(vacate.stage(leak_ram, host_memory="300MiB").map.bind(range(40)))
    assert notes("ran") == list(map(str, range(40))) and len(set(result.value)) in (3, 4)
    assert result.report.host_growth_bytes == pytest.approx(20 * MiB, rel=0.1)


def test_a_warm_worker_is_replaced_too(gpu):
    warm = vacate.stage(leak, gpu_memory="1GiB", keep_warm=60)
    results = [warm.with_report(number) for number in range(30)]
    assert len({one.value for one in results}) == 2 and len(notes("ran")) == 30
    assert [one.report.verdict for one in results].count("released") == 1


def test_models_that_load_once_are_no_leak_however_full_the_budget(gpu):
    stage = vacate.stage(lambda number: load(number % 3) and os.getpid(), gpu_memory=CONTEXT + 800 * MiB)
    result = stage.map.with_report(range(30))
    assert len(set(result.value)) == 1 and result.report.gpu_growth_bytes is None


def test_auto_does_not_learn_the_leak(gpu):
    stage = vacate.stage(leak, gpu_memory="auto")
    assert stage.map.with_report(range(150)).report.gpu_peak_bytes > 3 * GiB
    again = stage.map.with_report(range(150))
    assert max(one.gpu_budget_bytes for one in again.reports) < 1.5 * GiB and len(notes("ran")) == 300


def test_an_item_that_still_runs_out_says_what_earlier_items_had_left(gpu):
    with pytest.raises(vacate.MemoryLimitError) as caught:
        vacate.stage(leak, gpu_memory="2GiB").map(range(4), [200 * MiB] * 3 + [GiB])
    assert "vacate: earlier items had left 400 MiB of GPU memory in its worker." in caught.value.__notes__
