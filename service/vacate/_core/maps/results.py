"""Where a map's values lie until its verdict: a spool for each worker's place, and one index in the items' order."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vacate_monitors.baseline import DeviceBaseline
from vacate_stages.messages import VALUE_FILE, Sealed
from vacate_stages.process.descriptors import Private
from vacate_stages.transport import failures, spool, values

from ..worker_exit import WorkerExit
from .streams import Stream


class Results:
    """Where a map's values lie. Any thread may use it. Its empty methods are for a subclass that remembers items."""

    def __init__(self, folder: Path, *, temporary: bool, stream: Stream | None = None) -> None:
        """With a `stream`, other maps read the values as they come."""
        self.folder, self._value, self._temporary = folder, folder / VALUE_FILE, temporary
        path = spool.create(values.part(self._value, spool.INDEX_PART))
        self._index = Private(lambda: os.open(path, os.O_WRONLY))
        self._lock = threading.RLock()
        self._spools = 0
        self._elsewhere: dict[int, Path] = {}  # earlier attempts' spools, by their numbers as parts of our value
        self.recalled_files: dict[str, Path] = {}  # the output_dir of each recalled item that has one, by its index
        self._errors: tuple[int, spool.Writer] | None = None
        self.stream = stream
        if stream:
            stream.spool_path = self.spool_path

    def spool_path(self, number: int) -> Path:
        part = spool.FIRST_SPOOL_PART + number
        return self._elsewhere.get(part) or values.part(self._value, part)

    def new_spool(self, earlier: Path | None = None) -> int:
        """Give a number to a new spool of values, or to that of an `earlier` attempt."""
        with self._lock:
            if earlier:
                self._elsewhere[spool.FIRST_SPOOL_PART + self._spools] = earlier
            else:
                spool.create(self.spool_path(self._spools))
            self._spools += 1
            return self._spools - 1

    def place(self, index: int, number: int, location: spool.Location) -> None:
        """Say where an item's value is, in the spool of that `number`."""
        os.pwrite(self._index.fd, spool.ENTRY.pack(number, *location), len(spool.HEADER) + index * spool.ENTRY.size)

    def place_error(self, index: int, error: BaseException) -> None:
        with self._lock:
            if self._errors is None:
                self._errors = (number := self.new_spool()), spool.Writer(self.spool_path(number))
            self.place(index, self._errors[0], self._errors[1].add(failures.WithCauses(error), "exception"))

    def note_gap(self, index: int) -> None:
        """That item will have no value."""
        if self.stream:
            self.stream.first_gap = min(self.stream.first_gap, index)

    def seal(self, *, return_exceptions: bool) -> Sealed:
        opener = spool.as_list_with_errors if return_exceptions else spool.as_list
        values.dump_of_parts(opener, self._value, spool.INDEX_PART + self._spools, self._elsewhere)
        return self.unfinished()

    def unfinished(self) -> Sealed:
        """What there is of a map that was stopped. It can be withheld, and never opened."""
        return Sealed(str(self._value), self._temporary)

    def close(self) -> None:
        self._index.close()
        if self._errors:
            self._errors[1].close()

    def recall(self, index: int, item: tuple[Any, ...]) -> bool:
        """Put a stored value in the item's place, if there is one. It is called for each item, in order."""
        return False

    def checkpoint_name(self, index: int) -> str:
        return str(index)

    def earlier_endings(self) -> Sequence[WorkerExit]:
        """How the workers ended whose stored values were reused."""
        return ()

    def worker_started(self, worker: int, baselines: list[DeviceBaseline]) -> None:
        pass

    def item_done(self, index: int, job: int, worker: int, number: int, location: spool.Location) -> None:
        """`job` is the index of the first item of its batch, or its own. The folder and the reads go by that."""
        self.place(index, number, location)

    def take_back(self, index: int, job: int) -> None:
        """The item was done, and will be done again."""

    def forget(self, index: int) -> None:
        """The item will not be done again."""

    def worker_ended(self, worker: int, ending: WorkerExit, *, spoiled: bool) -> None:
        """Note a worker's end. If it is `spoiled`, it failed in a way that puts all its items in doubt."""
