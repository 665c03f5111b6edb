"""Descriptors that a forked child must not keep.

A helper that the user forks would otherwise hold our locks and sockets open after we die.
"""

import contextlib
import ctypes
import errno
import os
import resource
import threading
from collections.abc import Callable

_private: set["Private"] = set()
_no_forks = threading.RLock()
_libc = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1
_NEEDED_FOR_A_STAGE = 24


class Private:
    """A descriptor that is closed in every forked child. `fd` is -1 once it is closed."""

    def __init__(self, opener: Callable[[], int]) -> None:
        with _no_forks:
            self.fd = opener()
            self._identity = _identify(self.fd)
            _private.add(self)

    def fileno(self) -> int:
        return self.fd

    def intact(self) -> bool:
        """False once closed, also by user code, after which the number may be another file's."""
        return self.fd >= 0 and _identify(self.fd) == self._identity

    def close(self) -> None:
        with _no_forks:
            if self.intact():
                os.close(self.fd)
            self.fd = -1
            _private.discard(self)

    def note_replaced(self) -> None:
        """After dup2 has put another file of ours under its number."""
        self._identity = _identify(self.fd)

    def share_with_forks(self) -> None:
        _private.discard(self)


def adopt(fd: int) -> Private:
    return Private(lambda: fd)


def require_spare(extra: int = 0) -> None:
    """Raise OSError unless a stage's worth of descriptors can be opened.

    Running out later would look like something else: a missing driver, or a tree with no processes.
    """
    # The lowest free number is always taken first, so this one is in use only when few are left.
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if (number := limit - _NEEDED_FOR_A_STAGE - extra) < 0 or _identify(number):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def in_memory(name: str) -> int:
    """A new file that lives in RAM. Conda's Pythons are built without os.memfd_create."""
    if (fd := _libc.memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(fd)


def _identify(fd: int) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.fstat(fd)
        return status.st_dev, status.st_ino
    return None


def _after_fork_in_child() -> None:
    _no_forks.release()
    for descriptor in list(_private):
        descriptor.close()


os.register_at_fork(before=_no_forks.acquire, after_in_parent=_no_forks.release, after_in_child=_after_fork_in_child)
