"""The stages that read one GPU, and when a release counts beside the others. Nothing here reads a device or a clock.

Changes between two readings look like one. So where stages hold memory outside the list, one's rise and another's fall
can add up to just the size that a third waits for. A release beside other stages must therefore be confirmed.
"""

from collections.abc import Collection
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from .amounts import Mark
from .samples import TOLERANCE
from .unlisted import UnlistedEnd

CONFIRM_SECONDS = 2.0  # by then, a stage that ended at about the same time as another has had its own fall too


class Note(NamedTuple):
    """What a stage tells the book along with a sample."""

    stage: str
    title: str
    entries: frozenset[int] = frozenset()  # its own, with those that have just left
    holds_unlisted: bool = False
    unlisted_end: UnlistedEnd | None = None
    unseen_end: bool = False  # a process has ended that may have taken memory since the stage's last sample
    is_partial: bool = False  # other stages cannot write to this book, so no single fall can be told from theirs


class Member(msgspec.Struct, frozen=True):
    """A stage that reads the GPU."""

    seen_at: float
    last: Mark  # at its last sample
    base: Mark  # at its last sample in which it held nothing outside the list
    unseen_end_at: float | None = None
    holds_unlisted: bool = False
    is_partial: bool = False  # as in its last note
    rest: int = 0  # the book's, when the stage began
    is_crowded: bool = False  # since then, another stage's memory may have come or gone outside the list
    back_at: float | None = None  # when its memory seemed to come back, for as long as that is unconfirmed


def confirm(members: dict[str, Member], back: Collection[str], now: Mark, at: float) -> dict[str, Member]:
    """The members after a reading in which the memory of the stages in `back` seems to have come back.

    `now` has the level, and the time of its last change.
    """

    def is_confirmed(stage: str, member: Member) -> bool:
        if member.back_at is None or now.level <= member.rest + TOLERANCE or at - member.back_at >= CONFIRM_SECONDS:
            return True
        looks = (one.last.at for name, one in members.items() if name != stage)
        return not member.is_crowded and all(look >= min(member.back_at, now.at) for look in looks)

    members = {name: replace(one, back_at=at) if name in back else one for name, one in members.items()}
    return {name: replace(one, back_at=None) if is_confirmed(name, one) else one for name, one in members.items()}
