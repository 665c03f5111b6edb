"""pytest's hooks. Until a test uses the fixture or a marker, nothing more is imported and nothing is done."""

import gc
import sys
import traceback
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from ._case import Case
    from ._fixture import VacateMemory

_MARKERS = {
    "limit_gpu_memory": "(size): fail if the test's peak on any GPU is above this; None lifts the suite's default",
    "limit_host_memory": "(size): fail if the test adds more RAM than this; None lifts the suite's default",
    "no_gpu_leak": "(enabled=True): fail if the test leaves more on a GPU than it found",
}
_CASE = pytest.StashKey["Case"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vacate", "GPU and host memory checks")
    group.addoption("--vacate-update-baseline", action="store_true", help="Accept this run's peaks as the baseline.")
    group.addoption("--vacate-require-gpu", action="store_true", help="Fail a GPU check that has no GPU to run on.")
    parser.addini("vacate_limit_gpu_memory", "The default for the limit_gpu_memory marker.")
    parser.addini("vacate_limit_host_memory", "The default for the limit_host_memory marker.")
    parser.addini("vacate_no_gpu_leak", "The default for the no_gpu_leak marker.", type="bool", default=False)
    parser.addini("vacate_baseline", "The baseline file, from the root folder.", default="vacate-baseline.json")
    parser.addini("vacate_relative_tolerance", "A peak may grow by this share...", default="10%")
    parser.addini("vacate_absolute_tolerance", "...or by this size, whichever is more.", default="32MiB")


def pytest_configure(config: pytest.Config) -> None:
    for name, text in _MARKERS.items():
        config.addinivalue_line("markers", name + text)
    if not hasattr(config, "workerinput"):  # under xdist, only the controller sees every test
        config.pluginmanager.register(_Collector(config))


def _case_of(item: pytest.Item) -> "Case":
    from ._case import Case

    if _CASE not in item.stash:
        item.stash[_CASE] = Case(item)
    return item.stash[_CASE]


@pytest.fixture
def vacate_memory(request: pytest.FixtureRequest) -> "VacateMemory":
    """Call it with a function or stage and its arguments: it runs in a fresh worker, and gives a Result."""
    from ._fixture import VacateMemory

    return VacateMemory(lambda: _case_of(request.node))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    marked = any(item.get_closest_marker(name) or item.config.getini(f"vacate_{name}") for name in _MARKERS)
    if not marked and "vacate_memory" not in getattr(item, "fixturenames", ()):
        return (yield)
    with _case_of(item).checking():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if call.when == "call" and _CASE in item.stash:
        report.vacate = item.stash[_CASE].row
        if call.excinfo and not item.config.getoption("usepdb", False):
            _let_go(call.excinfo.value)
    if call.when == "teardown" and _CASE in item.stash:  # a test that is run again starts afresh
        del item.stash[_CASE]
    return report


def _let_go(error: BaseException | None) -> None:
    """Clear a failure's frames, whose variables may be tensors. The report already has its text."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if sys.version_info < (3, 13):
                frame.f_locals  # noqa: B018 - reading it refreshes the copy that pytest's look has left
        error = error.__cause__ or error.__context__
    gc.collect()


class _Collector:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._rows: list[dict[str, Any]] = []
        self._news: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if row := getattr(report, "vacate", None):
            self._rows.append({**row, "passed": report.passed})

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._config.getoption("vacate_update_baseline"):
            return
        from . import _baseline

        path = _baseline.path_of(self._config)
        accepted = [row for row in self._rows if row["passed"] and row["machine"]]
        try:
            _baseline.update(path, accepted)
            self._news.append(f"The baseline in {path} has the peaks of {len(accepted)} tests from this run.")
        except (OSError, ValueError) as error:
            self._news.append(f"The baseline was not written: {error}")
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._rows and not self._news:
            return
        terminalreporter.section("vacate: peak memory")
        for row in [
            {"gpu": "GPU", "host": "host", "test": "test", "notes": []},
            *sorted(self._rows, key=lambda row: row["test"]),
        ]:
            notes = f"  ({'; '.join(row['notes'])})" if row["notes"] else ""
            terminalreporter.line(f"{row['gpu']:>10} {row['host']:>10}  {row['test']}{notes}")
        for line in self._news:
            terminalreporter.line(line)
