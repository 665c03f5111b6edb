"""Decide which entries of a device's process list are a stage's. Nothing here reads a device or a clock.

An entry is ours if /proc says so. Where the driver lists another namespace's PIDs, an entry that appears while a
process of ours is starting CUDA is a *candidate* for that process, and its leaving as the process dies confirms it.
"""

import msgspec

from .samples import Sample
from .views import View

UNSEEN = 0  # stands for the PID of a process that came and went between two samples


class Ownership(msgspec.Struct):
    sizes: dict[int, int | None]  # the whole list, as it last was
    ours: dict[int, int] = {}  # the PID behind each entry that is known to be ours
    candidates: dict[int, set[int]] = {}  # the PIDs that each of the doubtful entries may belong to
    peaks: dict[int, int] = {}  # by candidate: the most that the stage has held, if that one is ours
    outlasting: dict[int, int] = {}  # candidates that stay after another has left late, with the peak if that was ours
    peak: int = 0  # the most that it is known to have held
    view: View | None = None  # None until an entry has proved to be ours
    listed: dict[int, bool] = {}  # the processes that /proc has shown an entry for, with whether that had a size
    alive: dict[int, int] = {}  # for each process with CUDA loaded: in how many samples it has had a context, up to 2
    dying: set[int] = set()

    def update(self, sample: Sample) -> set[int]:
        """Gives the entries of ours that have left the list since the last sample."""
        before, self.sizes = self.sizes, sample.entries or {}
        self.dying = (self.dying | self.alive.keys()) - sample.processes.keys() if sample.ending else set()
        self._sort_newcomers(sample, self.sizes.keys() - before.keys())
        self.alive = {pid: min(2, self.alive.get(pid, 0) + use.context) for pid, use in sample.processes.items()}
        gone = before.keys() - self.sizes.keys()
        ours = {entry for entry in gone if self.ours.pop(entry, None) is not None} | self._confirm(gone, before)
        for entry, pids in list(self.candidates.items()):
            long_dead = pids.isdisjoint({*self.alive, *self.dying}) and entry in before
            if entry in gone or not pids or (long_dead and self._size(entry) > (before[entry] or 0)):
                del self.candidates[entry]  # the dead do not grow
        for entry in self.outlasting.keys() & self.candidates.keys() & sample.outsiders:
            del self.candidates[entry]
            self.peak = max(self.peak, self.outlasting[entry])
            self.view = self.view or (View.HOST_PIDS if self._size(entry) else View.NO_SIZES)
        self.outlasting = {entry: peak for entry, peak in self.outlasting.items() if entry in self.candidates}
        self.peak = max(self.peak, self._known())
        self.peaks = {one: max(self.peaks.get(one, 0), self.least(including=one)) for one in self.candidates}
        return ours

    def _sort_newcomers(self, sample: Sample, newcomers: set[int]) -> None:
        for entry in newcomers & sample.ours.keys():
            self.ours[entry] = sample.ours[entry]
            self.view = View.OWN if self.sizes[entry] else View.NO_SIZES
        self.listed = {pid: sized for pid, sized in self.listed.items() if pid in sample.processes or pid in self.dying}
        self.listed |= {pid: bool(self.sizes[entry]) for entry, pid in self.ours.items() if entry in self.sizes}
        self.candidates = {entry: pids - self.listed.keys() for entry, pids in self.candidates.items()}
        # A context and its entry need not appear in the same instant, so a process counts for one more sample.
        started = {pid for pids in self.candidates.values() for pid in pids if self.alive.get(pid) == 2}
        starting = (sample.processes.keys() | self.dying) - self.listed.keys() - started
        for entry in newcomers - sample.ours.keys() - sample.outsiders if starting or sample.unseen else ():
            self.candidates[entry] = starting | ({UNSEEN} if sample.unseen else set())

    def _confirm(self, gone: set[int], before: dict[int, int | None]) -> set[int]:
        """The candidates that have left after a process that they may belong to has died."""
        leaving = {one for one in gone & self.candidates.keys() if self.candidates[one] - self.alive.keys()}
        dead = {pid for one in leaving for pid in self.candidates[one] if pid not in self.alive} - {UNSEEN}
        if dead <= self.dying and len(leaving) >= len(dead):
            self.candidates = {entry: pids - dead for entry, pids in self.candidates.items()}
        peak = min((self.peaks.get(one, 0) for one in leaving), default=0)
        if staying := [entry for entry, pids in self.candidates.items() if pids & dead and entry not in leaving]:
            self.outlasting |= {entry: max(peak, self.outlasting.get(entry, 0)) for entry in staying}
        elif dead:
            self.peak = max(self.peak, peak)
            self.view = self.view or (View.HOST_PIDS if all(before[one] for one in leaving) else View.NO_SIZES)
        return leaving

    def sized(self) -> set[int]:
        """The processes whose memory is in the list, whichever entry is theirs."""
        found = {pid for one, pids in self.candidates.items() if self.sizes[one] for pid in pids}
        return found | {pid for pid, has_size in self.listed.items() if has_size}

    def least(self, including: int | None = None) -> int:
        """What the stage holds whichever candidates are ours, if each process with a context has one of them."""
        choices = {
            pid: [one for one, pids in self.candidates.items() if pid in pids and one != including]
            for pid, samples in self.alive.items()
            if samples and any(pid in pids for pids in self.candidates.values())
        }
        sizes = sorted(map(self._size, {one for some in choices.values() for one in some}))
        if including is not None:
            return self._known() + self._size(including) + sum(sizes[: max(0, len(choices) - 1)])
        largest_single = max((min(map(self._size, some)) for some in choices.values()), default=0)
        return self._known() + max(largest_single, sum(sizes[: len(choices)]))

    def likely_ours(self) -> list[int]:
        """Our entries, with each that is a live process's only candidate."""
        choices = ([one for one, pids in self.candidates.items() if pid in pids] for pid in self.alive)
        return sorted({*self.ours, *(some[0] for some in choices if len(some) == 1)})

    def _known(self) -> int:
        return sum(map(self._size, self.ours))

    def _size(self, entry: int) -> int:
        return self.sizes.get(entry) or 0
