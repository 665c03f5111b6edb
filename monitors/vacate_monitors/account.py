"""What one stage's samples show about its own memory on one device. Nothing here reads a device or a clock.

The account turns each sample into a note for the device's book. It is small and can be stored, so another process
can go on with it.
"""

import uuid

import msgspec

from .members import Note
from .ownership import UNSEEN, Ownership
from .samples import TOLERANCE, Sample
from .unlisted import UnlistedEnd
from .views import View


class Unsized(msgspec.Struct):
    """The stage's processes whose memory the driver does not list, from the first one's start to the last one's end."""

    pids: dict[int, bool] = {}  # live or ended, with whether each has been seen with a context
    running: set[int] = set()
    signs_work: bool = False  # a process has shown a context or an entry, so one with neither holds nothing
    counted: int | None = None  # the worker, once its own count stands in for an entry

    def update(self, sample: Sample, sized: set[int]) -> None:
        self.signs_work |= bool(sized) or any(use.context for use in sample.processes.values())
        known = sized | sample.elsewhere | {self.counted}
        self.running = {pid for pid, use in sample.processes.items() if use.context or not self.signs_work} - known
        pids = self.pids | {pid: sample.processes[pid].context or self.pids.get(pid, False) for pid in self.running}
        self.pids = {pid: seen for pid, seen in pids.items() if pid not in known and (seen or not self.signs_work)}


class Account(msgspec.Struct):
    stage: str  # its ID in the book
    title: str  # such as "stage 'embed'"
    label: str  # the device's
    entries: Ownership
    level: int | None  # at the last good sample; None if the device has no total
    start: int  # the level at the first sample
    base: int  # the level at the last sample in which the stage held nothing outside the list
    unsized: Unsized = msgspec.field(default_factory=Unsized)
    mapped: int = 0  # the most managed memory that its mappings have allowed for since then
    peak_with_managed: int = 0
    highest_rise: int = 0
    was_unsized: bool = False  # some of its memory was in no entry, so its peak is only the level's rise
    error: str | None = None  # of the last sample
    missed_an_end: bool = False  # a process ended unseen while the device could not be read

    @classmethod
    def open(cls, title: str, label: str, first: Sample) -> "Account":
        """`first` is a good sample from just before the stage's start."""
        level = first.level
        return cls(uuid.uuid4().hex, title, label, Ownership(first.entries or {}), level, level or 0, level or 0)

    @property
    def view(self) -> View | None:
        sizes = [self.entries.sizes[one] for one in self.entries.candidates]
        if self.entries.view or not (sizes or self.was_unsized or self.unsized.pids):
            return self.entries.view
        return View.NOTHING if not sizes else View.HOST_PIDS if any(sizes) else View.NO_SIZES

    @property
    def rise(self) -> int | None:
        """While some of its processes have no size: the most that they can be known to hold."""
        return max(0, self.level - self.base) if self.level is not None and self.unsized.pids else None

    @property
    def managed(self) -> int:
        """The part of the level that may be its managed memory."""
        return max(0, min(self.mapped, (self.level or 0) - self.base))

    def add(self, sample: Sample) -> Note | None:
        """None if there is nothing to enter in the book, since the reading failed or has no total."""
        self.error = sample.error or self._what_is_missing(sample)
        if self.error:
            self.missed_an_end |= sample.unseen
            self.unsized.update(sample, self.entries.sized())
            return None
        if self.missed_an_end:
            sample, self.missed_an_end = msgspec.structs.replace(sample, ending=True, unseen=True), False
        sized = self.entries.sized() - sample.processes.keys()
        left = self.entries.update(sample)
        self.unsized.update(sample, sized | self.entries.sized())
        if self.level is None or (level := sample.level) is None:
            return None
        has_risen, self.level = level - self.level > TOLERANCE, level
        if self.unsized.pids and sample.unseen and has_risen:
            self.unsized.pids[UNSEEN] = True
        unseen_end = sample.unseen and not self.unsized.pids
        mapped = sum(use.managed for use in sample.processes.values() if use.managed > TOLERANCE)
        self.mapped = max(self.mapped, mapped) if self.unsized.counted is None else 0
        self.highest_rise = max(self.highest_rise, self.rise or 0)
        if self.managed and not self.unsized.pids:
            self.peak_with_managed = max(self.peak_with_managed, self.entries.least() + self.managed)
        if end := self._unlisted_end(sample, has_mappings=bool(mapped)):
            self.was_unsized |= end.counted != 0
            self.unsized.pids, self.unsized.running, self.mapped = {}, set(), 0
        holds_unlisted = bool(self.unsized.pids or self.mapped)
        self.base = self.base if holds_unlisted else level
        entries = frozenset({*self.entries.ours, *left})
        return Note(self.stage, self.title, entries, holds_unlisted, end, unseen_end)

    def _what_is_missing(self, sample: Sample) -> str | None:
        if self.level is not None:
            return "it has stopped reporting its memory" if sample.used is None else None
        return "it has no memory total, and its process list is refused" if sample.entries is None else None

    def _unlisted_end(self, sample: Sample, *, has_mappings: bool) -> UnlistedEnd | None:
        unsized, count = self.unsized, sample.count
        # The count stands for all if the worker was the only such process, or if it explains the whole rise.
        if count and unsized.running == {count.pid}:
            if len(unsized.pids) == 1 or abs((self.rise or 0) - count.size) <= TOLERANCE:
                unsized.counted = count.pid
                return UnlistedEnd(count.size, self.mapped, is_ahead=True)
        elif unsized.pids and not unsized.running:
            return UnlistedEnd(None, had_context=any(unsized.pids.values()))
        elif self.mapped and not (unsized.pids or has_mappings):
            return UnlistedEnd(0, self.mapped)
        return None
