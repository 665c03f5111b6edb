"""Generators and async functions run to their end in the worker, and a coroutine can await any stage."""

import asyncio
import os
from collections.abc import Sequence

import numpy as np
import psutil
import pytest

import vacate
from support import Gate, hold, in_background, leases, note, notes, stored_bytes


def batches(count, gate=None):
    hold("1GiB")
    for number in range(count):
        yield np.full(1 << 20, number)
    if gate:
        gate.pass_through()


def test_what_is_yielded_is_spooled_and_then_read_lazily_and_again(gpu, gate, tmp_path):
    gpu.set(release_lag_ms=100)
    call = in_background(vacate.stage(batches, host_memory="100MiB"), 30, gate)
    gate.news()
    assert stored_bytes(tmp_path / "tmp") >= 240 << 20 and not call.done()
    before = psutil.Process().memory_info().rss
    gate.open()
    values = call.result()
    assert isinstance(values, Sequence) and (len(values), gpu.holdings()) == (30, [])
    values[0][0] = 99
    assert [[one.max() for one in values] for _ in range(2)] == [list(range(30))] * 2
    assert psutil.Process().memory_info().rss - before < 80 << 20
    assert (values[-1][0], len(values[5:8])) == (29, 3)
    assert vacate.stage(lambda rows: sum(one[0] for one in rows))(values) == 435


def test_the_next_stage_and_a_map_get_the_sequence_also_on_resume(gpu):
    source = vacate.stage(batches).bind(4)
    nodes = [vacate.stage(len).bind(source), vacate.stage(np.max).map.bind(source), source]
    for status in ("succeeded", "reused"):
        result = vacate.run(nodes, resume=True)
        assert (result.value[:2], result.value[2][3][0]) == ([4, [0, 1, 2, 3]], 3)
        assert {report.status for report in result.reports} == {status}


def test_a_generator_that_fails_gives_nothing_and_a_retry_starts_from_nothing():
    def flaky(end):
        note("tries")
        yield from "ab"
        if len(notes("tries")) % 2:
            end()

    assert vacate.stage(flaky, retries=1)(lambda: os._exit(1)) == ["a", "b"]
    with pytest.raises(ZeroDivisionError):
        vacate.stage(flaky)(lambda: 1 / 0)
    with pytest.raises(vacate.StageError, match="yielded value 1"):
        vacate.stage(lambda: (yield from (0, (n for n in "a"))))()


def test_a_generator_is_withheld_like_any_stage(gpu):
    gpu.set(hold_release=1)
    with pytest.raises(vacate.MemoryNotReleasedError):
        vacate.stage(batches, release_timeout=0)(1)


def test_async_functions_and_generators_run_to_their_end():
    async def numbers():
        for number in range(3):
            yield await asyncio.sleep(0, number)

    async def total():
        return sum([number async for number in numbers()])

    assert (vacate.stage(numbers)(), vacate.stage(total)(), asyncio.run(vacate.stage(total).aio())) == ([0, 1, 2], 3, 3)


async def until(condition):
    async with asyncio.timeout(90):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.mark.parametrize("keep_warm", [None, 60])
def test_the_loop_stays_free_and_cancelling_waits_for_the_verdict(gpu, gate, tmp_path, keep_warm):
    async def main():
        running = asyncio.create_task(vacate.stage(hold, keep_warm=keep_warm).aio("1GiB", gate))
        await until(lambda: gate.arrived)
        queued = asyncio.create_task(vacate.stage(hold, name="late").aio("1GiB", late))
        await until(lambda: ("late", "waiting") in leases())
        queued.cancel()
        await asyncio.wait([queued])
        assert queued.cancelled() and len(leases()) == 1
        for _ in range(2):
            running.cancel()
            await until(lambda: leases() == [("hold", "verifying")])
            await asyncio.wait([running], timeout=0.2)
        assert not running.done()
        gpu.set(hold_release=0)
        await asyncio.wait([running])
        assert running.cancelled() and (gpu.holdings(), leases()) == ([], [])

    late = Gate(tmp_path, "late")
    gpu.set(hold_release=1)
    asyncio.run(main())
    assert not late.arrived and not list(tmp_path.glob("tmp/vacate*"))


def test_more_calls_can_wait_than_the_loop_has_threads_and_errors_arrive(gpu):
    async def main():
        stage = vacate.stage(lambda item: 1 / item)
        return await asyncio.gather(*map(stage.aio, range(12)), return_exceptions=True)

    first, *rest = asyncio.run(main())
    assert isinstance(first, ZeroDivisionError) and rest == [1 / item for item in range(1, 12)]
