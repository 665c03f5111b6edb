"""A seeded script repeats itself, and no two jobs draw the same numbers. tests/parity has calls in sequence."""

import asyncio
import random
import threading
from pathlib import Path

import numpy as np
import pytest

import vacate
from support import in_background, python, write

SEEDED = """
    import random, sys, numpy as np, vacate, work
    random.seed(0), np.random.seed(0)
    rng, concurrency = np.random.default_rng(0), int(open("concurrency").read())
    draw = vacate.stage(lambda given=rng: f"{random.random()} {np.random.rand()} {given.random()} {work.draw()}")
    warm = draw.options(keep_warm=60)
    print(draw(), draw(), warm(), warm())
    print(*draw.map([rng] * 3, concurrency=concurrency), *draw.map([rng] * 3, concurrency=concurrency))
    for _ in range(2):
        *calls, items = vacate.run([draw.bind(), draw.bind(), draw.map.bind([rng] * 2)], max_workers=concurrency).value
        print(*calls, *items)
    print(draw())
"""


def test_a_seeded_script_repeats_itself_at_any_concurrency_and_no_job_repeats_another():
    write("work.py", "import random\nrandom.seed(1)\nOWN = random.Random(2)\ndef draw():\n    return OWN.random()")
    first, second = (python(SEEDED).split() for count in "13" if write("concurrency", count))
    assert first == second and len(set(first)) == len(first) == 4 * 19


def test_calls_side_by_side_never_repeat_each_other():
    rng = np.random.default_rng(0)
    draw = vacate.stage(lambda: [rng.random(), random.random(), np.random.rand()])

    async def at_once():
        return await asyncio.gather(*(draw.aio() for _ in range(4)))

    numbers = [number for _ in range(2) for some in asyncio.run(at_once()) for number in some]
    assert len({*numbers, *rng.random(20)}) == 44


def test_maps_side_by_side_never_repeat_each_other():
    draw = vacate.stage(lambda _: random.random(), gpus=0)
    both = threading.Barrier(2)
    maps = [in_background(draw.map, (both.wait() for _ in range(1))) for _ in range(2)]
    assert len({*maps[0].result(), *maps[1].result(), *draw.map([0]), random.random()}) == 4


def test_a_retry_draws_what_the_first_try_did():
    def draw(rng):
        numbers = f"{rng.random()} {random.random()}"
        if not Path("first").exists():
            Path("first").write_text(numbers)
            raise SystemExit(1)
        return numbers

    rng, twin = random.Random(0), random.Random(0)
    assert vacate.stage(draw, retries=1)(rng) == Path("first").read_text()
    assert rng.random() == [twin.random(), twin.random()][1]


def test_a_session_goes_on_from_its_own_seed():
    with vacate.stage(lambda: random.seed(0) or (lambda: random.random())).session() as draw:
        assert [draw(), draw()] == [(twin := random.Random(0)).random(), twin.random()]


RESUMED = """
    import os, random, numpy as np, vacate
    rng = np.random.default_rng(0)
    random.seed(0), np.random.seed(0)
    @vacate.stage
    def draw(given, number):
        assert number != int(os.environ["FAIL"])
        return given.random(), random.random() if number == 0 else 0
    try:
        print(vacate.run(NODES, resume=True, max_workers=1).value, rng.random(), random.random(), np.random.rand())
    except AssertionError:
        pass
"""


@pytest.mark.parametrize("nodes", ["[draw.bind(rng, n) for n in range(3)]", "draw.map.bind([rng] * 3, range(3))"])
def test_a_resumed_run_draws_what_a_whole_one_does(nodes, monkeypatch):
    script, printed = RESUMED.replace("NODES", nodes).replace(".value,", ".value[:],"), []
    for folder, failures in (("whole", "9"), ("resumed", "19")):
        Path(folder).mkdir()
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            printed.append([patch.setenv("FAIL", number) or python(script) for number in failures][-1])
    assert printed[0] == printed[1] and str(np.random.default_rng(0).random()) in printed[0]
    assert printed[0].split()[-1] == str(np.random.RandomState(0).rand())  # nothing has drawn from that one
