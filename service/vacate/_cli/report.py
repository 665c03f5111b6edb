"""`vacate report [RUN]`: one run as a self-contained page."""

from pathlib import Path
from typing import Annotated

import typer

from .._errors import WorkspaceError
from .._report import Status
from .._store import journal, logs
from .._store.workspace import Workspace
from .._text import plain
from .terminal import stop


def command(
    run: Annotated[str | None, typer.Argument(help="A name in the workspace's runs folder, or its start.")] = None,
    workspace: Annotated[Path, typer.Option(help="The folder that keeps the run.")] = Path(".vacate"),
    output: Annotated[Path, typer.Option(help="The file to write.")] = Path("vacate-report.html"),
) -> None:
    """Write an HTML page with a run's memory over time, its graph and its verdicts. The default is the latest run."""
    try:
        place = Workspace(workspace, create=False)
        folder = journal.find_run(place, run)
        entries, damaged = journal.entries_of(place, folder)
        if not entries:
            stop(f"no stage of run {folder.name} has ended yet. Try again later, or name another run.")
        from .._page import page

        if any(entry.report.status is Status.FAILED for entry in entries):  # it then quotes logs, which are private
            output.touch(0o600)
            output.chmod(0o600)
        output.write_text(page.render(folder.name, entries, damaged, logs.by_attempt(place)), encoding="utf-8")
    except ModuleNotFoundError as error:
        stop(f"the report needs {error.name}; install vacate with its 'report' extra.")
    except (WorkspaceError, OSError) as error:
        stop(str(error))
    print(f"Wrote {plain(str(output))} for run {folder.name}.")
