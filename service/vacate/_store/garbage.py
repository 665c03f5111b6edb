"""Free old attempts. Kept are the running ones, each stage's latest result, and what those refer to."""

import fcntl
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from .workspace import MAP_FILE, RunHeader, Workspace


@dataclass(frozen=True)
class Garbage:
    attempts: list[Path]
    bytes: int


def collect(workspace: Workspace, *, dry_run: bool) -> Garbage:
    with workspace.locked(alone=True):
        manifests = workspace.manifests()
        kept, leftovers = _claimed(workspace)
        # A withheld attempt does not displace the published one before it.
        latest = {(path.parent.name, manifest.slot): (age, manifest) for age, (path, manifest) in enumerate(manifests)}
        for (shelf, slot), (age, manifest) in latest.items():
            if shelf == "published" or age > latest.get(("published", slot), (-1,))[0]:
                kept.add(manifest.attempt)
        todo = list(kept)
        while todo:
            for attempt in workspace.refers(todo.pop()):
                if attempt not in kept:
                    kept.add(attempt)
                    todo.append(attempt)
        doomed = sorted(folder for folder in (workspace.root / "attempts").glob("*") if folder.name not in kept)
        garbage = Garbage(doomed, _bytes_freed([*doomed, *leftovers]))
        if not dry_run:
            for path, manifest in manifests:  # first, so that no manifest ever names a half-removed attempt
                if manifest.attempt not in kept:
                    path.unlink(missing_ok=True)
    if not dry_run:
        for folder in (*doomed, *leftovers):
            shutil.rmtree(folder, ignore_errors=True)
    return garbage


def _claimed(workspace: Workspace) -> tuple[set[str], list[Path]]:
    """The attempts of open runs and of each pipeline's last run, and what killed runs left behind."""
    kept: set[str] = set()
    last: dict[tuple[str, ...], tuple[float, list[str]]] = {}
    leftovers: list[Path] = []
    for folder in (workspace.root / "runs").glob("*/"):
        run = workspace.read(folder / "run.json", RunHeader)
        if run is None or not (folder / "claims").exists():
            continue
        with (folder / "claims").open() as file:
            attempts = file.read().split()
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                kept.update(attempts)
                continue
        leftovers += folder.glob("constants")
        last[tuple(run.finals)] = max(last.get(tuple(run.finals), (0, [])), (run.began, attempts))
    shelved = {manifest.attempt for _, manifest in workspace.manifests()}
    shelved.update(path.parent.name for path in (workspace.root / "attempts").glob(f"*/{MAP_FILE}"))
    return kept.union(*(shelved.intersection(attempts) for _, attempts in last.values())), leftovers


def _bytes_freed(folders: list[Path]) -> int:
    """A file that a kept attempt also links to frees nothing."""
    links_left: dict[int, tuple[int, int]] = {}
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in names:
                status = os.lstat(os.path.join(parent, name))
                links_left[status.st_ino] = links_left.get(status.st_ino, (status.st_nlink,))[0] - 1, status.st_size
    return sum(size for left, size in links_left.values() if not left)
