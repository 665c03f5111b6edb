"""What a map's attempt keeps so that its items can be reused one by one.

map.json has a `Header`, `items` a packed `Line` for each finished item, and workers.jsonl the `WorkerNote`s.
"""

import contextlib
import fcntl
import hashlib
import os
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from vacate_monitors import processes
from vacate_monitors.baseline import DeviceBaseline
from vacate_monitors.verdict import Judgement
from vacate_stages.process.descriptors import Private

from .._report import report_from_dict
from . import migrations, syncing
from .files import from_json, to_json, write_json
from .workspace import MAP_FILE, WORKERS_FILE, Workspace

KEY_BYTES = 16
NO_FILES = bytes(8)
_ITEMS_FILE = "items"
_SECONDS_BETWEEN_SYNCS = 5.0
_LINE = struct.Struct(f"<{KEY_BYTES}s8s3q2i")


class Line(NamedTuple):
    """A finished item."""

    key: bytes
    files: bytes  # the state of its output_dir
    index: int  # type: ignore[assignment]  # in a batch, that of its first item
    offset: int
    length: int
    spool: int
    worker: int


class Header(msgspec.Struct):
    format: int
    key: str  # of all but the items
    began: float
    finished: bool = False
    origins: int | None = None  # once finished: a digest of where each of its values was computed
    boot: str | None = None  # after another, the machine may have lost all but the `synced` first items
    synced: int = 0
    includes: list[str] = []  # once finished: earlier attempts that computed no item which this one lacks


class WorkerNote(msgspec.Struct):
    """What is known of one of a map's workers. A later note replaces an earlier one about the same worker."""

    worker: int
    baselines: list[DeviceBaseline]  # what has yet to be verified
    report: dict[str, Any] | None = None  # None until it has a verdict
    judgement: Judgement | None = None
    spoiled: bool = False
    waived: bool = False  # its items were published although its memory was not verified
    format: Literal[3] = 3

    def __post_init__(self) -> None:
        if self.report is not None:
            report_from_dict(self.report)


class ItemLog:
    """The writing side. Its caller locks the list of items, and its workers' supervisors the list of workers."""

    def __init__(self, folder: Path, header: Header) -> None:
        self._folder, self._header = folder, msgspec.structs.replace(header, boot=processes.boot_id())
        self._count, self._with_files, self._synced_at = 0, list[int](), time.monotonic()
        self._lock = threading.Lock()
        self._items = Private(lambda: os.open(folder / _ITEMS_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))
        self.lock = Private(lambda: os.open(folder / WORKERS_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))
        for file in (self._items, self.lock):
            fcntl.flock(file.fd, fcntl.LOCK_EX)
        write_json(folder / MAP_FILE, self._header)

    def add(self, line: Line) -> None:
        with self._lock:
            os.write(self._items.fd, _LINE.pack(*line))
            self._count += 1
            self._with_files += [line.index] * (line.files != NO_FILES)
        if time.monotonic() - self._synced_at >= _SECONDS_BETWEEN_SYNCS:
            self.sync()

    def sync(self) -> None:
        """Make the items so far outlive a power cut."""
        with self._lock:
            if self._count > self._header.synced:
                own = [path for path in self._folder.iterdir() if path.is_file()]
                syncing.sync_all([*own, *(self._folder / "files" / str(index) for index in self._with_files)])
                for folder in (self._folder / "files", self._folder.parent):
                    syncing.sync(folder)
                self._with_files, self._header = [], msgspec.structs.replace(self._header, synced=self._count)
                write_json(self._folder / MAP_FILE, self._header, durable=True)
            self._synced_at = time.monotonic()

    def finish(self, origins: int, includes: list[str]) -> None:
        self.sync()
        self._header = msgspec.structs.replace(self._header, finished=True, origins=origins, includes=includes)
        write_json(self._folder / MAP_FILE, self._header, durable=True)

    def close(self) -> None:
        self._items.close()
        self.lock.close()


def note_worker(folder: Path, note: WorkerNote) -> None:
    with (folder / WORKERS_FILE).open("a", encoding="utf-8") as file:
        file.write(f"\n{to_json(note)}")  # the line before may have been cut short


def workers_in(folder: Path) -> dict[int, WorkerNote]:
    notes = (
        from_json(line, WorkerNote, migrations.worker_note)
        for line in (folder / WORKERS_FILE).read_bytes().splitlines()
    )
    return {note.worker: note for note in notes if note}


def lines_in(folder: Path, header: Header) -> Iterator[Line]:
    data = (folder / _ITEMS_FILE).read_bytes()
    if header.boot not in (None, processes.boot_id()):
        data = data[: header.synced * _LINE.size]
    return map(Line._make, _LINE.iter_unpack(data[: len(data) - len(data) % _LINE.size]))


def is_running(folder: Path) -> bool:
    return _is_locked(folder / _ITEMS_FILE)


def has_live_workers(folder: Path) -> bool:
    return _is_locked(folder / WORKERS_FILE)


def _is_locked(path: Path) -> bool:
    with contextlib.closing(Private(lambda: os.open(path, os.O_RDONLY))) as file:
        try:
            fcntl.flock(file.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def attempts_of(workspace: Workspace, key: str, like: str) -> list[tuple[Path, Header]]:
    """The map's attempts apart from the one named `like`, newest first."""
    paths = (workspace.root / "attempts").glob(f"{like.rpartition('-')[0]}-*/{MAP_FILE}")
    found = ((path.parent, workspace.read(path, Header)) for path in paths if path.parent.name != like)
    return sorted(((folder, one) for folder, one in found if one and one.key == key), key=lambda pair: -pair[1].began)


def state_of(output_dir: str) -> bytes:
    """A number that changes if a file in the folder does, or if the folder moves."""
    if not os.access(output_dir, os.F_OK):
        return NO_FILES
    paths = sorted(os.path.join(parent, name) for parent, _, names in os.walk(output_dir) for name in names)
    states = [(path, (status := os.lstat(path)).st_size, status.st_mtime_ns) for path in paths]
    return hashlib.sha256(ascii((output_dir, states)).encode()).digest()[: len(NO_FILES)]
