"""`vacate logs [RUN]`: what a graph's stages have printed."""

import time
from pathlib import Path
from typing import Annotated

import typer

from .._errors import WorkspaceError
from .._store import journal, logs
from .._store.workspace import Workspace
from .._text import plain
from .terminal import INTERRUPTED, say, stop

_POLL_SECONDS = 0.2


def command(
    run: Annotated[str | None, typer.Argument(help="A name in the workspace's runs folder, or its start.")] = None,
    stage: Annotated[str | None, typer.Option(metavar="NAME", help="Only the stages of this name or label.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing until the run ends.")] = False,
    workspace: Annotated[Path, typer.Option(help="The folder that keeps the run.")] = Path(".vacate"),
) -> None:
    """Print the logs of a run's stages. The default is the latest run."""
    printer = _Printer(stage)
    try:
        place = Workspace(workspace, create=False)
        folder = journal.find_run(place, run)
        while True:
            attempts, is_open = journal.attempts_of(folder)
            paths = logs.by_attempt(place)  # a reused stage's is in the run that computed it
            for path in filter(None, map(paths.get, attempts)):
                printer.print_news(path)
            if not (follow and is_open):
                break
            time.sleep(_POLL_SECONDS)
    except BrokenPipeError:
        raise
    except (WorkspaceError, OSError) as error:
        stop(str(error))
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
    if printer.current is None and stage and printer.names:
        stop(f"run {folder.name} has no log of {stage!r}. There are logs of {', '.join(map(repr, printer.names))}.")
    if printer.current is None:
        say(f"No stage of run {folder.name} has printed anything, or `vacate gc` has removed the logs.")


class _Printer:
    def __init__(self, stage: str | None) -> None:
        self.current: Path | None = None
        self.names: dict[str, None] = {}
        self._stage, self._positions = stage, dict[Path, int]()

    def print_news(self, path: Path) -> None:
        header, text, self._positions[path] = logs.read(path, self._positions.get(path, 0))
        if header is None:
            raise WorkspaceError(f"{path} is damaged, or is in a newer format; upgrade vacate.")
        self.names[header.label or header.stage] = None
        if text and self._stage in (None, header.stage, header.label):
            if path != self.current:
                print(plain(f"==> {header.label or header.stage} <=="))
            self.current = path
            print(plain(text, one_line=False), end="", flush=True)
