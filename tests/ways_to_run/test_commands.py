"""Any program is a stage, whose value is its output folder."""

import asyncio
import pickle
import signal
import sys
from pathlib import Path

import pytest

import vacate
from support import alive, write

ECHO = ["sh", "-c", 'printf "%s|" "$@" > "$VACATE_OUTPUT_DIR/words"', "echo"]
HOLD = [sys.executable, "-c", "import simgpu, sys; simgpu.allocate(sys.argv[1])"]


def words(folder):
    return (folder / "words").read_text()


def test_every_way_to_call_appends_its_arguments_as_they_are_and_gives_the_folder():
    echo = vacate.command(ECHO)
    assert words(echo("a b; $HOME", 3, 0.5, Path("x"))) == "a b; $HOME|3|0.5|x|"
    assert [words(one) for one in echo.map([1, 2])] == ["1|", "2|"]
    assert words(asyncio.run(echo.options(retries=1).aio("z"))) == words(pickle.loads(pickle.dumps(echo))("z")) == "z|"
    assert words(echo.local("here")) == "here|"
    parts = echo.map.bind(["a", "b"])
    folders, joined = vacate.run([parts, echo.bind(parts, vacate.stage(int).bind("7"))]).value
    assert words(joined) == f"{folders[0]}|{folders[1]}|7|"
    vacate.command(["touch"], publish_to="out")("{output_dir}/made")
    assert Path("out/made").exists()


def test_a_failure_has_the_code_and_the_last_lines_and_publishes_nothing():
    script = 'touch "$VACATE_OUTPUT_DIR/half"; echo fine; seq 100 >&2; printf "10%%\\r90%%\\nno such key" >&2; exit 7'
    with pytest.raises(
        vacate.CommandError, match=r"(?s)stage 'sh' exited with code 7.*100\n90%\nno such key$"
    ) as caught:
        vacate.command(["sh", "-c", script], publish_to="out")()
    assert (caught.value.returncode, caught.value.stderr.count("\n"), caught.value.report.status) == (7, 19, "failed")
    assert not Path("out").exists()
    first, second = vacate.command(["sh", "-c", "echo item $0 >&2; exit $0"]).map([3, 0], return_exceptions=True)
    assert (first.returncode, first.stderr, second.is_dir()) == (3, "item 3", True)
    with pytest.raises(vacate.CommandError, match="could not start 'no-such-program'"):
        vacate.command(["no-such-program"])()


def test_a_crash_is_retried_and_then_named_with_its_last_lines():
    crash = vacate.command(
        ["sh", "-c", "ulimit -c 0; echo try >> tries; echo bad pointer >&2; kill -ABRT $$"], retries=1
    )
    with pytest.raises(vacate.StageCrashedError, match=r"(?s)SIGABRT.*bad pointer") as caught:
        crash()
    assert (caught.value.signal, Path("tries").read_text()) == (signal.SIGABRT, "try\ntry\n")


def test_each_item_starts_only_once_the_last_one_has_left_nothing(gpu):
    gpu.set(release_lag_ms=200)
    assert len(vacate.command(HOLD).map(["12GiB"] * 3)) == 3 and gpu.used() == 0
    leave = ["sh", "-c", 'kill -0 "$(cat last)" 2>/dev/null && exit 1; sleep 600 & echo $! > last']
    vacate.command(leave, gpus=0).map([1, 2])
    assert not alive(int(Path("last").read_text()))
    gpu.set(hold_release=1)
    with pytest.raises(vacate.MemoryNotReleasedError):
        vacate.command(HOLD, release_timeout=0.1, publish_to="out")("1GiB")
    assert not Path("out").exists()


def test_resume_sees_the_program_its_script_and_the_files_that_its_arguments_name():
    files = {"bin/tool": "#!/bin/sh\n", "script.py": "import helper", "helper.py": "", "a.txt": "", "data/b.txt": ""}
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        write(name, text)
    Path("bin/tool").chmod(0o755)
    tool = vacate.command(["tool", "--in=data"], env={"PATH": f"{Path('bin').absolute()}:/usr/bin:/bin"})
    nodes = [
        tool.bind("a.txt"),
        tool.map.bind(["--file=a.txt"]),
        vacate.command(["sh", "-c", f"{sys.executable} script.py"]).bind(),
    ]

    def ran():
        reports = sorted(vacate.run(nodes, resume=True).reports, key=lambda one: (one.stage != "tool", one.kind))
        return "".join("+" if one.status == "succeeded" else "-" for one in reports)

    assert [ran(), ran()] == ["+++", "---"]
    for name, expected in zip(files, ["++-", "--+", "--+", "++-", "++-"], strict=True):
        write(name, files[name] + "\nchanged=1")
        assert (name, ran()) == (name, expected)


def test_what_no_program_can_be_given_is_refused():
    with pytest.raises(TypeError, match="There is no shell"):
        vacate.command("python prepare.py")
    with pytest.raises(TypeError, match="not a dict"):
        vacate.command(["true"])({"a": 1})
