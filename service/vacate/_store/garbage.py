"""Free old attempts. Kept are the latest result for each set of arguments, those in use, and what they refer to."""

import contextlib
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from . import checkpoints, items, journal, logs
from .workspace import MAP_FILE, RETURNED_FILE, Returned, RunHeader, Workspace

_JUST_RETURNED_SECONDS = 3600.0


@dataclass(frozen=True)
class Garbage:
    attempts: list[Path]
    checkpoints: list[Path]
    logs: list[Path]
    bytes: int


def collect(workspace: Workspace, *, dry_run: bool, older_than: float | None = None) -> Garbage:
    """With `older_than`, a result that no run has made or reused for so many seconds goes too."""
    since = 0.0 if older_than is None else time.time() - older_than
    with workspace.locked(alone=True):
        manifests = workspace.manifests()
        kept, leftovers, latest_runs = _claimed(workspace, since)
        kept |= _unfinished_maps(workspace, since)
        # A withheld attempt does not displace the published one before it.
        latest = {(path.parent.name, one.subject): (age, path, one) for age, (path, one) in enumerate(manifests)}
        for (shelf, subject), (age, path, manifest) in latest.items():
            if shelf == "published" or age > latest.get(("published", subject), (-1,))[0]:
                with contextlib.suppress(FileNotFoundError):
                    kept.update([manifest.attempt] * (path.stat().st_mtime >= since))
        todo = list(kept)
        while todo:
            for attempt in workspace.refers(todo.pop()):
                if attempt not in kept:
                    kept.add(attempt)
                    todo.append(attempt)
        doomed = sorted(folder for folder in (workspace.root / "attempts").glob("*") if folder.name not in kept)
        stale = checkpoints.unused_since(workspace, since)
        with_logs = kept | latest_runs
        old_logs = [path for attempt, path in logs.by_attempt(workspace).items() if attempt not in with_logs]
        freed = _bytes_freed([*doomed, *stale, *leftovers]) + sum(path.stat().st_size for path in old_logs)
        garbage = Garbage(doomed, stale, old_logs, freed)
        if not dry_run:
            for path, manifest in manifests:  # first, so that no manifest ever names a half-removed attempt
                if manifest.attempt not in kept:
                    path.unlink(missing_ok=True)
    if not dry_run:
        for folder in (*doomed, *stale, *leftovers):
            shutil.rmtree(folder, ignore_errors=True)
        for path in old_logs:
            path.unlink(missing_ok=True)
        for folder in stale:
            folder.with_suffix(".reads").unlink(missing_ok=True)
    return garbage


def _unfinished_maps(workspace: Workspace, since: float) -> set[str]:
    """The attempts of maps that have done some items, unless a finished map has all of those items too."""
    paths = (workspace.root / "attempts").glob(f"*/{MAP_FILE}")
    headers = {path.parent: header for path in paths if (header := workspace.read(path, items.Header))}
    found = set()
    for folder, header in headers.items():
        with contextlib.suppress(FileNotFoundError):
            if not header.finished and any(items.lines_in(folder, header)) and folder.stat().st_mtime >= since:
                found.add(folder.name)
    return found.difference(*(header.includes for header in headers.values()))


def _claimed(workspace: Workspace, since: float) -> tuple[set[str], list[Path], set[str]]:
    """The attempts of open runs, of those just returned and of each pipeline's last, and what killed runs left.

    Last come all the attempts of each pipeline's last run, since the logs of those that failed are still wanted.
    """
    returned: list[tuple[RunHeader, Returned]] = []
    kept: set[str] = set()
    last: dict[tuple[str, ...], tuple[float, list[str]]] = {}
    leftovers: list[Path] = []
    for folder in (workspace.root / "runs").glob("*/"):
        run = workspace.read(folder / "run.json", RunHeader)
        if run is None or not (folder / "claims").exists():
            continue
        attempts, is_open = journal.attempts_of(folder)
        if is_open:
            kept.update(attempts)
            continue
        leftovers += folder.glob("constants")
        if run.began >= since:
            last[tuple(run.finals)] = max(last.get(tuple(run.finals), (0, [])), (run.began, attempts))
        if (
            end := workspace.read(folder / RETURNED_FILE, Returned)
        ) and end.ended > time.time() - _JUST_RETURNED_SECONDS:
            returned.append((run, end))
    last_of_caller = {end.caller: end for _, end in sorted(returned, key=lambda pair: pair[1].ended)}
    for run, end in returned:
        # A command has exited by the time that its files are opened. They are current until a later run has begun.
        is_current = end.ended >= max(since, last.get(tuple(run.finals), (0,))[0])
        if is_current or (last_of_caller[end.caller] is end and _is_alive(*end.caller[:2])):
            kept.update(end.attempts)
    shelved = {manifest.attempt for _, manifest in workspace.manifests()}
    shelved.update(path.parent.name for path in (workspace.root / "attempts").glob(f"*/{MAP_FILE}"))
    latest = {attempt for _, attempts in last.values() for attempt in attempts}
    return kept | (shelved & latest), leftovers, latest


def _is_alive(pid: int, began: float) -> bool:
    with contextlib.suppress(psutil.Error):
        return abs(psutil.Process(pid).create_time() - began) < 2
    return False


def _bytes_freed(folders: list[Path]) -> int:
    """A file that a kept attempt also links to frees nothing."""
    links_left: dict[int, tuple[int, int]] = {}
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in names:
                status = os.lstat(os.path.join(parent, name))
                links_left[status.st_ino] = links_left.get(status.st_ino, (status.st_nlink,))[0] - 1, status.st_size
    return sum(size for left, size in links_left.values() if not left)
