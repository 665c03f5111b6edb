"""Notice that a worker's memory keeps growing from item to item, and have it leave before it runs out.

The rule: a worker leaves between two items if its memory has risen three times since its first item, and one more such
rise, or a tenth of its limit, would take its peak past that limit.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from vacate_monitors.sampler import Sampler
from vacate_monitors.units import MiB, format_size
from vacate_stages.limits.caps import LEAST_ALLOWANCE
from vacate_stages.messages import Grew

Kind = Literal["GPU memory", "RAM"]

_RISES, _LEAST_RISE = 3, 8 * MiB


class _Figures(NamedTuple):
    now: int
    peak: int
    limit: int | None


@dataclass
class _Gauge:
    kind: Kind
    first: int  # what was held after the first item, which may load a model
    first_item: int
    highest: int  # between two items
    last_item: int
    rises: int = 0

    @property
    def left(self) -> int:
        return self.highest - self.first


class Leaks:
    def __init__(self, sampler: Sampler, budgets: Mapping[str, int]) -> None:
        self.notice: str | None = None  # why the worker has had to leave
        self._sampler, self._budgets = sampler, budgets
        self._gauges: dict[object, _Gauge] = {}

    def must_leave(self, grew: Grew) -> bool:
        """Call it after a sample, while the worker pauses between two items."""
        for name, kind, (now, peak, limit) in self._read(grew):
            if grew.items <= 1 or (gauge := self._gauges.get(name)) is None or now < gauge.first:
                self._gauges[name] = _Gauge(kind, now, max(1, grew.items), now, grew.items)
            elif (rise := now - gauge.highest) >= _LEAST_RISE:
                gauge.highest, gauge.last_item, gauge.rises = now, grew.items, gauge.rises + 1
                if limit and gauge.rises >= _RISES and max(now, peak) + max(rise, limit // 10) > limit:
                    each = format_size(self.growth(kind))
                    self.notice = f"keeps about {each} more {kind} after each item, so a new worker takes over"
        return self.notice is not None

    def growth(self, kind: Kind) -> int | None:
        """For each item, or None unless it has kept growing."""
        growing = (one for one in self._gauges.values() if one.kind == kind and one.rises >= _RISES)
        return max((one.left // (one.last_item - one.first_item) for one in growing), default=None)

    def left(self, kind: Kind) -> int:
        """By the items after the first."""
        return max((one.left for one in self._gauges.values() if one.kind == kind), default=0)

    def _read(self, grew: Grew) -> Iterator[tuple[object, Kind, _Figures]]:
        host = self._sampler.host
        if host.peak is not None:
            yield "host", "RAM", _Figures(host.now, host.peak, host.budget)
        on_gpus = dict(self._on_gpus())
        # A pool grows for other reasons, and hides a leak until it is full. So where there is one, its own books count.
        for uuid, figures in on_gpus.items() if not grew.pools else ():
            yield uuid, "GPU memory", figures
        room = min((one.limit - LEAST_ALLOWANCE for one in on_gpus.values() if one.limit), default=0)
        for pool, use in grew.pools.items():
            yield pool, "GPU memory", _Figures(use.now, use.peak, min(filter(None, (room, use.limit)), default=None))

    def _on_gpus(self) -> Iterator[tuple[str, _Figures]]:
        for watch in (one for one in self._sampler.given if not one.account.error):
            account, capacity = watch.account, watch.device and watch.device.capacity
            now = account.entries.least() + account.managed or account.rise or 0
            others = max(0, (watch.reading.used or 0) - now)
            limit = self._budgets.get(watch.uuid) or (capacity - others if capacity else None)
            yield watch.uuid, _Figures(now, account.entries.peak or account.highest_rise, limit)
