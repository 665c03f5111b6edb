"""Act on a tree's samples: keep its peaks, tell its lease, and end it when it passes a budget or is cancelled."""

import contextlib
import time
from typing import Any

import psutil

from vacate_monitors.sampler import Sampler
from vacate_stages.process.tree import ProcessTree

from ..._options import Options
from ..admission.learned_budgets import with_margin
from ..admission.placement import Placement
from ..cancel import Cancel, Level
from .budgets import Breach, GpuBudgets
from .worker_counts import WorkerCounts


def host_budget(options: Options) -> int | None:
    size = options.host_memory
    return size.of(psutil.virtual_memory().total if size.is_share else 0) if size else None


class Watchdog:
    def __init__(
        self, tree: ProcessTree, place: Placement, sampler: Sampler, counts: WorkerCounts, cancel: Cancel
    ) -> None:
        self.budgets = GpuBudgets(place.budgets, place.siblings, len(sampler.given))
        self.breach: Breach | None = None
        self.failure: Exception | None = None  # of the monitoring itself
        self.was_cancelled = False  # with `vacate cancel`
        self.stopped_at: float | None = None  # when it had the tree ended
        self.outgrown: list[int] = []  # the budgets that it has grown out of
        self._tree, self._place, self._sampler, self._counts, self._cancel = tree, place, sampler, counts, cancel
        tree.known = sampler.family.alive

    def review(self, *, paused: bool) -> None:
        family, host, lease = self._sampler.family, self._sampler.host, self._place.lease
        self._tree.known = family.alive
        self.review_gpu_budgets(paused=paused)
        if host.budget and host.peak and host.peak > host.budget:
            self.breach = self.breach or Breach("host_memory", host.budget, host.peak, host.processes_at_peak)
        # A worker that ends without having touched a GPU has changed nothing that the lease file says.
        if lease and (family.cuda or family.had_children or not family.worker_is_done):
            lease.update(self._sampler.gpus)
        self.was_cancelled |= bool(lease and not family.worker_is_done and lease.is_cancelled)

    def review_gpu_budgets(self, *, paused: bool = False) -> None:
        """Compare each GPU's peak with its budget. Call it after the tree's death too, which can settle a doubt."""
        for watch in self._sampler.gpus:
            breach = self.budgets.review(watch, self._counts.latest.get(watch.uuid) if paused else None, paused=paused)
            is_worse = breach and breach.peak > (self.breach.peak if self.breach else 0)
            if breach and is_worse and not self._made_room(watch.uuid, breach):
                self.breach = breach

    def may_run_on(self, failure: Exception | None) -> bool:
        """End the tree, and give False, if it is over a budget, is cancelled, or can no longer be watched."""
        self.failure = failure or self.failure
        must_stop = self.breach or self.failure or self.was_cancelled or self._cancel.level >= Level.STOP
        if self.stopped_at is None and must_stop:
            self.stopped_at = time.monotonic()
            with contextlib.suppress(OSError):
                self._tree.stop()
        return self.stopped_at is None

    def _made_room(self, uuid: str, breach: Breach) -> bool:
        lease = self._place.lease
        if not (self._place.grows_in_place and lease and lease.grow(uuid, breach.peak, with_margin(breach.peak))):
            return False
        self.outgrown.append(breach.budget)
        return True

    def gpu_peak(self) -> int | None:
        """The most that the tree was seen to hold on any one device."""
        peaks = [self.budgets.peak_on(watch) for watch in self._sampler.gpus]
        if not peaks or None in peaks:
            return None
        peak = max(filter(None, peaks), default=0)
        return peak if peak or self._sampler.family.worker_is_done else None

    def timeline(self, began: float) -> dict[str, Any]:
        """The tree's memory over time, as docs/formats.md describes it."""
        gpus = {
            watch.uuid: {
                "label": watch.account.label,
                "capacity": watch.device and watch.device.capacity,
                "budget": self._place.budgets.get(watch.uuid),
                "processes": self.budgets.most_processes(watch),
                "used": watch.used.points,
            }
            for watch in self._sampler.gpus
        }
        host = self._sampler.host
        return {"began": began, "gpus": gpus, "host": {"budget": host.budget, "used": host.used.points}}
