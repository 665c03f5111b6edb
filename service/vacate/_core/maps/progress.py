"""Say how far a map has come, how fast it goes, and how long it has left."""

import time

from vacate_monitors.units import format_seconds

from ..._events import Emit, EventKind
from ..._leases.records import MapProgress

_SECONDS_BETWEEN_EVENTS = 0.2


class Progress:
    def __init__(self, emit: Emit, total: int | None) -> None:
        self.total = total
        self.reused = self.failed = 0
        self.latest: MapProgress | None = None
        self._emit = emit
        self._due, self._said = 0.0, -1
        self._first: tuple[float, int] | None = None  # when items were first seen to be computed, and how many

    def tell(self, computed: int, *, last: bool = False) -> None:
        now, done = time.monotonic(), computed + self.reused
        if computed and not self._first:  # the rate leaves out the first item, which also loads the model
            self._first = now, computed
        if not last and (now < self._due or done in (self._said, self.total)):
            return
        self._due, self._said = now + _SECONDS_BETWEEN_EVENTS, done
        parts = [f"{done:,} items" if self.total is None else f"{done:,} of {self.total:,} items"]
        parts += [f"{count:,} {how}" for how, count in (("reused", self.reused), ("failed", self.failed)) if count]
        left = None
        if self._first and computed > self._first[1]:
            rate = (computed - self._first[1]) / (now - self._first[0])
            parts.append(f"{rate:,.1f} a second" if rate >= 1 else f"{format_seconds(1 / rate)} each")
            if self.total and not last:
                left = max(0, self.total - done) / rate
                parts.append(f"{format_seconds(left)} left")
        self.latest = MapProgress(done, self.total, left)
        self._emit(EventKind.PROGRESS, ", ".join(parts), done, self.total)
