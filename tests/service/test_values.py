"""Large values go from stage to stage through mapped files, and belong to whoever has them."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import vacate
from simgpu import MiB
from support import python, stored_bytes


def make(kind, rows=4 * MiB):
    numbers = np.arange(rows)
    if kind == "numpy":
        return numbers
    return (
        __import__("pyarrow").table({"n": numbers})
        if kind == "arrow"
        else __import__("pandas").DataFrame({"n": numbers})
    )


@pytest.mark.parametrize("kind", ["numpy", "arrow", "pandas"])
def test_a_table_passes_through_stages_stored_once_and_never_enters_the_coordinator(kind):
    made = vacate.stage(make, preload=["pandas", "pyarrow"]).bind(kind)
    same = vacate.stage(lambda table: table, preload=["pandas", "pyarrow"])
    peaks = []
    for workspace in ("first", ".vacate"):  # one of them may catch Python growing its table of interned strings
        tracemalloc.start()
        result = vacate.run(vacate.stage(len, preload=["pandas"]).bind(same.bind(same.bind(made))), workspace)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert result.value == 4 * MiB and min(peaks) < 4 * MiB and 32 * MiB < stored_bytes() < 33 * MiB
    assert "/value.0" not in Path("/proc/self/maps").read_text().partition(os.getcwd())[2]


def step(state):
    """The state changes shape each round; its large part does not change at all."""
    return {**state, f"round {len(state)}": np.ones(len(state) * 1000), "weights": state["weights"]}


def test_a_part_carried_through_ten_bound_rounds_is_stored_once():
    state = vacate.stage(lambda: {"weights": np.ones(256 * MiB, np.uint8)}).bind()
    for _ in range(10):
        state = vacate.stage(step).bind(state)
    value = vacate.run(state).value
    assert len(value) == 11 and value["weights"].all() and stored_bytes() < 260 * MiB


def test_a_part_carried_through_ten_direct_rounds_is_stored_once():
    printed = python("""
        import re, numpy as np, vacate
        def file_behind(array):
            for line in open("/proc/self/maps"):
                low, high = (int(end, 16) for end in line.split()[0].split("-"))
                if low <= array.ctypes.data < high:
                    return line.split()[4]
        step = vacate.stage(lambda state: {**state, len(state): np.ones(len(state))})
        state, kept = {"weights": np.ones(256 << 20, np.uint8)}, []
        for _ in range(10):
            kept.append(state := step(state))
        print(len(state), len({file_behind(one["weights"]) for one in kept} - {"0"}))
    """)
    assert printed.split() == ["11", "1"]


def scribble(rows, at):
    rows[at] += 1
    return rows


def test_a_write_into_an_input_is_seen_by_nobody_else_and_is_kept_if_returned():
    zeros, write = vacate.stage(np.zeros).bind(MiB), vacate.stage(scribble)
    first = write.bind(zeros, 0)
    values = vacate.run([zeros, first, write.bind(first, -1), write.bind(zeros, 5)]).value
    assert [np.flatnonzero(rows).tolist() for rows in values] == [[], [0], [0, MiB - 1], [5]]


def test_the_callers_writes_reach_the_next_stage_and_not_the_stored_result():
    node = vacate.stage(np.zeros).bind(MiB)
    for rows in (vacate.run(node).value, vacate.stage(np.zeros)(MiB)):
        rows[7] = 1
        returned = vacate.stage(scribble)(rows, 8)
        assert (np.flatnonzero(rows).tolist(), np.flatnonzero(returned).tolist()) == ([7], [7, 8])
    assert not vacate.run(node, resume=True).value.any()


def test_views_of_an_unchanged_input_keep_their_own_content():
    rows = vacate.stage(np.arange).bind(MiB)
    tail, odd, turned = vacate.run(vacate.stage(lambda x: (x[1001:], x[1::2], x.reshape(1024, -1).T)).bind(rows)).value
    assert (tail[0], odd[1], turned[0, 1]) == (1001, 3, 1024)
