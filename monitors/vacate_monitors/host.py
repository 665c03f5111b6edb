"""The RAM that a stage's process tree has added, beyond what it shares with the template.

Pages of mapped files (libraries, mapped inputs) are left out: the kernel can drop them.
"""

import time
from collections.abc import Sequence

import psutil

from . import processes
from .processes import Process
from .series import Series

_EXACT_SHARE = 0.005  # of one core, spent on the slow, exact figure for forked children
_EXACT_SHARE_NEAR_BUDGET = 0.25


class HostWatch:
    def __init__(self, worker: int, budget: int | None) -> None:
        self.peak: int | None = None
        self.now = self.processes_at_peak = 0
        self.used = Series()
        self._worker, self.budget = worker, budget
        self._most_mapped: dict[tuple[int, int], int] = {}
        self._private: dict[int, int] = {}
        self._first_seen: dict[tuple[int, int], tuple[int, int]] = {}
        self._exact_at = self._exact_cost = 0.0
        start = processes.find(worker)
        sizes = self._sizes(start) if start else None
        # A high-water mark from before the start says nothing about what follows.
        self._start, self._old_mark = sizes[0] if sizes else None, sizes[1] if sizes else 0

    def sample(self, tree: Sequence[Process]) -> None:
        sizes = {process: found for process in tree if (found := self._sizes(process))}
        if self._start is None or not sizes:
            return
        forks = [process for process in sizes if process.forked and process.pid != self._worker]
        # For an instant before its exec, a new subprocess shares all its parent's memory, which would pass for its own.
        lasting = [process for process in forks if (process.pid, process.started) in self._first_seen]
        self._measure_forks(lasting, at_most=sum(now for now, _ in sizes.values()) - self._start)
        own, spikes = [], []
        for process, (now, highest) in sizes.items():
            if process in forks:  # most of its resident pages are its parent's, and are counted there
                first, first_mark = self._first_seen.setdefault((process.pid, process.started), (now, highest))
                own.append(max(self._private.get(process.pid, 0), now - first))
                spikes.append(highest - first_mark)
                continue
            start = self._start if process.pid == self._worker else 0
            own.append(max(0, now - start))
            if process.pid != self._worker or highest > self._old_mark:
                spikes.append(highest - start)
        # The kernel keeps each process's high-water mark, so a spike between two samples counts.
        peak = max(sum(own), *spikes, 0)
        if self.peak is None or peak > self.peak:
            self.peak, self.processes_at_peak = peak, len(sizes)
            self.used.add(peak)
        self.now = sum(own)
        self.used.add(self.now)

    def _sizes(self, process: Process) -> tuple[int, int] | None:
        """Resident bytes that are not file pages: now, and at their highest."""
        status = processes.status(process.pid)
        if not (resident := status.get("VmRSS")):  # it is on its way out
            return None
        try:  # gVisor's status has no RssFile
            mapped = status["RssFile"] if "RssFile" in status else psutil.Process(process.pid).memory_info().shared
        except psutil.Error:
            return None
        key = process.pid, process.started
        self._most_mapped[key] = max(self._most_mapped.get(key, 0), mapped)
        return resident - mapped, status.get("VmHWM", resident) - self._most_mapped[key]

    def _measure_forks(self, forks: Sequence[Process], at_most: int) -> None:
        urgent = self.budget is not None and at_most > self.budget
        began = time.monotonic()
        share = _EXACT_SHARE_NEAR_BUDGET if urgent else _EXACT_SHARE
        if not forks or began < self._exact_at + self._exact_cost / share:
            return
        self._private = {}
        for process in forks:
            try:
                self._private[process.pid] = psutil.Process(process.pid).memory_full_info().uss
            except psutil.Error:
                continue
        self._exact_at = time.monotonic()
        self._exact_cost = self._exact_at - began
