"""Keep track of a stage's processes that may have memory on a device, and no entry that is known to be theirs."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from . import processes
from .attribution import Observation
from .processes import Process

UNSEEN = 0  # stands for a process that was born and ended between two looks
_SAME_MOMENT = 0.05  # for a death and an entry's going, from the reading before the one to the reading after the other


class TreeLook(NamedTuple):
    """A stage's processes, just after a reading."""

    alive: Sequence[Process]
    some_ended: bool  # since the reading before, and without a last look at its memory


class Unplaced:
    def __init__(self, suspects: Collection[int] = ()) -> None:
        self.pids: set[int] = set()  # they have CUDA loaded, or had when they ended
        self.with_context: set[int] = set()  # those of them that are known to be on the device
        # Entries under foreign PIDs that may be ours, each with the processes that it may belong to.
        self.suspects: dict[int, set[int]] = {entry: {UNSEEN} for entry in suspects}
        self.found_peak = 0  # the most that we held, by entries that turned out to be ours only later
        self.hid_memory_earlier = False  # before this was restored
        self._peaks: dict[int, int] = {}  # by suspect
        self._settled: set[int] = set()  # processes that have had an entry
        self._covered: set[int] = set()  # processes that can have no memory outside the entries in `suspects`
        self._died: dict[int, float] = {}
        self._left: dict[int, tuple[float, int]] = {}  # by process: when a suspect of its last left, and its peak
        self._sizes: Mapping[int, int | None] = {}

    @property
    def hide_memory(self) -> bool:
        """Whether memory of ours may have passed for a stranger's."""
        return self.hid_memory_earlier or bool(self.pids - self._covered)

    def update(self, now: Observation, owners: Mapping[int, int], look: TreeLook, moved: bool, since: float) -> bool:
        """`since` is the time of the reading before. Says whether a process is just now ending with CUDA unknown."""
        before, self._sizes = self._sizes, now.unknown
        newcomers, alive = now.unknown.keys() - before.keys(), {process.pid for process in look.alive}
        for entry, size in now.ours.items():
            if (pid := owners.get(entry)) and size:
                self.found_peak = max(self.found_peak, self._peaks.get(entry, 0))
                self.clear(pid)
                self._settled.add(pid)
            elif pid:
                self.place_on_device(pid)
        ending = bool(moved or newcomers) and self._find_cuda(look.alive, listed_here=bool(self._settled))
        for entry in newcomers - self.suspects.keys():
            candidates = {pid for pid in self.pids if pid not in self._died}
            if candidates := candidates | ({UNSEEN} if look.some_ended or ending else set()):
                self.suspects[entry] = candidates
        self._died |= dict.fromkeys(self.pids - alive - self._died.keys(), since)
        self._follow_suspects(now, before, since)
        return ending

    def clear(self, pid: int) -> None:
        """The process has an entry of its own, or nothing on the device."""
        for some in (self.pids, self.with_context, self._covered, *self.suspects.values()):
            some.discard(pid)
        self._died.pop(pid, None)
        self._left.pop(pid, None)
        self.suspects = {entry: pids for entry, pids in self.suspects.items() if pids}

    def disown(self, entries: Collection[int]) -> None:
        """Another stage has found these to be its own."""
        self.suspects = {entry: pids for entry, pids in self.suspects.items() if entry not in entries}

    def place_on_device(self, pid: int) -> None:
        self.pids.add(pid)
        self.with_context.add(pid)

    def _find_cuda(self, alive: Sequence[Process], *, listed_here: bool) -> bool:
        ending = False
        for process in alive:
            # A fork is listed if its parent is, and a data loader has many.
            if process.pid in self.pids | self._settled or (process.forked and listed_here and not self._sizes):
                continue
            if processes.has_gpu_library(process.pid) is not False:
                self.pids.add(process.pid)
            elif "VmRSS" not in processes.status(process.pid):  # its mappings have gone already
                ending = True
        return ending

    def _note_leaving(self, pid: int, at: float, peak: int) -> None:
        """If two entries leave after a process's death, either may be its, and only the lower peak is sure."""
        if pid in self._left and self._left[pid][0] >= self._died.get(pid, math.inf) - _SAME_MOMENT:
            peak = min(peak, self._left[pid][1])
        self._left[pid] = at, peak

    def _follow_suspects(self, now: Observation, before: Mapping[int, int | None], since: float) -> None:
        ours = sum(filter(None, now.ours.values()))
        for entry, pids in list(self.suspects.items()):
            if size := now.unknown.get(entry):
                self._covered |= pids & self.pids
                self._peaks[entry] = max(self._peaks.get(entry, 0), ours + size)
                long_dead = all(pid == UNSEEN or self._died.get(pid, since) < since for pid in pids)
                if long_dead and size > (before.get(entry) or size):  # the dead do not grow
                    del self.suspects[entry]
            elif entry not in now.unknown:
                del self.suspects[entry]
                for pid in pids:
                    self._note_leaving(pid, since, self._peaks.get(entry, 0))
        self._peaks = {entry: peak for entry, peak in self._peaks.items() if entry in self.suspects}
        for pid in self._covered & self._died.keys() & self._left.keys():
            (left, peak), died = self._left[pid], self._died[pid]
            rivals = any(pid in pids for pids in self.suspects.values())
            if (not rivals and left >= died - _SAME_MOMENT) or now.at - min(left, died) <= _SAME_MOMENT:
                self.found_peak = max(self.found_peak, peak)
                self.clear(pid)
