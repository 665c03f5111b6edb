"""The `vacate` command. Exit codes: 0 done, 1 a stage failed, 2 bad usage, 3 outputs withheld."""

import io
import sys
from typing import Annotated

import typer

from .. import _api as _api  # for the public names in messages
from . import cancel, doctor, execute, gc, logs, report, run, serve, stack, status, transform

_OWN_FLAGS_FIRST = {"allow_interspersed_args": False}

app = typer.Typer(
    help="Run GPU work in stages, and get its outputs only once its GPU memory is verified free.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        print(f"vacate {metadata.version('vacate')}")
        raise typer.Exit


@app.callback()
def _main(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the release.")] = False,
) -> None:
    pass


app.command("run", short_help="Run a pipeline from a Python file.")(run.command)
app.command("exec", short_help="Run a program as a stage.", context_settings=_OWN_FLAGS_FIRST)(execute.command)
app.command("transform", short_help="Run a TensorFlow Transform job.")(transform.command)
app.command("status", short_help="Show who has each GPU, and who is waiting.")(status.command)
app.command("stack", short_help="Show where a running stage is.")(stack.command)
app.command("cancel")(cancel.command)
app.command("logs")(logs.command)
app.command("report", short_help="Write an HTML page about a run.")(report.command)
app.command("serve", short_help="Serve metrics and status over HTTP.")(serve.command)
app.command("doctor")(doctor.command)
app.command("gc")(gc.command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="vacate")
