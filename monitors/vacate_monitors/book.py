"""One GPU's book: what ended processes have yet to give back, whichever stage they belonged to.

1. When any entry leaves the list, its size is *out*.
2. A fall of the level by just that size brings it back. A fall by just what a stranger took is the stranger's.
3. An amount is also back when the level is empty, or has returned to where it was before and stays there.
4. A stage is released when its tree is dead and nothing of a size that it held is out.

`Book.after` is a pure function of a book, a sample and a stage's note. Nothing here reads a device or a clock.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from . import unlisted
from .amounts import Amount, Mark, joint_matches, latest_first, less, matches, near
from .samples import TOLERANCE, Sample
from .unlisted import UnlistedEnd

STAY_SECONDS = 2.0  # a stranger that keeps shrinking passes any level, but does not stay there
RECENT_SECONDS = 10.0  # for which memory is expected back at any moment, even if no stage waits for it
MEMORY_SECONDS = 60.0  # after which the book forgets a silent stage, and takes what nobody waits for as a stranger's
_HEARTBEAT_SECONDS = 1.0
_MOST_TAKEN = 64


class Note(NamedTuple):
    """What a stage tells the book along with a sample."""

    stage: str
    title: str
    entries: frozenset[int] = frozenset()  # its own, with those that have just left
    holds_unlisted: bool = False
    unlisted_end: UnlistedEnd | None = None
    unseen_end: bool = False  # a process has ended that may have taken memory since the stage's last sample


class Member(msgspec.Struct, frozen=True):
    """A stage that reads the GPU."""

    seen_at: float
    last: Mark  # at its last sample
    base: Mark  # at its last sample in which it held nothing outside the list
    unseen_end_at: float | None = None
    holds_unlisted: bool = False


class Book(msgspec.Struct):
    entries: dict[int, int]  # those that had a size at the last reading
    level: int
    changed_at: float  # when the list or the level last changed
    moved_at: float  # when the level did
    stranger_at: float | None = None  # when it did so in a way that nothing out explains
    out: tuple[Amount, ...] = ()
    taken: tuple[Amount, ...] = ()  # by unlisted strangers
    members: dict[str, Member] = {}

    @classmethod
    def open(cls, sample: Sample) -> "Book":
        level = sample.level or 0
        strangers = Amount(level, Mark(sample.at - 1, 0), level, sample.at - RECENT_SECONDS)
        return cls(sample.sizes, level, sample.at, sample.at, taken=(strangers,) * (level > TOLERANCE))

    def after(self, sample: Sample, note: Note) -> "Book":
        """The book once a good reading, later than all that it has, is entered. Often that is an equal book."""
        book, reading = copy.copy(self), sample.again or sample
        if not book.agrees_with(reading):
            book._follow(reading, note.stage if sample.ending else None)
        book._take_note(note, reading.at)
        book._settle_by_level(reading.at)
        book._forget(reading.at)
        return book

    def agrees_with(self, reading: Sample) -> bool:
        return (reading.sizes, reading.level) == (self.entries, self.level)

    def awaited_by(self, stage: str) -> list[Amount]:
        return [one for one in (*self.out, *self.taken) if stage in one.stages]

    def may_hide(self, stage: str) -> list[Amount]:
        """What was out as a process of the stage ended unseen. It may be back, with that one's memory in its place."""
        member = self.members.get(stage)
        if not member or (end := member.unseen_end_at) is None or member.seen_at > end + RECENT_SECONDS:
            return []
        unclaimed = (one for one in self.taken if self._may_be_claimed(one, member.seen_at))
        return [one for one in (*self.out, *unclaimed) if one.before.at < end and _is_expected(one, end)]

    def without(self, stage: str, at: float) -> "Book":
        """The book once the stage has its verdict. What it has given up on is no longer expected at any moment."""
        book = replace(self, members={name: one for name, one in self.members.items() if name != stage})
        book._change_out(
            lambda one: stage in one.stages,
            lambda one: replace(one, stages=one.stages - {stage}, at=min(one.at, at - RECENT_SECONDS)),
        )
        return book

    def copy_for(self, stage: str) -> "Book":
        """What the stage needs to go on alone. It does not change merely because time passes."""
        out = tuple(replace(one, stages=one.stages & {stage}) for one in self.out)
        members = {name: replace(one, seen_at=0.0) for name, one in self.members.items() if name == stage}
        return replace(self, out=out, members=members)

    # ---- Rules 1 and 2 ----

    def _follow(self, reading: Sample, ending: str | None) -> None:
        """Enter a changed reading. `ending` is the reader's stage, if one of its processes has just ended."""
        at, sizes, level, before = reading.at, reading.sizes, reading.level or 0, Mark(self.changed_at, self.level)
        left = {entry: size for entry, size in self.entries.items() if entry not in sizes}
        change = level - self.level - sum(left.values())
        for entry in self.entries.keys() & sizes.keys():  # an entry can shrink before the total does
            if (shrunk := min(change, self.entries[entry] - sizes[entry])) > TOLERANCE:
                left[entry], change = shrunk, change - shrunk
        came = at if self.members else at - RECENT_SECONDS  # with nobody reading, they may have left long ago
        without = Mark(
            before.at, before.level - sum(one.likely_size for one in self.taken if self._may_be_claimed(one, at))
        )
        leaving = [
            Amount(size, without, before.level + size, came, frozenset({entry}))
            for entry, size in left.items()
            if size > TOLERANCE
        ]
        self.moved_at = at if level != self.level else self.moved_at
        self.entries, self.level, self.changed_at, self.out = sizes, level, at, (*self.out, *leaving)
        if change > TOLERANCE:
            self.taken, self.stranger_at = (
                (*self.taken, Amount(change, before, level, came, part_of=level - before.level))[-_MOST_TAKEN:],
                at,
            )
        elif change < -TOLERANCE:
            self._explain_fall(
                -change, at, [*leaving, *(one for one in self.out if ending in one.stages and not one.entries)]
            )

    def _explain_fall(self, fall: int, at: float, leaving: list[Amount]) -> None:
        """Decide what a fall of the level was. `leaving` has the amounts whose processes have only just ended."""
        fitting = [
            *matches([*filter(self._can_fit_a_fall, self.out)], fall, self.level),
            *joint_matches(self.out, fall),
        ]
        best = min(fitting, key=lambda one: one.error, default=None)
        rival = min(matches(self.taken, fall, self.level), key=lambda one: one.error, default=None)
        at_once = best is not None and all(one in leaving for one in best.amounts)
        if rival and at_once and not self._may_be_claimed(rival.amounts[0], at):
            rival = None
        if best and not (rival and rival.error <= best.error):
            self._bring_back(best.amounts, fall, at, at_once=at_once)
            return
        self.stranger_at = at
        if rival:
            contested = [one for match in fitting for one in match.amounts]
            self.taken = less(self.taken, rival.amounts)
            self._change_out(contested.__contains__, lambda one: one.in_place_of(rival.amounts[0], at))

    def _may_be_claimed(self, rise: Amount, at: float) -> bool:
        """A rise may be from a process that ended unseen, until each stage has looked at its processes again."""
        is_recent = at - rise.at < RECENT_SECONDS
        return is_recent and any(one.last.at <= rise.before.at for one in self.members.values())

    def _can_fit_a_fall(self, amount: Amount) -> bool:
        """An unknown size is taken to be the level's rise, unless other stages may have a part in that."""
        return amount.size is not None or len(self.members) <= 1

    def _bring_back(self, back: Sequence[Amount], fall: int, at: float, *, at_once: bool = False) -> None:
        """Nothing tells amounts of one size apart, so those that remain are now awaited in place of these."""
        self.out = less(self.out, back)
        for gone in latest_first(back):
            self._lower_marks(gone, fall if len(back) == 1 else gone.likely_size)
            size = gone.size or fall
            self.out = tuple(
                one.in_place_of(gone, at) if one.may_include(size) and (not at_once or _is_expected(one, at)) else one
                for one in self.out
            )
            self.taken = tuple(
                one.in_place_of(gone, one.at) if one.may_include(size) and self._may_be_claimed(one, at) else one
                for one in self.taken
            )

    def _lower_marks(self, gone: Amount, size: int) -> None:
        self.out = tuple(replace(one, before=gone.lowered(one.before, size)) for one in self.out)
        self.taken = tuple(replace(one, before=gone.lowered(one.before, size)) for one in self.taken)
        self.members = {name: replace(one, base=gone.lowered(one.base, size)) for name, one in self.members.items()}

    # ---- What only the stage knows ----

    def _take_note(self, note: Note, at: float) -> None:
        now = Mark(self.changed_at, self.level)
        member = self.members.get(note.stage) or Member(at, now, now)
        self.out, self.taken = (
            tuple(one.awaited_by(note.stage, note.title) if one.entries & note.entries else one for one in amounts)
            for amounts in (self.out, self.taken)
        )
        if note.unseen_end:
            since = member.last if note.holds_unlisted or note.unlisted_end else member.base
            self._take_unseen_end(note, since.at, at)
        if note.unlisted_end:
            self._take_unlisted_end(note, note.unlisted_end, member, at)
        is_unseen = note.unseen_end or (note.unlisted_end and note.unlisted_end.counted is None)
        member = Member(
            seen_at=at if is_unseen or at - member.seen_at >= _HEARTBEAT_SECONDS else member.seen_at,
            last=now,
            base=member.base if note.holds_unlisted else now,
            unseen_end_at=at if is_unseen else member.unseen_end_at,
            holds_unlisted=note.holds_unlisted,
        )
        self.members = self.members | {note.stage: member}

    def _take_unseen_end(self, note: Note, since: float, at: float) -> None:
        """Whatever has come into the level since the stage last looked may be that process's."""
        if rises := [one for one in self.taken if one.before.at >= since]:
            size, before = sum(one.likely_size for one in rises), rises[0].before
            self.taken = less(self.taken, rises)
            whole = Amount(size, before, before.level + size, at, part_of=sum(one.part_of for one in rises))
            self.out = (*self.out, functools.reduce(lambda one, rise: one.in_place_of(rise, at), rises, whole))
        self._change_out(
            lambda one: one.before.at >= since or one.at > since, lambda one: one.awaited_by(note.stage, note.title)
        )

    def _take_unlisted_end(self, note: Note, end: UnlistedEnd, member: Member, at: float) -> None:
        base, top = member.base, self.level if end.is_ahead else max(self.level, member.last.level)
        has_moved = self.stranger_at is not None and self.stranger_at > base.at
        if end.counted is None and (not has_moved or (near(self.level, base.level) and not end.had_context)):
            return
        rises = [one for one in self.taken if one.before.at >= base.at]
        if amount := unlisted.amount_at(end, base, top, rises, at):
            holders = 1 + sum(one.holds_unlisted for one in self.members.values() if one is not member)
            self.taken = less(self.taken, rises) + unlisted.strangers_part(rises, amount, base, holders)
            self.out = (*self.out, amount := amount.awaited_by(note.stage, note.title))
            if self._can_fit_a_fall(amount) and self._has_returned(amount):  # it came back as its process ended
                self._bring_back_from(amount, at)

    # ---- Rule 3 ----

    def _has_returned(self, amount: Amount) -> bool:
        return near(self.level, amount.before.level) and self.level < amount.top - TOLERANCE

    def _settle_by_level(self, at: float) -> None:
        if near(self.level, 0):
            self.out = ()
        elif at - self.moved_at >= STAY_SECONDS and (returned := [*filter(self._has_returned, self.out)]):
            self._bring_back_from(min(returned, key=lambda one: one.before.at), at)

    def _bring_back_from(self, first: Amount, at: float) -> None:
        """The level is where it was before this amount, so all that came later has gone too."""
        self.taken = tuple(one for one in self.taken if one.before.at < first.before.at)
        self._bring_back([one for one in self.out if one.before.at >= first.before.at], first.likely_size, at)

    def _forget(self, at: float) -> None:
        for stage in [name for name, one in self.members.items() if at - one.seen_at > MEMORY_SECONDS]:
            book = self.without(stage, at)
            self.members, self.out = book.members, book.out
        old = [one for one in self.out if not one.stages and at - one.at > MEMORY_SECONDS]
        taken = (*old, *self.taken)
        self.out = less(self.out, old)
        fitting = (one if one.likely_size <= self.level else replace(one, size=self.level) for one in taken)
        self.taken = tuple(
            one if self._may_be_claimed(one, at) else one.as_a_strangers()
            for one in fitting
            if one.likely_size > TOLERANCE
        )

    def _change_out(self, applies: Callable[[Amount], bool], changed: Callable[[Amount], Amount]) -> None:
        self.out = tuple(changed(one) if applies(one) else one for one in self.out)


def _is_expected(amount: Amount, at: float) -> bool:
    return bool(amount.stages) or at - amount.at < RECENT_SECONDS
