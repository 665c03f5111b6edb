"""`vacate gc`: free a workspace's old attempts."""

import re
from pathlib import Path
from typing import Annotated

import typer

from vacate_monitors.units import format_size

from .._errors import WorkspaceError
from .._store import garbage
from .._store.workspace import Workspace
from .._text import plain
from .terminal import stop

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_AGE = re.compile(r"(\d+(?:\.\d+)?) *(s|sec|second|m|min|minute|h|hour|d|day|w|week)s?")


def command(
    workspace: Annotated[Path, typer.Option(help="The workspace to clean.")] = Path(".vacate"),
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    older_than: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Also remove results and checkpoints unused for this long, such as 30d."),
    ] = None,
) -> None:
    """Remove old attempts. The latest result for each set of arguments is kept, with all that is in use."""
    try:
        found = garbage.collect(Workspace(workspace, create=False), dry_run=dry_run, older_than=_seconds(older_than))
    except (WorkspaceError, OSError) as error:
        stop(str(error))
    for folder in (*found.attempts, *found.checkpoints, *found.logs):
        print(f"{'would remove' if dry_run else 'removed'} {plain(str(folder))}")
    count = f"{len(found.attempts)} attempt{'s' * (len(found.attempts) != 1)}"
    count += f" and {len(found.checkpoints)} checkpoint{'s' * (len(found.checkpoints) != 1)}" * bool(found.checkpoints)
    count += f" and {len(found.logs)} log{'s' * (len(found.logs) != 1)}" * bool(found.logs)
    print(f"{'Would free' if dry_run else 'Freed'} {format_size(found.bytes)} in {count}.")


def _seconds(age: str | None) -> float | None:
    if age is None or age == "0":
        return None if age is None else 0.0
    if not (found := _AGE.fullmatch(age.strip().lower())) or found[0].endswith("ms"):
        stop(f"--older-than {age!r} is not an age; write it like 90m, 12h, 30d or 2w.")
    return float(found[1]) * _UNITS[found[2][0]]
