"""The `vacate` command. Exit codes: 0 done, 1 a stage failed, 2 bad usage, 3 outputs withheld."""

import io
import sys

import typer

from .. import _api as _api  # for the public names in messages
from . import cancel, doctor, execute, gc, logs, report, run, serve, stack, status, transform

app = typer.Typer(
    help="Run GPU work in stages, and get its outputs only once its GPU memory is verified free.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(run.command)
app.command("exec", context_settings={"allow_interspersed_args": False})(execute.command)
app.command("transform")(transform.command)
app.command("status")(status.command)
app.command("stack")(stack.command)
app.command("cancel")(cancel.command)
app.command("logs")(logs.command)
app.command("report")(report.command)
app.command("serve")(serve.command)
app.command("doctor")(doctor.command)
app.command("gc")(gc.command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="vacate")
