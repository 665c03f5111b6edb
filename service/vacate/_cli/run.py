"""`vacate run FILE[:NAME]`: run a pipeline, show its progress, and close with a table."""

import contextlib
import json
import os
import reprlib
import signal
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

from vacate_monitors.verdict import Verdict
from vacate_stages.transport.failures import WorkerTraceback

from .._display import advice
from .._display.text import plain
from .._errors import VacateError, WorkspaceError
from .._graph import coordinator
from .._graph.graph import Graph
from .._nodes import Node
from .._options import Options
from .._report import FORMAT, SUMMARY_HEADINGS, Report, summary_of
from .._stage import Stage
from .._store.journal import Journal
from . import terminal
from .progress import Progress
from .terminal import say, stop

_MODULE = "__vacate_pipeline__"  # not importable, so its code travels by value and its top level runs once


def command(
    target: Annotated[str, typer.Argument(metavar="FILE[:NAME]", help="A Python file. NAME defaults to 'pipeline'.")],
    workspace: Annotated[Path, typer.Option(help="The folder for outputs and reports.")] = Path(".vacate"),
    resume: Annotated[
        bool, typer.Option("--resume", help="Reuse results whose code and inputs are unchanged.")
    ] = False,
    max_workers: Annotated[int | None, typer.Option(min=1, help="The most stages to run at once.")] = None,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="After a failure, run all that does not depend on it.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print only the reports on stdout, as JSON.")] = False,
    on_unreleased: Annotated[
        str | None, typer.Option(metavar="raise|warn", help="For every stage: what to do if its memory stays in use.")
    ] = None,
    release_timeout: Annotated[
        float | None, typer.Option(help="For every stage: seconds to wait for its memory.")
    ] = None,
) -> None:
    """Run the pipeline in FILE: a node, a list or dict of nodes, or a function that returns one."""
    given: dict[str, Any] = {"on_unreleased": on_unreleased, "release_timeout": release_timeout}
    options = {name: value for name, value in given.items() if value is not None}
    try:
        Options().changed(options)
    except ValueError as error:
        stop(str(error))
    terminal.show_events_not_logs()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    progress, code, value = Progress(), 0, None
    journals: list[Journal] = []
    with _stdout_to_stderr() if as_json else contextlib.nullcontext():
        graph = _load(target, options)
        try:
            with contextlib.closing(progress):
                value = coordinator.run_graph(
                    graph, workspace, resume, max_workers, progress.show, keep_going, journals.append
                ).value
        except KeyboardInterrupt:
            say("vacate: interrupted")
            code = terminal.INTERRUPTED
        except SystemExit as signalled:
            code = int(signalled.code or 0)
        except Exception as error:
            _explain(error)
            unusable = isinstance(error, WorkspaceError) and not progress.reports
            code = terminal.BAD_USAGE if unusable else terminal.exit_code(error)
    if as_json:
        print(json.dumps({"format": FORMAT, "reports": [report.to_dict() for report in progress.reports.values()]}))
    elif progress.reports:
        _summarise(list(progress.reports.values()), journals[0], value)
    raise SystemExit(code)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _load(target: str, options: dict[str, Any]) -> Graph:
    file, _, name = (target, "", "pipeline") if os.path.exists(target) or ":" not in target else target.rpartition(":")
    path = Path(file).absolute()
    if not path.is_file():
        stop(f"there is no file {file}. Give a Python file that sets `pipeline = some_stage.bind(...)`.")
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__, sys.argv[:] = str(path), [file]
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        if not hasattr(module, name):
            nodes = [key for key, value in vars(module).items() if isinstance(value, Node)]
            remedy = f"try {file}:{nodes[-1]}" if nodes else f"add `{name} = some_stage.bind(...)`"
            stop(f"{file} defines no {name!r}; {remedy}.")
        pipeline = getattr(module, name)
        if callable(pipeline) and not isinstance(pipeline, Stage):
            pipeline = pipeline()
    except Exception as error:
        frames = error.__traceback__
        say("".join(traceback.format_exception(type(error), error, frames and frames.tb_next)).rstrip())
        stop(f"{file} could not be loaded.")
    try:
        return Graph(pipeline, options)
    except (TypeError, ValueError) as error:
        stop(f"{name!r} in {file} is not a pipeline: {error}")


def _explain(error: Exception) -> None:
    """The worker's traceback says where it went wrong; ours would only be in the way."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, WorkerTraceback):
        cause = cause.__cause__
    if cause:
        say(str(cause))
    if isinstance(error, VacateError) or not cause:
        say(f"\n{type(error).__name__}: {error}")
    for note in getattr(error, "__notes__", ()):
        say(note)


def _summarise(reports: list[Report], journal: Journal, value: Any) -> None:
    print()
    terminal.print_table(SUMMARY_HEADINGS, map(summary_of, reports))
    print()
    verdicts = {report.verdict for report in reports} - {None}
    if verdicts == {Verdict.NO_GPU}:
        print("No GPU was used: every stage ran on the CPU, and no GPU memory was checked.")
    else:
        with contextlib.suppress(OSError, WorkspaceError):
            for sentence in advice.on_budgets(journal.entries()):
                print(plain(sentence))
    if value is not None:
        brief = reprlib.Repr()
        brief.maxstring = brief.maxother = 300
        brief.maxdict = 10
        print(f"Result: {plain(brief.repr(value), one_line=False)}")
