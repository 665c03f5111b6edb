"""`vacate run FILE[:NAME]`: run a pipeline, show its progress, and close with a table."""

import contextlib
import json
import os
import reprlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from .._core import executors
from .._graph.graph import Graph
from .._nodes import Node
from .._options import Options
from .._report import FORMAT
from .._stage import Stage
from .._text import plain
from . import running
from .terminal import stop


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
    priority: Annotated[int | None, typer.Option(help="For every stage: a higher one goes first.")] = None,
    queue_timeout: Annotated[float | None, typer.Option(help="For every stage: seconds to wait for a GPU.")] = None,
    executor: Annotated[str, typer.Option(metavar="local|ray", help="Where the stages run.")] = "local",
    profile: Annotated[bool, typer.Option("--profile", help="For every stage: show which lines take memory.")] = False,
) -> None:
    """Run the pipeline in FILE: a node, a list or dict of nodes, or a function that returns one."""
    given: dict[str, Any] = {"on_unreleased": on_unreleased, "release_timeout": release_timeout}
    given |= {"priority": priority, "queue_timeout": queue_timeout, "profile": profile or None}
    options = {name: value for name, value in given.items() if value is not None}
    try:
        Options().changed(options)
        executors.check_name(executor)
    except ValueError as error:
        stop(str(error))
    with _stdout_to_stderr() if as_json else contextlib.nullcontext():
        ran = running.watch(_load(target, options), workspace, resume, max_workers, keep_going, executor=executor)
    if as_json:
        print(json.dumps({"format": FORMAT, "reports": [report.to_dict() for report in ran.reports]}))
    elif ran.reports:
        running.summarise(ran)
        if ran.value is not None:
            brief = reprlib.Repr()
            brief.maxstring = brief.maxother = 300
            brief.maxdict = 10
            print(f"Result: {plain(brief.repr(ran.value), one_line=False)}")
    raise SystemExit(ran.exit_code)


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
    file, name = running.parts_of(target, "pipeline")
    with running.loading(file, "sets `pipeline = some_stage.bind(...)`") as module:
        if not hasattr(module, name):
            nodes = [key for key, value in vars(module).items() if isinstance(value, Node)]
            remedy = f"try {file}:{nodes[-1]}" if nodes else f"add `{name} = some_stage.bind(...)`"
            stop(f"{file} defines no {name!r}; {remedy}.")
        pipeline = getattr(module, name)
        if callable(pipeline) and not isinstance(pipeline, Stage):
            pipeline = pipeline()
    try:
        return Graph(pipeline, options)
    except (TypeError, ValueError) as error:
        stop(f"{name!r} in {file} is not a pipeline: {error}")
