"""One GPU's book: what ended processes have yet to give back, whichever stage they belonged to.

1. When any entry leaves the list, its size is *out*.
2. A fall of the level by just that size brings it back. A fall by just what a stranger took is the stranger's.
3. An amount is also back when the level is empty, or has returned to where it was before and stays there.
4. A stage is released when its tree is dead and nothing of a size that it held is out.

`Book.after` is a pure function of a book, a sample and a stage's note. Nothing here reads a device or a clock.
"""

import copy
from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from . import unlisted
from .amounts import Amount, Mark, could_stand_for, in_place_of, joint_matches, latest_first, less, matches, near
from .members import Member, Note, confirm
from .samples import TOLERANCE, Sample
from .unlisted import UnlistedEnd

STAY_SECONDS = 2.0  # a stranger that keeps shrinking passes any level, but does not stay there
RECENT_SECONDS = 10.0  # for which memory is expected back at any moment, even if no stage waits for it
MEMORY_SECONDS = 60.0  # after which the book forgets a silent stage, and takes what nobody waits for as a stranger's
_CLAIM_SECONDS = 2.0  # within which every stage that is not suspended has looked at its processes again
_HEARTBEAT_SECONDS = 1.0
_MOST_TAKEN = 64


class Book(msgspec.Struct):
    entries: dict[int, int]  # those that had a size at the last reading
    level: int
    changed_at: float  # when the list or the level last changed
    still: Mark  # since when the level has stayed where it is
    stranger_at: float | None = None  # when it did so in a way that nothing out explains
    out: tuple[Amount, ...] = ()
    taken: tuple[Amount, ...] = ()  # by unlisted strangers
    members: dict[str, Member] = {}
    rest: int = 0  # the level when nothing was last out, and no stage may have had a part in it

    @classmethod
    def open(cls, sample: Sample) -> "Book":
        level = sample.level or 0
        strangers = Amount(level, Mark(sample.at - 1, 0), level, sample.at - RECENT_SECONDS)
        taken = (strangers,) * (level > TOLERANCE)
        return cls(sample.sizes, level, sample.at, Mark(sample.at, level), taken=taken, rest=level)

    def after(self, sample: Sample, note: Note) -> "Book":
        """The book once a good reading, later than all that it has, is entered. Often that is an equal book."""
        book, reading = copy.copy(self), sample.again or sample
        if not book.agrees_with(reading):
            book._follow(reading, note, is_ending=sample.ending)
        book._take_note(note, reading.at, has_looked=sample.again is None)
        has_ended = note.unseen_end or note.unlisted_end or (sample.ending and note.entries)
        back = (self._waiting() | ({note.stage} if has_ended else set())) - book._waiting()
        book._settle_by_level(reading.at)
        book._forget(reading.at)
        book.members = confirm(book.members, back, Mark(book.changed_at, book.level), reading.at)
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
        earlier = (one for one in self.taken if one.before.at < end)
        unclaimed = (one for one in earlier if member.is_partial or self._may_be_claimed(one, member.seen_at))
        return [*(one for one in self.out if one.before.at < end and _is_expected(one, end)), *unclaimed]

    def is_unconfirmed(self, stage: str) -> bool:
        """Whether what passed for the stage's release may have been several changes by other stages in one reading."""
        return stage in self.members and self.members[stage].back_at is not None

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

    def _follow(self, reading: Sample, note: Note, *, is_ending: bool) -> None:
        """Enter a changed reading. With `is_ending`, a process of the reader's stage has just ended."""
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
        self.still = self.still if near(level, self.still.level) else Mark(at, level)
        self.entries, self.level, self.changed_at, self.out = sizes, level, at, (*self.out, *leaving)
        if change > TOLERANCE:
            rise = Amount(change, before, level, came, part_of=level - before.level)
            self.taken, self.stranger_at = (*self.taken, rise)[-_MOST_TAKEN:], at
        elif change < -TOLERANCE and not note.is_partial:
            counted = (one for one in self.out if is_ending and note.stage in one.stages and not one.entries)
            self._explain_fall(-change, at, [*leaving, *counted])

    def _explain_fall(self, fall: int, at: float, leaving: list[Amount]) -> None:
        """Decide what a fall of the level was. `leaving` has the amounts whose processes have only just ended."""
        singles = matches([*filter(self._can_fit_a_fall, self.out)], fall, self.level)
        fitting = [*singles, *joint_matches(self.out, fall)]
        best = min(fitting, key=lambda one: one.error, default=None)
        rival = min(matches(self.taken, fall, self.level), key=lambda one: one.error, default=None)
        at_once = best is not None and all(one in leaving for one in best.amounts)
        if rival and at_once and not self._may_be_claimed(rival.amounts[0], at):
            rival = None
        if rival and (best is None or rival.error <= best.error):
            self.taken, self.stranger_at, gone = less(self.taken, rival.amounts), at, rival.amounts
        else:
            self.stranger_at, gone = (self.stranger_at, best.amounts) if best else (at, ())
        # Whatever else the fall may have been is now awaited in place of what it is taken for.
        smaller = [one for one in less(self.out, gone) if one.likely_size < fall]
        may_add_up = len(gone) > 1 or sum(one.likely_size for one in smaller) >= fall - TOLERANCE * len(smaller)
        others = [*(one for match in fitting for one in match.amounts), *(smaller if may_add_up else ())]
        others = [one for one in others if not at_once or _is_expected(one, at)]
        self.out = in_place_of(gone, self.out, less(tuple(others), gone).__contains__, at)
        self.taken = in_place_of(gone, self.taken, self._may_be_held_unlisted, at)
        if best and gone is best.amounts:
            self._bring_back(gone, fall, at, at_once=at_once)

    def _may_be_held_unlisted(self, rise: Amount) -> bool:
        """Whether it may be what a running stage holds outside the list."""
        return any(one.holds_unlisted and rise.before.at >= one.base.at for one in self.members.values())

    def _may_be_claimed(self, rise: Amount, at: float) -> bool:
        """A rise may be from a process that has ended, until each stage has looked at its processes again."""
        return at - rise.at < _CLAIM_SECONDS and any(one.last.at < rise.at for one in self.members.values())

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

    def _take_note(self, note: Note, at: float, *, has_looked: bool) -> None:
        """Unless the stage `has_looked` at its processes since the reading, its marks stay where they were."""
        now = Mark(self.changed_at, self.level)
        member = self.members.get(note.stage) or Member(
            at, now, now, rest=self.rest, is_crowded=any(one.stages and not one.entries for one in self.out)
        )
        if note.unseen_end or note.unlisted_end or note.holds_unlisted != member.holds_unlisted:
            others = {name: replace(one, is_crowded=True) for name, one in self.members.items() if name != note.stage}
            self.members = self.members | others
        self.out, self.taken = (
            tuple(one.awaited_by(note.stage, note.title) if one.entries & note.entries else one for one in amounts)
            for amounts in (self.out, self.taken)
        )
        if note.unseen_end:
            since = member.last if note.holds_unlisted or note.unlisted_end else member.base
            self._take_unseen_end(note, since.at, at)
        if note.unlisted_end:
            self._take_unlisted_end(note, note.unlisted_end, member, at)
        end = note.unlisted_end
        is_unseen = note.unseen_end or (end is not None and (end.counted is None or end.managed > 0))
        member = replace(
            member,
            seen_at=at if is_unseen or at - member.seen_at >= _HEARTBEAT_SECONDS else member.seen_at,
            last=now if has_looked else member.last,
            base=now if has_looked and not note.holds_unlisted else member.base,
            unseen_end_at=at if is_unseen else member.unseen_end_at,
            holds_unlisted=note.holds_unlisted,
            is_partial=note.is_partial,
        )
        self.members = self.members | {note.stage: member}

    def _take_unseen_end(self, note: Note, since: float, at: float) -> None:
        """Whatever has come into the level since the stage last looked may be that process's."""
        if rises := [one for one in self.taken if one.before.at >= since or one.at > since]:
            size, before = sum(one.likely_size for one in rises), rises[0].before
            self.taken = less(self.taken, rises)
            whole = Amount(size, before, before.level + size, at, part_of=sum(one.part_of for one in rises))
            self.out = (*self.out, *in_place_of(rises, (whole,), bool, at))
        self._change_out(
            lambda one: one.before.at >= since or one.at > since, lambda one: one.awaited_by(note.stage, note.title)
        )

    def _take_unlisted_end(self, note: Note, end: UnlistedEnd, member: Member, at: float) -> None:
        base, last = member.base, member.last
        has_moved = self.stranger_at is not None and self.stranger_at > base.at
        if end.counted is None and (not has_moved or (near(self.level, base.level) and not end.had_context)):
            return
        rises = [one for one in self.taken if one.before.at >= base.at]
        if end.counted == 0 and len(self.members) > 1:
            amount = unlisted.managed_beside_siblings(end, base, last, at)
            rises = [one for one in rises if one.before.at < last.at]  # a later one may be a sibling's
        elif end.counted == 0:
            others = sum(one.likely_size for one in self.out if base.at <= one.before.at < last.at)
            amount = unlisted.managed_amount(end, base.level + others, last, rises, at)
        else:
            amount = unlisted.amount_at(
                end, base, self.level if end.is_ahead else max(self.level, last.level), rises, at
            )
        if amount:
            # The rises that remain may be this stage's, and the latest one that of a process which has yet to end.
            remaining = unlisted.strangers_part(rises, amount, base)
            latest = max((one.at for one in rises), default=at)
            self.taken = less(self.taken, rises) + tuple(replace(one, at=latest) for one in remaining)
            # If a fall that was put down to others may have been this amount, they now wait for it too.
            if awaited := [one for one in rises if (one.stages or one.entries) and not end.is_ahead]:
                (amount,) = in_place_of(awaited, (replace(amount, before=base),), bool, at)
            self.out = (*self.out, amount := amount.awaited_by(note.stage, note.title))
            if len(self.members) <= 1 and self._has_returned(amount):  # it came back as its process ended
                self._bring_back_from(amount, at)

    # ---- Rule 3 ----

    def _has_returned(self, amount: Amount) -> bool:
        return near(self.level, amount.before.level) and self.level < amount.top - TOLERANCE

    def _settle_by_level(self, at: float) -> None:
        has_stayed = at - self.still.at >= STAY_SECONDS
        has_fallen = all(self.level < one.top - TOLERANCE for one in self.out)
        if near(self.level, 0) or (has_stayed and has_fallen and near(self.level, self.rest)):
            self.out = ()
        elif has_stayed and (returned := [*filter(self._has_returned, self.out)]):
            self._bring_back_from(min(returned, key=lambda one: one.before.at), at)
        may_be_ours = any(one.holds_unlisted or one.last.at < self.changed_at for one in self.members.values())
        self.rest = self.rest if self.out or may_be_ours else self.level

    def _bring_back_from(self, first: Amount, at: float) -> None:
        """The level is where it was before this amount, so all that came later has gone too."""
        self.taken = tuple(one for one in self.taken if one.before.at < first.before.at)
        back = [one for one in self.out if one.before.at >= first.before.at]
        earlier = [one for one in less(self.out, back) if one.stages]
        if could_stand_for(earlier, back):
            self.out = in_place_of(back, self.out, earlier.__contains__, at)
        self._bring_back(back, first.likely_size, at)

    def _forget(self, at: float) -> None:
        self.members = {name: one for name, one in self.members.items() if at - one.seen_at <= MEMORY_SECONDS}
        self._change_out(
            lambda one: not one.stages <= self.members.keys(),
            lambda one: replace(one, stages=one.stages.intersection(self.members)),
        )
        old = [one for one in self.out if not _is_expected(one, at) and at - one.came > MEMORY_SECONDS]
        taken = (*old, *self.taken)
        self.out = less(self.out, old)
        fitting = (one if one.likely_size <= self.level else replace(one, size=self.level) for one in taken)
        self.taken = tuple(
            one if self._may_be_claimed(one, at) else one.as_a_strangers()
            for one in fitting
            if one.likely_size > TOLERANCE
        )

    def _waiting(self) -> set[str]:
        return {stage for one in self.out for stage in one.stages}

    def _change_out(self, applies: Callable[[Amount], bool], changed: Callable[[Amount], Amount]) -> None:
        self.out = tuple(changed(one) if applies(one) else one for one in self.out)


def _is_expected(amount: Amount, at: float) -> bool:
    return bool(amount.stages) or at - amount.at < RECENT_SECONDS
