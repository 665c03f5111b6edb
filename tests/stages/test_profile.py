"""profile=True names the lines at which memory rose."""

import ctypes
import json
import pickle
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import simgpu
import vacate
from simgpu import GiB, MiB
from support import CONTEXT, cli, forever, in_background, notebook, write
from vacate_stages.locating.holdings import Holdings


def taken_by(function, kind, *args, **options):
    """In MiB, by each line's distance from the function's first."""
    lines = vacate.stage(function, profile=True, **options).with_report(*args).report.lines
    own = (one for one in lines if one.function == function.__name__ and getattr(one, kind) > 16 * MiB)
    return {one.line - function.__code__.co_firstlineno: getattr(one, kind) / MiB for one in own}


def three_allocations():
    simgpu.use_device()
    allocate, address = ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2, ctypes.byref(ctypes.c_uint64())
    allocate(address, ctypes.c_size_t(GiB))
    allocate(address, ctypes.c_size_t(64 * MiB))
    time.sleep(0.05)
    allocate(address, ctypes.c_size_t(256 * MiB))


@pytest.mark.parametrize("knobs", [{}, {"hide_processes": 1}, {"pid_offset": 4_000_000}], ids=str)
def test_a_line_that_allocates_and_returns_at_once_gets_the_blame(gpu, stranger, knobs):
    stranger("2GiB")
    gpu.set(**knobs)
    assert taken_by(three_allocations, "gpu_bytes") == {3: 1024, 4: 64, 6: 256}


def test_a_stranger_that_grows_meanwhile_is_not_put_down_to_a_line(gpu, gate, stranger):
    def work():
        simgpu.use_device()
        gate.pass_through()

    running = in_background(vacate.stage(work, profile=True).with_report)
    gate.news()
    stranger("2GiB")
    gate.open()
    assert sum(one.gpu_bytes for one in running.result().report.lines) == CONTEXT


def test_in_ram_a_loop_counts_once_unless_it_leaks_and_a_passing_peak_counts_too():
    def work():
        len(b"x" * (300 * MiB))
        kept = []
        for _ in range(10):
            batch = b"x" * (60 * MiB)
            kept.append(b"x" * (10 * MiB))
            del batch

    assert taken_by(work, "host_bytes") == pytest.approx({1: 300, 4: 60, 5: 100}, rel=0.2)


@pytest.mark.parametrize(
    ("steps", "most"),
    [
        ("a+100 a-100 a+100 b-100", {"a": 100}),
        ("a+50 a+50 b+8 c-100 a+100 b+8 c-100", {"a": 100, "b": 16}),
        ("a+500 b-500 c+10 c+10", {"a": 500, "c": 20}),
        ("a+30 b+30 c-60 a+30 b+30", {"a": 30, "b": 30}),
        ("a-40 b+10", {"b": 10}),
    ],
)
def test_a_line_has_the_most_that_it_held_at_once(steps, most):
    holdings, level = Holdings(GiB), GiB
    for step in steps.split():
        holdings.move_to(level := level + int(step[1:]) * MiB, step[0])
    assert holdings.most == {line: size * MiB for line, size in most.items()}


def test_without_it_nothing_is_traced_and_with_no_gpu_that_figure_is_unknown():
    def work():
        return sys.gettrace() is not None, len(b"x" * (64 * MiB))

    plain, profiled = (vacate.stage(work, profile=choice).with_report() for choice in (False, True))
    assert (plain.value[0], plain.report.lines, profiled.value[0]) == (False, (), True)
    assert profiled.report.lines[0].gpu_bytes is None and pickle.loads(pickle.dumps(profiled)) == profiled
    assert re.search(r"RAM  line\n +- +6\d MiB  test_profile.py:\d+ in work", str(profiled.report.lines))


def test_a_failed_reading_is_not_taken_for_zero(gpu):
    def work():
        simgpu.Ledger().set(no_permission=1)
        kept = b"x" * (64 * MiB)
        simgpu.Ledger().clear()
        return len(kept)

    assert vacate.stage(work, profile=True).with_report().report.lines[0].gpu_bytes is None


def test_the_profile_of_a_stage_that_was_ended_is_in_its_error(gpu):
    def work():
        three_allocations()
        forever()

    with pytest.raises(vacate.MemoryLimitError) as caught:
        vacate.stage(work, profile=True, gpu_memory="1.5GiB")()
    assert re.search(r"1 GiB .* test_profile.py:\d+ in three_allocations", "".join(caught.value.__notes__))


def test_maps_warm_workers_and_python_children_have_lines_and_a_nested_stage_is_left_alone(gpu):
    def launch():
        subprocess.run([sys.executable, write("rank.py", "pass\nkept = b'x' * (64 << 20)")], check=True)
        return vacate.stage(lambda: sys.gettrace() is None)()

    stage = vacate.stage(lambda _=0: three_allocations(), profile=True)
    for result in (stage.map.with_report([0]), stage.options(keep_warm=60).with_report()):
        assert (result.report.lines[0].function, result.report.lines[0].gpu_bytes) == ("three_allocations", GiB)
    result = vacate.stage(launch, profile=True).with_report()
    assert result.value and result.report.lines[0].place == "rank.py:2 in <module>"


def test_run_and_exec_print_it_and_the_report_has_it_on_its_timeline(gpu):
    write("mine.py", "def load():\n    kept = b'x' * (64 << 20)\nif __name__ == '__main__': load()")
    write("pipeline.py", "import mine, vacate\npipeline = vacate.stage(mine.load).bind()")
    row = r"0 B +6\d MiB  mine.py:2 in load"
    assert re.search(row, cli("exec", "--profile", "--", sys.executable, "mine.py").stderr)
    assert re.search(row, cli("run", "pipeline.py", "--profile", "--resume").stdout)
    cli("report", "--output", "page.html")
    drawing, _, rest = Path("page.html").read_text().partition("</svg>")
    assert "mine.py:2 in load" in drawing and "<td>mine.py:2 in load</td>" in rest
    (report,) = json.loads(cli("run", "pipeline.py", "--resume", "--json").stdout)["reports"]
    assert report["status"] == "reused"


def test_a_notebook_shows_a_table():
    with notebook() as cell:
        cell("%load_ext vacate\nimport vacate\ndef load():\n    return len(b'x' * (64 << 20))")
        assert re.search(r"<td>6\d MiB</td><td>.*:4 in load", cell("vacate.stage(load, profile=True).with_report()"))
        assert re.search(r"<td>6\d MiB</td><td>.*:3 in ", cell("%%vacate --profile\npass\nkept = b'x' * (64 << 20)"))
