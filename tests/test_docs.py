"""The manual's code runs, its links lead somewhere, and it names all that is public."""

import importlib
import inspect
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import typer

import vacate
from support import ROOT, VACATE, cli, kill, notebook, python, wait_for, write
from vacate._cli import app

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)

# Programs written against these keep working: add to this, and never take away.
PUBLIC = {
    "vacate": "CommandError DeviceError Event EventKind MemoryLimitError MemoryNotReleasedError Node Report Result "
    "Server Stage StageCancelledError "
    "StageCrashedError StageError StageTimeoutError Status VacateError Verdict WorkspaceError "
    "checkpoint_dir command output_dir release reserve run server stage",
    "vacate.beam": "IsolatedFlatMap IsolatedMap IsolatedParDo IsolatedRunInference",
    "vacate.ray": "isolate",
    "vacate.tft": "Transformed transform",
}
PUBLIC_BY_SOURCE = {"tfdata": ["Finding", "find_copies", "without_copies"], "tfx": ["isolate"]}
PARAMETERS = {
    "run": "node workspace resume max_workers on_event keep_going executor",
    "reserve": "gpu_memory gpus",
    "Event": "kind stage message report index time done total label",
    "Report": "stage status verdict evidence devices gpu_peak_bytes gpu_held_bytes host_peak_bytes killed_processes "
    "seconds output_dir error kind calls gpu_budget_bytes gpu_budget_auto gpu_budgets_outgrown label node "
    "lines stack gpu_growth_bytes host_growth_bytes",
    "tft.transform": "preprocessing_fn inputs feature_spec columns separator batch_size workers beam_args "
    "fill types encoding storage_options skip_rows skip_footer split split_by output",
}
COMMANDS = {
    "run": "--workspace --resume --max-workers --keep-going --json --on-unreleased --release-timeout "
    "--priority --queue-timeout --executor --profile",
    "exec": "--gpus --gpu-memory --host-memory --timeout --retries --release-timeout --on-unreleased --require-gpu "
    "--env --name --gpu-ids --publish-to --priority --queue-timeout --profile",
    "transform": "--output --publish-to --split --split-by --also --fill --types --columns --separator --encoding "
    "--skip-rows --skip-footer --batch-size --workers --gpus --gpu-memory --workspace --resume",
    "status": "--watch --json",
    "stack": "",
    "cancel": "",
    "logs": "--stage --follow --workspace",
    "report": "--workspace --output",
    "serve": "--host --port",
    "doctor": "--record",
    "gc": "--workspace --dry-run --older-than",
}


def blocks(page, language="python"):
    found = re.findall(rf"(?ms)^ *```{language}\n(.*?)^ *```", Path(ROOT, page).read_text())
    return [textwrap.dedent(block) for block in found]


# These need a real model, TFX or Ray, and run in tests/frameworks, tests/tfx and tests/cluster.
RUN_ELSEWHERE = ("tutorial", "tfx", "ray")
SHELL_PRINTS = {"pipelines": "Result: 3000000", "budgets": "Result: 3000000", "verdicts": "Result: 3000000"}
SHELL_PRINTS |= {"programs": "3", "transform": "features"}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if (blocks(page) or blocks(page, "sh")) and page.stem not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_a_pages_code_and_commands_run(page, tmp_path):
    for block in [*blocks("docs/pipelines.md"), *blocks(page)]:
        if named := re.match(r"# (\w+\.py)\n", block):
            write(named[1], block)
    assert not blocks(page) or python("\n".join(blocks(page))).strip()
    if page.stem != "README" and (script := "".join(blocks(page, "sh")).replace("/local/", f"{tmp_path}/")):
        env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}", "HOME": str(tmp_path)}
        done = subprocess.run(["sh", "-ec", script], env=env, capture_output=True, text=True)
        assert done.returncode == 0 and SHELL_PRINTS[page.stem] in done.stdout, done.stdout + done.stderr


def test_every_example_is_of_a_kind_that_is_run():
    assert sorted(kind for kind in re.findall(r"(?m)^ *```(\w+)", MANUAL) if kind not in ("python", "sh", "text")) == [
        "ipython",
        "make",
    ]
    assert [line.split()[:2] for line in blocks("README.md", "sh")[0].splitlines()] == [
        ["make", "demo"],
        ["make", "test"],
    ]


def test_the_cell_gives_back_its_name():
    with notebook() as cell:
        cell("%load_ext vacate\ntexts = ['to', 'be or']")
        cell(blocks("docs/programs.md", "ipython")[0])
        assert cell("print(lengths)") == "[2, 5]\n"


def test_the_walk_from_nothing_to_a_failing_regression(gpu, pytester, monkeypatch):
    pytester.makepyfile(test_memory=blocks("docs/testing.md")[0])
    pytester.runpytest_subprocess("--vacate-update-baseline").assert_outcomes(passed=1)
    pytester.runpytest_subprocess("--vacate-require-gpu", "--junitxml=junit.xml").assert_outcomes(passed=1)
    monkeypatch.setenv("CARELESS", "1")
    pytester.runpytest_subprocess().stdout.fnmatch_lines(["Host memory baseline * exceeded*", "*1 failed*"])


def test_the_long_job_is_interrupted_preempted_and_resumed(gpu, program):
    write("inference.py", blocks("docs/long-jobs.md")[0])
    command, slow = [*VACATE, "run", "inference.py", "--resume"], os.environ | {"SECONDS_A_BATCH": "0.5"}

    def finished():
        return sum(path.stat().st_size for path in Path(".vacate/attempts").glob("*/items"))

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        before, process = finished(), program(command, env=slow)
        wait_for(lambda before=before: finished() > before)
        kill(process.pid, number)
        assert process.wait() in (128 + number, -number)
    printed, events = program(command, env=slow).communicate()
    assert "Result: 67560" in printed and int(re.search(r"2,000 of 2,000 items, (\d+) reused", events)[1]) >= 3


def test_the_command_has_a_version_and_its_help_has_whole_summaries():
    release = re.search(r"(?m)^## (\S+)", (ROOT / "CHANGELOG.md").read_text())[1]
    assert cli("--version").stdout == f"vacate {release}\n"
    assert "..." not in cli("--help").stdout.partition("Commands:")[2]


def test_troubleshooting_quotes_messages_that_exist():
    files = [path for root in ("service", "stages", "monitors") for path in (ROOT / root).rglob("*.py")]
    source = re.sub(r'"\n +f?"', "", "".join(path.read_text() for path in files))
    rows = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text())
    quotes = [quote for row in rows for quote in re.findall("`(.*?)`", row)]
    assert len(quotes) > 20 and [quote for quote in quotes if quote not in source] == []


def test_the_simulated_demo_shows_the_failure_and_its_cure_and_no_noise(gpu):
    command = [sys.executable, ROOT / "docs/examples/problem_and_cure.py"]
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}  # as `make demo-simulated` sets them
    done = subprocess.run(command, env=os.environ | quiet, capture_output=True, text=True)
    assert re.search(r"(?s)ran out of GPU memory.*Preprocessing is released.*got its 4 GiB", done.stdout), done.stderr
    assert done.stderr == ""


def test_the_example_notebook_runs(gpu):
    cells = json.loads((ROOT / "docs/examples/cells.ipynb").read_text())["cells"]
    with notebook() as cell:
        printed = "".join(cell("".join(one["source"])) for one in cells if one["cell_type"] == "code")
    assert re.search(r"(?s)Wall time.*<th>explained</th>.*accuracy: 0\.9\d\nreleased\n$", printed), printed


def test_trees_learn_from_the_transformed_flights():
    printed = cli("run", ROOT / "docs/examples/boosted_flights.py").stdout
    assert re.search(r"'accuracy': 0\.8[89].*\['UA', 'B6', 'EV'\]", printed), printed


def test_the_make_recipe_marks_only_a_released_step(gpu):
    write(
        "Makefile",
        blocks("docs/orchestrators.md", "make")[0].replace(
            "print('preprocessing')", "import simgpu; simgpu.allocate('1GiB')"
        ),
    )
    Path("Makefile").write_text(Path("Makefile").read_text().replace("vacate exec", "vacate exec --release-timeout 0"))
    path = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    for leak, done in (("all", False), (0, True)):
        gpu.set(leak_bytes=leak)
        subprocess.run(["make"], env=path, capture_output=True)
        assert Path("features.done").exists() == done


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", linked.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]


def test_the_public_surface_is_pinned_and_documented():
    names = []
    for module, expected in PUBLIC.items():
        assert importlib.import_module(module).__all__ == expected.split()
        names += expected.split()
    for module, expected in PUBLIC_BY_SOURCE.items():  # importing these would load TensorFlow here
        assert f"__all__ = {expected}".replace("'", '"') in (ROOT / f"service/vacate/{module}/__init__.py").read_text()
        names += expected
    for name, expected in PARAMETERS.items():
        assert list(inspect.signature(eval(f"vacate.{name}")).parameters) == expected.split()
        names += expected.split()
    commands = typer.main.get_command(app).commands
    flags = {
        name: [one.opts[0] for one in command.params if one.opts[0].startswith("--")]
        for name, command in commands.items()
    }
    assert flags == {name: expected.split() for name, expected in COMMANDS.items()}
    assert sorted(name for name in dir(vacate.Stage) if name[0] != "_") == [
        "aio",
        "bind",
        "local",
        "map",
        "options",
        "session",
        "with_report",
    ]
    names += [*vacate._options.StageOptions.__annotations__, *vacate.EventKind, *" ".join(COMMANDS.values()).split()]
    assert [name for name in names if not re.search(rf"(?<![\w-]){name}\b", MANUAL)] == []
    assert {path.stem for path in (ROOT / "service/vacate").iterdir() if path.name[0] != "_"} == {
        *("beam", "py", "ray", "testing", "tfdata", "tft", "tfx")
    }
