"""Ask a paused worker what it holds on each GPU for which the driver gives it no size."""

import math

from vacate_monitors.sampler import Sampler
from vacate_monitors.samples import Count
from vacate_monitors.watch import DeviceWatch
from vacate_stages.messages import Leaving
from vacate_stages.process.tree import ProcessTree

from ..admission.placement import Placement


class WorkerCounts:
    def __init__(self, tree: ProcessTree, place: Placement, sampler: Sampler) -> None:
        self.latest: dict[str, Count] = {}  # by device
        self._tree, self._place, self._sampler, self._worker = tree, place, sampler, sampler.family.worker

    def take_between_jobs(self) -> None:
        """The least that the worker holds on each device whose rise may be its, and is more than its budget."""
        self.latest, sizes = {}, self._place.context_sizes
        for watch in self._sampler.given:
            if watch.device and (watch.account.rise or 0) > self._place.budgets.get(watch.uuid, math.inf):
                counted = self._tree.count(watch.device.uuid, sizes().get(watch.device.uuid), may_measure=False)
                if counted:
                    self.latest[watch.uuid] = Count(self._worker, counted.allocations + (counted.context or 0))

    def take_last(self, leaving: Leaving, *, may_count: bool) -> dict[str, Count]:
        """Count after the worker's last job. Such a count stands in for its entry in the driver's list."""
        unsized = (one for one in self._sampler.gpus if may_count and self._worker in one.account.unsized.running)
        self.latest = {watch.uuid: count for watch in unsized if (count := self._last_on(watch, leaving))}
        return self.latest

    def _last_on(self, watch: DeviceWatch, leaving: Leaving) -> Count | None:
        if watch.device is None:
            return None
        if watch.device.uuid[4:] not in leaving.contexts:  # it knows of its primary contexts only
            has_no_other = leaving.contexts or not self._sampler.family.cuda[self._worker].context
            return Count(self._worker, 0) if has_no_other else None
        sizes = self._place.context_sizes()
        counted = self._tree.count(watch.device.uuid, known := sizes.get(watch.device.uuid), may_measure=True)
        if counted is None or counted.context is None:
            return None
        if not known:
            sizes.note(watch.device.uuid, counted.context)
        return Count(self._worker, counted.allocations + counted.context)
