"""What the caller has set reaches the worker. tests/parity compares whole scripts with their plain calls."""

import os
import subprocess
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest

import vacate
from support import python, write

KEYED = """
    import os, numpy as np, vacate, settings
    from absl import flags
    flags.DEFINE_integer("epochs", 1, "")
    flags.FLAGS(["script"])
    def imports_late():
        import settings
        return settings.RATE
    def prepare():
        pass
    exec(os.environ["CHANGE"])
    nodes = {
        "late": vacate.stage(imports_late).bind(),
        "by name": vacate.stage(lambda module: getattr(module, "RATE"), name="by name").bind(settings),
        "flags": vacate.stage(lambda: flags.FLAGS.epochs, name="flags").bind(),
        "setup": vacate.stage(abs, name="setup", setup=prepare).bind(1),
    }
    reports = vacate.run(nodes, resume=True).reports
    print(sorted(report.stage for report in reports if report.status != "reused"))
"""


def test_the_resume_key_has_what_differs_from_the_defaults_and_nothing_else(monkeypatch):
    write("settings.py", "RATE = 0.1")
    everything = ["by name", "flags", "imports_late", "setup"]
    for change, computed in [
        ("", everything),
        ("import pandas, random; random.seed(5); settings.RATE = 0.1; np.seterr(divide='warn')", []),
        ("settings.RATE = 5", ["by name", "imports_late"]),
        ("flags.FLAGS.epochs = 2", ["flags"]),
        ("def prepare(): return 1", ["setup"]),
        ("np.seterr(divide='raise')", everything),
        ("np.seterr(divide='raise')", []),
    ]:
        monkeypatch.setenv("CHANGE", change)
        assert python(KEYED) == f"{computed}\n", change


WITH_HANDLES = """
    import functools, threading, numpy as np
    FILE, MAPPED, CONNECTION, _lazy = open("work.py"), np.memmap("work.py", mode="c"), None, None
    STEPS, CONFIG, SCALE = [lambda: 1, lambda: 2], {"lock": None}, abs
    def helper():
        return 1
    def scale_by(factor):
        return lambda x: x * factor
    SAME = TWIN = scale_by(1)
    def connect():
        global CONNECTION
        CONNECTION = threading.Lock()
    def look():
        global _lazy
        SAME(1), TWIN(1)
        _lazy = _lazy or {"lock": threading.Lock(), "size": 1}
        return FILE.tell(), int(MAPPED[0]), bool(CONNECTION), len(STEPS), len(CONFIG), helper(), SCALE(1), len(_lazy)
"""


def test_handles_mapped_files_and_what_is_loaded_lazily_stay_the_workers_own():
    write("work.py", WITH_HANDLES)
    script = """
        import vacate, work
        work.FILE.read(), work.look(), work.connect()
        work.MAPPED[0] = 0
        print(vacate.stage(work.look, setup=work.connect)())
    """
    assert python(script) == "(0, 10, True, 2, 1, 1, 1, 2)\n"


@pytest.mark.parametrize(
    ("change", "variable"),
    [
        ("work.connect()", "work.CONNECTION"),
        ("work.CONFIG['lock'] = threading.Lock()", "work.CONFIG['lock']"),
        ("del work.STEPS[0]", "work.STEPS"),
        ("work.SCALE = work.scale_by(2)", "work.SCALE"),
        ("work.CONNECTION = contextvars.ContextVar('a'); work.CONNECTION.set(5)", "work.CONNECTION"),
        ("work.FILE = threading.Lock()", "work.FILE"),
        ("work.TWIN = work.scale_by(3)", "work.SAME.__closure__[0].cell_contents"),
        ("work.helper = unittest.mock.Mock()", "work.helper"),
        ("work.helper = functools.wraps(work.helper)(lambda: 2)", "work.helper"),
    ],
)
def test_a_change_that_cannot_be_carried_is_refused_by_name(change, variable):
    write("work.py", WITH_HANDLES)
    printed = python(f"""
        import contextvars, functools, threading, unittest.mock, vacate, work
        {change}
        for call in (look := vacate.stage(work.look), look.options(keep_warm=60), lambda: vacate.run(look.bind())):
            try:
                call()
            except vacate.StageError as error:
                print(error)
    """)
    assert printed.count(f"cannot be given {variable} as it is in the caller") == printed.count("setup=") == 3


def test_resume_sees_a_function_that_is_rebound_in_a_module_that_is_imported_late(monkeypatch):
    write("work.py", "FN = round")
    script = """
        import math, os, vacate, work
        work.FN = eval(os.environ["FN"])
        def late():
            import work
            return work.FN(-1.5)
        print(vacate.run(vacate.stage(late).bind(), resume=True).value)
    """
    values = [
        monkeypatch.setenv("FN", one) or python(script) for one in ("abs", "math.ceil", "lambda x: 0", "lambda x: x")
    ]
    assert values == ["1.5\n", "-1\n", "0\n", "-1.5\n"]


def test_odd_objects_in_a_module_are_neither_woken_nor_copied_and_hold_nothing_else_back():
    write(
        "work.py",
        """
        import logging, os, tempfile
        class Lazy(logging.Filter):
            def __getattribute__(self, name):
                raise SystemExit(f"woken by {name}")
        class Scratch:
            def __init__(self):
                self.path = tempfile.mkdtemp(dir=".")
            def __del__(self, remove=os.rmdir):
                remove(self.path)
        class Trainer:
            def reset(self):
                self.logger, self.rate = logger, rate
                return self.rate
        logger, rate, LAZY, SCRATCH, LOOP = logging.getLogger(), 0.1, Lazy(), Scratch(), []
        LOOP.append(LOOP)
        def look():
            return Trainer().reset(), len([LAZY, SCRATCH]), LOOP[0] is LOOP
        """,
    )
    script = (
        "import os, vacate, work; work.rate = 5; print(vacate.stage(work.look)(), os.path.isdir(work.SCRATCH.path))"
    )
    assert python(script) == "(5, 2, True) True\n"


def test_a_warm_worker_keeps_its_own_cache_in_a_module():
    write(
        "work.py",
        """
        CACHE, CALLS = {}, 0
        def count():
            global CALLS
            CALLS += 1
            CACHE[CALLS] = 0
            return CALLS, len(CACHE)
        """,
    )
    script = "import vacate, work; count = vacate.stage(work.count, keep_warm=60); print(count(), count())"
    assert python(script) == "(1, 1) (2, 2)\n"


def test_a_library_is_not_imported_for_its_settings_until_the_stage_imports_it():
    script = """
        import sys, decimal, pandas, vacate
        pandas.set_option("display.max_rows", 7)
        def look():
            was_there = "pandas" in sys.modules
            return was_there, __import__("pandas").get_option("display.max_rows")
        print(vacate.stage(look, preload=[])(), "sklearn" in sys.modules)
    """
    assert python(script) == "(False, 7) False\n"


def test_a_session_follows_the_callers_settings_from_call_to_call():
    with vacate.stage(lambda: lambda: np.geterr()["divide"]).session() as look:
        with np.errstate(divide="raise"):
            assert look() == "raise"
        assert look() == "warn"


def test_a_setting_that_cannot_travel_is_named():
    lock = threading.Lock()
    with np.errstate(call=lambda *_: lock), pytest.raises(vacate.StageError, match=r"numpy \(error_callback\).*setup"):
        vacate.stage(abs)(1)


def test_a_stages_own_env_overrules_a_setting_that_the_caller_has_left_alone():
    script = """
        import sklearn, vacate
        look = vacate.stage(lambda: bool(sklearn.get_config()["assume_finite"]))
        print(look(), look.options(env={"SKLEARN_ASSUME_FINITE": "1"})())
    """
    assert python(script) == "False True\n"


def note_setup():
    with open("setups", "a") as file:
        file.write("x")


def test_setup_runs_once_in_each_worker_of_every_kind():
    stage = vacate.stage(lambda _=0: len(Path("setups").read_text()), setup=note_setup)
    warm = stage.options(keep_warm=60)
    assert [stage(), stage(), warm(), warm(), *stage.map([1, 2], concurrency=1)] == [1, 2, 3, 3, 4, 4]
    assert [vacate.run(stage.bind()).value, stage.local(), stage.local()] == [5, 6, 6]
    with vacate.stage(lambda: stage.__wrapped__, setup=note_setup).session() as count:
        assert [count(), count()] == [7, 7]


def test_a_setup_that_is_wrong_or_fails_says_so():
    for wrong in ("configure", lambda rate: None):
        with pytest.raises(TypeError, match="setup must be a function that takes no arguments"):
            vacate.stage(abs, setup=wrong)
    with pytest.raises(ZeroDivisionError):
        vacate.stage(abs, setup=lambda: 1 / 0)(1)


def as_two_ranks(number):
    """What Lightning does."""
    if os.environ.get("RANK"):
        return Path("rank 1").write_text(f"{number} {np.geterr()['divide']}")
    command = [sys.executable, "-m", sys.modules["__main__"].__spec__.name]
    done = subprocess.run(command, env=os.environ | {"RANK": "1"}, stderr=subprocess.PIPE, text=True)
    return done.stderr or Path("rank 1").read_text()


def test_a_process_that_starts_main_again_runs_the_current_job_of_any_kind():
    stage = vacate.stage(as_two_ranks)
    warm = stage.options(keep_warm=60)
    with np.errstate(divide="raise"):
        answers = [stage(1), warm(2), warm(3), *stage.map([4, 5], concurrency=1), vacate.run(stage.bind(6)).value]
        with vacate.stage(lambda: types.SimpleNamespace(fit=as_two_ranks)).session() as trainer:
            assert [*answers, trainer.fit(7)] == [f"{number} raise" for number in range(1, 8)]
            assert "its earlier calls may have changed its object" in trainer.fit(8)
