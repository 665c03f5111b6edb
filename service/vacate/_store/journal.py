"""A run's record: each stage's report and timeline, one line each, in the order they ended."""

import contextlib
import fcntl
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from .._errors import WorkspaceError
from .._events import log
from .._report import Report, report_from_dict
from .files import to_json, write_json
from .workspace import FORMAT, RunHeader, Workspace

_REPORTS_FILE = "reports.jsonl"


Timeline = dict[str, Any]


class _Worker(msgspec.Struct):
    report: dict[str, Any]
    timeline: Timeline | None


class _Line(msgspec.Struct):
    format: int
    index: int
    inputs: list[int]
    attempt: str | None
    ended: float
    report: dict[str, Any]
    timeline: Timeline | None
    workers: list[_Worker] = []  # of a map

    def __post_init__(self) -> None:
        self.as_entry()

    def as_entry(self) -> "Entry":
        workers = [
            Entry(self.index, [], self.ended, report_from_dict(one.report), one.timeline) for one in self.workers
        ]
        return Entry(
            self.index, self.inputs, self.ended, report_from_dict(self.report), self.timeline, workers, self.attempt
        )


@dataclass(frozen=True)
class Entry:
    index: int
    inputs: list[int]
    ended: float
    report: Report
    timeline: Timeline | None
    workers: Sequence["Entry"] = ()
    attempt: str | None = None


class Journal:
    def __init__(self, workspace: Workspace, finals: list[str]) -> None:
        name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:6]}"
        self.folder = workspace.root / "runs" / name
        self._latest: dict[str, int] = {}
        self._workspace, self._count = workspace, 0
        try:
            self.folder.mkdir()
            write_json(self.folder / "run.json", RunHeader(FORMAT, time.time(), finals))
        except OSError as error:
            raise workspace.unusable(error) from error

    def keep(
        self,
        index: int,
        inputs: list[int],
        report: Report,
        timeline: Timeline | None,
        attempt: str | None = None,
        workers: Sequence[tuple[Report, Timeline | None]] = (),
    ) -> None:
        stored = [_Worker(one.to_dict(), its_timeline) for one, its_timeline in workers]
        line = _Line(FORMAT, index, inputs, attempt, time.time(), report.to_dict(), timeline, stored)
        try:
            with (self.folder / _REPORTS_FILE).open("a", encoding="utf-8") as file:
                file.write(to_json(line) + "\n")
        except OSError as error:
            log.warning("vacate: the report of stage %r could not be stored: %s", report.stage, error)

    def entries(self) -> list[Entry]:
        return entries_of(self._workspace, self.folder)[0]

    def keep_by_name(self, node: str, upstream: Sequence[str], report: Report, timeline: Timeline | None) -> None:
        """For another orchestrator's graph, whose nodes have names and are not known in advance."""
        self.keep(self._count, [self._latest[name] for name in upstream if name in self._latest], report, timeline)
        self._latest[node], self._count = self._count, self._count + 1


def find_run(workspace: Workspace, name: str | None) -> Path:
    """The folder of the run whose name starts with `name`; by default, of the latest."""
    runs = {
        folder: run
        for folder in (workspace.root / "runs").glob("*/")
        if (run := workspace.read(folder / "run.json", RunHeader))
    }
    newest_first = sorted(runs, key=lambda folder: -runs[folder].began)
    matches = [folder for folder in newest_first if folder.name.startswith(Path(name or "").name)]
    if not matches or (name and len(matches) > 1):
        problem = f"{len(matches)} runs match {name!r}" if runs else "there is no run yet"
        some = ", ".join(folder.name for folder in (matches or newest_first)[:5])
        raise WorkspaceError(f"{problem} in {workspace.root}." + (f" The latest are {some}." if some else ""))
    return matches[0]


def attempts_of(folder: Path) -> tuple[list[str], bool]:
    """The attempts that a run has made or used so far, and whether the run is still open."""
    with contextlib.suppress(FileNotFoundError), (folder / "claims").open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            is_open = False
        except BlockingIOError:
            is_open = True
        return list(dict.fromkeys(file.read().split())), is_open
    return [], False


def entries_of(workspace: Workspace, folder: Path) -> tuple[list[Entry], int]:
    """A run's entries, and the number of damaged lines, such as a killed run can leave."""
    path = folder / _REPORTS_FILE
    lines = [workspace.parse(text, path, _Line) for text in (path.read_bytes().splitlines() if path.exists() else ())]
    latest = {one.index: one.as_entry() for one in lines if one}  # a reused node may be computed after all
    return list(latest.values()), lines.count(None)
