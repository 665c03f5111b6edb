"""Measure a running stage's whole process tree, as often as 1% of a core allows."""

import math
import time
from collections.abc import Collection, Sequence

from . import processes
from .escapes import EscapeWatch
from .host import HostWatch
from .inquiry import Inquiry
from .processes import Process
from .unplaced import TreeLook
from .watch import DeviceWatch

_FIRST_INTERVAL = 0.02
_USUAL_INTERVAL = 0.1
_LONGEST_INTERVAL = 0.5
_CPU_SHARE = 0.006
# Beside a stranger that moves, a child's death must be seen at once, or the two changes are taken for one.
_SHORTEST_GLANCE = 0.002
_GLANCE_SHARE, _GLANCE_SHARE_WHILE_YOUNG = 0.03, 0.25
_YOUNG_SECONDS = 5.0


class Sampler:
    def __init__(
        self,
        root: int,
        worker: int,
        gpus: Sequence[DeviceWatch],
        host: HostWatch,
        escapes: EscapeWatch,
        inquiry: Inquiry,
    ) -> None:
        self.gpus, self.host, self.escapes, self.inquiry = list(gpus), host, escapes, inquiry
        self.escaped_to: list[DeviceWatch] = []  # those of `gpus` that the stage was not given
        self.tree: list[Process] = []
        self._root, self._worker = root, worker
        self._pids, self._faults = {worker}, self._faults_in([]) if gpus else 0
        self._just_ended = False
        self._family_changed: float | None = None  # when a child was last born or ended
        self._glance_cost = 0.0
        self._began = time.monotonic()
        self.due = self._began + _FIRST_INTERVAL

    def sample(self, *, urgent: bool = False) -> None:
        began, cpu = time.monotonic(), time.process_time()
        self._sample_gpus(urgent=urgent)
        self.host.sample(self.tree)
        if escaped := self.escapes.look(self.tree, uses_own=self._uses_own):
            self._add(escaped)
            self._sample_gpus(urgent=False)
        now = time.monotonic()
        cost = min(time.process_time() - cpu, now - began)
        settled = max(_USUAL_INTERVAL, min(cost / _CPU_SHARE, _LONGEST_INTERVAL))
        # A young stage is sampled more often; a slow driver is left alone for as long as it took.
        self.due = now + max(min(settled, (now - self._began) / 2), _FIRST_INTERVAL, now - began)

    def note_spawning(self) -> None:
        self._family_changed = time.monotonic()

    @property
    def restless(self) -> bool:
        """Whether a stranger may well change a device's use at any moment."""
        return any(gpu.tracker.restless for gpu in self.gpus)

    def seconds_to_next_glance(self) -> float:
        if self._family_changed is None or not self.restless:
            return math.inf
        young = time.monotonic() - self._family_changed < _YOUNG_SECONDS
        if not young and not any(gpu.tracker.follows_others_than(self._worker) for gpu in self.gpus):
            return math.inf
        return max(_SHORTEST_GLANCE, self._glance_cost / (_GLANCE_SHARE_WHILE_YOUNG if young else _GLANCE_SHARE))

    def glance(self, *, asks: bool = False) -> None:
        """A sample of the devices alone, which scans the tree only if something has changed."""
        began, before = time.monotonic(), [gpu.last.reading for gpu in self.gpus]
        for gpu in self.gpus:
            gpu.sample(self._root)
        known = [found for one in self.tree if (found := processes.find(one.pid)) and found.alive]
        if before == [gpu.last.reading for gpu in self.gpus] and self._faults_in(known) == self._faults:
            self._glance_cost = time.monotonic() - began
            self._track(known)
        else:
            self._track(self._scan())
            if asks:
                self._ask(urgent=False)

    def _ask(self, *, urgent: bool) -> None:
        if any([self.inquiry.place(gpu, self.tree, urgent=urgent) for gpu in self.gpus]):  # noqa: C419 - ask of each
            self.glance()
        for gpu in self.gpus if len(self.tree) > 1 else ():
            self.inquiry.sign_children(gpu, self.tree, self._worker, self.glance)

    def sample_last(self, loaded_cuda: bool, contexts: Collection[str], *, is_being_ended: bool) -> None:
        """Sample just before the worker leaves. `contexts` are the UUIDs, with no prefix, of its CUDA contexts.

        One that `is_being_ended` may have lost those by the time of the reading.
        """
        first = not self.tree
        self.host.sample(tree := self._scan())
        self._add(self.escapes.look(tree, contexts, uses_own=self._uses_own, last=True))
        for gpu in self.gpus:
            gpu.facts.loaded_cuda = gpu.facts.loaded_cuda or loaded_cuda
            gpu.tracker.note_last_look(self._worker, has_context=gpu.cuda_uuid[4:] in contexts)
        # A lone worker that leaves before the first sample, without CUDA, has nothing to attribute.
        if loaded_cuda or not first or self._has_had_children(tree):
            self._sample_gpus(urgent=True)
        alone = not self._has_had_children(self.tree)
        for gpu in self.gpus:
            if gpu.cuda_uuid[4:] in contexts and not is_being_ended and self._worker in self._pids:
                gpu.facts.level_with_context = gpu.last.unowned
            for worker in (process for process in self.tree if process.pid == self._worker and loaded_cuda):
                self.inquiry.hear_last_words(gpu, worker, alone=alone)
            gpu.tracker.ends_quietly = len(self.tree) == 1

    def _has_had_children(self, tree: Sequence[Process]) -> bool:
        return self._family_changed is not None or len(tree) != 1 or self._faults_in(tree) != self._faults

    def sample_after_death(self) -> None:
        """A process may have reached another device between the last sample and its death."""
        self._add(self.escapes.look([], last=True))

    @property
    def _uses_own(self) -> bool:
        return any(gpu.use for gpu in self.gpus)

    def _add(self, escaped_to: Sequence[DeviceWatch]) -> None:
        self.gpus += escaped_to
        self.escaped_to += escaped_to

    def _scan(self) -> list[Process]:
        self.tree = [process for process in processes.descendants(self._root) if process.alive]
        return self.tree

    def _faults_in(self, tree: Sequence[Process]) -> int:
        """It changes whenever a process is reaped, even one that was never seen."""
        return sum(process.reaped_faults for process in (*tree, processes.find(self._root)) if process)

    def _track(self, tree: Sequence[Process]) -> None:
        """The tree is looked at after the devices, so a death may belong to this reading or to the next."""
        pids, faults = {process.pid for process in tree}, self._faults_in(tree) if self.gpus else 0
        ended = bool(self._pids - pids) or faults != self._faults
        if self._worker in pids and (ended or pids != self._pids):
            self._family_changed = time.monotonic()
        look = TreeLook(tree, ended or self._just_ended)
        self._pids, self._faults, self._just_ended = pids, faults, ended
        for gpu in self.gpus:
            gpu.track(look, self._root)

    def _sample_gpus(self, *, urgent: bool) -> None:
        for gpu in self.gpus:
            gpu.sample(self._root)
        self._track(self._scan())
        self._ask(urgent=urgent)
        for gpu in self.gpus:
            gpu.review()
        # Reading mappings is slow, so it is done only when the answer decides something.
        unsure = [gpu for gpu in self.gpus if not gpu.facts.may_use_gpu and (gpu.use is None or gpu.use > 0)]
        if unsure and any(processes.has_gpu_library(process.pid) is not False for process in self.tree):
            for gpu in self.gpus:
                gpu.facts.loaded_cuda = True
