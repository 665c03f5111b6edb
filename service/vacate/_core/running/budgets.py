"""Keep a stage's peak on each GPU, and say when it has passed its budget. A rise that may be a stranger's never has."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vacate_monitors.sampler import Sampler
from vacate_monitors.verdict import TOLERANCE
from vacate_monitors.watch import DeviceWatch

from ..._leases.lease import Siblings
from .siblings_word import MOST_UNCOUNTED

_ASKING_SHARE = 0.1  # of the time


@dataclass(frozen=True)
class Breach:
    option: str
    budget: int
    peak: int
    processes: int
    device: str | None = None  # its label
    basis: str = ""  # how the peak is known, if not from the driver's list


class GpuBudgets:
    def __init__(self, budgets: Mapping[str, int], siblings: Siblings, sampler: Sampler) -> None:
        self._budgets, self._siblings, self._sampler = budgets, siblings, sampler
        self._exact: dict[str, int] = {}
        self._rises: dict[str, int] = {}
        self._shared: set[str] = set()  # devices whose rise is known to be partly another's
        self._asked: dict[str, tuple[float, int]] = {}  # when to ask again at the earliest, and the rise last time

    def review(self, watch: DeviceWatch, *, urgent: bool) -> Breach | None:
        uuid, use, basis = watch.uuid, watch.use, ""
        if use is None or (watch.estimated and not watch.facts.may_use_gpu):
            return None
        peaks, budget = self._rises if watch.estimated else self._exact, self._budgets.get(uuid)
        peaks[uuid] = max(peaks.get(uuid, 0), use)
        if watch.estimated and watch.exclusive:
            basis = "the rise of a device that takes one process at a time"
        elif watch.estimated:
            use, basis = self._by_its_word(watch, use, budget, urgent), "by its own count"
        if not budget or use <= budget:
            return None
        count = watch.process_count or len(watch.tracker.unplaced.with_context) or len(self._sampler.tree)
        return Breach("gpu_memory", budget, use, count, watch.facts.label, basis)

    def _by_its_word(self, watch: DeviceWatch, rise: int, budget: int | None, urgent: bool) -> int:
        """The stage's processes are asked when it may be over its budget, or a sibling waits for its verdict."""
        siblings, began = self._siblings.on([watch.uuid]), time.monotonic()
        if siblings != []:  # unknown is not none
            self._shared.add(watch.uuid)
        earliest, last_rise = self._asked.get(watch.uuid, (0.0, 0))
        over = budget is not None and rise > budget
        due = began >= earliest or (urgent and over and (watch.said or 0) + rise - last_rise > (budget or 0))
        wanted = over or any(one.state == "verifying" for one in siblings or ())
        if wanted and due and watch.said_at_level != watch.last.reading.used:
            self._sampler.inquiry.tally(watch, self._sampler.tree)
            self._asked[watch.uuid] = began + (time.monotonic() - began) / _ASKING_SHARE, rise
            if watch.said and rise - watch.said > MOST_UNCOUNTED:
                self._shared.add(watch.uuid)
        return watch.said or 0

    def peak_on(self, watch: DeviceWatch) -> int | None:
        found = watch.tracker.unplaced.found_peak
        if watch.facts.sized or (found and watch.attributed):
            return max(found, self._exact.get(watch.uuid, 0)) or None
        if watch.facts.loaded_cuda is False and not watch.facts.listed:
            return 0
        if watch.use is None:
            return None
        if not watch.estimated:
            return self._exact.get(watch.uuid)
        return None if watch.uuid in self._shared or watch.tracker.saw_strangers else self._rises.get(watch.uuid)

    def unenforced(self, watches: Sequence[DeviceWatch]) -> list[DeviceWatch]:
        """The devices on which the stage may have passed its budget unnoticed."""
        guessed = (watch for watch in watches if self._rises.get(watch.uuid, 0) > TOLERANCE and watch.estimated)
        return [
            watch for watch in guessed if watch.uuid in self._budgets and not (watch.exclusive or watch.facts.sized)
        ]
