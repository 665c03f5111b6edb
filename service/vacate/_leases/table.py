"""The lease files in the runtime folder. A lease lives while somebody holds its file's flock."""

import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from vacate_stages.process.descriptors import Private

from .._errors import WorkspaceError
from .._store import upkeep
from .._store.files import Versioned, from_json
from . import cancelling, presence, runtime
from .eviction import EvictionFiles
from .records import FORMAT, LeaseRecord

_LARGEST_FILE = 1 << 20


class UnknownError(WorkspaceError):
    """Not all the leases can be known just now. Trying again may help."""


class OtherReleaseError(WorkspaceError):
    """A live lease is in a format that this release does not read."""


class Table:
    """The leases of every process that shares the runtime folder."""

    def __init__(self) -> None:
        self.root = runtime.folder()
        self.folder = self.root / "leases"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the table. Every read and write needs that, and it is never held across a call to the driver."""
        runtime.subfolder("leases", self.root)
        try:
            with contextlib.closing(Private(lambda: os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY))) as folder:
                if not runtime.lock_soon(folder.fd, fcntl.LOCK_EX):
                    raise UnknownError("another process keeps the leases locked, and may be suspended")
                yield
        except FileNotFoundError as error:
            raise UnknownError("the runtime folder has just been deleted") from error
        except OSError as error:
            raise runtime.unusable(error) from error

    def read(self, *, tidy: bool = True) -> list[LeaseRecord]:
        """Raises UnknownError if a live lease is damaged. With `tidy`, leases that are over are removed."""
        found = []
        for name in os.listdir(self.folder) if tidy or self.folder.exists() else ():
            record, alive = _read_one(self.folder / name)
            if alive and record is None:  # without the lock, its owner may have been writing it
                record, alive = _read_one(self.folder / name)
            if record and record.gives_way == "between_items":
                record.asked = EvictionFiles(self.root, record.id).is_asked()
            if record and record.gives_way == "when_idle":
                (eviction := EvictionFiles(self.root, record.id)).read_into(record)
                if record.dead_for >= 0 and eviction.verdict():  # it is over, though its caller has yet to notice
                    record.devices, record.baselines = [], []
            if record and (alive or record.baselines):
                found.append(record)
            elif alive:
                raise UnknownError(f"the lease {self.folder / name} is in use and cannot be read")
            elif tidy and alive is not None:
                self.forget(name.removesuffix(".json"))
        return found

    def with_lost_leases(self, devices: Iterable[str], records: Iterable[LeaseRecord]) -> set[str]:
        """The devices that are held by a lease whose file is gone. `records` is what `read` has just given."""
        return presence.with_others(self.root, devices, [record.id for record in records])

    def snapshot(self) -> list[LeaseRecord]:
        with self.locked():
            return self.read()

    def observe(self) -> list[LeaseRecord]:
        """The leases, for an observer: nothing is made, removed or waited for. Raises OSError or WorkspaceError."""
        return self.read(tidy=False)

    def forget(self, lease: str) -> bool:
        """Remove all trace of a lease whose holder is dead. False if another process has just done so."""
        was_there = self.remove(lease)
        EvictionFiles(self.root, lease).remove()
        cancelling.withdraw(self.root, lease)
        return was_there

    def remove(self, lease: str) -> bool:
        with contextlib.suppress(OSError):
            (self.folder / f"{lease}.json").unlink()
            return True
        return False


class LeaseFile:
    """Our own lease's file. Write it with the table locked."""

    def __init__(self, table: Table, lease: str) -> None:
        self._table, self._lease, self._path = table, lease, table.folder / f"{lease}.json"
        self._file: Private | None = None
        self._presence: presence.PresenceLock | None = None
        self._text = b""

    def descriptors(self) -> list[int]:
        """The lease lives for as long as any process has these open."""
        return [one.fd for one in (self._file, self._presence and self._presence.file) if one]

    def write(self, record: LeaseRecord) -> None:
        if self._file is None or not self._is_in_place():
            self._create()
        assert self._file
        if record.devices and self._presence is None:
            self._presence = presence.PresenceLock(self._table.root, self._lease, record.devices)
        self._text = msgspec.json.encode(record)
        os.pwrite(self._file.fd, self._text, 0)
        os.ftruncate(self._file.fd, len(self._text))

    def is_sound(self) -> bool:
        """Whether it is still as we wrote it, and too young for a cleaner."""
        if self._file is None or not self._is_in_place():
            return False
        fresh = time.time() - os.fstat(self._file.fd).st_mtime < upkeep.STALE_SECONDS
        return fresh and os.pread(self._file.fd, len(self._text) + 1, 0) == self._text

    def close(self, *, remove: bool) -> None:
        if self._presence:
            self._presence.close(unlock=remove)  # first, or a reader could take this lease for a lost one
        if self._file:
            if remove:
                self._table.remove(self._lease)
            # Close, never unlock: the supervisor shares this lock for as long as the tree lives.
            self._file.close()

    def _is_in_place(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return self._file is not None and os.path.samestat(os.fstat(self._file.fd), os.lstat(self._path))
        return False

    def _create(self) -> None:
        if self._file:
            self._table.remove(self._lease)
        file = Private(lambda: os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
        lost, self._file = self._file, file
        os.fchmod(file.fd, 0o644)
        fcntl.flock(file.fd, fcntl.LOCK_EX)
        if lost:  # the same number, since it may be on its way to a supervisor
            os.dup2(file.fd, lost.fd, inheritable=False)
            file.close()
            lost.note_replaced()
            self._file = lost


def _read_one(path: Path) -> tuple[LeaseRecord | None, bool | None]:
    """The record if it is sound, and whether its lease is alive; None for that if the file is no lease."""
    try:
        if path.suffix != ".json" or not stat.S_ISREG(path.lstat().st_mode):
            return None, None
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except (FileNotFoundError, PermissionError):  # if it is a live lease all the same, its presence lock shows that
        return None, None
    try:
        status = os.fstat(fd)
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(fd, fcntl.LOCK_UN)
            alive = False
        except BlockingIOError:
            alive = True
        record = from_json(text := os.pread(fd, min(status.st_size + 4096, _LARGEST_FILE), 0), LeaseRecord)
    finally:
        os.close(fd)
    if alive and record is None and (other := from_json(text, Versioned)) and other.format != FORMAT:
        raise OtherReleaseError(
            f"another release of vacate is running a stage here: its lease {path} has format {other.format!r:.20}, and "
            f"this release reads format {FORMAT}. Wait for it to end, and let one release use these GPUs."
        )
    if record is None or record.id != path.stem:
        return None, alive
    record.alive, record.silent_for = alive, time.time() - status.st_mtime
    record.stops_newcomers = time.time() < record.stops_newcomers_until
    return record, alive
