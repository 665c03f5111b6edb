"""What a stage reads besides its arguments counts as its input, and nothing else does."""

import functools
import glob
import json
import os
import posix
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv
import pytest

import vacate
from support import cli, hold, in_background, note, notes, python, wait_for, write

NAME = "in"  # so that no path is spelled out whole
PYTHON = sys.executable


def resumed(node):
    result = vacate.run(node, resume=True)
    return str(result.report.status), result.value


def path():
    return f"{NAME[:0]}da{NAME[:0]}ta/{NAME}.txt"


def in_a_fork():
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(Path(path()).read_text).result()


READERS = {
    "open": lambda: open(path()).read(),  # noqa: SIM115
    "a library": lambda: str(pd.read_csv(path(), header=None)[0][0]),
    "a library in C, by name": lambda: pyarrow.csv.read_csv("data/in.txt").column_names[0],
    "a library in C, by folder": lambda: pyarrow.csv.read_csv(Path("data") / f"{NAME}.txt").column_names[0],
    "another folder": lambda: os.chdir("data") or Path(f"{NAME}.txt").read_text(),
    "a command": lambda: subprocess.check_output(["cat", path()], text=True).strip(),
    "a shell": lambda: subprocess.check_output(f"cat <{path()}|cat", shell=True, text=True).strip(),
    "a child Python": lambda: subprocess.check_output([PYTHON, "reader.py"], text=True).strip(),
    "a fork": in_a_fork,
    "a nested stage": lambda: vacate.stage(lambda: Path(path()).read_text())(),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_file_that_a_stage_reads_is_an_input(reader, caplog):
    write("reader.py", "print(open('data/in.txt').read())")
    node = vacate.stage(READERS[reader]).bind()
    write("data/in.txt", "1\n" if "in C" in reader else "1")
    assert [resumed(node), resumed(node)] == [("succeeded", "1"), ("reused", "1")]
    write("unrelated.txt", "new")
    with tempfile.NamedTemporaryFile(dir=os.environ.get("TMPDIR", "/tmp")):
        assert resumed(node) == ("reused", "1")
    write("data/in.txt", "2\n" if "in C" in reader else "2")
    assert resumed(node) == ("succeeded", "2") and "which it read, changed" in caplog.text


@pytest.mark.parametrize("edited", ["clean.py", "rules.py"])
def test_so_is_a_script_that_it_runs_with_what_that_imports(edited):
    write("clean.py", "from rules import *\nprint(A)"), write("rules.py", "A = 1")
    node = vacate.stage(lambda: int(subprocess.check_output([PYTHON, "clean.py"]))).bind()
    assert [resumed(node), resumed(node)] == [("succeeded", 1), ("reused", 1)]
    write(edited, "print(22)" if edited == "clean.py" else "A = 22")
    assert resumed(node) == ("succeeded", 22)


def in_a_database():
    with sqlite3.connect(f"data/{NAME}.db") as database:
        return database.execute("select count(*) from sqlite_master").fetchone()[0]


def if_it_opens():
    try:
        return len(Path("da" + f"ta/{NAME}.csv").read_text())
    except FileNotFoundError:
        return 0


@pytest.mark.parametrize(
    "count",
    [
        lambda: len([name for name in os.listdir("data") if name.endswith(".csv")]),
        lambda: len(glob.glob("data/*.csv")),
        lambda: len(list(Path("data").rglob("*.csv"))),
        lambda: int(os.path.exists("data/in.csv")),
        if_it_opens,
        in_a_database,
    ],
)
def test_so_is_a_file_that_it_looked_for(count):
    write("data/in.db", "")
    node = vacate.stage(count).bind()
    assert [resumed(node), resumed(node)] == [("succeeded", 0), ("reused", 0)]
    write("data/in.csv", "1")
    sqlite3.connect("data/in.db").execute("create table t (a)").connection.close()
    assert resumed(node) == ("succeeded", 1)


@pytest.mark.parametrize("look", [lambda: os.listdir("inbox"), lambda: glob.glob("inbox/*")])
def test_so_is_a_file_that_arrives_in_a_folder_which_the_stage_has_made(look):
    node = vacate.stage(lambda: os.makedirs("inbox", exist_ok=True) or len(look())).bind()
    assert [resumed(node), resumed(node)] == [("succeeded", 0), ("reused", 0)]
    write("inbox/new", "1")
    assert resumed(node) == ("succeeded", 1)


@pytest.mark.parametrize(
    "read",
    [
        lambda: os.environ.get("FLAVOUR", ""),
        lambda: os.getenv("FLAV" + NAME[:0] + "OUR", ""),
        lambda: subprocess.check_output("printf %s $FLAVOUR", shell=True, text=True, env=dict(os.environ)),
        lambda: subprocess.check_output([PYTHON, "flavour.py"], text=True, env={**os.environ}).strip(),
    ],
)
def test_a_variable_that_its_code_reads_is_an_input_and_only_its_hash_is_stored(read, monkeypatch):
    write("flavour.py", "import os; print(os.getenv('FLAVOUR', ''))")
    node = vacate.stage(lambda: len(read())).bind()
    assert resumed(node) == ("succeeded", 0)
    monkeypatch.setenv("FLAVOUR", "liquorice")
    assert resumed(node) == ("succeeded", 9)
    monkeypatch.setenv("UNRELATED", "new"), monkeypatch.setenv("PATH", os.environ["PATH"] + ":/new")
    assert resumed(node) == ("reused", 9) and not is_stored("liquorice")


def is_stored(text):
    return any(text.encode() in one.read_bytes() for one in Path(".vacate").rglob("*") if one.is_file())


def test_its_own_files_and_a_librarys_cache_recompute_nothing(monkeypatch, tmp_path):
    def busy():
        Path("count").write_text(Path("count").read_text() + "1")
        subprocess.run("echo 1 >> shell.log; echo 1 > made.tmp", shell=True)
        Path("made.tmp").read_text(), os.remove("made.tmp")
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["touch", f"{folder}/x"]), os.listdir(folder), Path(folder, "x").read_text()
        (vacate.output_dir() / "rows").write_text("1"), (vacate.output_dir() / "rows").read_text()
        import importlib.metadata

        return len(pd.read_csv(f"{os.path.expanduser('~')}/.cache/{NAME}.csv")), importlib.metadata.version("pandas")

    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    own = [write(name, "a\n1") for name in ("count", "shell.log", tmp_path / "home/.cache/in.csv")]
    assert resumed(node := vacate.stage(busy).bind())[0] == "succeeded"
    for name in (*own, "new.txt"):
        write(name, "a\n1\n2")
    assert resumed(node)[0] == "reused"


@functools.cache
def weight():
    return int(Path(f"{NAME}-weight").read_text())


def score(number):
    note("ran", number)
    return weight() * int(Path(f"data/{number}.txt").read_text())


def test_an_item_is_computed_again_for_its_own_file_and_for_what_its_worker_had_loaded():
    for name in ("in-weight", *(f"data/{number}.txt" for number in range(4))):
        write(name, "1")
    node = vacate.stage(score).map.bind(range(4), concurrency=1)
    assert resumed(node)[1] == [1] * 4
    write("data/2.txt", "5")
    assert resumed(node)[1] == [1, 1, 5, 1] and notes("ran")[4:] == ["2"]
    write("in-weight", "2")
    assert [resumed(node), resumed(node)] == [("succeeded", [2, 2, 10, 2]), ("reused", [2, 2, 10, 2])]


@pytest.mark.parametrize(
    "column",
    [np.array, lambda paths: np.array(paths, "S"), lambda paths: np.array(paths)[0], pd.Series, pd.Categorical],
)
def test_paths_in_a_column_are_watched(column):
    node = vacate.stage(lambda paths: None).bind(column([write("a.txt", "1"), write("b.txt", "1")]))
    assert [resumed(node)[0], resumed(node)[0]] == ["succeeded", "reused"]
    write("a.txt", "2")
    assert resumed(node)[0] == "succeeded"


def test_a_large_column_of_text_is_only_sampled(monkeypatch):
    from vacate._graph import inputs

    asked, plausible = [], inputs._plausible
    monkeypatch.setattr(inputs, "_plausible", lambda texts: asked.append(len(texts)) or plausible(texts))
    texts = np.char.add("sentence ", np.arange(100_000).astype(str))
    vacate.run(vacate.stage(lambda *_: None).bind(texts, pd.Series(texts)))
    assert max(asked) <= 1000


class Pointer:
    """Like a Hugging Face Dataset, it is pickled as the path of a cache, which unpickling opens."""

    def __init__(self, cache):
        self.cache, self.rows = cache, os.stat(cache).st_size

    def __reduce__(self):
        return Pointer, (self.cache,)


def download(_=None):
    note("downloads")
    return Pointer(write(f"{tempfile.mkdtemp(dir='.', prefix='hub')}/rows", "123"))


@pytest.mark.parametrize("use", ["final", "consumer", "items", "kwargs", "map"])
def test_a_stored_value_that_no_longer_loads_is_computed_again(use):
    def graph(version):
        source, rows = vacate.stage(download), vacate.stage(lambda *_, one=None: 3, version=version)
        return {
            "final": lambda: source.bind(),
            "consumer": lambda: [rows.bind(node := source.bind()), rows.options(version="").bind(node)],
            "items": lambda: rows.map.bind([source.bind()]),
            "kwargs": lambda: rows.map.bind([0], kwargs={"one": source.bind()}),
            "map": lambda: rows.bind(source.map.bind([0])),
        }[use]()

    vacate.run(graph("1"))
    shutil.rmtree(*glob.glob("hub*"))
    events = []
    assert {one.status for one in vacate.run(graph("2"), resume=True, on_event=events.append).reports} == {"succeeded"}
    assert {one.status for one in vacate.run(graph("2"), resume=True).reports} == {"reused"}
    assert len(notes("downloads")) == 2 and "failed" not in [event.kind for event in events]


def test_the_command_then_reports_that_node_once():
    write("pipeline.py", "import vacate, test_resume_reads\npipeline = vacate.stage(test_resume_reads.download).bind()")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([os.path.dirname(__file__), os.environ["PYTHONPATH"]])}
    assert cli("run", "pipeline.py", env=env).returncode == 0
    shutil.rmtree(*glob.glob("hub*"))
    reports = json.loads(cli("run", "pipeline.py", "--resume", "--json", env=env).stdout)["reports"]
    assert [one["status"] for one in reports] == ["succeeded"]


PIPELINE = """
    import json, os, posix, sys, vacate, helpers
    from pathlib import Path
    def ran(name):
        if posix.stat("BROKEN".lower()).st_size == len(name):  # which vacate cannot see
            raise ValueError(name)
        with open("ran", "a") as file:
            print(name, file=file)
    @vacate.stage
    def load():
        return ran("l") or Path("base.txt").read_text() + os.environ["FLAVOUR"]
    @vacate.stage
    def shard(number):
        return ran("s" * (number + 3)) or Path(f"shards/{number}").read_text()
    @vacate.stage
    def join(base, shards):
        return ran("jo") or helpers.join(base, shards)
    try:
        node = join.bind(load.bind(), shard.map.bind(range(3), concurrency=1))
        print(vacate.run(node, resume=True, keep_going=True).value)
    except ValueError:
        print("failed")
"""


@pytest.mark.parametrize("seed", range(2))
def test_whatever_changes_between_runs_resume_gives_a_fresh_result_and_computes_only_with_cause(seed, monkeypatch):
    chance, owed = random.Random(seed), {"l", "sss", "ssss", "sssss", "jo"}
    users = {"base.txt": "l", "FLAVOUR": "l", "glue": "jo", **{f"shards/{n}": "s" * (n + 3) for n in range(3)}}
    now = {}

    def change(name, value):
        now[name] = value
        if name.isupper():
            monkeypatch.setenv(name, value)
        elif name in ("glue", "comment"):
            write("helpers.py", f"# {now.get('comment')}\ndef join(a, b):\n    return {now['glue']!r}.join([a, *b])")
        else:
            write(name, value)

    for name in users:
        change(name, "0")
    for turn in range(1, 13):
        broken = chance.choice(["", "", "", *owed])
        write("broken", broken), write("ran", "")
        printed, ran = python(PIPELINE).strip(), Path("ran").read_text().split()
        can_run = owed - {broken} - ({"jo"} if broken in owed else set())
        assert sorted(ran) == sorted(can_run)
        if not (owed := owed - can_run):
            assert printed == now["glue"].join(
                [now["base.txt"] + now["FLAVOUR"], *(now[f"shards/{n}"] for n in range(3))]
            )
        for name in chance.sample([*users, "comment", "UNRELATED", "unrelated.txt"], chance.randint(0, 2)):
            change(name, "x" * turn)
            owed |= {users[name], "jo"} if name in users else set()
        if chance.random() < 0.4:
            assert cli("gc").returncode == 0


@pytest.mark.parametrize(("later", "expected"), [(None, "a"), ("b", "b")])
def test_a_checkpoint_depends_on_what_was_read_before_it(later, expected):
    def train():
        if not (saved := vacate.checkpoint_dir() / "saved").exists():
            note("ran")
            saved.write_text(Path(path()).read_text())
        assert "mended" in posix.listdir("/proc/self/cwd")  # which is no input
        return saved.read_text()

    write("data/in.txt", "a")
    with pytest.raises(AssertionError):
        resumed(node := vacate.stage(train).bind())
    os.mkdir("mended"), later and write("data/in.txt", later)
    assert resumed(node)[1] == expected and len(notes("ran")) == 1 + bool(later)
    write("data/in.txt", "c")
    assert resumed(node)[1] == "c" and not os.listdir(".vacate/checkpoints")


def test_the_book_that_a_nested_stages_monitor_reads_is_no_input(gpu, gate, tmp_path):
    node = vacate.stage(lambda: vacate.stage(hold)("1GiB", gate)).bind()
    first = in_background(vacate.run, node)
    gate.news()
    heads = "runtime/books/*/*.head"
    wait_for(lambda: any(int(head.name[:12]) > 10 for head in tmp_path.glob(heads)), "both monitors to write")
    gate.open()
    assert first.result() and vacate.run(node, resume=True).report.status == "reused"
