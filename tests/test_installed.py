"""The package as users install it, and the example that `make demo` runs."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from support import ROOT, write

USERS_STAGES = """
    import vacate

    @vacate.stage
    def where():
        return vacate.__file__
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(source, tmp_path):
    """A new environment with vacate from `source`, which borrows the dependencies from this one."""
    checkout, venv = tmp_path / "checkout", tmp_path / "venv"
    for name in ("service", "stages", "monitors"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    write(next(venv.glob("lib/*/site-packages")) / "borrowed.pth", sysconfig.get_path("purelib"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, checkout)
        (target,) = tmp_path.glob("*.whl")
    else:
        git = "git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "all"]):
            run(*git, *step)
        target = f"git+{checkout.as_uri()}"
    flags = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"
    run(venv / "bin/python", "-m", "pip", "install", *flags, target, env=without_the_checkout())
    shutil.rmtree(checkout)
    return venv / "bin/vacate"


def without_the_checkout():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def assert_it_runs_beside_the_users_own_stages_module(vacate, tmp_path):
    for name in ("stages", "service", "monitors"):
        write(f"{name}.py", USERS_STAGES)
    write("job.py", "import stages; pipeline = stages.where.bind()")
    assert str(tmp_path / "venv") in run(vacate, "run", "job.py", "--workspace", "other", env=without_the_checkout())


def test_a_copy_from_git_runs(tmp_path):
    assert_it_runs_beside_the_users_own_stages_module(install("git", tmp_path), tmp_path)


def test_a_copy_from_a_wheel_runs_the_example_too(tmp_path):
    vacate = install("wheel", tmp_path)
    assert_it_runs_beside_the_users_own_stages_module(vacate, tmp_path)

    shutil.copy(ROOT / "docs/examples/flights.py", ".")
    printed = run(vacate, "run", "flights.py", env=without_the_checkout())
    assert "336,776 flights" in printed and float(re.search(r"held-out flights: (\S+)", printed)[1]) >= 0.89
    (reports,) = Path(".vacate/runs").glob("*/reports.jsonl")
    stages = [json.loads(line)["report"]["stage"] for line in reports.read_text().splitlines()]
    assert stages == ["prepare", "transform", "train", "score"]
    early, late = map(int, re.findall(r"(\d+)% after leaving", printed))
    assert early < 20 and late > 70
