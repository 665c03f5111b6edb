"""Follow a running tree's memory on a thread of its own: keep its peaks, and end it when it passes a budget.

This thread never prints, logs or calls a hook, so nothing that the user's program does can hold it up.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import psutil

from vacate_monitors.family import Family
from vacate_monitors.host import HostWatch
from vacate_monitors.other_gpus import OtherGpus
from vacate_monitors.sampler import Sampler
from vacate_monitors.samples import Count
from vacate_monitors.watch import DeviceWatch
from vacate_stages.messages import KilledProcess, Leaving
from vacate_stages.process.tree import ProcessTree

from ..._options import Options
from ..admission.learned_budgets import with_margin
from ..admission.placement import Placement
from ..cancel import Cancel, Level
from .budgets import Breach, GpuBudgets
from .verification import doubt_from_twin

_GLANCE_SECONDS = 0.001
_LEAVING_SECONDS = 5.0
_TURN_POLL_SECONDS = 0.005
# A turn is short beside the release timeout, since its holder's doubt may last until those who wait have ended.
_LONGEST_TURN, _TURN_SHARE = 2.0, 0.25


class Monitor:
    def __init__(
        self,
        tree: ProcessTree,
        options: Options,
        place: Placement,
        watches: Sequence[DeviceWatch],
        others: OtherGpus,
        cancel: Cancel,
    ) -> None:
        size = options.host_memory
        self._host_budget = size.of(psutil.virtual_memory().total if size.is_share else 0) if size else None
        self.family = Family(tree.pids.supervisor, tree.pids.worker)
        tree.known = self.family.alive
        self.sampler = Sampler(self.family, watches, others, HostWatch(tree.pids.worker, self._host_budget))
        self.budgets = GpuBudgets(place.budgets, place.siblings, len(watches))
        self.breach: Breach | None = None
        self.failure: Exception | None = None  # of the monitoring itself
        self.was_cancelled = False  # with `vacate cancel`
        self.stopped_at: float | None = None  # when it had the tree ended
        self.outgrown: list[int] = []  # the budgets that it has grown out of
        self.children_at_the_end: list[KilledProcess] = []
        self._tree, self._place, self._cancel = tree, place, cancel
        self._release_timeout = options.release_timeout
        self._looking, self._over = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="vacate-monitor", daemon=True)

    def start(self) -> None:
        """It is put off until it is needed, since a thread would add a tenth to the shortest stages."""
        if self._thread.ident is None and not self._over.is_set():
            self._thread.start()

    def start_if_due(self, longest: float) -> float:
        """How long the caller may wait before it asks again."""
        if (left := self.sampler.due - time.monotonic()) <= 0:
            self.start()
        return left if self._thread.ident is None and left > 0 else longest

    def look_last(self, leaving: Leaving) -> None:
        """Sample once more, while the worker waits to be let go. It has run the last of the user's code."""
        self._over.set()
        with self._looking:
            sampler, worker = self.sampler, self.family.worker
            sampler.others.worker_contexts = leaving.contexts
            sampler.look(thorough=leaving.loaded_cuda or self.family.had_children)
            sampler.host.sample(self.family.alive)
            self._wait_for_turn()
            unsized = (watch for watch in sampler.gpus if worker in watch.account.unsized.running)
            if counts := {watch.uuid: count for watch in unsized if (count := self._count(watch, leaving))}:
                sampler.look(thorough=True, counts=counts)
            self.family.note_last_look()
            self.children_at_the_end = [
                KilledProcess(one.pid, one.name) for one in self.family.alive if one.pid != worker
            ]
            # A worker that never touched a GPU has changed nothing that the lease file says.
            self._review(counts, tell_others=bool(self.family.cuda) or self.family.had_children, paused=True)

    def _wait_for_turn(self) -> None:
        """Keep the worker alive while a sibling's memory could come back as it dies, and pass for its own."""
        lease, given = self._place.lease, self.sampler.given
        if not lease or lease.alone:
            return
        turn = min(_LONGEST_TURN, _TURN_SHARE * self._release_timeout)
        if any(watch.account.unsized.pids.keys() == {self.family.worker} for watch in given):
            self._look_until(lambda: lease.take_turn(turn), self._release_timeout)
            return
        # A child cannot be kept alive, so what looks like another's memory may by now be that of a child.
        left, trusts_start = self.sampler.last_unseen_end + turn - time.monotonic(), not lease.joined_others
        self._look_until(lambda: all(watch.account.is_at_rest(trusts_start=trusts_start) for watch in given), left)
        if any(watch.account.may_have_a_twin for watch in given):
            self._look_until(lambda: not doubt_from_twin(given, self._place.siblings), turn)
            self.sampler.look()  # a twin may have had its fall and its verdict since the last reading

    def _look_until(self, is_done: Callable[[], bool], seconds: float) -> None:
        until = time.monotonic() + seconds
        while not (is_done() or self._tree.ended or self._cancel.level >= Level.STOP or time.monotonic() >= until):
            self._tree.listen(_TURN_POLL_SECONDS)
            self.sampler.look()

    def _count(self, watch: DeviceWatch, leaving: Leaving) -> Count | None:
        worker = self.family.worker
        if self.stopped_at is not None or watch.device is None:
            return None
        if watch.device.uuid[4:] not in leaving.contexts:  # it knows of its primary contexts only
            return Count(worker, 0) if leaving.contexts or not self.family.cuda[worker].context else None
        sizes = self._place.context_sizes()
        counted = self._tree.count(watch.device.uuid, known := sizes.get(watch.device.uuid), may_measure=True)
        if counted is None or counted.context is None:
            return None
        if not known:
            sizes.note(watch.device.uuid, counted.context)
        return Count(worker, counted.allocations + counted.context, bool(self._place.siblings.on([watch.uuid])))

    def see_it_leave(self) -> None:
        """Beside a stranger that moves, read all the time, so that the fall at the worker's death stands alone."""
        until = time.monotonic() + _LEAVING_SECONDS
        while self.sampler.restless and self.family.alive and not self._tree.ended and time.monotonic() < until:
            self.sampler.look()
            self._tree.listen(_GLANCE_SECONDS)

    def stop(self) -> None:
        """Call it once the tree is dead."""
        self._over.set()
        if self._thread.ident is not None:
            self._thread.join()
        self.sampler.look_after_death()
        self.review_budgets()

    def look_now(self) -> bool:
        """Sample out of turn, while the worker pauses between jobs. Says whether the tree may run on."""
        with self._looking:
            return self._over.is_set() or self._look(in_full=True, paused=True)

    def _counts_between_jobs(self) -> dict[str, Count]:
        """The least that the worker holds on each device whose rise may be its, and is more than its budget."""
        counts, sizes = {}, self._place.context_sizes
        for watch in self.sampler.given:
            if watch.device and (watch.account.rise or 0) > self._place.budgets.get(watch.uuid, math.inf):
                counted = self._tree.count(watch.device.uuid, sizes().get(watch.device.uuid), may_measure=False)
                if counted:
                    counts[watch.uuid] = Count(self.family.worker, counted.allocations + (counted.context or 0))
        return counts

    def _run(self) -> None:
        sampler = self.sampler
        while not self._over.wait(min(sampler.due - time.monotonic(), sampler.seconds_to_next_glance())):
            with self._looking:
                if self._over.is_set() or not self._look(in_full=time.monotonic() >= sampler.due):
                    return

    def _look(self, *, in_full: bool, paused: bool = False) -> bool:
        try:
            if in_full:
                self.sampler.sample()
                self._review(self._counts_between_jobs() if paused else {}, tell_others=True, paused=paused)
                self.was_cancelled |= bool(self._place.lease and self._place.lease.is_cancelled)
            else:
                self.sampler.look()
        except Exception as error:  # a stage that cannot be watched must not run on
            self.failure = error
        must_stop = self.breach or self.failure or self.was_cancelled or self._cancel.level >= Level.STOP
        if self.stopped_at is None and must_stop:
            self.stopped_at = time.monotonic()
            with contextlib.suppress(OSError):
                self._tree.stop()
        return self.stopped_at is None

    def _review(self, counts: Mapping[str, Count], *, tell_others: bool, paused: bool) -> None:
        self._tree.known = self.family.alive
        self.review_budgets(counts, paused=paused)
        if self._place.lease and tell_others:
            self._place.lease.update(self.sampler.gpus)
        host = self.sampler.host
        if self._host_budget and host.peak and host.peak > self._host_budget:
            self.breach = self.breach or Breach("host_memory", self._host_budget, host.peak, host.processes_at_peak)

    def review_budgets(self, counts: Mapping[str, Count] = {}, *, paused: bool = False) -> None:
        """Also for after the tree's death, which may be what shows whose an entry was."""
        for watch in self.sampler.gpus:
            breach = self.budgets.review(watch, counts.get(watch.uuid), paused=paused)
            is_worse = breach and breach.peak > (self.breach.peak if self.breach else 0)
            if breach and is_worse and not self._made_room(watch.uuid, breach):
                self.breach = breach

    def _made_room(self, uuid: str, breach: Breach) -> bool:
        lease = self._place.lease
        if not (self._place.grows_in_place and lease and lease.grow(uuid, breach.peak, with_margin(breach.peak))):
            return False
        self.outgrown.append(breach.budget)
        return True

    def gpu_peak(self) -> int | None:
        """The most that the tree was seen to hold on any one device."""
        peaks = [self.budgets.peak_on(watch) for watch in self.sampler.gpus]
        if not peaks or None in peaks:
            return None
        peak = max(filter(None, peaks), default=0)
        return peak if peak or self.family.worker_is_done else None

    def strays(self, killed: Sequence[KilledProcess]) -> tuple[KilledProcess, ...]:
        """What the stage left running. Some of it, such as a pool, dies with the worker and needs no signal."""
        return tuple({one.pid: one for one in (*self.children_at_the_end, *killed)}.values())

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
            for watch in self.sampler.gpus
        }
        host = {"budget": self._host_budget, "used": self.sampler.host.used.points}
        return {"began": began, "gpus": gpus, "host": host}
