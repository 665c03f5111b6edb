"""One GPU's book: what ended processes have yet to give back, whichever stage they belonged to.

1. When any entry leaves the list, its size is *out*.
2. A fall of the level by just that size brings it back. A fall by just what a stranger took is the stranger's.
3. An amount is also back when the level is empty, or has returned to where it was before and stays there.
4. A stage is released when its tree is dead and nothing of a size that it held is out.

`Book.after` is a pure function of a book, a sample and a stage's note. Nothing here reads a device or a clock.
"""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from .amounts import Amount, Mark, joint_matches, latest_first, matches, near
from .samples import TOLERANCE, Sample

STAY_SECONDS = 2.0  # a stranger that keeps shrinking passes any level, but does not stay there
RECENT_SECONDS = 10.0  # for which memory is expected back at any moment, even if no stage waits for it
MEMORY_SECONDS = 60.0  # after which the book forgets a silent stage, and takes what nobody waits for as a stranger's
_HEARTBEAT_SECONDS = 1.0
_MOST_TAKEN = 64


class UnlistedEnd(NamedTuple):
    """The end of all the memory that a stage held outside the list."""

    counted: int | None  # None if a process had neither an entry nor a count
    managed: int = 0  # the most that its mappings of managed memory allowed for
    is_ahead: bool = False  # the worker has counted, and is about to end
    had_context: bool = False


class Note(NamedTuple):
    """What a stage tells the book along with a sample."""

    stage: str
    title: str
    entries: frozenset[int] = frozenset()  # its own, with those that have just left
    holds_unlisted: bool = False
    unlisted_end: UnlistedEnd | None = None
    unseen_end: bool = False  # a process has ended that may have taken memory since the stage's last sample
    listed_before: frozenset[int] = frozenset()  # the whole list at that last sample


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
        return [one for one in self.out if stage in one.stages]

    def may_hide(self, stage: str) -> list[Amount]:
        """What was out as a process of the stage ended unseen. It may be back, with that one's memory in its place."""
        member = self.members.get(stage)
        if not member or (end := member.unseen_end_at) is None or member.seen_at > end + RECENT_SECONDS:
            return []
        return [one for one in self.out if one.before.at < end and _is_expected(one, end)]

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
        """`ending` is the reader's stage, if one of its processes has ended since its last reading."""
        at, sizes, level, before = reading.at, reading.sizes, reading.level or 0, Mark(self.changed_at, self.level)
        left = {entry: size for entry, size in self.entries.items() if entry not in sizes}
        change = level - self.level - sum(left.values())
        for entry in self.entries.keys() & sizes.keys():  # an entry can shrink before the total does
            if (shrunk := min(change, self.entries[entry] - sizes[entry])) > TOLERANCE:
                left[entry], change = shrunk, change - shrunk
        came = at if self.members else at - RECENT_SECONDS  # with nobody reading, they may have left long ago
        leaving = [
            Amount(size, before, before.level + size, came, frozenset({entry}))
            for entry, size in left.items()
            if size > TOLERANCE
        ]
        self.moved_at = at if level != self.level else self.moved_at
        self.entries, self.level, self.changed_at, self.out = sizes, level, at, (*self.out, *leaving)
        if change > TOLERANCE:
            self.taken, self.stranger_at = (*self.taken, Amount(change, before, level, came))[-_MOST_TAKEN:], at
        elif change < -TOLERANCE:
            self._explain_fall(
                -change, at, [*leaving, *(one for one in self.out if ending in one.stages and not one.entries)]
            )

    def _explain_fall(self, fall: int, at: float, leaving: list[Amount]) -> None:
        """`leaving` has the amounts whose processes have ended since the last reading."""
        fitting = [
            *matches([*filter(self._can_fit_a_fall, self.out)], fall, self.level),
            *joint_matches(self.out, fall),
        ]
        best = min(fitting, key=lambda one: one.error, default=None)
        rival = min(matches(self.taken, fall, self.level), key=lambda one: one.error, default=None)
        at_once = best is not None and all(one in leaving for one in best.amounts)
        # A recent rise beside another stage may be the memory of a process of that stage which ended unseen.
        if rival and at_once and (len(self.members) <= 1 or not _is_expected(rival.amounts[0], at)):
            rival = None
        if best and not (rival and rival.error <= best.error):
            self._bring_back(best.amounts, fall, at, at_once=at_once)
            return
        self.stranger_at = at
        if rival:
            contested = [one for match in fitting for one in match.amounts]
            self.taken = _less(self.taken, rival.amounts)
            self._change_out(contested.__contains__, lambda one: replace(one, is_doubtful=True))

    def _can_fit_a_fall(self, amount: Amount) -> bool:
        """An unknown size is taken to be the level's rise, unless other stages may have a part in that."""
        return amount.size is not None or len(self.members) <= 1

    def _bring_back(self, back: Sequence[Amount], fall: int, at: float, *, at_once: bool = False) -> None:
        """Nothing tells amounts of one size apart, so those that remain are now awaited in place of these."""
        self.out = _less(self.out, back)
        for gone in latest_first(back):
            size = fall if len(back) == 1 else gone.likely_size
            self._lower_marks(gone, size)
            self.out = tuple(
                one.in_place_of(gone, at) if one.may_include(size) and (not at_once or _is_expected(one, at)) else one
                for one in self.out
            )

    def _lower_marks(self, gone: Amount, size: int) -> None:
        self.out = tuple(replace(one, before=gone.lowered(one.before, size)) for one in self.out)
        self.taken = tuple(replace(one, before=gone.lowered(one.before, size)) for one in self.taken)
        self.members = {name: replace(one, base=gone.lowered(one.base, size)) for name, one in self.members.items()}

    # ---- What only the stage knows ----

    def _take_note(self, note: Note, at: float) -> None:
        now = Mark(self.changed_at, self.level)
        member = self.members.get(note.stage) or Member(at, now, now)

        def awaited(one: Amount) -> Amount:
            return one.awaited_by(note.stage, note.title)

        self._change_out(lambda one: bool(one.entries & note.entries), awaited)
        if note.unseen_end:
            since = (member.last if note.holds_unlisted or note.unlisted_end else member.base).at
            if rises := [one for one in self.taken if one.before.at >= since]:
                size, before = sum(one.likely_size for one in rises), rises[0].before
                self.taken = _less(self.taken, rises)
                self.out = (*self.out, Amount(size, before, before.level + size, at, is_doubtful=True))
            self._change_out(
                lambda one: one.before.at >= since and not (one.entries and one.entries <= note.listed_before), awaited
            )
        if note.unlisted_end and (amount := self._unlisted_amount(member, note.unlisted_end, at)):
            self.out = (*self.out, amount := awaited(amount))
            if self._can_fit_a_fall(amount) and self._has_returned(amount):
                self._bring_back_from(amount, at)
        is_unseen = note.unseen_end or (note.unlisted_end and note.unlisted_end.counted is None)
        member = Member(
            at if is_unseen or at - member.seen_at >= _HEARTBEAT_SECONDS else member.seen_at,
            now,
            member.base if note.holds_unlisted else now,
            at if is_unseen else member.unseen_end_at,
            note.holds_unlisted,
        )
        self.members = self.members | {note.stage: member}

    def _unlisted_amount(self, member: Member, end: UnlistedEnd, at: float) -> Amount | None:
        base, top = member.base, self.level if end.is_ahead else max(self.level, member.last.level)
        rise, rises = top - base.level, [one for one in self.taken if one.before.at >= base.at]
        if end.counted is None:
            has_moved = self.stranger_at is not None and self.stranger_at > base.at
            if not has_moved or (near(self.level, base.level) and not end.had_context):
                return None
            self.taken = _less(self.taken, rises)
            return Amount(None, base, top, at, is_doubtful=True)
        most = end.counted if near(rise, end.counted) else max(rise, sum(one.likely_size for one in rises))
        size = end.counted + max(0, min(end.managed, most - end.counted))
        if size <= TOLERANCE:
            return None
        holders = 1 + sum(one.holds_unlisted for one in self.members.values() if one is not member)
        self.taken = _less(self.taken, rises) + (() if near(rise, size) else _strangers_part(rises, size, holders))
        level = min(base.level, top - end.counted) if end.counted else max(base.level, top - size)
        return Amount(size, Mark(base.at, level), top, at, is_doubtful=size != end.counted)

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
        taken = (*(Amount(one.likely_size, one.before, one.top, one.at) for one in old), *self.taken)
        self.out = _less(self.out, old)
        self.taken = tuple(one for one in taken if TOLERANCE < one.likely_size <= self.level + TOLERANCE)

    def _change_out(self, applies: Callable[[Amount], bool], changed: Callable[[Amount], Amount]) -> None:
        self.out = tuple(changed(one) if applies(one) else one for one in self.out)


def _strangers_part(rises: list[Amount], size: int, holders: int) -> tuple[Amount, ...]:
    """What remains of some rises if so many stages each took that size. Each stage tells the book of its own end."""
    if len(rises) == 1 and (rest := rises[0].likely_size - size) > TOLERANCE:
        return (replace(rises[0], size=rest, top=rises[0].top - size),)
    return _less(tuple(rises), [one for one in rises if near(one.likely_size, size)][:holders])


def _is_expected(amount: Amount, at: float) -> bool:
    return bool(amount.stages) or at - amount.at < RECENT_SECONDS


def _less(amounts: tuple[Amount, ...], some: Sequence[Amount]) -> tuple[Amount, ...]:
    """By identity, since two amounts can be equal."""
    return tuple(one for one in amounts if not any(one is other for other in some)) if some else amounts
