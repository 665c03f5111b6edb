"""Sort a device's process list into ours, neighbours' and unknown.

A neighbour needs evidence. With PIDs from another namespace, our own dead entry looks like a
newcomer, and its number can equal an unrelated local process's. So an entry is a neighbour only
if it was listed before the start, or is a live local process outside our tree that uses a GPU.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from . import processes
from .drivers.readings import Reading

Sizes = Mapping[int, int | None]


@dataclass(frozen=True)
class Observation:
    """A reading whose entries have been attributed."""

    reading: Reading
    ours: Sizes = field(default_factory=dict)
    neighbours: Sizes = field(default_factory=dict)
    unknown: Sizes = field(default_factory=dict)
    at: float = field(default_factory=time.time)

    @property
    def unowned(self) -> int | None:
        """The device's use, less its neighbours'. Ours is part of it."""
        used = self.reading.used
        return None if used is None else max(0, used - total(self.neighbours))

    @property
    def unlisted(self) -> int | None:
        """The device's use, less every entry's. Unlike `unowned`, it stays level while our entries grow and shrink."""
        unowned = self.unowned
        return None if unowned is None else max(0, unowned - total(self.ours) - total(self.unknown))


def total(sizes: Sizes) -> int:
    """The bytes that are known to be in these entries: a lower bound."""
    return sum(filter(None, sizes.values()))


class Attribution:
    """Remembers, from one reading to the next, whose each listed ID is."""

    def __init__(self, earlier: Iterable[int], ours: Iterable[int] = ()) -> None:
        self.earlier = set(earlier)
        self.ours = set(ours)
        self.owners: dict[int, int] = {}  # the PID behind each of ours, where that is known
        self.by_experiment = False  # an entry of ours has a foreign PID
        self.works = False  # the driver has listed a local process, ours or not, with its bytes
        self._gpu_users: set[tuple[int, int]] = set()

    def observe(self, reading: Reading, root: int | None) -> Observation:
        """Attribute a reading. Our tree is `root` and what descends from it; None once it is dead."""
        if reading.entries is None:
            return Observation(reading)
        self.earlier &= reading.entries.keys()  # a number that comes back is somebody new
        ours, neighbours, unknown = {}, {}, {}
        for listed, size in reading.entries.items():
            owner = None if listed in self.ours else processes.owner_of(listed)
            if listed not in self.earlier and owner and root and processes.is_within(owner.pid, root):
                self.ours.add(listed)
                self.owners[listed] = owner.pid
            local = listed in self.ours or (owner is not None and self._uses_gpu(owner))
            self.works |= local and size is not None
            if listed in self.ours:
                ours[listed] = size
            elif local or listed in self.earlier:
                neighbours[listed] = size
            else:
                unknown[listed] = size
        self.ours &= reading.entries.keys()
        self.owners = {listed: pid for listed, pid in self.owners.items() if listed in self.ours}
        return Observation(reading, ours, neighbours, unknown)

    def adopt(self, listed: int, pid: int) -> None:
        """An experiment has shown whose that entry is."""
        self.ours.add(listed)
        self.owners[listed], self.by_experiment = pid, True

    def _uses_gpu(self, process: processes.Process) -> bool:
        key = process.pid, process.started
        # Another user's mappings cannot be read, and such a process is not one that we started.
        if key not in self._gpu_users and processes.has_gpu_library(process.pid) is not False:
            self._gpu_users.add(key)
        return key in self._gpu_users
