"""What the first release stored still opens, and its callers can share a runtime folder with today's."""

import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import pytest

import vacate
import vacate.tft
from simgpu import GiB
from support import ROOT, Gate, alive, cli, hold, in_background, wait_for

HERE = Path(__file__).parent
STORED = HERE / "f3a195d"
RELEASE = "f3a195d"
BOOT = Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def as_if_written_here(text):
    return text.replace("/tmp/vacate-released", os.getcwd()).replace("BOOT", BOOT)


@pytest.fixture
def workspace():
    """The stored workspace, with the paths and file times that it would have had here."""
    shutil.copy(HERE / "job.py", ".")
    root = Path(shutil.copytree(STORED / "workspace", "workspace"))
    for path in root.rglob("*.json*"):
        path.write_text(as_if_written_here(path.read_text()))
    for path in [*root.glob("published/*"), *root.glob("withheld/*")]:
        manifest = json.loads(path.read_text())
        for name, (_, modified) in manifest["files"].items():
            os.utime(root / "attempts" / manifest["attempt"] / name, ns=(modified, modified))
    return ["--workspace", root]


@pytest.fixture
def first_release(tmp_path):
    """The environment in which `import vacate` gives the first release's own code."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no git history")
    (old := tmp_path / "old").mkdir()
    subprocess.run(["tar", "-x", "-C", old], input=archive.stdout, check=True)
    roots = [str(old / name) for name in ("service", "stages", "monitors")]
    return lambda: {**os.environ, "PYTHONPATH": os.pathsep.join([*roots, os.environ["PYTHONPATH"]])}


def test_a_workspace_resumes_and_its_withheld_attempt_is_verified_against_its_stored_baseline(gpu, first_release):
    """The first release writes it here, since resume keys cover this Python's bytecode and its installed packages."""
    workspace = ["--workspace", "workspace"]

    def resume():
        done = cli("run", "job.py", "--resume", "--json", *workspace)
        return [(report["status"], report["verdict"]) for report in json.loads(done.stdout)["reports"]]

    gpu.set(hold_release=1)
    shutil.copy(HERE / "job.py", ".")
    assert cli("run", "job.py", *workspace, env=first_release()).returncode == 3
    assert "account" not in next(Path("workspace/withheld").iterdir()).read_text()
    assert resume() == [("reused", "no_gpu"), ("withheld", "held")]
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


def test_pickled_reports_results_and_stages_open_whole(gpu):
    report = pickle.loads((STORED / "report.pickle").read_bytes())
    result, stage, transform, transformed = pickle.loads((STORED / "objects.pickle").read_bytes())
    assert (result.value, result.report) == (5, report) and "stray" in result._repr_html_()
    assert report.verdict is vacate.Verdict.RELEASED and report.seconds.run > 0
    assert report.to_dict()["killed_processes"][0]["name"] == "sleep"
    assert stage(-3) == stage.options(retries=1)(-3) == 3
    assert transform.__wrapped__ is vacate.tft.transform.__wrapped__ and transformed.rows == {"train": 0}


def test_a_memory_baseline_is_still_enforced(gpu, pytester):
    shutil.copy(STORED / "vacate-baseline.json", pytester.path)
    for size, outcome in (("1GiB", "passed"), ("2GiB", "failed")):
        code = f"import support\ndef test_hold(vacate_memory):\n    vacate_memory(support.hold, {size!r})\n"
        pytester.makepyfile(test_memory=code)
        pytester.runpytest_subprocess("-p", "no:cacheprovider", "--assert=plain").assert_outcomes(**{outcome: 1})
        shutil.rmtree("__pycache__", ignore_errors=True)


def test_an_abandoned_lease_is_verified_and_the_totals_go_on(gpu, stranger, tmp_path, caplog):
    text = as_if_written_here((STORED / "lease.json").read_text())
    for name in ("leases", "history"):
        (tmp_path / "runtime" / name).mkdir(parents=True)
    (tmp_path / "runtime/leases" / f"{json.loads(text)['id']}.json").write_text(text)
    shutil.copy(STORED / "totals.json", tmp_path / "runtime/history")
    gpu.set(hold_release=1)
    stranger("1GiB").leave()
    call = in_background(vacate.stage(hold), "1GiB")
    wait_for(lambda: "whose caller died" in caplog.text)
    gpu.set(hold_release=0)
    call.result()
    before = json.loads((STORED / "totals.json").read_text())["verdicts"]
    assert json.loads(cli("status", "--json").stdout)["verdicts"] == before | {"released": before["released"] + 1}


@pytest.fixture
def released_caller(program, tmp_path, first_release):
    """Starts a program that holds 9 GiB of a 10 GiB budget with the first release's own code."""
    return lambda name: program(
        f"""
        import support, vacate
        assert vacate.__file__.startswith({str(tmp_path / "old")!r})
        vacate.stage(support.hold, gpu_memory="10GiB")("9GiB", support.Gate({str(tmp_path)!r}, {name!r}))
        """,
        env=first_release(),
    )


def test_the_first_release_and_this_one_take_turns(gpu, released_caller, tmp_path, caplog):
    gates = {name: Gate(tmp_path, name) for name in ("first", "ours", "last")}
    first = released_caller("first")
    gates["first"].news()
    ours = in_background(vacate.stage(hold, gpu_memory="10GiB"), "9GiB", gates["ours"])
    wait_for(lambda: f"(pid {first.pid})" in caplog.text)
    gates["first"].open()
    gates["ours"].news()
    last = released_caller("last")
    assert f"taken by stage 'hold' (pid {os.getpid()})" in last.stderr.readline()
    gates["ours"].open()
    gates["last"].open()
    assert ours.result() and (first.wait(), last.wait(), gpu.events("oom")) == (0, 0, [])


def test_a_warm_worker_gives_way_to_the_first_release(gpu, released_caller, tmp_path):
    worker = vacate.stage(hold, gpu_memory="10GiB", keep_warm=600)("9GiB")
    theirs, their_gate = released_caller("theirs"), Gate(tmp_path, "theirs")
    their_gate.open()
    assert (theirs.wait(), alive(worker), gpu.events("oom")) == (0, False, [])


def test_the_first_release_verifies_a_lease_that_this_one_abandoned(gpu, gate, program, released_caller, tmp_path):
    gpu.set(hold_release=1)
    ours = program(f"import support, vacate; vacate.stage(support.hold)('1GiB', support.Gate({str(tmp_path)!r}))")
    worker = gate.news()
    ours.kill()
    wait_for(lambda: not alive(worker))
    theirs, their_gate = released_caller("theirs"), Gate(tmp_path, "theirs")
    assert "whose caller died" in theirs.stderr.readline() and gpu.used() > GiB
    gpu.set(hold_release=0)
    their_gate.open()
    assert theirs.wait() == 0
