"""The parts that a GPU's level is made of, and which of them a fall of the level can be.

The *level* is a GPU's total use less the sizes in its process list. Nothing here reads a device or a clock.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from .samples import TOLERANCE

_MOST_NAMED = 8


def near(first: int, second: int) -> bool:
    return abs(first - second) <= TOLERANCE


class Mark(msgspec.Struct, frozen=True, array_like=True):
    """A past reading: when it was taken, and what the level would be if all that came after it were gone."""

    at: float
    level: int


class Amount(msgspec.Struct, frozen=True, omit_defaults=True):
    """Memory in the level: what an ended process held, or what an unlisted stranger took."""

    size: int | None  # None after a process that had neither an entry nor a count
    before: Mark  # the last reading without it
    top: int  # the level with it
    at: float  # when it came, or last took another amount's place
    entries: frozenset[int] = frozenset()  # the entries of the list that it may have belonged to
    stages: frozenset[str] = frozenset()  # the IDs of the stages that wait for it
    left_by: frozenset[tuple[str, str]] = frozenset()  # the IDs and titles of some that have done so, for messages
    is_doubtful: bool = False  # it may be memory of some other process than those
    part_of: int = 0  # if no entry explains it: the whole rise, which any number of processes may have made
    first_at: float | None = None  # when it came, if `at` is later

    @property
    def came(self) -> float:
        return self.at if self.first_at is None else self.first_at

    @property
    def likely_size(self) -> int:
        return max(0, self.top - self.before.level) if self.size is None else self.size

    def may_include(self, size: int) -> bool:
        """Whether a fall of that size could be this amount, or a process that had a part in the same rise."""
        if self.size is None or size <= self.part_of + TOLERANCE:
            return True
        return abs(self.size - size) <= 2 * TOLERANCE

    def awaited_by(self, stage: str, title: str) -> "Amount":
        return replace(self, stages=self.stages | {stage}, left_by=_few(self.left_by | {(stage, title)}))

    def in_place_of(self, gone: "Amount", at: float) -> "Amount":
        """This amount, once another of its size has come back. Nothing shows which of the two that really was."""
        entries, stages, left_by = self.entries | gone.entries, self.stages | gone.stages, self.left_by | gone.left_by
        return replace(
            self, at=at, first_at=self.came, entries=entries, stages=stages, left_by=_few(left_by), is_doubtful=True
        )

    def as_a_strangers(self) -> "Amount":
        """The same amount, with no stage waiting for it."""
        return Amount(self.likely_size, self.before, self.top, self.at)

    def lowered(self, mark: Mark, size: int) -> Mark:
        """The mark with this amount taken out of its level, if its reading was taken after this amount came."""
        part = min(size, max(0, mark.level - self.before.level)) if mark.at > self.before.at else 0
        return Mark(mark.at, mark.level - part)


def _few(stages: frozenset[tuple[str, str]]) -> frozenset[tuple[str, str]]:
    return frozenset(sorted(stages)[:_MOST_NAMED])


class Match(NamedTuple):
    error: int  # by how many bytes the fall differs
    amounts: Sequence[Amount]


def less(amounts: tuple[Amount, ...], some: Sequence[Amount]) -> tuple[Amount, ...]:
    """The amounts without some of them. They are compared by identity, since two different amounts can be equal."""
    return tuple(one for one in amounts if not any(one is other for other in some)) if some else amounts


def in_place_of(
    gone: Sequence[Amount], amounts: tuple[Amount, ...], applies: Callable[[Amount], bool], at: float
) -> tuple[Amount, ...]:
    """The amounts, with those that it `applies` to now awaited by whoever waited for those that are `gone`."""
    return tuple(
        functools.reduce(lambda one, other: one.in_place_of(other, at), gone, amount) if applies(amount) else amount
        for amount in amounts
    )


def could_stand_for(some: Sequence[Amount], others: Sequence[Amount]) -> bool:
    """Whether a few of `some` could add up to as much as a few of `others`. Only the sums' bounds are compared."""
    if not (some and others) or any(one.size is None for one in (*some, *others)):
        return bool(some and others)
    first, second = ([one.likely_size for one in amounts] for amounts in (some, others))
    return max(min(first), min(second)) <= min(sum(first), sum(second)) + TOLERANCE


def latest_first(amounts: Sequence[Amount]) -> list[Amount]:
    return sorted(amounts, key=lambda one: one.before.at)[::-1]


def matches(amounts: Sequence[Amount], fall: int, level: int) -> Iterator[Match]:
    """Each single amount that a fall to this level can be, the latest first."""
    for one in latest_first(amounts):
        if one.size is not None and near(one.size, fall):
            yield Match(abs(one.size - fall), [one])
        elif near(level + fall, one.top) and near(level, one.before.level):  # its size was unknown, or too low
            yield Match(abs(level - one.before.level), [one])


def joint_matches(amounts: Sequence[Amount], fall: int) -> Iterator[Match]:
    """The groups whose sum is the fall: amounts that went out one after another, or all that one stage waits for."""
    sized = latest_first([one for one in amounts if one.size])
    runs = (sized[first:end] for first in range(len(sized)) for end in range(first + 2, len(sized) + 1))
    stages = sorted({stage for one in sized for stage in one.stages})
    for group in (*runs, *([one for one in sized if stage in one.stages] for stage in stages)):
        # Each process may cost the device a little more than its entry says.
        error = fall - sum(one.likely_size for one in group)
        if len(group) > 1 and -TOLERANCE <= error <= TOLERANCE * len(group):
            yield Match(abs(error), group)
