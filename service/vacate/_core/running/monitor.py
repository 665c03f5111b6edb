"""Follow a running tree's memory on a thread of its own: keep its peaks, and end it when it passes a budget.

This thread never prints, logs or calls a hook, so nothing that the user's program does can hold it up.
"""

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Any

import psutil

from vacate_monitors.escapes import EscapeWatch
from vacate_monitors.host import HostWatch
from vacate_monitors.inquiry import Inquiry
from vacate_monitors.sampler import Sampler
from vacate_monitors.verdict import TOLERANCE
from vacate_stages.messages import KilledProcess, Leaving
from vacate_stages.process.tree import ProcessTree

from ..._leases.lease import Lease, Siblings
from ..._options import Options
from ..admission.learned_budgets import with_margin
from ..cancel import Cancel, Level
from .budgets import Breach, GpuBudgets
from .verification import Baseline

_GLANCE_SECONDS = 0.001
_LEAVING_SECONDS = 5.0


class Monitor:
    def __init__(
        self,
        tree: ProcessTree,
        options: Options,
        lease: Lease | None,
        baseline: Baseline,
        siblings: Siblings,
        escapes: EscapeWatch,
        inquiry: Inquiry,
        cancel: Cancel,
        *,
        budget_grows: bool,
    ) -> None:
        size = options.host_memory
        self._host_budget = size.of(psutil.virtual_memory().total if size.is_share else 0) if size else None
        host = HostWatch(tree.pids.worker, self._host_budget)
        self.sampler = Sampler(tree.pids.supervisor, tree.pids.worker, baseline.watches, host, escapes, inquiry)
        self.breach: Breach | None = None
        self.failure: Exception | None = None  # of the monitoring itself
        self.stopped_at: float | None = None  # when it had the tree ended
        self.budgets = GpuBudgets(lease.budgets if lease else {}, siblings, self.sampler)
        self._tree, self._lease, self._baseline, self._cancel = tree, lease, baseline, cancel
        self._saw_the_end, self._budget_grows = False, budget_grows
        self.had_children = False
        self.outgrown: list[int] = []  # the budgets that it has grown out of
        self._looking, self._over, self._wake = threading.Lock(), threading.Event(), threading.Event()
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

    def note_spawning(self) -> None:
        self.had_children = True
        self.sampler.note_spawning()
        if self.sampler.restless:
            self.start()
            self._wake.set()

    def look_last(self, leaving: Leaving) -> None:
        """Sample once more, while the worker waits to be let go."""
        self._over.set()
        self._wake.set()
        with self._looking:
            self._baseline.expect_siblings()
            self.sampler.sample_last(leaving.loaded_cuda, leaving.contexts, is_being_ended=self.stopped_at is not None)
            self._saw_the_end = True
            # A worker that never touched a GPU has changed nothing that the lease file says.
            self._review(tell_others=any(watch.facts.may_use_gpu for watch in self.sampler.gpus), urgent=True)
            if any(watch.tracker.account and watch.tracker.account.level > TOLERANCE for watch in self.sampler.gpus):
                self.sampler.glance()  # for what the worker may have added

    def see_it_leave(self) -> None:
        """Beside a stranger that moves, read all the time, so that the fall at the worker's death stands alone."""
        until = time.monotonic() + _LEAVING_SECONDS
        while self.sampler.restless and not self._tree.ended and time.monotonic() < until:
            self.sampler.glance()
            self._tree.listen(_GLANCE_SECONDS)

    def stop(self) -> None:
        """Call it once the tree is dead."""
        self._over.set()
        self._wake.set()
        if self._thread.ident is not None:
            self._thread.join()
        if not self._saw_the_end or len(self.sampler.tree) > 1:
            self.sampler.sample_after_death()
            self._adopt_escapes()

    def look_now(self) -> bool:
        """Sample out of turn. Says whether the tree may run on."""
        with self._looking:
            return self._over.is_set() or self._look(urgent=True)

    def _run(self) -> None:
        while not self._over.is_set():
            self._wake.wait(min(self.sampler.due - time.monotonic(), self.sampler.seconds_to_next_glance()))
            self._wake.clear()
            with self._looking:
                if self._over.is_set() or not self._look(urgent=False):
                    return

    def _look(self, *, urgent: bool) -> bool:
        try:
            if urgent or time.monotonic() >= self.sampler.due:
                self.sampler.sample(urgent=urgent)
                self._review(tell_others=True, urgent=urgent)
            else:
                self.sampler.glance(asks=True)
        except Exception as error:  # a stage that cannot be watched must not run on
            self.failure = error
        if self.stopped_at is None and (self.breach or self.failure or self._cancel.level >= Level.STOP):
            self.stopped_at = time.monotonic()
            with contextlib.suppress(OSError):
                self._tree.stop()
        return self.stopped_at is None

    def _adopt_escapes(self) -> None:
        for watch in self.sampler.escaped_to:
            if watch not in self._baseline.watches:
                self._baseline.add(watch)

    def _review(self, *, tell_others: bool, urgent: bool) -> None:
        self._tree.known = self.sampler.tree
        self._adopt_escapes()
        for watch in self._baseline.watches:
            if (breach := self.budgets.review(watch, urgent=urgent)) and not self._made_room(watch.uuid, breach):
                self.breach = breach
        if self._lease and tell_others:
            self._lease.update(self._baseline.watches)
        host = self.sampler.host
        if self._host_budget and host.peak and host.peak > self._host_budget:
            self.breach = self.breach or Breach("host_memory", self._host_budget, host.peak, host.processes_at_peak)

    def _made_room(self, uuid: str, breach: Breach) -> bool:
        if not (self._budget_grows and self._lease and self._lease.grow(uuid, breach.peak, with_margin(breach.peak))):
            return False
        self.outgrown.append(breach.budget)
        return True

    def gpu_peak(self) -> int | None:
        """The most that the tree was seen to hold on any one device."""
        peaks = [self.budgets.peak_on(watch) for watch in self._baseline.watches]
        if not peaks or None in peaks:
            return None
        peak = max(filter(None, peaks), default=0)
        return peak if peak or self._saw_the_end else None

    def children_at_the_end(self) -> list[KilledProcess]:
        alive = self.sampler.tree if self._saw_the_end else ()
        return [KilledProcess(one.pid, one.name) for one in alive if one.pid != self._tree.pids.worker]

    def strays(self, killed: Sequence[KilledProcess]) -> tuple[KilledProcess, ...]:
        """What the stage left running. Some of it, such as a pool, dies with the worker and needs no signal."""
        return tuple({one.pid: one for one in (*self.children_at_the_end(), *killed)}.values())

    def timeline(self, began: float, capacities: dict[str, int | None]) -> dict[str, Any]:
        """The tree's memory over time, as docs/formats.md describes it."""
        gpus = {
            watch.uuid: {
                "label": watch.facts.label,
                "capacity": capacities.get(watch.uuid),
                "budget": self._lease.budgets.get(watch.uuid) if self._lease else None,
                "processes": watch.most_processes,
                "used": watch.used.points,
            }
            for watch in self._baseline.watches
        }
        host = {"budget": self._host_budget, "used": self.sampler.host.used.points}
        return {"began": began, "gpus": gpus, "host": host}
