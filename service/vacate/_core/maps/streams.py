"""Hand the values of a stage that has no GPU to the maps that read them, while it is still making more.

The readers follow its files. Their items end only once the stage is published, so their own results wait for that.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from vacate_stages.messages import VALUE_FILE
from vacate_stages.transport import spool, values

MOST_AHEAD = 100  # items, beyond what the fastest reader has taken
_NO_LIMIT = 1 << 62


class UpstreamFailed(Exception):
    """The stage whose values a map was reading has ended with no result."""


class Stream:
    def __init__(self, folder: Path, limit_file: Path | None = None) -> None:
        """`folder` is the stage's attempt. A generator's worker learns from the `limit_file` how far it may go."""
        self.index = values.part(folder / VALUE_FILE, spool.INDEX_PART)
        self.spool_path: Callable[[int], Path] = lambda _: values.part(folder / VALUE_FILE, spool.FIRST_SPOOL_PART)
        self.total: int | None = None
        self.first_gap: float = math.inf  # an item that has failed, while the others go on
        self.whole: Callable[[], Sequence[Any]] | None = None  # opens its value, once that is published
        self.has_failed = False
        self._limit, self._limit_file = _NO_LIMIT, limit_file
        self._taken: dict[object, int] = {}
        self._lock = threading.Lock()
        if limit_file:
            limit_file.write_bytes(_NO_LIMIT.to_bytes(8, "little"))

    def has_room_for(self, index: int) -> bool:
        """Whether the readers are near enough for this value to be made. If not, it first waits a moment."""
        if index >= self._limit:
            time.sleep(spool.POLL_SECONDS)
        return index < self._limit

    def note_taken(self, reader: object, count: int | None) -> None:
        """None means that the reader is not to be waited for. The slowest is not either, since it may have no GPU."""
        with self._lock:
            self._taken.pop(reader, None)
            self._taken |= {} if count is None else {reader: count}
            self._limit = max(self._taken.values()) + MOST_AHEAD if self._taken else _NO_LIMIT
            if self._limit_file:
                with contextlib.suppress(FileNotFoundError), self._limit_file.open("r+b", buffering=0) as file:
                    os.pwrite(file.fileno(), self._limit.to_bytes(8, "little"), 0)


class Reader(Iterator[Any]):
    """Iterates over a running stage's values. Ask `is_ready` before each item, and close it in the end."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._count, self._next, self._follows = 0, list[Any](), True
        self._rest: Iterator[Any] | None = None
        stream.note_taken(self, 0)

    def is_ready(self) -> bool:
        """Whether the next value, or the end, has come. If not, it first waits a moment."""
        stream = self.stream
        is_over = stream.has_failed or self._count >= stream.first_gap
        if self._next or stream.whole or self._fetch() or is_over:
            return True
        time.sleep(spool.POLL_SECONDS)
        return False

    def _fetch(self) -> bool:
        try:
            if self._follows and (found := spool.location_in(self.stream.index, self._count)):
                self._next.append(spool.load_one(self.stream.spool_path(found[0]), *found[1:]))
        except Exception:  # the published value then either has it, or says what is wrong
            self.close()
        return bool(self._next)

    def __next__(self) -> Any:
        if self._next:
            self._count += 1
            self.stream.note_taken(self, self._count)
            return self._next.pop()
        if self.stream.whole is None:
            raise UpstreamFailed
        if self._rest is None:
            whole = self.stream.whole()
            self._rest = map(whole.__getitem__, range(self._count, len(whole)))
            self.stream.total = len(whole)
        return next(self._rest)

    def close(self) -> None:
        self._follows = False
        self.stream.note_taken(self, None)
