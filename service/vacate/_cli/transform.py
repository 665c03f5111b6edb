"""`vacate transform FILE[:NAME] INPUT...`: a whole Transform job from a shell."""

import contextlib
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from .._graph.graph import Graph
from .._store import summaries
from .._text import plain
from ..tft import transform
from . import running, terminal
from .terminal import stop

Pairs = list[str] | None


def command(
    target: Annotated[
        str,
        typer.Argument(
            metavar="FILE[:NAME]",
            help="A Python file; NAME defaults to 'preprocessing_fn'. Or an earlier job's transform folder, to apply.",
        ),
    ],
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files, folders, globs or URLs.")],
    output: Annotated[str, typer.Option(metavar="tfrecord|parquet", help="The format to write.")] = "tfrecord",
    publish_to: Annotated[Path | None, typer.Option(help="Where the outputs appear, after the verdict.")] = None,
    split: Annotated[Pairs, typer.Option(metavar="NAME=SHARE", help="Divide the input. Once for each split.")] = None,
    split_by: Annotated[Pairs, typer.Option(metavar="COLUMN", help="Keep rows together that agree in it.")] = None,
    also: Annotated[
        Pairs, typer.Option(metavar="NAME=INPUT", help="A further split, which is transformed and not analysed.")
    ] = None,
    fill: Annotated[Pairs, typer.Option(metavar="COLUMN=VALUE", help="The value for a column's gaps.")] = None,
    types: Annotated[Pairs, typer.Option(metavar="COLUMN=TYPE", help="int64, float32 or string.")] = None,
    columns: Annotated[str | None, typer.Option(metavar="A,B,...", help="The names, for CSV with no header.")] = None,
    separator: Annotated[str | None, typer.Option(help="Of CSV, where it is in doubt.")] = None,
    encoding: Annotated[str | None, typer.Option(help="Of text, where it is in doubt.")] = None,
    skip_rows: Annotated[int | None, typer.Option(min=0, help="Lines above each CSV file's header.")] = None,
    skip_footer: Annotated[int | None, typer.Option(min=0, help="Rows below each CSV file's data.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Rows at a time.")] = None,
    workers: Annotated[int, typer.Option(min=1, help="Beam's processes.")] = 1,
    gpus: Annotated[int | None, typer.Option(min=0, help="0 keeps the job off the GPU.")] = None,
    gpu_memory: Annotated[str | None, typer.Option(help="Its budget, such as 8GiB or 50%.")] = None,
    workspace: Annotated[Path, typer.Option(help="The folder for outputs and reports.")] = Path(".vacate"),
    resume: Annotated[bool, typer.Option("--resume", help="Reuse the result if nothing has changed.")] = False,
) -> None:
    """Analyse the inputs with the preprocessing function in FILE, and transform them."""
    kinds, splits = dict(_pairs("--types", types)), {"train": inputs}
    for name, files in _pairs("--also", also):
        splits[name] = [*splits.get(name, ()), files]
    arguments = {
        "output": output,
        "split": {name: _number(share) for name, share in _pairs("--split", split)} or None,
        "split_by": split_by or None,
        "fill": {name: one if kinds.get(name) == "string" else _number(one) for name, one in _pairs("--fill", fill)},
        "types": kinds,
        "columns": columns and [name.strip() for name in columns.split(",")],
        "separator": "\t" if separator == r"\t" else separator,
        "encoding": encoding,
        "skip_rows": skip_rows,
        "skip_footer": skip_footer,
        "batch_size": batch_size,
        "workers": workers,
    }
    options: dict[str, Any] = {"publish_to": publish_to, "gpus": gpus, "gpu_memory": gpu_memory}
    try:
        stage = transform.options(**{name: value for name, value in options.items() if value is not None})
        graph = Graph(stage.bind(_function(target), splits if also else inputs, **arguments), {})
    except (TypeError, ValueError) as error:
        stop(str(error))
    ran = running.watch(graph, workspace, resume, users_file=f'{Path(running.parts_of(target, "")[0]).name}", line')
    if ran.reports:
        running.summarise(ran)
    if ran.value and (summary := summaries.stored_in(ran.value.transform_dir)):
        for table in summary.tables():
            terminal.print_table(*table)
            print()
        print(f"The outputs are in {plain(str(publish_to or Path(ran.value.transform_dir).parent))}.")
    elif any("=" in (report.error or "") for report in ran.reports):
        terminal.say("Here, arguments are flags: skip_rows=1 is --skip-rows 1, and fill={'x': 0} is --fill x=0.")
    raise SystemExit(ran.exit_code)


def _function(target: str) -> Any:
    if os.path.isdir(target):
        return Path(target)
    file, name = running.parts_of(target, "preprocessing_fn")
    with running.loading(file, "defines preprocessing_fn(inputs)") as module:
        if not callable(function := getattr(module, name, None)):
            stop(f"{file} defines no function {name!r}; name the preprocessing function, as in {file}:NAME.")
    return function


def _pairs(flag: str, texts: Pairs) -> list[tuple[str, str]]:
    parts = [text.partition("=") for text in texts or ()]
    for name, _, _ in (one for one in parts if not one[1]):
        stop(f"{flag} needs a name, an equals sign and a value, not {name!r}. Give the flag once for each.")
    return [(name, value) for name, _, value in parts]


def _number(text: str) -> int | float | str:
    """The text as a number, or unchanged if it is not a number."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text
