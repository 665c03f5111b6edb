"""A map is one node of a graph, whose finished items are reused one by one."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import vacate
from support import NASTY, VACATE, cli, hold, in_background, kill, note, notes, published, wait_for, write


@vacate.stage
def list_shards(folder):
    return sorted(Path(folder).iterdir())


@vacate.stage
def read(path, suffix=""):
    note("ran", path.name)
    assert path.read_text() != "bad"
    return path.read_text() + suffix


@vacate.stage
def join(texts):
    return "".join(texts)


@pytest.fixture
def shards():
    return [Path(write(f"shards/{number:02}", str(number % 10))) for number in range(40)]


def resume(node):
    """The result, and what ran for it."""
    Path("ran").unlink(missing_ok=True)
    return vacate.run(node, resume=True), notes("ran")


def test_items_come_from_a_node_and_only_a_changed_shard_runs_again(shards):
    node = join.bind(read.map.bind(list_shards.bind("shards")))
    result, ran = resume(node)
    assert (result.value, len(ran)) == ("0123456789" * 4, 40)
    assert [(one.kind, one.calls) for one in result.reports] == [("call", None), ("map", 40), ("call", None)]
    result, ran = resume(node)
    assert ([one.status for one in result.reports], ran) == (["reused"] * 3, [])
    for number in (1, 2):
        shards[number].write_text("x")
        result, ran = resume(node)
        assert cli("gc").returncode == 0
    assert (result.value[:4], ran, resume(node)[1]) == ("0xx3", ["02"], [])


def test_nodes_can_be_items_and_keyword_arguments(shards):
    def graph(suffix):
        return read.map.bind([vacate.stage(Path).bind("shards/01"), shards[2]], kwargs={"suffix": join.bind([suffix])})

    assert resume(graph("a"))[0].value == ["1a", "2a"]
    assert (resume(graph("a"))[1], resume(graph("b"))[1]) == ([], ["01", "02"])


def test_after_a_failure_only_the_unfinished_items_run(shards):
    shards[25].write_text("bad")
    events = []
    with pytest.raises(AssertionError, match="item 25 of stage 'read'"):
        vacate.run(join.bind(node := read.map.bind(shards)), on_event=events.append)
    assert "(item 25)" in next(event.message for event in events if event.kind == "failed") and published() == []
    assert cli("gc").returncode == 0
    shards[25].write_text("5")
    result, ran = resume(node)
    assert (result.value, ran) == (list("0123456789" * 4), [path.name for path in shards[25:]])


def test_an_item_whose_exception_was_returned_runs_again(shards):
    shards[3].write_text("bad")
    node = read.map.bind(shards, return_exceptions=True)
    assert isinstance(resume(node)[0].value[3], AssertionError) and resume(node)[1] == ["03"]


JOB = """
    import support, vacate
    @vacate.stage(release_timeout={timeout})
    def work(item):
        support.hold("2MiB", support.Gate({folder!r}) if item == 25 else None)
        support.note("ran", item)
        return item
    pipeline = work.map.bind(range(40))
"""


def test_after_a_killed_caller_the_finished_items_are_verified_first_and_then_reused(gpu, gate, program, tmp_path):
    gpu.set(hold_release=1)
    caller = program([*VACATE, "run", write("job.py", JOB.format(timeout=0.2, folder=str(tmp_path)))])
    gate.news()
    wait_for(lambda: next(Path(".vacate").rglob("items")).stat().st_size == 25 * 56)
    kill(caller.pid)
    caller.wait()
    gate.open()
    Path("ran").unlink()
    shutil.rmtree(tmp_path / "runtime")  # so that only the map's own record can know of that memory
    assert (cli("run", "job.py", "--resume").returncode, published()) == (3, [])
    assert cli("gc").returncode == 0
    gpu.set(hold_release=0)
    done = cli("run", "job.py", "--resume")
    assert done.returncode == 0 and "40 of 40 items, 25 reused" in done.stderr
    assert notes("ran")[-15:] == list(map(str, range(25, 40))) and len(notes("ran")) <= 16


def test_a_withheld_map_is_published_on_resume_without_running(gpu):
    node = vacate.stage(lambda size: note("ran") or hold(size), release_timeout=0.1).map.bind(["1GiB", "2GiB"])
    gpu.set(hold_release=1)
    for _ in range(2):
        with pytest.raises(vacate.MemoryNotReleasedError, match="resume=True"):
            vacate.run(node, resume=True)
    gpu.set(hold_release=0)
    result, ran = resume(node)
    assert (len(result.value), ran, result.report.status, result.report.verdict) == (2, [], "reused", "released")


def test_equal_items_keep_values_of_their_own_and_new_code_reuses_none():
    stage = vacate.stage(lambda _: os.urandom(8))
    first = resume(stage.map.bind([0, 0]))[0].value
    longer = resume(stage.map.bind([0, 0, 0]))[0].value
    assert longer[:2] == first and len(set(longer)) == 3
    assert not {*longer} & {*resume(stage.options(version="2").map.bind([0, 0]))[0].value}


def test_an_item_whose_files_or_stored_value_are_damaged_runs_again():
    def save(item):
        note("ran", item)
        (path := vacate.output_dir() / "rows").write_text("whole")
        return path, np.full(10_000, item)

    node = vacate.stage(save).map.bind(range(3))
    first = resume(node)[0].value[1][0]
    first.write_text("edited")
    assert resume(node)[1] == ["1"]
    os.truncate(spool := first.parents[2] / "value.2", spool.stat().st_size - 1)
    result, ran = resume(node)
    assert ran == ["2"] and [(path.read_text(), rows[-1]) for path, rows in result.value] == [
        ("whole", n) for n in range(3)
    ]


def test_an_empty_map_has_a_value_and_a_spent_iterator_is_refused():
    assert vacate.run(join.bind(read.map.bind([]))).value == ""
    node = vacate.stage(abs).map.bind(iter([-1]))
    assert vacate.run(node).value == [1]
    with pytest.raises(ValueError, match="an earlier run has read"):
        vacate.run(node)
    with pytest.raises(TypeError, match="single int"):
        vacate.run(read.map.bind(vacate.stage(abs).bind(1)))
    assert len(list(Path(".vacate/attempts").iterdir())) == 4


def test_a_map_that_has_begun_is_finished_after_another_stage_fails(gate):
    def work(item):
        gate.pass_through()
        return item or os._exit(1)

    events, fails = [], vacate.stage(lambda: gate.news() / 0)
    run = in_background(
        vacate.run, [vacate.stage(work).map.bind([0, 1], return_exceptions=True), fails.bind()], on_event=events.append
    )
    wait_for(lambda: any(event.kind == "failed" for event in events))
    gate.open()
    assert isinstance(run.exception(), ZeroDivisionError) and len(published()) == 1


def test_many_items_make_few_events_and_files_and_a_small_page(gpu):
    events = []
    stage = vacate.stage(lambda item: item if item % 500 else os._exit(1), name=NASTY)
    vacate.run(stage.map.bind(range(1, 15_001), return_exceptions=True), on_event=events.append)
    progress = [event for event in events if event.kind == "progress"]
    assert [event.done for event in progress] == sorted({event.done for event in progress}) and len(progress) < 500
    assert (progress[-1].done, progress[-1].total) == (15_000, 15_000)
    assert any(re.search(r"a second, .* left", event.message) for event in progress)
    assert len([*Path(".vacate").rglob("*")]) < 25
    assert cli("report").returncode == 0
    page = Path("vacate-report.html").read_text()
    assert "1 stage: 1 succeeded" in page and "15,000 items" in page and "10 of its workers are not listed" in page
    assert page.count("<tr>") == 22 and "<img src=x" not in page


def test_an_item_that_has_since_succeeded_is_not_resumed_as_its_old_exception():
    def flaky(item):
        return 1 / (not os.path.exists("flaky") or item != 2) * item

    def run(items, **settings):
        return vacate.run(vacate.stage(flaky).map.bind(items, **settings), resume=True).value

    Path("flaky").touch()
    assert isinstance(run([1, 2, 3], return_exceptions=True)[1], ZeroDivisionError)
    Path("flaky").unlink()
    assert (run([2]), run([1, 2, 3]), run([1, 2, 3])) == ([2], [1, 2, 3], [1, 2, 3])
