"""Show that a lease is alive even after its file, or the whole runtime folder, has been deleted.

Each lease also locks one byte of the folder *above* the runtime folder. Such a lock is the kernel's
alone: it writes nothing, hinders nobody, and ends with its last holder. Where it cannot be had, a
deleted lease is unknown to others until its holder has restored it.
"""

import contextlib
import fcntl
import os
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path

from vacate_stages.process.descriptors import Private

_SET, _GET = 37, 36  # F_OFD_SETLK and F_OFD_GETLK, which some builds of Python lack
_SPAN = 1 << 30  # the bytes that stand for one runtime folder's leases
_FLOCK = struct.Struct("hhqqi4x")


class Anchor:
    def __init__(self, runtime: Path, lease: str) -> None:
        self._place = _place(runtime, lease)
        self.file: Private | None = None
        with contextlib.suppress(OSError):
            self.file = _open_parent(runtime)
            _request(self.file, _SET, fcntl.F_RDLCK, self._place, 1)

    def close(self, *, unlock: bool) -> None:
        """Without `unlock`, the lock lasts for as long as a supervisor still has the descriptor."""
        if self.file:
            with contextlib.suppress(OSError, ValueError):
                if unlock:
                    _request(self.file, _SET, fcntl.F_UNLCK, self._place, 1)
            self.file.close()


def any_besides(runtime: Path, leases: Iterable[str]) -> bool:
    """Whether a lease is anchored that is not among these."""
    first = _place(runtime, None)
    known = sorted(_place(runtime, lease) for lease in leases)
    gaps = zip([first, *(place + 1 for place in known)], [*known, first + _SPAN], strict=True)
    with contextlib.suppress(OSError), contextlib.closing(_open_parent(runtime)) as file:
        found = (_request(file, _GET, fcntl.F_WRLCK, start, end - start) for start, end in gaps if end > start)
        return any(kind != fcntl.F_UNLCK for kind in found)
    return False


def _open_parent(runtime: Path) -> Private:
    return Private(lambda: os.open(runtime.parent, os.O_RDONLY | os.O_DIRECTORY))


def _place(runtime: Path, lease: str | None) -> int:
    return zlib.crc32(os.fsencode(runtime.name)) * _SPAN + (zlib.crc32(os.fsencode(lease)) % _SPAN if lease else 0)


def _request(file: Private, command: int, kind: int, start: int, length: int) -> int:
    return int(_FLOCK.unpack(fcntl.fcntl(file.fd, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)))[0])
