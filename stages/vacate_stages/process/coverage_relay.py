"""If coverage.py measures the caller, measure the worker too, and add its lines to the caller's data."""

import contextlib
import sys
import threading
import warnings
from typing import Any

from ..messages import Covered

_lock = threading.Lock()


def _current() -> Any:
    kind = getattr(sys.modules.get("coverage"), "Coverage", None)
    return kind.current() if kind else None


def settings() -> dict[str, Any] | None:
    """What a worker needs in order to measure the same files."""
    if (current := _current()) is None:
        return None
    scope = getattr(current, "_inorout", None)  # it has the folders as they were resolved before any chdir
    folders = getattr(scope, "source_dirs", None) or getattr(scope, "source", None)
    found = {name: current.get_option(f"run:{name}") for name in ("branch", "relative_files", "concurrency")}
    return found | {
        "concurrency": [one for one in found["concurrency"] or () if one != "multiprocessing"] or None,
        "source": (folders or None) if scope else current.get_option("run:source"),
        **{name: getattr(scope, name, None) or None for name in ("source_pkgs", "include", "omit")},
    }


class Meter:
    def __init__(self, chosen: dict[str, Any]) -> None:
        import coverage

        chosen = {name: value for name, value in chosen.items() if name != "relative_files"}
        self._coverage = coverage.Coverage(data_file=None, config_file=False, **chosen)
        self._coverage.set_option(
            "run:disable_warnings",
            ["no-data-collected", "module-not-imported", "module-not-measured", "include-ignored", "already-imported"],
        )
        self._coverage.start()

    def so_far(self) -> Covered:
        with warnings.catch_warnings(action="ignore"):
            data = self._coverage.get_data()
        read = data.arcs if data.has_arcs() else data.lines
        return Covered({file: found for file in data.measured_files() if (found := read(file))}, data.has_arcs())


def deliver(covered: Covered) -> None:
    if (current := _current()) is None or not covered.files:
        return
    from coverage.files import relative_filename

    name = relative_filename if current.get_option("run:relative_files") else str
    with _lock, contextlib.suppress(Exception):
        data = current._collector.covdata  # get_data would warn of all that has not run yet
        (data.add_arcs if covered.are_arcs else data.add_lines)(
            {name(file): one for file, one in covered.files.items()}
        )
