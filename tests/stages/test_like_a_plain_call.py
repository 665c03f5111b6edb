"""Adding the decorator changes nothing but where the function runs."""

import dataclasses
import inspect
import io
import json
import os
import pickle
import subprocess
import sys
import threading
import typing
import urllib.error
import warnings
from pathlib import Path

import pexpect
import pytest

import vacate
from support import VACATE, cli, hold, in_background, python, wait_for, write


def test_a_bound_method_of_a_global_generator_draws_new_numbers_and_can_be_resumed():
    script = """
        import vacate
        from random import gauss, random
        from numpy.random import rand
        draw = vacate.stage(lambda: (random(), gauss(), rand()))
        print([len(set(numbers)) for numbers in zip(draw(), draw(), draw())], end=" ")
        print(vacate.run(draw.bind(), resume=True).report.status)
    """
    assert [python(script) for _ in range(2)] == ["[3, 3, 3] succeeded\n", "[3, 3, 3] reused\n"]


def test_the_systems_generator_travels_and_added_attributes_and_notes_arrive():
    from secrets import choice

    def fail():
        try:
            json.loads(choice(["x"]))
        except ValueError as error:
            error.shard = 7
            error.add_note("mine")
            raise

    with pytest.raises(json.JSONDecodeError, match="mine") as raised:
        vacate.stage(fail)()
    with pytest.raises(AttributeError) as missing:
        vacate.stage(lambda: json.nothing)()
    assert (raised.value.shard, missing.value.name) == (7, "nothing")


class Bad(Exception):
    def __init__(self, shard, *, why):
        super().__init__(f"{shard}: {why}")
        self.shard, self.why, self.guard = shard, why, threading.Lock()


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    shard: int


class Slotted(OSError):
    __slots__ = ("shard",)

    def __init__(self, shard):
        super().__init__(2, "gone", "file")
        self.shard = shard


class Misreduced(ValueError):
    def __reduce__(self):
        return divmod, (1, 0)


@pytest.mark.parametrize(
    ("make", "fields"),
    [
        (lambda: Bad(3, why="torn"), {"shard": 3, "why": "torn", "guard": None}),
        (lambda: Frozen(shard=3), {"shard": 3}),
        (lambda: Slotted(3), {"shard": 3, "errno": 2, "filename": "file"}),
        (lambda: Misreduced("text"), {}),
        (lambda: subprocess.CalledProcessError(returncode=3, cmd=["a"], stderr=b"b"), {"cmd": ["a"], "stderr": b"b"}),
        (lambda: urllib.error.HTTPError("u", 404, "gone", {"a": "b"}, open(os.devnull)), {"code": 404, "url": "u"}),  # noqa: SIM115
        (lambda: json.JSONDecodeError("no", "text", 2), {"pos": 2}),
        (lambda: UnicodeDecodeError("utf-8", b"x", 0, 1, "no"), {"start": 0}),
    ],
)
def test_an_exception_arrives_as_itself_with_a_note(make, fields):
    def fail():
        raise make()

    with pytest.raises(type(expected := make())) as raised:
        vacate.stage(fail)()
    assert str(raised.value) == str(expected) and {name: getattr(raised.value, name) for name in fields} == fields
    assert raised.value.__notes__ == ["vacate: this was raised by stage 'fail'."]


def test_so_do_those_in_a_group_and_in_a_map():
    def fail(shard):
        raise ExceptionGroup("both", [Bad(shard, why="torn"), KeyError(shard)])

    (group,) = vacate.stage(fail).map([3], return_exceptions=True)
    assert [type(one) for one in group.exceptions] == [Bad, KeyError] and group.exceptions[0].shard == 3
    assert group.__notes__ == ["vacate: this was raised by item 0 of stage 'fail'."]


def test_a_scripts_cached_and_dispatching_helpers_and_generic_models_travel():
    script = """
        import functools, typing, pydantic, vacate
        T = typing.TypeVar("T")
        class Box(pydantic.BaseModel, typing.Generic[T]):
            item: T
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        @functools.singledispatch
        def size(value): return 1
        @size.register
        def _(value: list): return sum(map(size, value))
        class Table:
            @functools.cached_property
            def rows(self): return 2
            @functools.lru_cache(maxsize=2)
            def twice(self, n): return 2 * n
            @functools.singledispatchmethod
            def kind(self, value): return "other"
            @kind.register
            def _(self, value: int): return "int"
        @vacate.stage
        def work(box):
            return Box[int](item=fib(box.item)), size([1, [2, 3]]), Table().rows, Table().twice(2), Table().kind(1)
        box, *rest = work(Box[int](item=10))
        print(type(box) is Box[int], box == Box[int](item=55), rest)
        print(vacate.run(vacate.stage(lambda: size([1])).bind(), resume=True).report.status)
    """
    assert [python(script) for _ in range(2)] == [
        f"True True [3, 2, 4, 'int']\n{one}\n" for one in ("succeeded", "reused")
    ]


@pytest.mark.parametrize("options", [{}, {"keep_warm": 60}])
def test_warning_filters_hold_in_the_stage_and_its_warnings_reach_the_caller(options, capfd):
    class Mine(UserWarning):
        pass

    @vacate.stage(**options)
    def careless():
        warnings.warn("careful", Mine, stacklevel=1)
        return "went on"

    with warnings.catch_warnings(action="ignore", category=Mine):
        assert careless() == "went on"
    with warnings.catch_warnings(action="error", category=Mine), pytest.raises(Mine, match="careful"):
        careless()
    with pytest.warns(Mine, match="careful") as seen:
        careless()
    assert [one.filename for one in seen if one.category is Mine] == [
        __file__
    ] and "careful" not in capfd.readouterr().err


def test_a_warning_is_shown_once_for_many_calls_and_brings_no_library_into_the_caller():
    script = """
        import sys, warnings, vacate
        @vacate.stage
        def careless():
            import pandas
            warnings.warn("careful", pandas.errors.PerformanceWarning)
        careless(), careless()
        print("pandas" in sys.modules)
    """
    done = subprocess.run([sys.executable, write("script.py", script)], capture_output=True, text=True)
    assert (done.stdout, done.stderr.count("PerformanceWarning: careful")) == ("False\n", 1)


DEBUGGED = """
    import vacate
    @vacate.stage(timeout=2)
    def work(rows):
        breakpoint()
        return sum(rows), __import__("sys").stdin.read()
    print("result", work([1, 2]))
"""


def test_breakpoint_on_a_terminal_is_a_debugger_in_the_worker_with_no_timeout():
    with pexpect.spawn(sys.executable, [write("script.py", DEBUGGED)], encoding="utf-8", timeout=60) as terminal:
        terminal.expect_exact("(Pdb) ")
        assert terminal.expect([pexpect.TIMEOUT, pexpect.EOF], timeout=3) == 0
        terminal.sendline("rows.append(39); print(len(rows) * 111)")
        terminal.expect_exact("333")
        terminal.sendline("continue")
        terminal.expect_exact("result (42, '')")


def test_ctrl_c_at_the_prompt_ends_the_stage_and_commands_may_come_from_a_pipe():
    with pexpect.spawn(sys.executable, [write("script.py", DEBUGGED)], encoding="utf-8", timeout=60) as terminal:
        terminal.expect_exact("(Pdb) ")
        terminal.sendintr()
        terminal.expect_exact("KeyboardInterrupt")
        terminal.expect(pexpect.EOF)
    assert "result (7, '')" in python(DEBUGGED, input="rows.append(4)\nc\n")


def test_local_runs_in_this_process_with_the_same_folders_and_values():
    @vacate.stage
    def rows():
        (vacate.checkpoint_dir() / "half").touch()
        yield from (os.getpid(), vacate.output_dir())

    pid, folder = rows.local()
    assert pid == os.getpid() and list(folder.parent.iterdir()) == [folder]
    with pytest.raises(RuntimeError, match="only inside a stage"):
        vacate.output_dir()


@pytest.mark.parametrize("command", ["coverage run --branch", "coverage run --source=.", "pytest --cov=mine"])
def test_coverage_sees_stage_bodies_with_no_settings_and_beside_a_profile(command):
    code = """
        import vacate
        @vacate.stage
        def work(number):
            if number:
                return 1
            return 2
        @vacate.stage(keep_warm=60)
        def warm():
            return 3
        def unused():
            return 4
        def helper():
            return b"x" * (64 << 20)
        @vacate.stage(profile=True)
        def profiled():
            first = helper()
            second = first + first
            return len(second)
    """
    write("mine.py", code)
    tests = """
        import mine
        def test(): assert [*mine.work.map([0]), mine.work(1), mine.warm()] == [2, 1, 3]
        def test_profile(): assert [one.line for one in mine.profiled.with_report().report.lines][:2] == [18, 14]
    """
    write("test_mine.py", tests)
    tests = ["test_mine.py"] if "pytest" in command else ["-m", "pytest", "test_mine.py"]
    subprocess.run([sys.executable, "-m", *command.split(), *tests], check=True)
    subprocess.run([sys.executable, "-m", "coverage", "json"], check=True)
    assert json.loads(Path("coverage.json").read_text())["files"]["mine.py"]["missing_lines"] == [12]


def test_joblib_and_spawned_pools_leave_no_complaint():
    script = """
        import multiprocessing, vacate
        @vacate.stage
        def work():
            import joblib
            global queue
            queue = multiprocessing.get_context("spawn").Queue()
            work.kept = multiprocessing.get_context("spawn").Lock()
            return joblib.Parallel(2)(joblib.delayed(abs)(-n) for n in range(3))
        print(work())
    """
    done = subprocess.run([sys.executable, write("script.py", script)], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[0, 1, 2]\n", "")


def test_the_cold_start_is_paid_once_and_the_log_says_why_a_template_starts():
    script = """
        import importlib, logging, os, sys, apache_beam as beam
        from vacate.beam import IsolatedMap
        logging.getLogger("vacate").addHandler(logging.StreamHandler(sys.stdout))
        logging.getLogger("vacate").setLevel(logging.DEBUG)
        for run in range(4):
            os.environ["OMP_NUM_THREADS"] = "2" if run == 3 else "1"
            with beam.Pipeline("FnApiRunner") as pipeline:
                pipeline | beam.Create(["scipy"]) | IsolatedMap(lambda name: importlib.import_module(name).__name__)
    """
    first, second = python(script).splitlines()
    assert "starting a template for numpy, apache_beam" in first and first.endswith("since there is none")
    assert second.endswith("since template 1 was started with another OMP_NUM_THREADS")


@pytest.mark.parametrize("callers_import", ["os", "sklearn"])
def test_a_slow_import_that_no_reading_finds_gets_its_template_during_the_first_call(program, gate, callers_import):
    script = f"""
        import contextlib, importlib.util, logging, pickle, sys, vacate, {callers_import}
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        logging.getLogger("vacate").setLevel("DEBUG")

        @vacate.stage
        def load(only_sought, missing, name, gate):
            assert importlib.util.find_spec(only_sought)
            with contextlib.suppress(ImportError):
                __import__(missing)
            __import__(name), gate.pass_through()

        for _ in range(2):
            load("apache_beam", "cupy", "sklearn", pickle.loads({pickle.dumps(gate)}))
            print("returned")
    """
    with open("printed", "w") as printed:
        process = program(script, stdout=printed)
    wait_for(lambda: "starting a template for numpy, scipy, sklearn" in Path("printed").read_text(), "its template")
    gate.open()
    assert process.wait() == 0 and "starting a template" not in Path("printed").read_text().partition("returned")[2]


def test_commands_survive_a_name_that_the_terminal_cannot_show(gpu, gate):
    call = in_background(vacate.stage(hold, name="größe 模型"), "1GiB", gate)
    gate.news()
    ascii_only = {"env": os.environ | {"PYTHONIOENCODING": "ascii"}}
    done = cli("status", **ascii_only)
    gate.open(), call.result()
    assert done.returncode == 0 and r"gr\xf6\xdfe" in done.stdout
    job = write("job.py", "import vacate; pipeline = vacate.stage(lambda: '模型', name='模型').bind()")
    assert subprocess.run([*VACATE, "run", job], stdout=subprocess.DEVNULL, **ascii_only).returncode == 0


def test_tools_see_the_functions_signature_and_annotations():
    def embed(rows: "io.StringIO", scale: float = 1.0) -> list[int]:
        """Its own words."""

    stage = vacate.stage(embed)
    assert inspect.signature(stage) == inspect.signature(embed) and stage.__doc__ == embed.__doc__
    assert inspect.getfullargspec(stage) == inspect.getfullargspec(embed)
    assert typing.get_type_hints(stage) == typing.get_type_hints(stage.__call__) == typing.get_type_hints(embed)


def test_a_warning_from_a_nested_stage_reaches_the_outermost_caller():
    inner = vacate.stage(lambda: warnings.warn("from deep inside", stacklevel=1))
    with pytest.warns(UserWarning, match="from deep inside"):
        vacate.stage(inner.with_report)()
