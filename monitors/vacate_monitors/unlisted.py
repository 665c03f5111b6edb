"""Size up the memory that a stage held outside the list: without sizes from the driver, or as managed memory.

The worker's own count stands in for its entry. Managed memory is the stage's as far as its mappings allowed for it.
After a process with neither an entry nor a count, the size is unknown, and the level must go back to where it began.
"""

from typing import NamedTuple

from msgspec.structs import replace

from .amounts import Amount, Mark, less, near
from .samples import TOLERANCE


class UnlistedEnd(NamedTuple):
    """The end of all the memory that a stage held outside the list."""

    counted: int | None  # None if a process had neither an entry nor a count
    managed: int = 0  # the most that its mappings of managed memory allowed for
    is_ahead: bool = False  # the worker has counted, and is about to end
    had_context: bool = False


def amount_at(end: UnlistedEnd, base: Mark, top: int, rises: list[Amount], at: float) -> Amount | None:
    """The level went from `base` to `top` while the stage held that memory, with these rises. None if it held none."""
    if end.counted is None:
        return Amount(None, base, top, at, is_doubtful=True)
    rise = top - base.level
    most = end.counted if near(rise, end.counted) else max(rise, sum(one.likely_size for one in rises))
    size = end.counted + max(0, min(end.managed, most - end.counted))
    before = Mark(base.at, min(base.level, top - end.counted))
    return Amount(size, before, top, at, is_doubtful=size != end.counted) if size > TOLERANCE else None


def managed_amount(end: UnlistedEnd, floor: int, last: Mark, rises: list[Amount], at: float) -> Amount | None:
    """For a stage that had only managed memory there. Without that, its `last` look would have shown the `floor`."""
    size = min(end.managed, max(last.level - floor, sum(one.likely_size for one in rises)))
    before = Mark(last.at, max(floor, last.level - size))
    return Amount(size, before, last.level, at, is_doubtful=True) if size > TOLERANCE else None


def managed_beside_siblings(end: UnlistedEnd, base: Mark, last: Mark, at: float) -> Amount | None:
    """Their memory moves the level too, so the stage's is taken to be all that its mappings allowed for."""
    size = min(end.managed, last.level)
    has_risen = last.level > base.level + TOLERANCE
    return Amount(size, base, last.level, at, is_doubtful=True, part_of=size) if has_risen else None


def strangers_part(rises: list[Amount], amount: Amount, base: Mark) -> tuple[Amount, ...]:
    """What remains of the rises beside this amount."""
    if (size := amount.size) is None or near(amount.top - base.level, size):
        return ()
    if len(rises) == 1 and (rest := rises[0].likely_size - size) > TOLERANCE:  # several programs made it together
        return (replace(rises[0], size=rest, top=rises[0].top - size),)
    return less(tuple(rises), [one for one in rises if near(one.likely_size, size)][:1])
