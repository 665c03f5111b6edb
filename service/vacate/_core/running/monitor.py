"""Sample a running tree's memory, on a thread of its own. What follows from a sample is for others to decide.

This thread never prints, logs or calls a hook, so nothing that the user's program does can hold it up.
"""

import threading
import time
from typing import Protocol

from vacate_monitors.sampler import Sampler
from vacate_stages.messages import Leaving
from vacate_stages.process.tree import ProcessTree

from .worker_counts import WorkerCounts

_GLANCE_SECONDS = 0.001
_LEAVING_SECONDS = 5.0


class Reviewer(Protocol):
    def review(self, *, paused: bool) -> None:
        """There is a new sample. A worker that has `paused` waits for us between two jobs."""

    def may_run_on(self, failure: Exception | None) -> bool:
        """Whether the tree may go on. `failure` is what the latest sample or its review raised."""


class Monitor:
    def __init__(self, tree: ProcessTree, sampler: Sampler, counts: WorkerCounts, reviewer: Reviewer) -> None:
        self._tree, self._sampler, self._counts, self._reviewer = tree, sampler, counts, reviewer
        self._looking, self._over = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="vacate-monitor", daemon=True)

    def start(self) -> None:
        """Start the thread. That is put off until it is needed, since it would add a tenth to the shortest stages."""
        if self._thread.ident is None and not self._over.is_set():
            self._thread.start()

    def start_if_due(self, longest: float) -> float:
        """How long the caller may wait before it asks again."""
        if (left := self._sampler.due - time.monotonic()) <= 0:
            self.start()
        return left if self._thread.ident is None and left > 0 else longest

    def look_now(self) -> bool:
        """Sample out of turn, while the worker pauses between jobs. Says whether the tree may run on."""
        with self._looking:
            return self._over.is_set() or self._look(in_full=True, paused=True)

    def look_last(self, leaving: Leaving, *, may_count: bool) -> None:
        """Sample once more, while the worker waits to be let go. It has run the last of the user's code."""
        self._over.set()
        with self._looking:
            sampler, family = self._sampler, self._sampler.family
            sampler.others.worker_contexts = leaving.contexts
            sampler.look(thorough=leaving.loaded_cuda or family.had_children)
            sampler.host.sample(family.alive)
            if counts := self._counts.take_last(leaving, may_count=may_count):
                sampler.look(thorough=True, counts=counts)
            family.note_last_look()

    def see_it_leave(self) -> None:
        """Beside a stranger that moves, read all the time, so that the fall at the worker's death stands alone."""
        sampler, until = self._sampler, time.monotonic() + _LEAVING_SECONDS
        while sampler.restless and sampler.family.alive and not self._tree.ended and time.monotonic() < until:
            sampler.look()
            self._tree.listen(_GLANCE_SECONDS)

    def stop(self) -> None:
        """Call it once the tree is dead."""
        self._over.set()
        if self._thread.ident is not None:
            self._thread.join()
        self._sampler.look_after_death()

    def _run(self) -> None:
        sampler = self._sampler
        while not self._over.wait(min(sampler.due - time.monotonic(), sampler.seconds_to_next_glance())):
            with self._looking:
                if self._over.is_set() or not self._look(in_full=time.monotonic() >= sampler.due):
                    return

    def _look(self, *, in_full: bool, paused: bool = False) -> bool:
        try:
            if in_full:
                self._sampler.sample()
                if paused:
                    self._counts.take_between_jobs()
                self._reviewer.review(paused=paused)
            else:
                self._sampler.look()
        except Exception as error:
            return self._reviewer.may_run_on(error)
        return self._reviewer.may_run_on(None)
