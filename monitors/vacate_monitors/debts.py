"""What a stage's ended processes still owe a device. Nothing here reads a device or a clock.

All amounts are parts of the *level*: the device's use, less every entry that has a size. A debt is paid by a fall of
its own size, since a stranger that frees memory must not pay for us. All are paid once the level is back.
"""

import itertools
from collections.abc import Iterator

import msgspec

from .samples import TOLERANCE

RESTLESS_SECONDS = 30.0  # for which a stranger that has moved is expected to move again
_LONGEST_SETTLING = 2.0
_MOST_REMEMBERED = 64
_MOST_COMBINED = 6  # every combination of this many debts is tried


class Debts(msgspec.Struct):
    level: int
    start: int
    base: int  # the level without us, as far as it is known
    floor: int  # the lowest that `base` has been
    owed: list[int] = []
    doubts: list[int] = []  # amounts that may be ours or a stranger's
    partly_paid: int = 0  # debts of which a part came back at the death, so that no later fall has their size
    rivals: list[int] = []  # amounts that strangers have taken, and may free at any time
    slack: int = 0  # by how much the fall at the worker's death may exceed its own count
    contested: bool = False  # a fall that may have been ours was put down to a stranger
    falls: tuple[float, float] | None = None  # the times of the first and the last fall that nothing explains
    stranger_at: float | None = None  # when a stranger last moved

    @classmethod
    def starting_at(cls, level: int) -> "Debts":
        return cls(level, level, level, level, rivals=[level] * (level > TOLERANCE))

    @property
    def total(self) -> int:
        return sum(self.owed) + sum(self.doubts) + self.partly_paid

    def doubt(self, size: int) -> None:
        self.doubts.append(size + (self.doubts.pop() if len(self.doubts) >= _MOST_REMEMBERED else 0))

    def move_base(self, at: float, change: int) -> None:
        """A stranger has taken or freed memory."""
        self.base, self.stranger_at = self.base + change, at
        self.floor = min(self.floor, max(0, self.base))
        rivals = [*self.rivals, change][-_MOST_REMEMBERED:]
        self.rivals = [one for one in rivals if TOLERANCE < one <= self.base + TOLERANCE]

    def note_fall(self, at: float, size: int, *, at_death: bool) -> None:
        """A fall that fits both a debt and a stranger's memory is the stranger's, unless it came with our death."""
        rivals = [*self.rivals, *(one for one in (self.base, self.base - self.floor) if one > TOLERANCE)]
        rival = min(rivals, key=lambda one: abs(one - size), default=0)
        miss, paid, along = min(self._payments(size, rivals), default=(0, (), 0))
        if self.slack and at_death and self.owed and 0 <= size - self.owed[-1] <= self.slack:
            miss, paid, along = 0, (self.owed[-1],), size - self.owed[-1]
        if paid and (at_death or not rival or miss < abs(rival - size)):
            for amount in paid:
                (self.owed if amount in self.owed else self.doubts).remove(amount)
            if along:  # it may also be a part of ours that was in no entry and no count
                stranger_at = self.stranger_at
                self._strangers_fall(at, along)
                self.stranger_at = stranger_at
        elif rival and abs(rival - size) <= TOLERANCE:
            self.contested |= bool(paid)
            self._strangers_fall(at, rival)
        else:
            self.note_unexplained_fall(at)
            if at_death and self.owed and self.owed[-1] / 2 < size < self.owed[-1]:
                self.partly_paid += self.owed.pop()

    def note_unexplained_fall(self, at: float) -> None:
        self.falls = self.falls[0] if self.falls else at, at

    def _strangers_fall(self, at: float, size: int) -> None:
        if size in self.rivals:
            self.rivals.remove(size)
        self.move_base(at, -size)

    def _payments(self, size: int, rivals: list[int]) -> Iterator[tuple[int, tuple[int, ...], int]]:
        """The ways to read a fall as ours: how far off it is, what it pays, and what a stranger freed with it."""
        amounts = [*self.owed, *self.doubts]
        few = amounts[:_MOST_COMBINED]
        groups = {group for count in range(2, len(few) + 1) for group in itertools.combinations(few, count)}
        groups |= {tuple(self.owed), tuple(amounts), *((one,) for one in amounts)}
        for group, along in itertools.product(filter(None, groups), {0, *rivals}):
            # Each process may cost the device a little more than its entry says.
            if -TOLERANCE <= (excess := size - sum(group) - along) <= TOLERANCE * len(group):
                yield abs(excess), group, along

    def is_back(self, at: float, *, at_death: bool) -> bool:
        """Whether the level has come back and stayed, which that of a stranger who keeps shrinking would not."""
        if min(abs(self.level - self.base), abs(self.level - self.floor)) > TOLERANCE:
            return False
        if self.falls is None or (at_death and self.falls[0] == at):
            return True
        first, last = self.falls
        if self.is_restless(at):
            return at - max(last, self.stranger_at or 0) >= _LONGEST_SETTLING
        return at - last >= min(2 * (last - first), _LONGEST_SETTLING)

    def is_restless(self, at: float) -> bool:
        return self.stranger_at is not None and at - self.stranger_at < RESTLESS_SECONDS

    def settle(self, at: float) -> None:
        """Nothing in the level is ours."""
        self.owed, self.doubts, self.partly_paid = [], [], 0
        self.slack, self.contested, self.falls = 0, False, None
        if abs(self.level - self.base) > TOLERANCE:
            self.move_base(at, self.level - self.base)
        self.base, self.floor = self.level, min(self.floor, max(0, self.level))
