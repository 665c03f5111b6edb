"""`vacate gc`: free a workspace's old attempts."""

from pathlib import Path
from typing import Annotated

import typer

from vacate_monitors.units import format_size

from .._display.text import plain
from .._errors import WorkspaceError
from .._store import garbage
from .._store.workspace import Workspace
from .terminal import stop


def command(
    workspace: Annotated[Path, typer.Option(help="The workspace to clean.")] = Path(".vacate"),
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
) -> None:
    """Remove old attempts. Running ones, each stage's latest result, and what those refer to are kept."""
    try:
        found = garbage.collect(Workspace(workspace, create=False), dry_run=dry_run)
    except (WorkspaceError, OSError) as error:
        stop(str(error))
    for folder in found.attempts:
        print(f"{'would remove' if dry_run else 'removed'} {plain(str(folder))}")
    count = f"{len(found.attempts)} attempt{'s' * (len(found.attempts) != 1)}"
    print(f"{'Would free' if dry_run else 'Freed'} {format_size(found.bytes)} in {count}.")
