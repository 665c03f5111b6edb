"""Measure a running stage's whole process tree, as often as 1% of a core allows."""

import time
from collections.abc import Collection, Sequence

from . import processes
from .escapes import EscapeWatch
from .host import HostWatch
from .processes import Process
from .watch import DeviceWatch

_FIRST_INTERVAL = 0.02
_USUAL_INTERVAL = 0.1
_LONGEST_INTERVAL = 0.5
_CPU_SHARE = 0.006


class Sampler:
    def __init__(self, root: int, gpus: Sequence[DeviceWatch], host: HostWatch, escapes: EscapeWatch) -> None:
        self.gpus, self.host, self.escapes = list(gpus), host, escapes
        self.escaped_to: list[DeviceWatch] = []  # those of `gpus` that the stage was not given
        self.tree: list[Process] = []
        self._root = root
        self._began = time.monotonic()
        self.due = self._began + _FIRST_INTERVAL

    def sample(self) -> None:
        began, cpu = time.monotonic(), time.process_time()
        self._sample_host()
        self._add(self.escapes.look(self.tree, uses_own=self._uses_own))
        self._sample_gpus()
        now = time.monotonic()
        cost = min(time.process_time() - cpu, now - began)
        settled = max(_USUAL_INTERVAL, min(cost / _CPU_SHARE, _LONGEST_INTERVAL))
        # A young stage is sampled more often; a slow driver is left alone for as long as it took.
        self.due = now + max(min(settled, (now - self._began) / 2), _FIRST_INTERVAL, now - began)

    def sample_last(self, loaded_cuda: bool, contexts: Collection[str]) -> None:
        """Sample just before the worker leaves. `contexts` are the UUIDs, with no prefix, of its CUDA contexts."""
        first = not self.tree
        self._sample_host()
        self._add(self.escapes.look(self.tree, contexts, uses_own=self._uses_own, last=True))
        for gpu in self.gpus:
            gpu.facts.loaded_cuda = gpu.facts.loaded_cuda or loaded_cuda
        # A lone worker that leaves before the first sample, without CUDA, has nothing to attribute.
        if loaded_cuda or not first or len(self.tree) != 1:
            self._sample_gpus()
        for gpu in self.gpus:
            if gpu.uuid[4:] in contexts:
                gpu.facts.level_with_context = gpu.last.unowned

    def sample_after_death(self) -> None:
        """A process may have reached another device between the last sample and its death."""
        self._add(self.escapes.look([], last=True))

    @property
    def _uses_own(self) -> bool:
        return any(gpu.use for gpu in self.gpus)

    def _add(self, escaped_to: Sequence[DeviceWatch]) -> None:
        self.gpus += escaped_to
        self.escaped_to += escaped_to

    def _sample_host(self) -> None:
        self.tree = [process for process in processes.descendants(self._root) if process.alive]
        self.host.sample(self.tree)

    def _sample_gpus(self) -> None:
        for gpu in self.gpus:
            gpu.sample(self._root)
        # Reading mappings is slow, so it is done only when the answer decides something.
        unsure = [gpu for gpu in self.gpus if not gpu.facts.may_use_gpu and (gpu.use is None or gpu.use > 0)]
        if unsure and any(processes.has_gpu_library(process.pid) is not False for process in self.tree):
            for gpu in self.gpus:
                gpu.facts.loaded_cuda = True
