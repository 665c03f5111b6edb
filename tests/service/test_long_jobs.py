"""Graphs for long jobs: going on after a failure, labels, parts of values, checkpoints, and what gc keeps."""

import os
from pathlib import Path

import numpy as np
import pytest

import vacate
from support import Gate, cli, in_background, note, notes, stored_bytes, write


@vacate.stage
def embed(shard, *_):
    note("ran", shard)
    return 1 // (shard - 1)


def test_keep_going_runs_all_that_does_not_depend_on_the_failure_and_gives_every_report():
    shards = [embed.bind(number) for number in range(5)]
    nodes = [vacate.stage(sum).bind(shards), vacate.stage(abs).bind(shards[4])]
    for resume, status in ((False, "succeeded"), (True, "reused")):
        with pytest.raises(ZeroDivisionError, match=r"raised by stage 'embed\[1\]'") as raised:
            vacate.run(nodes, max_workers=1, keep_going=True, resume=resume)
        found = {one.label or one.stage: one.status for one in raised.value.reports}
        done = ["embed[0]", "embed[2]", "embed[3]", "embed[4]", "abs"]
        assert found == dict.fromkeys(done, status) | {"embed[1]": "failed", "sum": "skipped"}


def test_keep_going_finishes_a_maps_other_items_and_resume_then_runs_only_the_bad_one():
    for _ in range(2):
        with pytest.raises(ZeroDivisionError, match="item 1 of"):
            vacate.run(embed.map.bind(range(4)), keep_going=True, resume=True)
    assert notes("ran") == ["0", "1", "2", "3", "1"]


def test_the_command_keeps_going_and_tells_nodes_apart_everywhere():
    code = "import vacate\nwork = vacate.stage(lambda n: 1 // n, name='w')\n"
    code += "pipeline = {'bad': work.bind(0), 'good': work.bind(1)}"
    done = cli("run", write("job.py", code), "--keep-going", "--max-workers", 1)
    assert done.returncode == 1 and "w[good]: published" in done.stderr and "by stage 'w[bad]'" in done.stderr
    assert cli("report").returncode == 0
    for text in (done.stdout, Path("vacate-report.html").read_text()):
        assert "w[bad]" in text and "w[good]" in text


@pytest.mark.parametrize(
    ("make", "labels"),
    [
        (lambda bind: bind(5), [None]),
        (lambda bind: {"a": bind(5), ("b", 2): bind(5)}, ["a", "b, 2"]),
        (lambda bind: {"x": {"a": bind(5)}, "y": {"a": bind(6)}}, ["5", "6"]),
        (lambda bind: [bind(5, Path("/long" * 20, name)) for name in ("a.csv", "b.csv")], ["a.csv", "b.csv"]),
        (lambda bind: [bind(5, f"db://me:secret@{host}") for host in "ab"], ["a", "b"]),
        (lambda bind: [bind(5, [number]) for number in range(2)], ["#0", "#1"]),
    ],
)
def test_a_node_is_labelled_by_its_key_or_a_short_argument_or_its_order(make, labels):
    events = []
    reports = vacate.run(make(embed.bind), max_workers=1, on_event=events.append).reports
    assert [(one.stage, one.label) for one in reports] == [("embed", one and f"embed[{one}]") for one in labels]
    assert {event.label for event in events} == {one.label for one in reports}


def test_parts_of_a_value_are_nodes_that_run_nothing_and_copy_nothing():
    whole = vacate.stage(lambda: {"big": np.ones(1 << 20), "pair": (3, 4)}).bind()
    same = vacate.stage(lambda value: value)
    result = vacate.run(
        [same.bind(whole["pair"][0]), whole["pair"][-1], same.map.bind(whole["pair"]), same.bind(whole["big"][:2])]
    )
    assert result.value[:3] == [3, 4, [3, 4]] and len(result.reports) == 4 and stored_bytes() < 9 << 20
    assert vacate.run(same.bind(whole["pair"][1]), resume=True).value == 4  # the part is in the key
    for node in (whole["none"], same.bind(whole["none"])):
        with pytest.raises(KeyError, match=r"no such part as .*\['none'\]"):
            vacate.run(node, resume=True)
    with pytest.raises(TypeError, match=r"node\[0\]"):
        _first, _second = whole


def train(crashes, name=""):
    """Gets one step further with each try."""
    note(steps := vacate.checkpoint_dir() / "steps", name)
    note("folders", steps.parent)
    if len(notes(steps)) <= crashes:
        os._exit(1)
    return notes(steps)


@pytest.mark.parametrize("options", [{}, {"keep_warm": 60}])
def test_a_checkpoint_outlives_retries_and_is_removed_after_success(options):
    stage = vacate.stage(train, retries=2, **options)
    assert (
        stage(2, "a") == ["a"] * 3
        and stage(0, "b") == ["b"]
        and stage.map([1, 1], ["c", "d"]) == [["c"] * 2, ["d"] * 2]
    )
    assert not any(map(os.path.exists, notes("folders")))


@pytest.mark.parametrize(
    "bind", [lambda stage, *args: stage.bind(*args), lambda stage, n, name: stage.map.bind([n], [name])]
)
def test_a_checkpoint_outlives_a_run_for_a_resumed_one_with_the_same_key(bind):
    def attempt(name, resume):
        try:
            return np.ravel(vacate.run(bind(vacate.stage(train), 1, name), resume=resume).value).tolist()
        except vacate.StageCrashedError:
            return None

    assert [attempt("a", False), attempt("a", False), attempt("b", True)] == [None] * 3
    assert cli("gc").returncode == 0 and attempt("a", True) == ["a", "a"]
    assert not os.path.exists(notes("folders")[-1]) and "steps" not in "".join(
        map(Path.read_text, Path(".vacate/published").iterdir())
    )
    attempt("c", True)
    assert "checkpoint" in cli("gc", "--older-than", "0s").stdout and not list(Path(".vacate/checkpoints").iterdir())


@vacate.stage
def model(setting, gate=None):
    (path := vacate.output_dir() / "model").write_text(str(setting))
    if os.path.exists(marker := f"wait-{setting}"):
        os.unlink(marker)
        Gate(".", marker).pass_through()
    return path


@pytest.mark.parametrize(
    "bind",
    [
        model.bind,
        lambda rate: model.bind(model.bind(rate)),
        lambda rate: model.map.bind([rate])[0],
        lambda rate: model.bind(lambda: rate),
        lambda rate: model.bind(f"gs://bucket/{rate}"),
    ],
)
def test_gc_keeps_the_latest_result_for_each_set_of_arguments_unless_asked(bind):
    displaced, *paths = (vacate.run(bind(rate)).value for rate in (0.1, 0.1, 0.2, 0.3))
    for age in ([], ["--older-than", "1 Day"]):
        assert cli("gc", *age).returncode == 0 and not displaced.exists() and all(map(Path.exists, paths))
    assert cli("gc", "--older-than", "0").returncode == 0
    assert [path.exists() for path in paths] == [False, False, True]  # the last has just been returned
    assert "30d" in cli("gc", "--older-than", "7").stderr


@pytest.mark.parametrize("second", [lambda: model.bind("b"), lambda: model.map.bind(["b"])])
def test_overlapping_runs_keep_their_files_and_the_next_resume_reuses_everything(second):
    def graph():
        return model.bind([model.bind("a"), second()])

    write("wait-b", "")
    slow = in_background(vacate.run, graph(), max_workers=1)
    Gate(".", "wait-b").news()
    quick = vacate.run(graph(), max_workers=1)
    Gate(".", "wait-b").open()
    paths = [slow.result().value, quick.value]
    assert cli("gc").returncode == 0 and all(map(Path.exists, paths))
    assert {report.status for report in vacate.run(graph(), resume=True).reports} == {"reused"}
