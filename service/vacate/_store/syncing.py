"""Make what has been written outlive a power cut. After one, nothing else may be trusted."""

import contextlib
import ctypes
import errno
import os
import queue
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

_MANY = 200  # for more files, syncing their whole file system at once is far quicker


def sync(path: Path | str) -> None:
    """One file, or the names in one folder."""
    with contextlib.suppress(PermissionError, FileNotFoundError):
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # its file system has no such thing
                raise
        finally:
            os.close(fd)


def sync_all(paths: Iterable[Path | str]) -> None:
    """These files and folders, which lie on one file system, with all that is in them."""
    todo = [os.fspath(path) for path in paths]
    for path in todo:
        if len(todo) > _MANY:
            return _sync_file_system(os.path.dirname(todo[0]))
        if os.path.isdir(path) and not os.path.islink(path):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # its user has just removed it
                todo += [os.path.join(path, name) for name in os.listdir(path)]
    for path in reversed(todo):
        if not os.path.islink(path) and (os.path.isdir(path) or os.path.isfile(path)):
            sync(path)


def _sync_file_system(folder: str) -> None:
    fd, libc = os.open(folder, os.O_RDONLY), ctypes.CDLL(None, use_errno=True)
    try:
        if libc.syncfs(fd):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), folder)
    finally:
        os.close(fd)


class InBackground:
    """A thread that does syncs in the order in which they were added. Call `close` in the end."""

    def __init__(self) -> None:
        self._todo: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self.failure: BaseException | None = None  # the first
        self._thread = threading.Thread(target=self._work, name="vacate-syncing", daemon=True)
        self._thread.start()

    def add(self, step: Callable[[], None]) -> None:
        self._todo.put(step)

    def wait(self) -> BaseException | None:
        """Wait for all that has been added. Gives the first failure so far."""
        self._todo.join()
        return self.failure

    def close(self) -> None:
        self._todo.put(None)
        self._thread.join()

    def _work(self) -> None:
        while step := self._todo.get():
            try:
                step()
            except BaseException as error:
                self.failure = self.failure or error
            finally:
                self._todo.task_done()
