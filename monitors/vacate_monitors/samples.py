"""One look at one device and at a stage's processes. A verdict rests on a list of these, and on nothing else."""

from collections.abc import Mapping

import msgspec

from .units import MiB

# Above the few MiB of bookkeeping that the driver keeps for a process, and far below any context.
TOLERANCE = 32 * MiB


class CudaUse(msgspec.Struct, frozen=True):
    """What its mappings say about a process that has CUDA loaded."""

    context: bool = False  # it maps the unified-memory device file, as a process with a context does
    managed: int = 0  # the size of those mappings, which is the most managed memory that it can hold


class Count(msgspec.Struct, frozen=True):
    """What the worker holds on the device by its own count, made after its last job and without managed memory."""

    pid: int
    size: int


class Sample(msgspec.Struct, frozen=True, omit_defaults=True):
    """One reading of a device, with what /proc showed of a stage's processes just after it. Traces store these."""

    at: float  # by the monotonic clock, which all processes of a machine share
    used: int | None = None  # None: the device has no total
    entries: dict[int, int | None] | None = None  # bytes by listed ID; None: the list was refused
    error: str | None = None  # the reading failed, and says nothing else
    ours: dict[int, int] = {}  # the PID behind each new entry that /proc shows to be the stage's
    outsiders: frozenset[int] = frozenset()  # entries that /proc or a sibling's lease shows to be another's
    processes: dict[int, CudaUse] = {}  # the stage's live processes that have CUDA loaded, by PID
    elsewhere: frozenset[int] = frozenset()  # processes of the stage that are listed on another device
    ending: bool = False  # a process of the stage is ending, or has ended since the last sample
    unseen: bool = False  # and it may have taken memory after it was last looked at
    count: Count | None = None
    again: "Sample | None" = None  # a later reading for the book, where another stage's overtook this one

    @property
    def sizes(self) -> dict[int, int]:
        """The size of each entry that has one."""
        return {entry: size for entry, size in (self.entries or {}).items() if size}

    @property
    def level(self) -> int | None:
        """The memory that no entry accounts for. It stays the same while listed processes grow and shrink."""
        return None if self.used is None else self.used - total(self.entries or {})


def total(sizes: Mapping[int, int | None]) -> int:
    """The bytes that are known to be in these entries: a lower bound."""
    return sum(filter(None, sizes.values()))
