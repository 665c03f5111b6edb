"""What `run` and `transform` share: load the user's file, run a graph with its progress, and say how it went."""

import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from vacate_monitors.verdict import Verdict
from vacate_stages.transport.failures import WorkerTraceback

from .. import _budget_advice
from .._errors import VacateError, WorkspaceError
from .._graph import coordinator
from .._graph.graph import Graph
from .._report import SUMMARY_HEADINGS, Report, summary_of
from .._store.journal import Journal
from .._text import plain
from . import terminal
from .progress import Progress
from .terminal import say, stop

_MODULE = "__vacate_pipeline__"  # not importable, so its code travels by value and its top level runs once


class Ran(NamedTuple):
    exit_code: int
    value: Any
    reports: list[Report]
    journals: list[Journal]  # one, unless the workspace was unusable


def parts_of(target: str, usual_name: str) -> tuple[str, str]:
    """The file and the name in FILE[:NAME]."""
    file, _, name = (target, "", usual_name) if os.path.exists(target) or ":" not in target else target.rpartition(":")
    return file, name


@contextlib.contextmanager
def loading(file: str, purpose: str) -> Iterator[ModuleType]:
    """Report an exception in the block as an error in the user's file."""
    path = Path(file).absolute()
    if not path.is_file():
        stop(f"there is no file {file}. Give a Python file that {purpose}.")
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__, sys.argv[:] = str(path), [file]
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        yield module
    except Exception as error:
        frames = error.__traceback__
        while frames and Path(frames.tb_frame.f_code.co_filename).parent == Path(__file__).parent:
            frames = frames.tb_next
        say("".join(traceback.format_exception(type(error), error, frames)).rstrip())
        stop(f"{file} could not be loaded.")


def watch(
    graph: Graph,
    workspace: Path,
    resume: bool,
    max_workers: int | None = None,
    keep_going: bool = False,
    users_file: str = "",
    executor: str | None = None,
) -> Ran:
    """With `users_file`, a worker's traceback is shown only if it leads through that file."""
    terminal.show_events_not_logs()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    progress, code, value = Progress(), 0, None
    journals: list[Journal] = []
    try:
        value = coordinator.run_graph(
            graph, workspace, resume, max_workers, progress.show, keep_going, journals.append, executor
        ).value
    except KeyboardInterrupt as error:
        say("vacate: interrupted")
        terminal.say_notes(error)
        code = terminal.INTERRUPTED
    except SystemExit as signalled:
        terminal.say_notes(signalled)
        code = int(signalled.code or 0)
    except Exception as error:
        _explain(error, users_file)
        unusable = isinstance(error, WorkspaceError) and not progress.reports
        code = terminal.BAD_USAGE if unusable else terminal.exit_code(error)
    return Ran(code, value, list(progress.reports.values()), journals)


def _explain(error: Exception, users_file: str) -> None:
    """The worker's traceback says where it went wrong; ours would only be in the way."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, WorkerTraceback):
        cause = cause.__cause__
    cause = cause if cause and users_file in str(cause) else None
    if cause:
        say(str(cause))
    if isinstance(error, VacateError) or not cause:
        say(f"\n{type(error).__name__}: {error}")
    terminal.say_notes(error)


def summarise(ran: Ran) -> None:
    print()
    terminal.print_table(SUMMARY_HEADINGS, map(summary_of, ran.reports))
    print()
    for report in (one for one in ran.reports if one.lines):
        print(f"The lines that took memory in {plain(report.label or report.stage)}:\n{report.lines}\n")
    verdicts = {report.verdict for report in ran.reports} - {None}
    if verdicts == {Verdict.NO_GPU}:
        print("No GPU was used: every stage ran on the CPU, and no GPU memory was checked.")
    else:
        with contextlib.suppress(OSError, WorkspaceError):
            for sentence in _budget_advice.on_budgets(ran.journals[0].entries()):
                print(plain(sentence))
