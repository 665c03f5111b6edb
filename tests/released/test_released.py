"""What each release stored still opens. Its fixture is in a folder named after its commit."""

import dataclasses
import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import pytest

import jobs
import vacate
import vacate.tft
from simgpu import GiB
from support import CONTEXT, ROOT, cli, hold, write
from vacate._core.verification import Verification
from vacate._store import items
from vacate._store.workspace import Workspace
from vacate_monitors import drivers, traces
from vacate_stages.probe import ContextSizes

HERE = Path(__file__).parent
LATEST = HERE / "8cc4a16"  # the first fixture with logs, checkpoints, a transform and a trace
BOOT = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
with_maps = pytest.mark.parametrize("stored", ["50daa2e", "8cc4a16"], indirect=True)
only_the_latest = pytest.mark.parametrize("stored", [LATEST.name], indirect=True)


def as_if_written_here(text):
    return text.replace("/tmp/vacate-released", os.getcwd()).replace("BOOT", BOOT)


@pytest.fixture(params=["f3a195d", "50daa2e", "8cc4a16"])
def stored(request):
    return HERE / request.param


@pytest.fixture
def workspace(stored):
    shutil.copy(HERE / "job.py", ".")
    return copied(stored / "workspace")


def copied(stored_workspace):
    """The flags for a copy of it, with the paths and file times that it would have had here."""
    root = Path(shutil.copytree(stored_workspace, stored_workspace.name))
    for path in root.rglob("*.json*"):
        path.write_text(as_if_written_here(path.read_text()))
    for path in [*root.glob("published/*"), *root.glob("withheld/*")]:
        manifest = json.loads(path.read_text())
        for name, (_, modified) in manifest["files"].items():
            os.utime(root / "attempts" / manifest["attempt"] / name, ns=(modified, modified))
    return ["--workspace", root]


@pytest.fixture
def old_release(stored, tmp_path):
    """The environment in which `import vacate` gives that release's own code."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", stored.name], capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no git history")
    (old := tmp_path / "old").mkdir()
    subprocess.run(["tar", "-x", "-C", old], input=archive.stdout, check=True)
    roots = [str(old / name) for name in ("service", "stages", "monitors")]
    return lambda: {**os.environ, "PYTHONPATH": os.pathsep.join([*roots, os.environ["PYTHONPATH"]])}


@pytest.mark.parametrize("knobs", [{}, {"hide_processes": 1}], ids=str)
def test_a_workspace_resumes_and_its_withheld_attempt_is_verified_from_what_it_stored(gpu, stored, old_release, knobs):
    """The release writes it here, since resume keys cover this Python's bytecode and its installed packages."""
    workspace = ["--workspace", "workspace"]

    def resume():
        done = cli("run", "job.py", "--resume", "--json", *workspace)
        return [(report["status"], report["verdict"]) for report in json.loads(done.stdout)["reports"]]

    gpu.set(hold_release=1, **knobs)
    shutil.copy(HERE / "job.py", ".")
    assert cli("run", "job.py", *workspace, env=old_release()).returncode == 3
    assert json.loads(next(Path("workspace/withheld").iterdir()).read_text())["format"] == 1 + (stored == LATEST)
    assert resume() in (
        [("reused", "no_gpu"), ("withheld", one)] for one in ("held", "unverified" if knobs else "held")
    )
    gpu.set(hold_release=0)
    assert resume() == [("reused", "no_gpu"), ("reused", "released")]
    assert "(2128, {'text': 'a'}, ['run', 'reserve'])" in cli("run", "job.py", "--resume", *workspace).stdout

    with open("job.py", "a") as file:  # a new stage reads the stored value, with the code that is in it
        print("pipeline = embed.options(version='2').bind(prepare.bind(rows, TABLE))", file=file)
    table = '{"words": ["a", "b*", "é"] * 200, "flags": {1, 2}, "raw": b"x"}'
    Path("job.py").write_text(Path("job.py").read_text().replace("TABLE", table))
    assert resume() == [("reused", "no_gpu"), ("succeeded", "released")]


def test_a_run_record_makes_a_report_and_gc_keeps_its_attempts(workspace):
    assert cli("report", *workspace).returncode == 0
    page = Path("vacate-report.html").read_text()
    assert "2 stages: 1 succeeded, 1 withheld" in page and "Damaged" not in page
    assert "in 0 attempts" in cli("gc", *workspace).stdout


def test_pickled_reports_results_and_stages_open_whole(gpu, stored):
    report = pickle.loads((stored / "report.pickle").read_bytes())
    result, stage, transform, transformed = pickle.loads((stored / "objects.pickle").read_bytes())
    assert (result.value, result.report) == (5, report) and "stray" in result._repr_html_()
    assert report.verdict is vacate.Verdict.RELEASED and report.seconds.run > 0
    assert report.to_dict()["killed_processes"][0]["name"] == "sleep"
    assert stage(-3) == stage.options(retries=1)(-3) == 3
    assert transform.__wrapped__ is vacate.tft.transform.__wrapped__ and transformed.rows == {"train": 0}


def test_a_memory_baseline_is_still_enforced(gpu, pytester, stored):
    shutil.copy(stored / "vacate-baseline.json", pytester.path)
    for size, outcome in (("1GiB", "passed"), ("2GiB", "failed")):
        code = f"import support\ndef test_hold(vacate_memory):\n    vacate_memory(support.hold, {size!r})\n"
        pytester.makepyfile(test_memory=code)
        pytester.runpytest_subprocess("-p", "no:cacheprovider", "--assert=plain").assert_outcomes(**{outcome: 1})
        shutil.rmtree("__pycache__", ignore_errors=True)


def test_every_stored_manifest_opens_with_its_verdict_and_what_is_owed(workspace):
    manifests = {path.parent.name: one for path, one in Workspace(workspace[1]).manifests()}
    assert (manifests["published"].judgement.verdict, manifests["withheld"].judgement.held) == ("no_gpu", GiB + CONTEXT)
    assert [one.size for one in manifests["withheld"].baselines[0].book.out] == [GiB + CONTEXT]
    assert len({one.subject for one in manifests.values()} - {""}) == 2


@with_maps
def test_the_stored_notes_on_a_maps_workers_open(stored):
    (attempt,) = (stored / "map-workspace/attempts").iterdir()
    (note,) = items.workers_in(attempt).values()
    assert note.judgement.verdict == "held" and [one.size for one in note.baselines[0].book.out] == [
        note.judgement.held
    ]


@with_maps
def test_a_withheld_map_resumes_and_its_learned_budget_is_found(gpu, old_release):
    def run(*flags):
        (report,) = json.loads(cli("run", "map_job.py", "--json", *flags).stdout)["reports"]
        return report["status"], report["verdict"], bool(report["gpu_budget_bytes"])

    gpu.set(hold_release=1)
    shutil.copy(HERE / "map_job.py", ".")
    assert cli("run", "map_job.py", env=old_release()).returncode == 3
    assert run("--resume") == ("withheld", "held", False)
    gpu.set(hold_release=0)
    assert run("--resume") == ("reused", "released", False)
    assert run() == ("succeeded", "released", True)


def test_a_dead_lease_of_an_earlier_release_is_removed_and_the_totals_go_on(gpu, stored, tmp_path):
    text = as_if_written_here((stored / "lease.json").read_text())
    for name in ("leases", "history"):
        (tmp_path / "runtime" / name).mkdir(parents=True)
    (lease := tmp_path / "runtime/leases" / f"{json.loads(text)['id']}.json").write_text(text)
    shutil.copy(stored / "totals.json", tmp_path / "runtime/history")
    assert vacate.stage(hold)("1GiB") and not lease.exists()
    before = json.loads((stored / "totals.json").read_text())["verdicts"]
    assert json.loads(cli("status", "--json").stdout)["verdicts"] == before | {"released": before["released"] + 1}


def test_a_running_stage_of_an_earlier_release_gives_a_clear_error(gpu, gate, program, tmp_path, old_release):
    code = f"import support, vacate; vacate.stage(support.hold)('1GiB', support.Gate({str(tmp_path)!r}))"
    theirs = program(code, env=old_release())
    gate.news()
    with pytest.raises(vacate.WorkspaceError, match="another release of vacate is running a stage here"):
        vacate.stage(hold)("1GiB")
    assert "another release" in cli("status", "--json").stdout
    gate.open()
    assert theirs.wait() == 0 and vacate.stage(hold)("1GiB")


@pytest.mark.parametrize(("left_behind", "verdict"), [("1GiB", "held"), (None, "released")])
def test_a_stored_count_is_verified_beside_the_stranger_that_was_there(gpu, stranger, left_behind, verdict):
    gpu.set(hide_processes=1)
    for size in filter(None, ["3GiB", left_behind]):
        stranger(size)
    manifests = {path.parent.name: one for path, one in Workspace(copied(LATEST / "unsized-workspace")[1]).manifests()}
    assert Verification.restore(drivers.system(), manifests["withheld"].baselines, None).check().verdict == verdict


def test_stored_logs_files_commands_and_traces_open():
    assert "publishing" in cli("logs", *copied(LATEST / "files-workspace")).stdout
    assert (pickle.loads((LATEST / "command.pickle").read_bytes())() / "out").read_text() == "ran\n"
    assert pickle.loads((LATEST / "withheld-call/value").read_bytes()) > 1
    (context,) = (LATEST / "contexts").iterdir()
    assert ContextSizes(context.parent).get(context.stem) == CONTEXT
    replayed = traces.replay(traces.decode((LATEST / "trace.jsonl").read_bytes()))
    assert {one.verdicts[-1][1].verdict for one in replayed} == {"released"} and len(replayed) == 6


def test_a_stored_publish_to_folder_is_known_as_ours_and_replaced():
    public = Path(shutil.copytree(LATEST / "public", "public"))
    ((_, modified),) = json.loads((public / ".latest.vacate.json").read_text())["versions"][0].values()
    os.utime(public / "latest/copy.txt", ns=(modified, modified))
    vacate.stage(lambda: (vacate.output_dir() / "new").write_text("new"), publish_to="public/latest")()
    assert os.listdir(public / "latest") == ["new"]


@only_the_latest
def test_a_checkpoint_and_a_list_of_reads_are_used_on_resume(old_release):
    def resume():
        reports = json.loads(cli("run", "files_job.py", "--resume", "--json").stdout)["reports"]
        return {one["stage"]: one["status"] for one in reports}

    shutil.copy(HERE / "files_job.py", ".")
    Path("input.txt").write_text("read")
    assert cli("run", "files_job.py", "--keep-going", env=old_release()).returncode == 1
    assert resume() == {"publish": "reused", "go_on": "succeeded"}
    Path("input.txt").write_text("changed")
    assert resume() == {"publish": "succeeded", "go_on": "reused"}


@pytest.mark.xdist_group("tensorflow")
def test_a_stored_transform_opens_and_is_applied_to_new_rows():
    stored = pickle.loads((LATEST / "transformed.pickle").read_bytes())
    root = shutil.copytree(LATEST / "transform", os.path.abspath("transform"))
    files = {"train": [f"{root}/splits/train/part-00000.tfrecord"]}
    stored = dataclasses.replace(stored, transform_dir=f"{root}/transform", files=files)
    assert sorted(stored.vocabularies["word"]) == [*"abcd"] and "word" in stored._repr_html_()
    statistics = {"mean": 5.07917, "variance": 4.96892, "boundaries": [4.622, 5.842, 6.845]}
    assert stored.learned == {"x": statistics, "word": {"vocabulary size": 4}}
    again = vacate.tft.transform(stored, jobs.write_rows("rows.csv", 12))
    assert again.table().equals(stored.table()) and again.learned == stored.learned


@only_the_latest
def test_a_transform_job_is_reused_on_resume(old_release):
    rows = jobs.write_rows("rows.csv", 12)
    write(
        "tft_job.py", f"import jobs, vacate.tft\npipeline = vacate.tft.transform.bind(jobs.preprocessing_fn, {rows!r})"
    )
    assert cli("run", "tft_job.py", env=old_release()).returncode == 0
    assert json.loads(cli("run", "tft_job.py", "--resume", "--json").stdout)["reports"][0]["status"] == "reused"
