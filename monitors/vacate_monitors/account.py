"""All that a list of samples shows about one stage on one device. Nothing here reads a device or a clock.

An account is small and can be stored, so another process can go on with it.
"""

import msgspec

from .debts import Debts
from .ownership import Departures, Ownership
from .samples import TOLERANCE, Count, Sample
from .views import View

_MOST_ENDS_REMEMBERED = 8


class Unsized(msgspec.Struct):
    """Our processes whose memory the driver does not list. While there are any, a change may be ours or anyone's."""

    pids: dict[int, bool] = {}  # live or ended, with whether each has been seen with a context
    running: set[int] = set()
    signs_work: bool = False  # a process has shown a context or an entry, so one with neither holds nothing
    counted: int | None = None  # the worker, once its own count stands in for an entry
    level_moved: bool = False
    awaits_fall: bool = False  # one of them has ended, and the level has not fallen since
    highest_rise: int = 0

    def update(self, sample: Sample, sized: set[int]) -> None:
        self.signs_work |= bool(sized) or any(use.context for use in sample.processes.values())
        known = sized | sample.elsewhere | {self.counted}
        running = {pid for pid, use in sample.processes.items() if use.context or not self.signs_work} - known
        ended = self.running - sample.processes.keys() - known
        pids = self.pids | {pid: sample.processes[pid].context or self.pids.get(pid, False) for pid in running}
        self.pids = {pid: seen for pid, seen in pids.items() if pid not in known and (seen or not self.signs_work)}
        self.running = running
        self.awaits_fall |= bool(ended & self.pids.keys()) and self.level_moved
        if not self.pids:
            self.forget()

    def forget(self) -> None:
        self.pids, self.running, self.level_moved, self.awaits_fall = {}, set(), False, False


class Account(msgspec.Struct):
    label: str
    entries: Ownership
    debts: Debts | None  # None if the device has no total
    unsized: Unsized = msgspec.field(default_factory=Unsized)
    managed: int = 0  # the part of the level that our live processes' managed mappings allow for
    peak_with_managed: int = 0
    was_unsized: bool = False  # some of our memory was in no entry, so the stage's peak is only the level's rise
    cgroup: int | None = None  # its use at the last sample, once it has shown that the driver really counts it
    error: str | None = None  # of the last sample
    missed_an_end: bool = False  # a process ended unseen while the device could not be read
    fell_since_count: bool = False  # the level has fallen since the worker counted its memory
    last_held: list[int] = []  # what each of the latest of our processes to end held then
    remains: list[int] = []  # what strangers held that have left the list, for as long as the level may include it

    @classmethod
    def open(cls, label: str, first: Sample) -> "Account":
        """`first` is a good sample from just before the stage's start."""
        level = first.level
        return cls(label, Ownership(first.entries or {}), None if level is None else Debts.starting_at(level))

    @property
    def view(self) -> View | None:
        sizes = [self.entries.sizes[one] for one in self.entries.candidates]
        if self.entries.view or not (sizes or self.was_unsized or self.unsized.pids):
            return self.entries.view
        return View.NOTHING if not sizes else View.HOST_PIDS if any(sizes) else View.NO_SIZES

    @property
    def rise(self) -> int | None:
        """While some of our processes have no size: the most that they can be known to hold."""
        return max(0, self.debts.level - self.debts.base) if self.debts and self.unsized.pids else None

    def is_at_rest(self, *, trusts_start: bool) -> bool:
        """Whether the part of the level that was put down to others has gone, or with `trusts_start`, its rise."""
        return not self.debts or self.debts.base - (self.debts.floor if trusts_start else 0) <= TOLERANCE

    @property
    def may_have_a_twin(self) -> bool:
        """Whether we have held memory, and the level has room for what a sibling of our size would have left."""
        return bool(self._sizes_held() and self.debts and self.debts.level > TOLERANCE)

    def may_be_confused_with(self, sibling: "Account") -> bool:
        """Whether a sibling still waits for as much as we have held, so that its fall could pass for ours."""
        if not (self.debts and sibling.debts):
            return False
        gone = (size for entry, size in sibling.entries.possibly_ours().items() if entry not in self.entries.sizes)
        awaited = [size for size in (*sibling.debts.owed, *gone) if TOLERANCE < size <= self.debts.level + TOLERANCE]
        return self.has_held_any_of(awaited)

    def has_held_any_of(self, sizes: list[int]) -> bool:
        return any(abs(size - ours) <= TOLERANCE for size in sizes for ours in self._sizes_held())

    def _sizes_held(self) -> list[int]:
        return [*self.last_held, *filter(None, self.entries.possibly_ours().values())]

    def add(self, sample: Sample) -> None:
        self.error = sample.error or self._what_is_missing(sample)
        if self.error:
            self.missed_an_end |= sample.unseen
            self.unsized.update(sample, self.entries.sized())
            return
        if self.missed_an_end:
            sample, self.missed_an_end = msgspec.structs.replace(sample, ending=True, unseen=True), False
        sized, left = self.entries.sized() - sample.processes.keys(), self.entries.update(sample)
        counted = [sample.count.size] if sample.count else []
        self.last_held = [*self.last_held, *left.ours, *counted][-_MOST_ENDS_REMEMBERED:]
        self.unsized.update(sample, sized | self.entries.sized())
        counts_us = self.cgroup is not None or (sample.cgroup or 0) > TOLERANCE
        self.cgroup = sample.cgroup if counts_us else None
        if self.debts and (level := sample.level) is not None:
            self.fell_since_count = not sample.count and (self.fell_since_count or level < self.debts.level - TOLERANCE)
            self._follow_level(self.debts, sample, level, left)
            if sample.count:
                self._take_count(self.debts, sample.at, sample.count)
            self._settle_if_back(self.debts, sample)
            remains = [size for size in (*self.remains, *left.others) if size in self.debts.rivals]
            self.remains = remains[-_MOST_ENDS_REMEMBERED:]

    def _what_is_missing(self, sample: Sample) -> str | None:
        if self.debts:
            return "it has stopped reporting its memory" if sample.used is None else None
        return "it has no memory total, and its process list is refused" if sample.entries is None else None

    def _follow_level(self, debts: Debts, sample: Sample, level: int, left: Departures) -> None:
        at, change, debts.level = sample.at, level - debts.level, level
        if abs(change) > TOLERANCE:  # or else whatever has left the list has taken its memory with it
            shrunk = [min(left.shrunk, change)] * (min(left.shrunk, change) > TOLERANCE)
            debts.owed += [*left.ours, *shrunk]
            for size in left.others if not self.unsized.pids else ():
                debts.move_base(at, size)
            change -= sum((*left.ours, *shrunk, *(left.others if not self.unsized.pids else ())))
        change = self._follow_managed(debts, sample, change)
        if change > TOLERANCE and sample.unseen:
            debts.doubt(change)
        if self.unsized.pids:
            self._follow_unsized(debts, sample, change)
        elif change > TOLERANCE and not sample.unseen:
            debts.move_base(at, change)
        elif change < -TOLERANCE:
            debts.note_fall(at, -change, at_death=sample.ending and not left.others)
        elif change < 0:
            debts.note_unexplained_fall(at)

    def _follow_managed(self, debts: Debts, sample: Sample, change: int) -> int:
        """A rise is ours as far as our mappings allow, and is owed once they are gone. Gives the rest of it."""
        allowed = sum(use.managed for use in sample.processes.values() if use.managed > TOLERANCE)
        if self.managed - allowed > TOLERANCE:
            debts.doubt(self.managed - allowed)
        taken = max(0, min(change, allowed - self.managed))
        self.managed = min(allowed, self.managed + taken)
        if self.managed and not self.unsized.pids:
            resident = max(0, min(self.managed, debts.level - debts.base))
            self.peak_with_managed = max(self.peak_with_managed, self.entries.least() + resident)
        return change if self.unsized.pids else change - taken

    def _follow_unsized(self, debts: Debts, sample: Sample, change: int) -> None:
        unsized = self.unsized
        unsized.level_moved |= abs(change) > TOLERANCE
        unsized.awaits_fall &= change >= -TOLERANCE
        unsized.highest_rise = max(unsized.highest_rise, debts.level - debts.base)
        if unsized.running:
            debts.falls = None
        elif change > TOLERANCE and not sample.unseen:
            debts.stranger_at = sample.at
        elif change < -TOLERANCE and abs(change + debts.base) <= TOLERANCE and not sample.ending:
            debts.move_base(sample.at, -debts.base)  # it is all that others had, so it may well be theirs
        elif change < 0:
            debts.note_unexplained_fall(sample.at)

    def _take_count(self, debts: Debts, at: float, count: Count) -> None:
        """It stands for all our unsized memory if the worker was the only such process, or if it explains the rise."""
        if 0 <= (uncounted := debts.level - debts.base - count.size) < self.managed:
            self.managed = uncounted  # the rest of the rise was ordinary memory
        unsized, others = self.unsized, debts.level - count.size - self.managed
        explains_all, earlier = abs(others - debts.base) <= TOLERANCE, debts.total
        if unsized.running != {count.pid} or not (explains_all or len(unsized.pids) == 1):
            return
        unsized.forget()
        unsized.counted = count.pid
        self.was_unsized |= bool(count.size)
        if explains_all:
            debts.owed, debts.doubts, debts.partly_paid = [count.size] * bool(count.size), [], 0
            return
        debts.owed += [count.size] * bool(count.size)
        # The rest is a stranger's doing, or the worker's own kernels, which it cannot count.
        rest, stranger_at = max(0, others - earlier) - debts.base, debts.stranger_at
        debts.move_base(at, rest)
        debts.stranger_at, debts.slack = at if rest < 0 else stranger_at, max(0, rest) * count.beside_siblings

    def _settle_if_back(self, debts: Debts, sample: Sample) -> None:
        unsized = self.unsized
        if unsized.running or self.managed:
            return
        if debts.total or unsized.pids:
            is_back = not unsized.awaits_fall and debts.is_back(sample.at, at_death=sample.ending)
            if not (is_back or abs(debts.level) <= TOLERANCE):
                return
            if abs(debts.level - debts.floor) <= TOLERANCE:
                debts.base = debts.floor
        self.was_unsized |= bool(unsized.pids)
        unsized.forget()
        debts.settle(sample.at)
