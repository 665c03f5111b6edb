"""A map's items on their way from the caller's iterator to whichever worker is free."""

import collections
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from vacate_stages.messages import Inherited

from ..cancel import Cancel, Level

POLL_SECONDS = 0.05
_QUICK_SECONDS = 0.002
_MOST_READ_AHEAD = 256  # while items are quick, since a change of threads for each would take longer than the item
_SMALL = 1024  # so many pickled bytes, so many times over, always fit in a worker's socket
_MOST_SENT_AHEAD = 32
REFILL_AT = _MOST_SENT_AHEAD // 2  # sending several items in a row is quicker than one after each answer


@dataclass(slots=True)
class Item:
    """One job for a worker: a single item, or with `batch_size` some or all rows of a batch."""

    rows: Sequence[int]  # the places in the map of all that its request has
    request: bytes | str
    retries: int
    inherited: Inherited
    part: slice | None = None  # of a batch
    unfinished: list[slice] = field(default_factory=list)  # all the parts of a batch that was split share this list

    @property
    def indices(self) -> Sequence[int]:
        return self.rows[self.part] if self.part else self.rows

    @property
    def index(self) -> int:
        return self.indices[0]

    def halves(self) -> list["Item"]:
        assert self.part
        middle = (self.part.start + self.part.stop + 1) // 2
        parts = slice(self.part.start, middle), slice(middle, self.part.stop)
        self.unfinished[:] = [*(one for one in self.unfinished if one != self.part), *parts]
        return [replace(self, part=part) for part in parts]

    def is_last_part(self) -> bool:
        """Call it once, when this one will not be done again."""
        self.unfinished[:] = [one for one in self.unfinished if one != self.part]
        return not self.unfinished

    @property
    def small(self) -> bool:
        return isinstance(self.request, bytes) and len(self.request) + 32 * len(self.inherited.generators) <= _SMALL


class ItemQueue:
    def __init__(self, workers: int, cancel: Cancel, *, may_send_ahead: bool) -> None:
        """Sending ahead would let a slow item hold up others that another worker could take, and blur timeouts."""
        self.added = self.finished = 0
        self.finished_rows = 0
        self.complete = False  # no more will be added
        self._workers, self._cancel, self._may_send_ahead = workers, cancel, may_send_ahead
        self._waiting: collections.deque[Item] = collections.deque()
        self._quick_in_a_row = 0
        self._large = False
        lock = threading.Lock()
        self._for_workers, self._for_feeder = threading.Condition(lock), threading.Condition(lock)

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def _window(self) -> int:
        return self._workers + 1 + (0 if self._large else min(self._quick_in_a_row, _MOST_READ_AHEAD))

    def has_room(self) -> bool:
        """Whether another item may be added. If not, it first waits a moment for room."""
        if self.added - self.finished < self._window():
            return True
        with self._for_feeder:
            return self._for_feeder.wait_for(lambda: self.added - self.finished < self._window(), POLL_SECONDS)

    def add(self, item: Item) -> None:
        with self._for_workers:
            self.added, self._large = self.added + 1, not isinstance(item.request, bytes)
            self._waiting.append(item)
            self._for_workers.notify_all()

    def close(self) -> None:
        with self._for_workers:
            self.complete = True
            self._for_workers.notify_all()

    def wait_for_work(self, still_wanted: Callable[[], bool] = lambda: True) -> bool:
        """Wait until there is an item to take. False if none will come."""
        while not (self._waiting or self.complete) and self._cancel.level < Level.DRAIN and still_wanted():
            with self._for_workers:
                self._for_workers.wait_for(lambda: self._waiting or self.complete, POLL_SECONDS)
        return bool(self._waiting) and self._cancel.level < Level.DRAIN

    def take(self, in_hand: int) -> Item | None:
        """The next item, for a worker that has not yet answered `in_hand` others."""
        if self._cancel.level >= Level.DRAIN:
            return None
        if in_hand and not (self._may_send_ahead and in_hand < min(self._quick_in_a_row, _MOST_SENT_AHEAD)):
            return None
        with self._for_workers:
            return self._waiting.popleft() if self._waiting and (not in_hand or self._waiting[0].small) else None

    def put_back(self, items: Sequence[Item], finished: Iterable[Item] = ()) -> None:
        """Queue these items again. Those of them that are `finished` had been counted as done."""
        with self._for_workers:
            for item in finished:
                self.finished, self.finished_rows = self.finished - 1, self.finished_rows - len(item.indices)
            self._waiting.extendleft(reversed(items))
            self._for_workers.notify_all()

    def split(self, item: Item) -> list[Item]:
        """Count a batch as its two halves, and give those."""
        with self._for_workers:
            self.added += 1
            return item.halves()

    def finish(self, item: Item, seconds: float | None) -> None:
        """An item has its value or its error, after running for that long."""
        with self._for_feeder:
            self.finished, self.finished_rows = self.finished + 1, self.finished_rows + len(item.indices)
            self._quick_in_a_row = self._quick_in_a_row + 1 if seconds and seconds < _QUICK_SECONDS else 0
            if self.added - self.finished <= max(self._workers, self._window() // 2):
                self._for_feeder.notify()
