"""Resume reuses what is unchanged, recomputes when in doubt, and never serves half an output."""

import hashlib
import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import vacate
from support import ROOT, VACATE, cli, hold, in_background, published, python, stored_bytes, wait_for, write

JOB = """
    import glob, vacate
    import helpers
    FACTOR = 2
    UNUSED = 1

    def scale(x):
        return x * FACTOR * helpers.offset()

    def preprocessing_fn(x):
        return scale(x) if x not in {"a", "b", "c"} else 0

    @vacate.stage(timeout=100, version="1", env={"MODE": "a"})
    def transform(function, pattern, folder):
        return sum(function(int(open(path).read())) for path in glob.glob(pattern))

    @vacate.stage
    def train(x):
        return x + 1

    pipeline = train.bind(transform.bind(preprocessing_fn, "data/*.txt", "extra"))
"""
HELPERS = "BASE = 1\ndef offset():\n    return BASE\ndef other():\n    return 5\n"


def resume(file="job.py"):
    done = cli("run", file, "--resume", "--json")
    return [report["status"] for report in json.loads(done.stdout)["reports"]], done.stderr


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


@pytest.fixture
def job():
    for path, text in {"job.py": JOB, "helpers.py": HELPERS, "data/1.txt": "1", "extra/deep/x": "x"}.items():
        write(path, text)
    assert resume()[0] == ["succeeded", "succeeded"]


def test_fixing_the_trainer_in_the_same_file_does_not_run_transform_again(job):
    edit("job.py", "x + 1", "x / 0")
    assert resume()[0] == ["reused", "failed"]
    edit("job.py", "x / 0", "x + 2")
    statuses, said = resume()
    assert statuses == ["reused", "succeeded"] and "transform: queued: reusing" in said


def test_changes_that_cannot_alter_a_result_recompute_nothing(job):
    edit("job.py", "UNUSED = 1", "UNUSED = 2\n\n# a comment that moves every line")
    edit("job.py", "timeout=100", "timeout=200, gpu_memory='2GiB'")
    edit("helpers.py", "return 5", "return 66")
    assert resume()[0] == ["reused", "reused"]


def test_each_change_that_matters_recomputes_the_stage_and_its_dependants_and_says_why(job):
    changes = [
        (lambda: edit("job.py", "else 0", "else 1"), "its code"),
        (lambda: edit("job.py", "x * FACTOR", "x * x * FACTOR"), "its code"),
        (lambda: edit("job.py", "FACTOR = 2", "FACTOR = 3"), "its code"),
        (lambda: edit("helpers.py", "BASE = 1", "BASE = 10"), "its code"),
        (lambda: write("data/1.txt", "2"), "its input files"),
        (lambda: write("data/2.txt", "2"), "its input files"),
        (lambda: write("extra/deep/x", "y"), "its input files"),
        (lambda: edit("job.py", "*.txt", "?.txt"), "its arguments"),
        (lambda: edit("job.py", 'version="1"', 'version="2"'), "its version"),
        (lambda: edit("job.py", '"MODE": "a"', '"MODE": "b"'), "its env"),
    ]
    for change, reason in changes:
        change()
        statuses, said = resume()
        assert statuses == ["succeeded", "succeeded"], reason
        assert f"transform: queued: not reused: {reason}" in said and "a stage that it depends on ran again" in said


def produce(size=1 << 17):
    (path := vacate.output_dir() / "file").write_text("whole")
    return np.arange(size), path


def statuses_of(node, **options):
    return [report.status for report in vacate.run(node, resume=True, **options).reports]


def test_without_resume_everything_runs_and_a_remote_input_is_never_trusted(caplog):
    node, remote = vacate.stage(produce).bind(), vacate.stage(len).bind("gs://bucket/rows.csv")
    assert [vacate.run(node).report.status for _ in range(2)] == ["succeeded"] * 2
    assert statuses_of(remote) == statuses_of(remote) == ["succeeded"] and "remote files" in caplog.text


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 3)], ids=["missing", "truncated"])
@pytest.mark.parametrize("victim", ["attempts/*/value", "attempts/*/value.0", "attempts/*/files/file", "published/*"])
def test_a_damaged_output_is_recomputed_and_never_served(victim, damage):
    node = vacate.stage(produce).bind()
    vacate.run(node)
    damage(next(Path(".vacate").glob(victim)))
    result = vacate.run(node, resume=True)
    assert (result.report.status, result.value[0][-1], result.value[1].read_text()) == ("succeeded", 2**17 - 1, "whole")


@pytest.mark.parametrize("file", ["workspace.json", "published/*"])
def test_an_unknown_format_is_refused_clearly(file):
    vacate.run(node := vacate.stage(produce).bind())
    edit(next(Path(".vacate").glob(file)), '{"format": ', '{"format": 9')
    with pytest.raises(vacate.VacateError, match=r"has format 9[13].*Upgrade vacate"):
        vacate.run(node, resume=True)


def test_withheld_outputs_are_verified_again_and_published_without_recomputing(gpu):
    gpu.set(hold_release=1)
    first = vacate.stage(hold, release_timeout=0.1).bind("1GiB")
    node = vacate.stage(abs).bind(first)
    for _ in range(2):
        with pytest.raises(vacate.MemoryNotReleasedError):
            vacate.run(node, resume=True)
        assert published() == []
    gpu.set(hold_release=0)
    reports = vacate.run(node, resume=True).reports
    assert (reports[0].status, reports[0].verdict, len(gpu.events("context"))) == ("reused", "released", 1)


CHAIN = """
    import numpy as np, vacate

    @vacate.stage
    def step(rows):
        (vacate.output_dir() / "note").write_text("x")
        return rows + 1

    node = np.zeros(1 << 18)
    for _ in range(12):
        node = step.bind(node)
    pipeline = vacate.stage(lambda rows: set(rows.tolist())).bind(node)
"""


def test_a_coordinator_killed_at_any_point_resumes_to_the_right_result(gpu, program):
    chance, command = random.Random(4), [*VACATE, "run", write("chain.py", CHAIN), "--resume"]
    for _ in range(6):
        running = program(command)
        next(line for line in running.stderr if "not reused" in line)
        for _ in range(chance.randint(0, 6)):  # each line of progress is a step of the lifecycle
            running.stderr.readline()
        running.kill()
        running.wait()
    assert 0 < len(published()) < 13
    assert "Result: {12.0}" in cli(*command[3:]).stdout


def test_two_coordinators_and_gc_share_a_workspace(program):
    both = [program([*VACATE, "run", write("chain.py", CHAIN), "--resume"]) for _ in range(2)]
    wait_for(published)
    while any(one.poll() is None for one in both):
        assert cli("gc").returncode == 0
    assert all("Result: {12.0}" in one.stdout.read() for one in both)
    assert "Result: {12.0}" in cli("run", "chain.py", "--resume").stdout


def test_a_full_disk_fails_clearly_and_a_resumed_run_finishes():
    write("chain.py", CHAIN)
    os.mkdir("small")
    script = f"""
        mount -t tmpfs -o size=9m none small || exit 77
        {" ".join(VACATE)} run chain.py --workspace small/w; echo "exit $?"
        mount -o remount,size=90m small
        {" ".join(VACATE)} run chain.py --workspace small/w --resume
    """
    done = subprocess.run(["unshare", "-rm", "sh", "-c", script], capture_output=True, text=True)
    if not done.stdout:
        pytest.skip("this machine has no private mount namespaces for a small disk")
    assert "exit 1" in done.stdout and "No space left" in done.stderr
    assert "reused" in done.stdout and "Result: {12.0}" in done.stdout


def test_gc_frees_old_attempts_and_keeps_running_ones_and_what_is_referred_to(gate):
    make, point = vacate.stage(produce), vacate.stage(lambda made: made[1], name="point")
    kept_path = vacate.run(point.bind(make.bind())).value
    old_path = vacate.run(make.bind(1 << 20)).value[1]
    latest = make.bind(1 << 20)
    vacate.run(latest)
    running = in_background(vacate.run, vacate.stage(lambda: [produce(), gate.pass_through()][0]).bind())
    gate.news()
    before = stored_bytes()

    assert "Would free 8 MiB in 1 attempt" in cli("gc", "--dry-run").stdout and stored_bytes() == before
    assert "Freed 8 MiB" in cli("gc").stdout

    gate.open()
    assert (old_path.exists(), kept_path.exists(), running.result().value[1].exists()) == (False, True, True)
    assert statuses_of(latest) == ["reused"]


def test_gc_refuses_a_folder_that_is_no_workspace():
    write("mine/attempts/precious/file", "x")
    assert cli("gc", "--workspace", "mine").returncode == 2
    with pytest.raises(vacate.VacateError, match="is no workspace"):
        vacate.run(vacate.stage(abs).bind(1), workspace="mine")


@pytest.mark.parametrize(
    "form", ["file://{}", "FILE://localhost{}", "file:{}", "zip://a.csv::file://{}", "simplecache::{}", "escaped"]
)
@pytest.mark.parametrize("company", [0, 200])
def test_a_file_that_is_named_by_a_url_is_an_input(form, company):
    path = Path(write("my data/rows.csv", "1")).absolute()
    node = vacate.stage(len).bind([path.as_uri() if form == "escaped" else form.format(path), *["why?"] * company])
    assert [statuses_of(node) for _ in range(2)] == [["succeeded"], ["reused"]]
    path.write_text("22")
    assert statuses_of(node) == ["succeeded"]


@pytest.mark.parametrize("text", ["data/1.txt", "d?ta/*.txt", "[d]ata", "./data", "*/1.txt", "{}/data/1.txt"])
def test_among_many_texts_only_those_that_may_be_files_cost_a_look_at_the_disk(text, monkeypatch):
    write("data/1.txt", "1")
    looks, lexists = [], os.path.lexists
    monkeypatch.setattr(os.path, "lexists", lambda path: looks.append(path) or lexists(path))
    rows = [{"text": f"data number {number}?", "link": f"https://example.invalid/{number}?q"} for number in range(5000)]
    node = vacate.stage(len).bind([*rows, {"text": text.format(os.getcwd())}])
    assert [statuses_of(node) for _ in range(2)] == [["succeeded"], ["reused"]] and len(looks) < 100
    write("data/1.txt", "22")
    assert statuses_of(node) == ["succeeded"]


USES_TRANSFORM = """
    import json, vacate, vacate.tft
    from vacate._graph.graph import Graph
    from vacate._graph.keys import Keys

    def by_attribute():
        return vacate.tft.transform

    def by_import():
        from vacate.tft import transform

    def own():
        return vacate.output_dir()

    nodes = [vacate.stage(function).bind() for function in (by_attribute, by_import, own)]
    graph = Graph([vacate.tft.transform.bind(abs, "x"), *nodes])
    print(json.dumps([Keys(graph, __import__("pathlib").Path(), {}).of(step, []).id for step in graph.steps.values()]))
"""


def test_a_release_that_changes_transforms_results_recomputes_its_users_and_nothing_else():
    shutil.copytree(ROOT / "service", "next")
    Path("next/vacate/tft/RESULTS_REVISION").write_text("next")
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([os.path.abspath("next"), os.environ["PYTHONPATH"]])}
    now, later = json.loads(python(USES_TRANSFORM)), json.loads(python(USES_TRANSFORM, env=env))
    assert [one == other for one, other in zip(now, later, strict=True)] == [False, False, False, True]


def test_a_change_to_transform_comes_with_a_decision_on_its_revision():
    folder = ROOT / "service/vacate/tft"
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))).hexdigest()[:12]
    assert ((folder / "RESULTS_REVISION").read_text().strip(), digest) == ("3", "ca1b849e772c"), (
        "If any input can now give another result, raise RESULTS_REVISION. Either way, record the new pair here."
    )
