"""Whatever the user passes, returns, raises, prints or logs."""

import concurrent.futures
import dataclasses
import functools
import importlib
import logging
import os
import pty
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest

import simgpu
import vacate
from support import hold, in_background, notebook, python, wait_for, write

identity = vacate.stage(lambda value: value)


@vacate.stage
def by_name():
    return "test_transport" in sys.modules


def test_an_importable_stage_travels_by_name():
    assert by_name() and by_name.options(timeout=60)()


def test_every_kind_of_callable_is_a_stage():
    class Scaler:
        factor = 3

        def __call__(self, x):
            return self.factor * x

        @vacate.stage
        def method(self, x):
            return self.factor * x

    three = 3
    for function in (lambda x: three * x, Scaler(), Scaler().__call__, functools.partial(int.__mul__, 3)):
        assert vacate.stage(function)(2) == 6
    assert Scaler().method(2) == Scaler().method.with_report(2).value == 6


def test_a_script_needs_no_main_guard_and_its_classes_come_back_as_they_were():
    printed = python("""
        import dataclasses, enum, multiprocessing, typing, vacate
        print("top level")
        SCALE = 1

        class Colour(enum.Enum):
            RED = 1

        class Problem(Exception):
            pass

        @dataclasses.dataclass
        class Point:
            x: int
            def scaled(self):
                return self.x * SCALE

        class Row(typing.TypedDict):
            x: int

        def square(x: Row):
            return Point(x * x)

        @vacate.stage
        def work(colour):
            with multiprocessing.get_context("fork").Pool(2) as pool:
                return pool.map(square, [2])[0], colour

        @vacate.stage
        def fail():
            raise Problem

        point, colour = work(Colour.RED)
        SCALE = 10
        try:
            fail()
        except Problem:
            print(type(point) is Point, colour is Colour.RED, point.scaled())
    """)
    assert printed == "top level\nTrue True 40\n"


def test_a_module_may_call_a_stage_while_it_is_being_imported():
    write("eager.py", "import vacate\nprint('imported')\n@vacate.stage\ndef one(): return 1\nVALUE = one()")
    assert python("import eager; print(eager.VALUE, eager.one())") == "imported\n1 1\n"


def test_a_module_that_cannot_be_imported_by_name_travels_by_value(monkeypatch):
    spec = importlib.util.spec_from_file_location("loaded_by_path", write("elsewhere/x.py", "def f(): return 5"))
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert vacate.stage(module.f)() == 5


def test_a_notebook_cells_classes_prints_and_errors_come_back(gpu):
    with notebook() as cell:
        cell("import vacate, simgpu\nclass Model:\n    size = 1")
        cell("@vacate.stage\ndef fit(m):\n    simgpu.allocate('1GiB'); print('fitting'); m.done = m.size; return m")
        assert cell("m = fit(Model()); print(type(m) is Model, m.done)") == "fitting\nTrue 1\n"
        cell("class Model:\n    size = 2")
        assert cell("m = vacate.run(fit.bind(Model())).value; print(type(m) is Model, m.done)") == "fitting\nTrue 2\n"
        assert cell("fit(None)").startswith("fitting\nAttributeError")
        assert "# my note" in cell(
            "import inspect\ndef f(): pass  # my note\nprint(vacate.stage(inspect.getsource)(f))"
        )
    assert gpu.used() == 0


class Importable:
    def __init__(self):
        self.rows = [1]
        self.steps = [self.load, functools.partial(self.load)]
        self.by_step = {self.load: self.rows}

    def load(self):
        return self.rows


@pytest.mark.parametrize("by_value", [False, True])
def test_an_object_that_refers_to_itself_through_its_methods_travels_both_ways(by_value):
    class Local(Importable):
        def load(self):
            return super().load()

    source = Local() if by_value else Importable()

    def grow(one, rows):
        one.steps[0]().append(2)
        return one, rows

    stage = vacate.stage(grow)
    for one, rows in (stage(source, source.rows), vacate.run(stage.bind(source, source.rows)).value):
        assert type(one) is type(source) and one.steps[0].__self__ is one
        assert one.steps[1]() is one.by_step[one.load] is rows == [1, 2]
    assert source.rows == [1]


@dataclasses.dataclass
class Config:
    owner: object = None
    sinks: list = dataclasses.field(default_factory=list)


def test_what_cannot_be_pickled_is_named_by_its_path():
    config, lock = Config(), threading.Lock()
    config.owner, config.sinks = {"back": config}, [1, {"guard": lock}]
    cases = {
        r"argument value\.sinks\[1\]\['guard'\] \(a lock\)": lambda: identity(config),
        r"the function -> its variable lock": vacate.stage(lambda: lock),
        r"result\['rows'\] \(a generator\)": vacate.stage(lambda: {"rows": (n for n in range(3))}),
        r"argument value\.owner.*has no value here": lambda: vacate.run(identity.bind(Config(identity.bind(1)))),
        "nested more deeply": lambda: identity(functools.reduce(lambda inner, _: [inner], range(50_000), [])),
    }
    for path, call in cases.items():
        with pytest.raises(vacate.StageError, match=path):
            call()


def test_an_exception_keeps_its_type_attributes_and_the_workers_traceback():
    def deep_inside():
        open("missing.csv")  # noqa: SIM115

    with pytest.raises(FileNotFoundError) as caught:
        vacate.stage(deep_inside)()
    assert caught.value.filename == "missing.csv"
    assert "in deep_inside" in "".join(traceback.format_exception(caught.value))


class Rewrapping(Exception):
    def __init__(self, text):
        super().__init__(f"bad: {text}")


def test_an_exception_that_does_not_survive_pickling_keeps_its_text_and_traceback():
    def deep_inside():
        raise type("Odd", (Exception,), {"guard": threading.Lock()})("the text")

    with pytest.raises(vacate.StageError, match="the text") as caught:
        vacate.stage(deep_inside)()
    assert "in deep_inside" in str(caught.value.__cause__) and caught.value.report.status == "failed"


def test_an_exceptions_message_is_not_wrapped_twice():
    def fail():
        raise Rewrapping("row")

    with pytest.raises(Rewrapping, match=r"^bad: row\nvacate: "):
        vacate.stage(fail)()


def test_a_result_that_cannot_be_unpickled_is_a_stage_error():
    class Trap:
        def __reduce__(self):
            return int, ("x",)

    with pytest.raises(vacate.StageError, match="cannot be unpickled here"):
        vacate.stage(Trap)()


def test_prints_and_log_records_arrive_while_the_stage_still_runs(gate, capsys, caplog):
    def chatty():
        print("\rno newline é", end="")
        os.write(2, b"from C")
        logging.getLogger("app.part").debug("hidden")
        try:
            int("x")
        except ValueError:
            logging.getLogger("app.part").info("row %d %s", 7, "y" * 100_000, exc_info=True, extra={"shard": 3})
        gate.pass_through()

    caplog.set_level(logging.INFO, "app")
    call, seen = in_background(vacate.stage(chatty)), ["", ""]

    def arrived():
        seen[:] = map(str.__add__, seen, (sys.stdout.getvalue(), sys.stderr.getvalue()))
        return "\rno newline é" in seen[0] and "from C" in seen[1] and caplog.records

    wait_for(arrived)
    gate.open()
    call.result()
    (record,) = caplog.records
    assert (record.name, record.shard, record.getMessage()[:6]) == ("app.part", 3, "row 7 ")
    assert "ValueError" in caplog.text


def test_a_handler_that_a_module_adds_at_import_logs_each_record_once():
    write(
        "logged.py",
        """
        import logging, sys
        log = logging.getLogger("logged")
        log.addHandler(logging.StreamHandler(sys.stdout))
        def work(): log.warning("once")
        """,
    )
    assert python("import logged, vacate; vacate.stage(logged.work)()") == "once\n"


def test_a_stage_has_a_terminal_if_the_caller_has(monkeypatch):
    is_terminal = vacate.stage(lambda: sys.stdout.isatty())
    assert not is_terminal()
    outlet, inlet = pty.openpty()
    with open(outlet), open(inlet, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        assert is_terminal()


def test_calls_from_many_threads_get_their_own_results(gpu):
    stage = vacate.stage(lambda n: (n, hold("1GiB")), gpu_memory="2GiB")
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        numbers, pids = zip(*pool.map(stage, range(36)), strict=True)
    assert (numbers, len(set(pids)), gpu.used()) == (tuple(range(36)), 36, 0)


def test_a_forked_child_and_its_parent_can_both_call_stages(gpu):
    printed = python("""
        import multiprocessing, support, vacate
        stage = vacate.stage(support.hold)
        def verdict(size):
            return stage.with_report(size).report.verdict
        stage("1GiB")
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(*pool.map(verdict, ["9GiB"] * 3), verdict("9GiB"))
    """)
    assert printed.split() == ["released"] * 4


def test_a_caller_that_uses_cuda_is_warned_once_and_its_stages_work(gpu):
    printed = python("""
        import simgpu, vacate, warnings
        simgpu.allocate("1GiB")
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            print(*(vacate.stage(simgpu.allocate).with_report("1GiB").report.verdict for _ in range(2)))
        print(*(warning.message for warning in seen), sep="\\n")
    """)
    verdicts, warning = printed.splitlines()
    assert verdicts == "released released" and "itself holds 1.29 GiB" in warning


def test_a_stage_can_call_a_stage(gpu):
    inner = vacate.stage(hold)
    result = vacate.stage(lambda: hold("1GiB") and inner.with_report("2GiB").report.verdict).with_report()
    assert (result.value, result.report.verdict, result.report.killed_processes) == ("released", "released", ())


def test_changes_of_environment_folder_and_source_take_effect(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)

    def look():
        import changing

        return os.environ.get("SETTING"), Path.cwd().name, changing.VALUE

    stage = vacate.stage(look)
    write(tmp_path / "changing.py", "VALUE = 1")
    monkeypatch.setenv("SETTING", "a")
    assert stage() == ("a", "work", 1)
    write(tmp_path / "changing.py", "VALUE = 22")
    monkeypatch.delenv("SETTING")
    monkeypatch.chdir(tmp_path / "tmp")
    assert stage() == (None, "tmp", 22)
    assert stage.options(env={"SETTING": "b"})()[0] == "b"


@pytest.fixture
def install(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    return lambda name, code: write(tmp_path / "site-packages" / f"{name}.py", code)


def test_a_preloaded_library_is_imported_once_until_a_variable_that_it_read_changes(install, monkeypatch):
    install("reader", "import os; PID, MODE = os.getpid(), os.environ.get('READER_MODE')")
    stage = vacate.stage(lambda: (sys.modules["reader"].PID, sys.modules["reader"].MODE), preload=["reader"])
    first = stage()
    monkeypatch.setenv("UNRELATED", "1")
    assert stage() == first
    monkeypatch.setenv("READER_MODE", "fast")
    assert stage()[1] == "fast"


@pytest.mark.parametrize("code", ["simgpu.allocate('1GiB')", "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"])
def test_a_preloaded_library_that_initialises_cuda_does_no_harm(gpu, install, code):
    install(name := f"eager_{len(code)}", f"import simgpu; {code}")
    for _ in range(2):
        assert vacate.stage(simgpu.allocate, preload=[name]).with_report("1GiB").report.verdict == "released"
        assert gpu.used() == 0


def test_a_library_that_crashes_the_template_is_named(install):
    install("broken", "import os; os.write(2, b'last words'); os._exit(9)")
    with pytest.raises(vacate.StageCrashedError, match=r"(?s)code 9 while importing .*broken.*last words"):
        vacate.stage(print, preload=["broken"])()
    with pytest.raises(ModuleNotFoundError):
        vacate.stage(print, preload=["not_installed"])()


def test_workers_draw_different_random_numbers():
    stage = vacate.stage(lambda: np.random.random(), preload=["numpy.random"])
    assert len({stage() for _ in range(3)}) == 3


def test_importing_vacate_loads_no_framework():
    code = "import sys, vacate, vacate.tft; print(*{'tensorflow', 'apache_beam', 'numpy', 'rich'} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


def test_sending_a_module_by_value_leaves_cloudpickles_registry_alone(tmp_path):
    code = "import typing\nT = typing.TypeVar('T')\nclass Box(typing.Generic[T]): ...\ndef make(): return Box(), T"
    write(tmp_path / "unlisted.py", code)
    printed = python(f"""
        import importlib.util, sys, cloudpickle, vacate
        spec = importlib.util.spec_from_file_location("unlisted", {str(tmp_path / "unlisted.py")!r})
        spec.loader.exec_module(module := sys.modules.setdefault("unlisted", importlib.util.module_from_spec(spec)))
        box, variable = vacate.stage(lambda: module.make())()
        print(type(box) is module.Box, variable is module.T, cloudpickle.list_registry_pickle_by_value())
    """)
    assert printed == "True True set()\n"
