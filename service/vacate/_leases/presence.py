"""Show that a lease is alive even after its file, or the whole runtime folder, has been deleted.

For each device that it holds, a lease also locks one byte of the folder *above* the runtime folder.
Such a lock is the kernel's alone: it writes nothing, hinders nobody, and ends with its last holder.
Where it cannot be had, a deleted lease is unknown to others until its holder has restored it.
"""

import contextlib
import fcntl
import os
import struct
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path

from vacate_stages.process.descriptors import Private

_SET, _GET = 37, 36  # F_OFD_SETLK and F_OFD_GETLK, which some builds of Python lack
_SPAN = 1 << 30  # the bytes that stand for the leases on one device, in one runtime folder
_FLOCK = struct.Struct("hhqqi4x")


class PresenceLock:
    def __init__(self, runtime: Path, lease: str, devices: Iterable[str]) -> None:
        self.file: Private | None = None
        with contextlib.suppress(OSError):
            self.file = _open_parent(runtime)
            for device in devices:
                _request(self.file, _SET, fcntl.F_RDLCK, _first(runtime, device) + _offset(lease), 1)

    def close(self, *, unlock: bool) -> None:
        """Without `unlock`, the locks last for as long as a supervisor still has the descriptor."""
        if self.file:
            with contextlib.suppress(OSError, ValueError):
                if unlock:
                    _request(self.file, _SET, fcntl.F_UNLCK, 0, 0)
            self.file.close()


def with_others(runtime: Path, devices: Iterable[str], leases: Collection[str]) -> set[str]:
    """The devices on which a lease has a lock that is not among these."""
    known = sorted(map(_offset, leases))
    gaps = [(a, b - a) for a, b in zip([0, *(one + 1 for one in known)], [*known, _SPAN], strict=True) if b > a]
    with contextlib.suppress(OSError), contextlib.closing(_open_parent(runtime)) as file:
        return {
            device
            for device in devices
            for start, length in gaps
            if _request(file, _GET, fcntl.F_WRLCK, _first(runtime, device) + start, length) != fcntl.F_UNLCK
        }
    return set()


def _open_parent(runtime: Path) -> Private:
    return Private(lambda: os.open(runtime.parent, os.O_RDONLY | os.O_DIRECTORY))


def _first(runtime: Path, device: str) -> int:
    return zlib.crc32(os.fsencode(f"{runtime.name}/{device}")) * _SPAN


def _offset(lease: str) -> int:
    return zlib.crc32(os.fsencode(lease)) % _SPAN


def _request(file: Private, command: int, kind: int, start: int, length: int) -> int:
    return int(_FLOCK.unpack(fcntl.fcntl(file.fd, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)))[0])
