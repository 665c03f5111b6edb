"""A map's items on their way from the caller's iterator to whichever worker is free."""

import collections
import threading
from collections.abc import Callable
from dataclasses import dataclass

from vacate_stages.messages import Inherited

from ..cancel import Cancel, Level

POLL_SECONDS = 0.05
_QUICK_SECONDS = 0.002
_MOST_READ_AHEAD = 256  # while items are quick, since a change of threads for each would take longer than the item
_SMALL = 1024  # so many pickled bytes, so many times over, always fit in a worker's socket
_MOST_SENT_AHEAD = 32


@dataclass(slots=True)
class Item:
    index: int
    request: bytes | str
    retries: int
    inherited: Inherited

    @property
    def small(self) -> bool:
        return isinstance(self.request, bytes) and len(self.request) + 32 * len(self.inherited.generators) <= _SMALL


class ItemQueue:
    def __init__(self, workers: int, cancel: Cancel, *, may_send_ahead: bool) -> None:
        """Sending ahead would let a slow item hold up others that another worker could take, and blur timeouts."""
        self.added = self.finished = 0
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
        while not (self._waiting or self.complete) and self._cancel.level < Level.STOP and still_wanted():
            with self._for_workers:
                self._for_workers.wait_for(lambda: self._waiting or self.complete, POLL_SECONDS)
        return bool(self._waiting) and self._cancel.level < Level.STOP

    def take(self, in_hand: int) -> Item | None:
        """The next item, for a worker that has not yet answered `in_hand` others."""
        if in_hand and not (self._may_send_ahead and in_hand < min(self._quick_in_a_row, _MOST_SENT_AHEAD)):
            return None
        with self._for_workers:
            return self._waiting.popleft() if self._waiting and (not in_hand or self._waiting[0].small) else None

    def put_back(self, items: collections.deque[Item], finished: int = 0) -> None:
        """Queue these items again. `finished` says how many of them had been counted as done."""
        with self._for_workers:
            self.finished -= finished
            self._waiting.extendleft(reversed(items))
            self._for_workers.notify_all()

    def finish(self, seconds: float | None) -> None:
        """An item has its value or its error, after running for that long."""
        with self._for_feeder:
            self.finished += 1
            self._quick_in_a_row = self._quick_in_a_row + 1 if seconds and seconds < _QUICK_SECONDS else 0
            if self.added - self.finished <= max(self._workers, self._window() // 2):
                self._for_feeder.notify()
