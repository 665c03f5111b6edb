"""Account for each change in a device's unlisted memory, to know what a stage's dead processes still owe.

When an entry of ours leaves the list, the device's total must fall by as much, then or later. Until it has,
that amount is a debt. A rise at any other time is a stranger's. A fall pays a debt only if its size says
whose it is, since a stranger that frees memory must not pay for us. Nothing here reads a device or a clock.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec

from .units import MiB

# Above the few MiB of bookkeeping that the driver keeps for a process, and far below any context.
TOLERANCE = 32 * MiB
PAGE = 2 * MiB

_MOST_REMEMBERED = 64
_MOST_COMBINED = 6  # every combination of this many debts is tried
_BURST_SECONDS = 0.3  # rises that are this close together may be one program's start, and fall as one
_RELEASE_GAP_SECONDS = 0.015  # falls that are this close together may be one release in parts
_BOOKKEEPING = 16 * MiB  # what a process may cost the device beyond its entry, until that is seen to be nothing
_MOST_EXCUSED = 192 * MiB  # what a stranger's habits can explain; less than the leak of 256 MiB that must be caught
_LONGEST_SETTLING = 2.0
_SMALLEST_FALL = 8 * MiB
_SIGNATURE_CHOICES = 16  # two stages of one size seldom pick the same
_SIGNATURES = range(40 * MiB, 130 * MiB, PAGE)


class Step(NamedTuple):
    """What happened between two readings."""

    at: float
    level: int  # the device's use, less every entry that has a size
    left: Sequence[int] = ()  # the sizes of our entries that left the list
    others_left: Sequence[int] = ()
    shrank: int = 0  # how much smaller our remaining entries became
    ended: bool = False  # a process of ours ended, which may have taken memory since the last reading
    entries_changed: bool = False
    arrived: bool = False  # an entry of ours is new


class Move(NamedTuple):
    at: float
    size: int


class Account(msgspec.Struct):
    level: int
    start: int
    # `listed`: all our memory had entries. `said`: the debt is what a lone worker said that it held.
    # `levels`: some of our memory was never told from strangers', so this account proves nothing.
    basis: Literal["listed", "said", "levels"] = "listed"
    debts: list[int] = []
    broken: list[int] = []  # debts that were mostly paid at the death, so no later fall has their size
    doubts: list[int] = []  # rises just as a process of ours ended, which may be its or a stranger's
    falls: list[Move] = []  # those that nothing explains, since the oldest debt
    rises: list[Move] = []  # strangers', which have not been seen to fall again
    expected: list[int] = []  # amounts that are known to be others', and may fall at any time
    habits: list[int] = []  # strangers' falls
    noise: int = 0  # the largest change that was within the tolerance
    exact: bool = False  # the total rose by just the size of a new entry
    drift: int = 0  # the sum of such changes
    shrinking: bool = False  # strangers free memory that was not seen to arrive
    moved_at: float | None = None  # when a stranger last did anything
    died_at: float | None = None  # the first reading after the whole tree's death
    wobble: int = 0  # how far the level went both up and down before any process of ours had CUDA

    @property
    def total(self) -> int:
        return sum(self.debts) + sum(self.broken) + sum(self.doubts)

    @property
    def fallen(self) -> int:
        return sum(fall.size for fall in self.falls)

    def fell_roughly(self, at: float) -> bool:
        """Whether a fall that is not of the debt's size can be trusted to be its return.

        A worker's word leaves out its kernels, and a stranger's small step may have come in the same instant.
        """
        runs = [(run, sum(fall.size for fall in run)) for run in _runs(self.falls, _RELEASE_GAP_SECONDS)]
        if not (large := [(run, size) for run, size in runs if size > self.total / 2]):
            return False
        run, size = large[0]
        step = max((rise.size for rise in self.rises if rise.at > run[0].at), default=0)
        near = size >= self.total - TOLERANCE - min(step, self.total // 8)
        return near and self._no_rival(run[0].at, at) and (len(large) == 1 or self._at_death(run[0].at))

    def _at_death(self, at: float) -> bool:
        return self.died_at is None or at <= self.died_at

    def _no_rival(self, fell_at: float, at: float) -> bool:
        """The fall came with the tree's death, or else nothing since has shown a stranger that makes such moves."""
        large_rises = any(rise.at > (self.died_at or 0) and rise.size > self.total / 2 for rise in self.rises)
        return self._at_death(fell_at) or (at - fell_at >= _LONGEST_SETTLING and not large_rises)

    def copy(self) -> "Account":
        return Account(*(list(one) if isinstance(one, list) else one for one in msgspec.structs.astuple(self)))  # type: ignore[arg-type]

    def owed(self) -> int:
        """The best estimate of what has not come back."""
        if self.moved_at is None and not self.shrinking and self.level - self.start > TOLERANCE:
            return min(self.total, self.level - self.start)
        largest = sorted((fall.size for fall in self.falls if fall.size < self.total), reverse=True)
        rest = self.total - sum(largest[: len(self.debts) + len(self.broken)])
        return min(self.level, rest if rest > TOLERANCE else self.total)

    def record(self, step: Step) -> None:
        change, self.level = step.level - self.level, step.level
        self.exact |= step.arrived and not change
        if abs(change) <= TOLERANCE:  # whatever left the list took its memory with it
            self._drift(step.at, change)
        else:
            ours = [*step.left, *[step.shrank] * (step.shrank > TOLERANCE and abs(change - step.shrank) <= PAGE)]
            self.debts += ours
            self.expect(step.others_left)
            change -= sum(ours) + sum(step.others_left)
            if change > TOLERANCE:
                self._rise(step, change)
            elif change < -TOLERANCE:
                self._fall(step, -change)
        self.shrinking |= self.level < self.start - TOLERANCE
        if self.total:
            self._join_falls()
            self._excuse_habits()
        if not self.total or (self.level <= TOLERANCE or self._has_come_back_in_parts(step.at)):
            self.debts, self.broken, self.doubts, self.falls = [], [], [], []

    def expect(self, amounts: Sequence[int]) -> None:
        self.expected = [*self.expected, *amounts][-_MOST_COMBINED:]

    def needs_signature(self, size: int, *, listed: bool) -> bool:
        """Whether strangers could well free just as much as a worker of that size: they move, or have its size."""
        theirs = self.level - (0 if listed else size)
        moved = self.moved_at is not None if listed else bool(self.habits) or abs(theirs - self.start) > TOLERANCE
        return theirs >= size - TOLERANCE and (
            moved or (theirs + TOLERANCE) % size <= 2 * TOLERANCE or (listed and self.has_rival(size))
        )

    def has_rival(self, size: int) -> bool:
        """Any stretch of a burst of rises counts, since one program may have started just as another grew."""
        totals = (itertools.accumulate((0, *(rise.size for rise in run))) for run in _runs(self.rises, _BURST_SECONDS))
        stretches = (end - start for run in totals for start, end in itertools.combinations(run, 2))
        amounts = itertools.chain((amount for amount, _ in self._others()), stretches)
        return any(abs(amount - size) <= self._band for amount in amounts)

    def signatures(self, size: int) -> list[int]:
        """What a process of that size could add to it, so that no stranger is likely to free the same amount."""
        rivals = [amount for amount, _ in self._others()]
        distances = {extra: min((abs(size + extra - one) for one in rivals), default=size) for extra in _SIGNATURES}
        enough = max(self._band + 1, min(2 * self._band + 1, max(distances.values())))
        choices = [extra for extra, distance in distances.items() if distance >= enough]
        # The last rise of such a size may be the signature of a sibling that is as large as we are.
        taken = next((rise.size for rise in reversed(self.rises) if rise.size in _SIGNATURES), 0)
        return ([extra for extra in choices if abs(extra - taken) > self._band] or choices)[:_SIGNATURE_CHOICES]

    def take_its_word(self, size: int, signature: int) -> None:
        """A worker that has no entry is about to end. It says that it held `size`, and has just added `signature`."""
        if not signature:  # rises of that size were its own
            self.rises, self.habits = [], []
        self.basis, self.debts, self.doubts, self.falls = "said", [size + signature], [], []
        self.level += signature

    @property
    def _band(self) -> int:
        """How far a fall may be from an amount, and still be its return."""
        return max(PAGE if self.exact else _BOOKKEEPING, min(TOLERANCE, 2 * self.noise))

    def _drift(self, at: float, change: int) -> None:
        self.noise, self.drift = max(self.noise, abs(change)), self.drift + change
        if self.total and self.drift <= -_SMALLEST_FALL:
            self._note_fall(at, -self.drift)
            self.drift = 0
        elif abs(self.drift) > TOLERANCE:
            self.shrinking |= self.drift < 0
            self.moved_at, self.drift = at, 0

    def _rise(self, step: Step, size: int) -> None:
        if step.ended:
            self.doubts.append(size)
        else:
            self.rises, self.moved_at = [*self.rises, Move(step.at, size)][-_MOST_REMEMBERED:], step.at

    def _fall(self, step: Step, size: int) -> None:
        theirs = min(self._others(), key=lambda other: abs(other[0] - size), default=(0, None))
        miss, debts, doubts, along = min(self._payments(size), default=(size, (), (), 0))
        their_miss = abs(theirs[0] - size)
        # A fall that could be either is a stranger's, unless that would leave no room for ours on the device.
        has_room = self.level + self._band >= sum(debts) - self.fallen
        rival = their_miss <= self._band and has_room and not miss <= PAGE < their_miss
        if miss <= self._band and not rival:
            self.debts, self.doubts = _without(self.debts, debts), _without(self.doubts, doubts)
            self.expected = _without(self.expected, [along])
        elif their_miss <= self._band:
            self._strangers_fall(step.at, *theirs)
        elif self.total:
            self._note_fall(step.at, size)
            if len(step.left) == 1 and step.left[0] / 2 < size < step.left[0]:
                self.debts.remove(step.left[0])
                self.broken.append(step.left[0])
        elif not step.entries_changed:  # a driver may count a process's memory a moment before it lists it
            self._strangers_fall(step.at, size, None)

    def _strangers_fall(self, at: float, size: int, rises: Sequence[Move] | None) -> None:
        self.rises = [one for one in self.rises if one not in (rises or ())]
        self.shrinking |= not rises
        if rises is None and size in self.expected:
            self.expected.remove(size)
        else:
            self.habits, self.moved_at = [*self.habits, size][-_MOST_REMEMBERED:], at

    def _note_fall(self, at: float, size: int) -> None:
        self.falls.append(Move(at, size))
        if len(self.falls) > _MOST_REMEMBERED:
            smallest = self.falls.pop(min(range(len(self.falls) - 1), key=lambda index: self.falls[index].size))
            self.falls[-1] = Move(at, size + smallest.size)

    def _others(self) -> Iterator[tuple[int, Sequence[Move] | None]]:
        """Each amount by which others' memory is likely to fall, with the rises that it is made of."""
        yield from ((amount, None) for amount in self.expected)
        yield from ((rise.size, [rise]) for rise in self.rises)
        yield from ((sum(rise.size for rise in run), run) for run in _runs(self.rises, _BURST_SECONDS))
        yield from ((amount, None) for amount in self.habits if amount <= self.start + TOLERANCE)

    def _payments(self, size: int) -> Iterator[tuple[int, tuple[int, ...], tuple[int, ...], int]]:
        """The ways to read a fall as ours: its distance, the debts and doubts, and what of others' fell with them."""
        if not self.total:
            return
        known = {0, *self.expected, *(amount for amount in self.habits if self.habits.count(amount) > 1)}
        for debts, doubts in itertools.product(_groups(self.debts), _groups(self.doubts[-2:], self.doubts)):
            alongs = known if debts else {0, *(amount for amount, _ in self._others())}
            for along in alongs if debts or doubts else ():
                yield abs(size - sum(debts) - sum(doubts) - along), debts, doubts, along

    def _excuse_habits(self) -> None:
        """A stranger that grows in equal steps will now and then take one in the same instant as an event of ours."""
        self.doubts = [size for size in self.doubts if len(self._rises_like(size)) < 2]
        for fall, debt in itertools.product(self.falls if self.rises else (), [*self.debts, *self.broken]):
            if _is_a_missing_beat(fall.at, self._rises_like(debt - fall.size)):
                return self._settle(debt, [fall])

    def _join_falls(self) -> None:
        """A driver may give a process's memory back piece by piece."""
        run = _runs(self.falls, _RELEASE_GAP_SECONDS)[-1] if self.falls else []
        for debt in [*self.debts, *self.broken] if len(run) > 1 else ():
            if abs(sum(fall.size for fall in run) - debt) <= self._band:
                return self._settle(debt, run)

    def _settle(self, debt: int, falls: Sequence[Move]) -> None:
        (self.broken if debt in self.broken else self.debts).remove(debt)
        self.falls = [fall for fall in self.falls if fall not in falls]

    def _rises_like(self, size: int) -> list[float]:
        return [rise.at for rise in self.rises if abs(rise.size - size) <= self._band] if size <= _MOST_EXCUSED else []

    def _has_come_back_in_parts(self, at: float) -> bool:
        """The falls add up and have stopped there, which those of a stranger that keeps shrinking would not."""
        miss = min(abs(self.fallen - self.total), abs(self.level - self.start))
        if self.shrinking or miss > TOLERANCE or self.fallen < self.total - TOLERANCE or not self.falls:
            return False
        rises = [rise.size for rise in self.rises if rise.at > self.falls[0].at]
        if len(self.falls) > 1 and rises and max(rises) - min(rises) > self._band:  # a stranger wobbles
            return False
        gaps = (later.at - earlier.at for earlier, later in itertools.pairwise(self.falls))
        stopped = at - self.falls[-1].at >= min(2 * max(gaps, default=0), _LONGEST_SETTLING)
        at_baseline = abs(self.level - self.start) <= self._band and self.died_at is not None
        trusted = self._no_rival(self.falls[0].at, at) if at_baseline else at - self.falls[-1].at >= _LONGEST_SETTLING
        return stopped and (abs(self.fallen - self.total) <= self._band or trusted)


def _groups(combined: Sequence[int], single: Sequence[int] = ()) -> set[tuple[int, ...]]:
    """Amounts that may fall together, none at all included."""
    few = combined[:_MOST_COMBINED]
    subsets = {group for count in range(len(few) + 1) for group in itertools.combinations(few, count)}
    return subsets | {tuple(combined), *((one,) for one in (*combined, *single))}


def _runs(moves: Sequence[Move], gap: float) -> list[list[Move]]:
    runs: list[list[Move]] = []
    for move in moves:
        if runs and move.at - runs[-1][-1].at <= gap:
            runs[-1].append(move)
        else:
            runs.append([move])
    return runs


def _without(amounts: Sequence[int], taken: Sequence[int]) -> list[int]:
    rest = list(amounts)
    for one in taken:
        if one in rest:
            rest.remove(one)
    return rest


def _is_a_missing_beat(at: float, times: Sequence[float]) -> bool:
    """Whether the `times` are evenly spaced, and one was due `at` that moment but is missing."""
    gaps = [b - a for a, b in itertools.pairwise([at, *(one for one in times if one > at)][:4])]
    regular = len(gaps) == 3 and max(gaps) <= 1.3 * min(gaps)
    return regular and not any(at - 0.6 * min(gaps) < one <= at for one in times)
