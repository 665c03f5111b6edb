"""A map reads a CPU stage's values as they come, and never anything that a GPU stage has not been cleared of."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import vacate
from support import hold, in_background, wait_for
from vacate._core.maps.streams import MOST_AHEAD


def note(what):
    with open("notes", "a") as file:
        print(what, file=file)


def notes(word):
    lines = Path("notes").read_text().splitlines() if Path("notes").exists() else []
    return [int(line.split()[1]) for line in lines if line.startswith(word)]


def await_file(name):
    wait_for(lambda: os.access(name, os.F_OK), name)


def decode(number, waits_at=None):
    if number == waits_at:
        await_file("go")
    if number == 4 and os.access("broken", os.F_OK):
        await_file("embedded 3")
        raise KeyError("late")
    note(f"decoded {number}")
    return np.full(100_000, number)


def decode_all(count, waits_at=None):
    for number in range(count):
        yield decode(number, waits_at)


def embed(array, waits_at=None):
    if (number := int(array[0])) == waits_at:
        await_file("go")
    note(f"embedded {number}")
    os.close(os.open(f"embedded {number}", os.O_CREAT | os.O_WRONLY))
    return -number


def producer(kind, count, waits_at=None, **options):
    if kind == "map":
        return vacate.stage(decode, **{"gpus": 0} | options).map.bind(range(count), kwargs={"waits_at": waits_at})
    return vacate.stage(decode_all, **{"gpus": 0} | options).bind(count, waits_at)


KINDS = pytest.mark.parametrize("kind", ["map", "generator"])


@KINDS
def test_items_flow_before_the_producer_ends_and_results_only_after(gpu, kind):
    events = []
    node = vacate.stage(embed).map.bind(producer(kind, 5, waits_at=3))
    run = in_background(vacate.run, node, on_event=lambda event: events.append((event.stage, event.kind)))
    wait_for(lambda: notes("embedded") == [0, 1, 2])
    assert "published" not in dict(events).values()
    Path("go").touch()
    assert run.result().value == [0, -1, -2, -3, -4]
    assert [stage == "embed" for stage, what in events if what == "published"] == [False, True]


@KINDS
def test_the_gpu_is_taken_only_when_the_first_item_is_ready(gpu, kind):
    events = []
    run = in_background(vacate.run, vacate.stage(embed).map.bind(producer(kind, 1, waits_at=0)), on_event=events.append)
    wait_for(lambda: ("embed", "queued") in [(one.stage, one.kind) for one in events] and len(events) > 2)
    assert vacate.stage(hold, queue_timeout=0)("14GiB")
    Path("go").touch()
    assert run.result().value == [0]


@KINDS
def test_the_producer_runs_a_bounded_distance_ahead(kind):
    count = MOST_AHEAD + 30
    run = in_background(vacate.run, vacate.stage(embed).map.bind(producer(kind, count), kwargs={"waits_at": 0}))
    wait_for(lambda: len(notes("decoded")) > MOST_AHEAD)
    vacate.stage(abs, gpus=0).map(range(200))  # time enough to pass the bound
    assert len(notes("decoded")) <= MOST_AHEAD + 2
    Path("go").touch()
    assert run.result().value == [-number for number in range(count)]


@KINDS
def test_a_producer_with_a_gpu_hands_on_nothing_before_its_verdict(gpu, kind):
    events = []
    node = vacate.stage(embed, gpu_memory="2GiB").map.bind(producer(kind, 3, gpus=1, gpu_memory="2GiB"))
    vacate.run(node, on_event=lambda event: events.append((event.stage == "embed", event.kind)))
    assert events.index((False, "published")) < events.index((True, "queued"))


@pytest.mark.parametrize("keep_going", [False, True])
@KINDS
def test_after_a_late_failure_both_sides_resume_item_by_item(gpu, kind, keep_going):
    node = vacate.stage(embed).map.bind(producer(kind, 5))
    Path("broken").touch()
    with pytest.raises(KeyError, match="late") as caught:
        vacate.run(node, resume=True, keep_going=keep_going)
    assert {one.stage == "embed": one.status for one in caught.value.reports} == {False: "failed", True: "skipped"}
    for name in ("broken", "notes"):
        os.unlink(name)
    assert vacate.run(node, resume=True).value == [0, -1, -2, -3, -4]
    assert (notes("decoded"), notes("embedded")) == ([4] if kind == "map" else [0, 1, 2, 3, 4], [4])
    assert [one.status for one in vacate.run(node, resume=True).reports] == ["reused"] * 2


def test_a_chain_with_two_readers_of_one_gpu_and_one_worker_at_a_time_all_end(gpu):
    count = 2 * MOST_AHEAD + 50
    negated = vacate.stage(int.__neg__, gpus=0).map.bind(vacate.stage(abs, gpus=0).map.bind(range(count)))
    nodes = [vacate.stage(abs).map.bind(negated), vacate.stage(max).map.bind(negated, range(count))]
    for most in (None, 1):
        assert vacate.run(nodes, max_workers=most).value == [list(range(count))] * 2


def test_a_reader_that_fails_does_not_hold_up_the_producer():
    made = vacate.stage(abs, gpus=0).map.bind(range(2 * MOST_AHEAD))
    with pytest.raises(TypeError) as caught:
        vacate.run(vacate.stage(len).map.bind(made))
    assert {one.stage: one.status for one in caught.value.reports} == {"abs": "succeeded", "len": "failed"}


@pytest.mark.parametrize("writer", ["itself", "itself, elsewhere", "a child"])
def test_a_path_is_handed_on_only_once_its_file_is_closed(writer):
    count = MOST_AHEAD + 5

    @vacate.stage(gpus=0)
    def write():
        path = (Path.cwd() if "elsewhere" in writer else vacate.output_dir()) / "rows"
        with path.open("wb") as file:
            child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file) if writer == "a child" else None
            file.close() if child else None
            for number in range(count):
                (child.stdin if child else file).write(b"x")
                yield path, number
        child.communicate() if child else None

    sizes = vacate.run(vacate.stage(lambda pair: pair[0].stat().st_size).map.bind(write.bind())).value
    assert set(sizes) == {count}
