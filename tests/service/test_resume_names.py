"""Resume follows names to what libraries read in C, compares values, and says what has changed."""

import contextlib
import json
import os
import random
import sqlite3
import subprocess
import sys
from pathlib import Path

import h5py
import pandas as pd
import polars as pl
import pytest

import vacate
from support import cli, in_background, python, write

# Each way of reading has a folder and files of its own, and gives the number that was last put there.
WAYS = """
    import contextlib, importlib, json, os, sqlite3, sys
    import duckdb, h5py, pandas as pd, polars as pl, pyarrow.parquet as pq, vacate
    from pathlib import Path
    def computed(name):
        return name[::-1]
    def listed():
        return pq.read_table([f"listed/{name}" for name in os.listdir("listed")][0])["n"][0].as_py()
    def from_config():
        return duckdb.read_parquet(json.load(open("config.json"))["rows"]).fetchall()[0][0]
    def from_variable():
        return duckdb.read_parquet(os.environ["ROWS"] + "/*").fetchall()[0][0]
    def by_pandas():
        return int(pd.read_parquet(computed("teuqrap.sadnap/sadnap")).n[0])
    def by_polars():
        return pl.read_parquet(computed("teuqrap.sralop"))["n"][0]
    def by_h5py():
        with h5py.File(computed("5h.swor")) as file:
            return int(file["n"][0])
    def in_a_query():
        return duckdb.sql("select n from 'query/*.parquet'").fetchall()[0][0]
    def in_a_computed_query():
        return duckdb.sql(f"select n from read_csv('{computed('yreuq')}.tsv')").fetchall()[0][0]
    def beside_a_seen_one():
        open(f"{computed('setar')}.psv").close()
        return duckdb.read_csv(f"{computed('yad')}.psv").fetchall()[0][0]
    def in_a_folder_with_a_seen_one():
        open(os.path.join("mixed", computed("slebal"))).close()
        return duckdb.read_parquet(os.path.join("mixed", computed("swor"))).fetchall()[0][0]
    def from_unusual_config():
        return duckdb.read_parquet(open("job.pbtxt").read().split()[-1]).fetchall()[0][0]
    def by_tensorflow():
        import tensorflow as tf
        return int(tf.io.read_file(f"tf/{computed('n')}").numpy())
    def lazily(frame):
        return frame.collect()["n"][0]
    def from_upstream(path):
        return duckdb.read_parquet(path).fetchall()[0][0]
    def database(path):
        return sqlite3.connect(path).execute("select max(n) from t").fetchone()[0]
    def by_uri():
        return sqlite3.connect(computed("or=edom?bd.iru:elif"), uri=True).execute("select max(n) from t").fetchone()[0]
    def imported():
        return importlib.import_module(computed("ledom.sledom")).N
    def imported_later():
        return importlib.import_module(computed("etal.sledom")).number()
    def if_it_imports():
        for number in range(9, 0, -1):
            with contextlib.suppress(ImportError):
                return importlib.import_module(f"plugin{number}") and number
    def by_size():
        return os.path.getsize(computed("dezis"))
    def by_presence():
        return max(n for n in range(99) if Path(f"{n}" + computed("galf-")).exists())
    def by_link():
        return int(os.path.realpath(computed("tsetal")).rpartition("-")[2])
    def from_a_copy():
        return int(dict(os.environ)["copied"])
    def by_prefix():
        return max(int(value) for name, value in os.environ.items() if name.startswith("HP"))
    def by_settings():
        import pydantic_settings
        class Settings(pydantic_settings.BaseSettings, env_prefix="app_"):
            number: int
        return Settings().number
    given = {"lazily": [pl.scan_parquet("lazy.parquet")], "database": ["wal.db"]}
    given["from_upstream"] = [vacate.stage(lambda: computed("teuqrap.maertspu"), name="path", gpus=0).bind()]
    nodes = {name: vacate.stage(globals()[name], gpus=0).bind(*given.get(name, ())) for name in sys.argv[1:]}
    ran = vacate.run(nodes, resume=True, max_workers=2)
    print(json.dumps([ran.value, sorted({one.stage for one in ran.reports if one.status != "reused"} - {"path"})]))
"""


def table(path):
    def change(number):
        Path(path).parent.mkdir(exist_ok=True)
        pd.DataFrame({"n": [number]}).to_parquet(path)

    return change


def in_hdf5(number):
    with h5py.File("rows.h5", "w") as file:
        file["n"] = [number]


def relink(number):
    Path("latest").unlink(missing_ok=True)
    Path("latest").symlink_to(f"run-{number}")


@pytest.fixture
def changes(monkeypatch):
    with contextlib.ExitStack() as stack:

        def database(path):
            writer = stack.enter_context(contextlib.closing(sqlite3.connect(path, isolation_level=None)))
            writer.executescript("pragma journal_mode=wal; create table t (n); pragma wal_checkpoint(truncate)")
            return lambda number: writer.execute("insert into t values (?)", [number])

        write("config.json", '{"rows": "configured.parquet"}')
        write("job.pbtxt", "input: unusual.parquet"), write("rates.psv", ""), write("mixed/labels", "")
        write("models/late.py", "def number():\n    from models import helper\n    return helper.N")
        monkeypatch.setenv("ROWS", "variable")
        yield {
            "listed": table("listed/a.parquet"),
            "from_config": table("configured.parquet"),
            "from_variable": table("variable/a.parquet"),
            "by_pandas": table("pandas/pandas.parquet"),
            "by_polars": table("polars.parquet"),
            "by_h5py": in_hdf5,
            "in_a_query": lambda number: table(f"query/{99 - number}.parquet")(number),
            "in_a_computed_query": lambda number: write("query.tsv", f"n\n{number}"),
            "beside_a_seen_one": lambda number: write("day.psv", f"n\n{number}"),
            "in_a_folder_with_a_seen_one": table("mixed/rows"),
            "from_unusual_config": table("unusual.parquet"),
            "by_tensorflow": lambda number: write("tf/n", str(number)),
            "lazily": table("lazy.parquet"),
            "from_upstream": table("upstream.parquet"),
            "database": database("wal.db"),
            "by_uri": database("uri.db"),
            "imported": lambda number: write("models/model.py", f"N = {number}" + " " * number),
            "imported_later": lambda number: write("models/helper.py", f"N = {number}" + " " * number),
            "if_it_imports": lambda number: write(f"plugin{number}.py", ""),
            "by_prefix": lambda number: monkeypatch.setenv(f"HP{number}", str(number)),
            "by_size": lambda number: write("sized", "x" * number),
            "by_presence": lambda number: write(f"{number}-flag", ""),
            "by_link": relink,
            "from_a_copy": lambda number: monkeypatch.setenv("copied", str(number)),
            "by_settings": lambda number: monkeypatch.setenv("APP_NUMBER", str(number)),
        }


def test_for_every_way_of_reading_resume_finds_each_change_and_no_other(changes, monkeypatch):
    chance, expected = random.Random(0), dict.fromkeys(changes, 1)
    names = chance.sample(sorted(changes), len(changes))
    for number, changed in enumerate([names, [], names[0::3], names[1::3], names[2::3]], 1):
        for name in changed:
            changes[name](number)
            expected[name] = number
        write("unrelated.txt", str(number)), monkeypatch.setenv("UNRELATED", str(number))
        done = subprocess.run([sys.executable, write("ways.py", WAYS), *changes], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout) == [expected, sorted(changed)], done.stderr


def status(node):
    return str(vacate.run(node, resume=True).report.status)


@pytest.mark.parametrize(
    "save",
    [
        lambda value: Path("features.json").write_text(str(value)) and "features.json",
        lambda value: Path("features.json").write_text(str(value)),
        lambda value: pl.DataFrame({"a": [value]}).write_parquet("features.json"),
        lambda value: os.system(f"echo {value} > feat''ures.json") or {"path": Path("nosj.serutaef"[::-1])},
    ],
)
def test_a_file_that_a_stage_has_written_elsewhere_is_a_part_of_its_result(save, caplog):
    first, other = (vacate.stage(save).bind(value) for value in (1, 2))
    assert [status(first), status(first), status(other), status(first)] == ["succeeded", "reused", *["succeeded"] * 2]
    assert status(first) == "reused" and "features.json', which it wrote or returned, changed" in caplog.text
    os.remove("features.json")
    assert status(first) == "succeeded" and os.path.exists("features.json")


@pytest.mark.parametrize("read", [lambda: pl.read_csv("rows.csv").height, lambda: len(pd.read_csv("rows.csv"))])
def test_a_file_that_another_program_changes_while_the_stage_runs_is_not_taken_for_its_own(read, gate):
    write("rows.csv", "a\n1")
    node = vacate.stage(lambda: (read(), gate.pass_through())[0]).bind()
    first = in_background(vacate.run, node)
    gate.news()
    write("rows.csv", "a\n1\n2")
    gate.open()
    assert [first.result().value, vacate.run(node, resume=True).value] == [1, 2]


def test_a_stage_that_opens_very_many_files_is_still_watched():
    for number in range(1200):
        write(f"many/{number}", "")
    node = vacate.stage(lambda: sum(len(Path(f"ma{'ny'[:2]}/{n}").read_text()) for n in range(1200))).bind()
    assert [status(node), status(node)] == ["succeeded", "reused"]
    write("many/1199", "x")
    assert vacate.run(node, resume=True).value == 1


def test_two_nodes_that_write_one_file_are_both_reused():
    save = vacate.stage(lambda text: Path("metrics.json").write_text(str(text)))
    node = save.bind(save.bind("first"))
    assert [{str(one.status) for one in vacate.run(node, resume=True).reports} for _ in "12"] == [
        {"succeeded"},
        {"reused"},
    ]


def test_only_the_item_whose_file_is_gone_is_computed_again():
    node = vacate.stage(lambda n: (write(f"out/{n}", "1"), os.urandom(8))).map.bind(range(3), concurrency=1)
    first = vacate.run(node, resume=True).value
    os.remove("out/1")
    assert [a == b for a, b in zip(first, vacate.run(node, resume=True).value, strict=True)] == [True, False, True]


NAMED = """
    import os, numpy as np, vacate, helpers
    from omegaconf import OmegaConf
    RATE, rows, other = 1, [1], 0
    config = OmegaConf.create({"model": {"depth": "${depth}"}, "depth": 1, "sibling": 1})
    def scale(x):
        return x * RATE
    def train(rows, other, model):
        import late
        return scale(1), helpers.clean(), late.LIMIT
    exec(os.environ["CHANGE"])
    events = []
    vacate.run(vacate.stage(train).bind(rows, other, config.model), resume=True, on_event=events.append)
    print(events[0].message)
"""


def test_what_has_changed_is_named(monkeypatch):
    write("helpers.py", "def clean():\n    return 1")
    write("late.py", "LIMIT = 1")
    code, so_far = "not reused: its code, or a helper or constant that it uses, changed", ""
    for change, message in [
        ("", "not reused: no result of it is stored"),
        ("config.sibling = 2", "reusing its stored result"),
        ("rows = [2]", "not reused: its arguments changed (rows)"),
        ("config.depth = 2", "not reused: its arguments changed (model)"),
        ("RATE = 2", f"{code} (RATE)"),
        ("def scale(x): return x + RATE", f"{code} (scale)"),
        ("open('late.py', 'w').write('LIMIT = 22')", f"{code} (late.LIMIT)"),
        ("np.seterr(divide='raise')", "not reused: a library's settings changed (numpy.errors)"),
    ]:
        monkeypatch.setenv("CHANGE", so_far := f"{so_far}\n{change}")
        assert python(NAMED).strip() == message


def test_gc_frees_what_a_new_version_has_replaced():
    for version in (None, "1", "2"):
        python(f"import vacate; vacate.run(vacate.stage(abs, version={version!r}).bind(1), resume=True)")
    assert cli("gc").returncode == 0 and len(os.listdir(".vacate/attempts")) == 1


def one_name():
    for number in range(5):
        yield write("batch.txt", str(number))


def read(path):
    return Path(path).read_text()


@pytest.mark.parametrize(
    "source",
    [
        vacate.stage(one_name, gpus=0).bind(),
        vacate.stage(one_name, retries=1).bind(),
        vacate.stage(lambda n: write("batch.txt", str(n)), gpus=0).map.bind(range(5), concurrency=1),
    ],
)
def test_a_file_that_is_handed_to_a_map_twice_with_other_contents_is_refused(source):
    with pytest.raises(vacate.StageError, match=r"batch\.txt to a map, changed it.*a file of its own"):
        vacate.run(vacate.stage(read).map.bind(source))


def test_a_map_waits_for_a_child_that_is_still_writing_a_yielded_file():
    def produce():
        script = "import sys; f = open('rows.txt', 'w'); print(f.write('a'), f.flush()); input(); f.write('b')"
        child = subprocess.Popen([sys.executable, "-uc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        child.stdout.readline()
        yield "rows.txt"
        child.communicate(b"\n")

    assert vacate.run(vacate.stage(read).map.bind(vacate.stage(produce, gpus=0).bind())).value == ["ab"]


def test_a_file_that_changes_after_a_map_could_read_it_fails_the_run():
    def produce():
        yield write("rows.txt", "half")
        write("rows.txt", "whole")

    with pytest.raises(vacate.StageError, match=r"rows\.txt after it had handed that file to a map"):
        vacate.run(vacate.stage(read).map.bind(vacate.stage(produce, gpus=0).bind()))
