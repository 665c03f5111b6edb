"""How far a bundle has come. It is in a file, so that it outlives a worker that dies at any line."""

import contextlib
import faulthandler
import os
import pickle
import struct
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from vacate_stages.transport import pickling

_LAYOUT = struct.Struct("qqqdqq?")
IDLE = -1


class Entry(NamedTuple):
    done: int = 0  # elements whose outputs are complete
    written: int = 0  # the bytes of those outputs
    at: int = IDLE  # the position of the element that is being processed
    began: float = 0.0  # when that began, on the monotonic clock; 0 once the worker has seen it take memory
    rows: int = 0  # how much of that element, if it is a batch, the model gets at once
    most_rows: int = 0  # what has worked after a batch ran out of memory. It carries over to later bundles
    complete: bool = False


def write_deaths(fd: int, deaths: dict[int, BaseException]) -> None:
    """By position: the elements that have ended a worker, and are now dead letters."""
    with open(fd, "wb", closefd=False) as file:
        file.seek(0)
        pickling.Pickler(file).dump(deaths)


def read_deaths(file: IO[bytes]) -> dict[int, BaseException]:
    return pickle.loads(data) if (data := file.read()) else {}


class Journal:
    """One entry, followed by the stacks of a worker that ran out of time."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def read(self) -> Entry:
        data = os.pread(self._fd, _LAYOUT.size, 0)
        return Entry(*_LAYOUT.unpack(data)) if data else Entry()

    def write(self, entry: Entry) -> None:
        os.pwrite(self._fd, _LAYOUT.pack(*entry), 0)

    def change(self, **changes: Any) -> None:
        self.write(self.read()._replace(**changes))

    def begin_try(self) -> None:
        self.change(at=IDLE, complete=False)
        os.ftruncate(self._fd, _LAYOUT.size)
        os.lseek(self._fd, 0, os.SEEK_END)

    @contextlib.contextmanager
    def time_limit(self, seconds: float | None) -> Iterator[None]:
        """End this process if the block takes longer. faulthandler's thread can, even while C code keeps the GIL."""
        if seconds:
            faulthandler.dump_traceback_later(seconds, exit=True, file=self._fd)
        try:
            yield
        finally:
            if seconds:
                faulthandler.cancel_dump_traceback_later()

    def stacks_at_timeout(self) -> str:
        return os.pread(self._fd, 1 << 16, _LAYOUT.size).decode(errors="replace")
