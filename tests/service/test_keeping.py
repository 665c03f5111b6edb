"""What a workspace keeps, and what it must never hold."""

import itertools
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import vacate
from support import cli, note, notes, write


def work(number):
    assert number != 15 or os.path.exists("mended")
    note("ran", number)
    return number


each = vacate.stage(work).map


def run(items):
    return vacate.run(each.bind(items, concurrency=1), resume=True).value


def test_an_unfinished_map_outlives_a_run_of_one_item_until_it_is_old():
    with pytest.raises(AssertionError):
        run(range(20))
    write("mended", "")
    assert run([15]) == [15] and cli("gc").returncode == 0
    assert "would remove" in cli("gc", "--dry-run", "--older-than", "0").stdout
    assert run(range(20)) == list(range(20)) and len(notes("ran")) == 20


def test_an_unfinished_map_goes_once_a_finished_one_has_had_all_its_items():
    with pytest.raises(AssertionError):
        run([1, 15])
    write("mended", "")
    first = set(os.listdir(".vacate/attempts"))
    for spool in Path(".vacate/attempts").glob("*/value.2"):
        spool.unlink()
    assert run([1, 15]) == [1, 15] and cli("gc").returncode == 0 and first.isdisjoint(os.listdir(".vacate/attempts"))


def test_after_a_power_cut_only_the_items_that_were_synced_are_reused():
    with pytest.raises(AssertionError):
        run([1, 2, 3, 15])
    (header,) = Path(".vacate/attempts").glob("*/map.json")
    stored = json.loads(header.read_text())
    assert stored["synced"] == 3
    header.write_text(json.dumps(stored | {"boot": "an earlier one", "synced": 1}))
    assert run([1, 2, 3]) == [1, 2, 3] and notes("ran")[3:] == ["2", "3"]


def test_a_list_that_grows_by_an_item_a_day_leaves_files_in_proportion():
    counts = []
    for days in range(1, 15):
        assert run(range(days)) == list(range(days))
        counts.append(sum(one.is_file() for one in Path(".vacate").rglob("*")))
    assert len({after - before for before, after in itertools.pairwise(counts)}) == 1
    assert cli("gc").returncode == 0 and run(range(14)) == list(range(14)) and len(notes("ran")) == 14
    assert vacate.run(vacate.stage(sum).bind(each.bind(range(14))), resume=True).value == 91


def test_one_iterator_for_two_maps_is_refused():
    items = iter(range(4))
    with pytest.raises(ValueError, match=r"one iterator.*Make it a list"):
        vacate.run([each.bind(items), each.bind(items)])
    assert next(items) == 0


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame])
def test_a_map_over_a_frame_is_refused(kind):
    for start in (each, each.bind, lambda frame: vacate.run(each.bind(vacate.stage(lambda: frame).bind()))):
        with pytest.raises(TypeError, match=r"would go through its columns. Give it one column"):
            start(kind({"a": [1]}))
    assert each(kind({"a": [1]})["a"]) == [1]


def test_numpys_numbers_do_for_every_numeric_option():
    one, seconds = np.int64(1), np.float32(30)
    options = {"gpus": np.uint8(0), "retries": one, "timeout": seconds, "release_timeout": one, "keep_warm": seconds}
    stage = vacate.stage(abs, gpu_memory=np.int64(1 << 30), host_memory=np.float32(1 << 30), **options)
    assert vacate.run(stage.map.bind([-1], concurrency=one), max_workers=one).value == [1]


def holds(secret):
    files = (one for one in Path(".vacate").rglob("*") if one.is_file())
    return [str(one) for one in files if secret.encode() in one.read_bytes()]


def test_credentials_among_the_arguments_never_reach_the_workspace_even_while_their_node_runs():
    options = {"secret": "hunter" + str(2), "padding": np.ones(100_000), "text": "x" * 100_000}
    look = vacate.stage(lambda given, *_: holds(given["secret"]))
    nodes = [look.bind(options), look.bind(options, 1), look.bind(dict(options)), look.map.bind([dict(options)])]
    assert vacate.run(nodes).value == [[], [], [], [[]]] and not holds(options["secret"])
