"""The folder that keeps runs and their outputs. docs/formats.md describes what is in it.

An attempt's folder is never renamed. Its outputs count only once a manifest in ``published``
names it, and that is one atomic write. They are synced to disk while the next node runs, so after a restart
of the machine they count only if the folder also has the file that is made after that sync.
"""

import contextlib
import fcntl
import functools
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import psutil

from vacate_monitors import processes
from vacate_monitors.baseline import DeviceBaseline
from vacate_monitors.verdict import Judgement
from vacate_stages.process.descriptors import Private
from vacate_stages.process.finishing import DATA_LOST

from .._errors import WorkspaceError, not_stored, remedy_for
from .._report import report_from_dict
from . import migrations, syncing
from .files import Versioned, from_json, to_json, unique_name, write_json

T = TypeVar("T")

FORMAT = 1
MANIFEST_FORMAT = 3  # also that of a note on a worker of a map
REFERS_FILE = "refers.json"
MAP_FILE = "map.json"  # in an attempt whose items can be reused one by one
WORKERS_FILE = "workers.jsonl"
SYNCED_FILE = "synced"  # in an attempt, once its files and its manifest are on the disk
RETURNED_FILE = "returned.json"
SHELVED_FILE = "shelved.jsonl"  # while a run is open, a copy of each manifest that it has published
Shelf = Literal["published", "withheld"]
SHELVES: tuple[Shelf, ...] = ("withheld", "published")  # for one key, a withheld attempt is the newer


class Manifest(msgspec.Struct):
    format: int
    key: str
    slot: str
    parts: dict[str, str]
    attempt: str
    files: dict[str, list[int]]  # size and modification time, by path within the attempt's folder
    report: dict[str, Any]
    baselines: list[DeviceBaseline]
    subject: str  # a digest of the stage and of its own and its inputs' arguments
    judgement: Judgement
    boot: str | None = None  # of the machine that wrote it. Earlier formats have none, and were written after the sync.

    def __post_init__(self) -> None:
        report_from_dict(self.report)


class RunHeader(msgspec.Struct):
    format: int
    began: float
    finals: list[str]  # the names of its final stages


class Returned(msgspec.Struct):
    """A run has succeeded, and its caller may be about to open its files."""

    format: int
    ended: float
    caller: tuple[int, float, int]  # the process's id and start time, and the thread
    attempts: list[str]


class _Refers(msgspec.Struct):
    format: int
    attempts: list[str]


class Workspace:
    def __init__(self, root: str | os.PathLike[str], *, create: bool = True) -> None:
        self.root = Path(os.path.abspath(root))
        marker = self.root / "workspace.json"
        if not create and not marker.exists():
            raise WorkspaceError(f"{self.root} is not a vacate workspace. Name one with --workspace.")
        try:
            if self.read(marker, Versioned) is None:
                if not self.root.exists():
                    self.root.mkdir(parents=True, exist_ok=True)
                    (self.root / ".gitignore").write_text("*\n")
                self._refuse_a_strangers_folders()
                write_json(marker, Versioned(FORMAT), durable=True)
            for name in ("attempts", "runs", *SHELVES) if create else ():
                (self.root / name).mkdir(exist_ok=True)
        except OSError as error:
            raise self.unusable(error) from error

    def unusable(self, error: OSError) -> WorkspaceError:
        remedy = remedy_for(error, "Choose another, with workspace= or --workspace")
        return WorkspaceError(f"the workspace {self.root} cannot be used: {error}. {remedy}.")

    def _refuse_a_strangers_folders(self) -> None:
        """`vacate gc` empties these, so they must be ours from the start."""
        taken = [name for name in ("attempts", "runs", *SHELVES) if (self.root / name).exists()]
        if taken and not (self.root / "workspace.json").exists():
            raise WorkspaceError(f"{self.root} is no workspace, and already has a folder {taken[0]!r}. Choose another.")

    def read(self, path: Path, kind: type[T]) -> T | None:
        """A stored record, or None if it is missing or damaged. An unknown format is an error."""
        try:
            return self.parse(path.read_bytes(), path, kind)
        except FileNotFoundError:
            return None

    def parse(self, text: bytes, path: Path, kind: type[T]) -> T | None:
        is_manifest = kind is Manifest
        record = from_json(text, kind, migrations.manifest) if is_manifest else from_json(text, kind)
        stored: Any = record or from_json(text, Versioned)
        newest = MANIFEST_FORMAT if is_manifest else FORMAT
        if stored and stored.format not in range(1, newest + 1):
            raise WorkspaceError(
                f"{path} has format {stored.format!r}, and this vacate reads format {newest}. "
                "Upgrade vacate, or use another workspace."
            )
        return record

    @contextlib.contextmanager
    def locked(self, *, alone: bool = False) -> Iterator[None]:
        """Runs share this while they claim an attempt; `vacate gc` has it alone."""
        with contextlib.closing(Private(lambda: os.open(self.root / "workspace.json", os.O_RDWR))) as file:
            fcntl.flock(file.fd, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            yield

    def folder(self, attempt: str) -> Path:
        return self.root / "attempts" / attempt

    def manifest_path(self, shelf: Shelf, key: str) -> Path:
        return self.root / shelf / f"{key}.json"

    def manifests(self) -> list[tuple[Path, Manifest]]:
        """Every sound manifest, the one that was used longest ago first."""
        found = []
        for path in (path for shelf in SHELVES for path in (self.root / shelf).glob("*.json")):
            with contextlib.suppress(FileNotFoundError):
                if manifest := self.read(path, Manifest):
                    found.append((path.stat().st_mtime_ns, path, manifest))
        return [(path, manifest) for _, path, manifest in sorted(found, key=lambda entry: entry[:2])]

    def shelve(self, shelf: Shelf, manifest: Manifest) -> Manifest:
        """Store a manifest, and give it as it is stored. One that is there already is only marked as used."""
        path = self.manifest_path(shelf, manifest.key)
        stored = self.read(path, Manifest)
        if stored and stored.attempt == manifest.attempt:
            manifest = msgspec.structs.replace(manifest, boot=stored.boot)
        if not (stored and msgspec.structs.replace(stored, report=manifest.report) == manifest and _mark_as_used(path)):
            # Where a result is already on the disk, a power cut must not take its manifest.
            write_json(path, manifest, durable=self.is_synced(manifest))
        if shelf == "published":
            self.manifest_path("withheld", manifest.key).unlink(missing_ok=True)
        return manifest

    def is_synced(self, manifest: Manifest) -> bool:
        return manifest.boot is None or (self.folder(manifest.attempt) / SYNCED_FILE).exists()

    def may_be_lost(self, manifest: Manifest) -> bool:
        """Whether its machine may have stopped before its files reached the disk."""
        return manifest.boot != processes.boot_id() and not self.is_synced(manifest)

    def sync(self, shelf: Shelf, manifest: Manifest) -> None:
        """Make a shelved result outlive a power cut. If the disk has lost a part of it, it is taken off its shelf."""
        path, folder = self.manifest_path(shelf, manifest.key), self.folder(manifest.attempt)
        try:
            syncing.sync_all([folder, path])
            for parent in (folder.parent, path.parent):
                syncing.sync(parent)
            with contextlib.suppress(PermissionError, FileNotFoundError):  # it is another user's, or they removed it
                (folder / SYNCED_FILE).touch()
            syncing.sync(folder)
        except OSError as cause:
            if cause.errno in DATA_LOST and (self.read(path, Manifest) or manifest).attempt == manifest.attempt:
                path.unlink(missing_ok=True)
            raise not_stored(report_from_dict(manifest.report), cause) from cause

    def refers(self, attempt: str) -> list[str]:
        """The attempts that this one's result may point into."""
        stored = self.read(self.folder(attempt) / REFERS_FILE, _Refers)
        return stored.attempts if stored else []

    def files(self, attempt: str) -> dict[str, list[int]]:
        folder, found = self.folder(attempt), {}
        for parent, _, names in os.walk(folder):
            for name in names:
                status = os.lstat(path := os.path.join(parent, name))
                found[os.path.relpath(path, folder)] = [status.st_size, status.st_mtime_ns]
        for written_later in (WORKERS_FILE, SYNCED_FILE):
            found.pop(written_later, None)
        return found

    def is_whole(self, manifest: Manifest) -> bool:
        """Whether every file is as it was published, and where the value's paths expect it."""
        if self.may_be_lost(manifest):
            return False
        output_dir = manifest.report["output_dir"]
        if output_dir and os.path.realpath(Path(output_dir).parent) != os.path.realpath(self.folder(manifest.attempt)):
            return False
        now = self.files(manifest.attempt)
        return bool(manifest.files) and all(now.get(name) == state for name, state in manifest.files.items())


def _mark_as_used(path: Path) -> bool:
    with contextlib.suppress(OSError):  # it is another user's
        os.utime(path, ns=(now := time.time_ns(), now))
        return True
    return False


class GraphRun:
    """One call of `vacate.run`. While it is open, nothing that it has claimed is collected."""

    def __init__(self, workspace: Workspace, folder: Path) -> None:
        self.workspace, self.folder = workspace, folder
        self.subjects: dict[str, str] = {}  # by the attempts that it has published
        self._lock = threading.Lock()
        try:
            with workspace.locked():
                self._claims = Private(lambda: os.open(folder / "claims", os.O_WRONLY | os.O_CREAT, 0o666))
                fcntl.flock(self._claims.fd, fcntl.LOCK_EX)
        except OSError as error:
            raise workspace.unusable(error) from error
        self.syncs = syncing.InBackground()  # of all that it shelves

    def claim(self, attempts: list[str]) -> None:
        with self.workspace.locked():
            os.write(self._claims.fd, "".join(f"{attempt}\n" for attempt in attempts).encode())

    def new_attempt(self, stage: str, refers: list[str]) -> str:
        attempt = unique_name(stage)
        self.claim([attempt, *refers])
        self.workspace.folder(attempt).mkdir()
        if refers:
            self.note_refers(attempt, refers)
        return attempt

    def note_refers(self, attempt: str, refers: list[str]) -> None:
        write_json(self.workspace.folder(attempt) / REFERS_FILE, _Refers(FORMAT, refers))

    def shelve(self, shelf: Shelf, manifest: Manifest) -> None:
        manifest = self.workspace.shelve(shelf, manifest)
        if not self.workspace.is_synced(manifest):
            self.syncs.add(functools.partial(self.workspace.sync, shelf, manifest))
        if shelf == "published":
            self.subjects[manifest.attempt] = manifest.subject
            with self._lock, (self.folder / SHELVED_FILE).open("a", encoding="utf-8") as file:
                print(manifest.key, to_json(manifest), file=file)

    def succeed(self) -> None:
        """Put back what an overlapping run has displaced: a mixture of two runs' results would match no later key."""
        with contextlib.suppress(OSError), self.workspace.locked(alone=True):
            caller = os.getpid(), psutil.Process().create_time(), threading.get_ident()
            write_json(self.folder / RETURNED_FILE, Returned(FORMAT, time.time(), caller, list(self.subjects)))
            with (self.folder / SHELVED_FILE).open(encoding="utf-8") as file:
                for key, _, text in (line.rstrip().partition(" ") for line in file):
                    path = self.workspace.manifest_path("published", key)
                    stored = self.workspace.read(path, Manifest)
                    if stored is None or stored.attempt != json.loads(text)["attempt"]:
                        write_json(path, json.loads(text), durable=True)

    def close(self) -> None:
        with contextlib.closing(self._claims):
            self.syncs.close()
            (self.folder / SHELVED_FILE).unlink(missing_ok=True)
