"""What the driver says about a device, as plain values. ``None`` means unknown, never zero."""

from collections.abc import Mapping
from dataclasses import dataclass

NO_MIG_INSTANCE = "MIG is on, with no instance to use"  # it has none, or they are other containers'


@dataclass(frozen=True)
class Device:
    """A whole GPU, or one MIG instance of it."""

    uuid: str
    index: int  # NVML's number for the board; for people only, since CUDA numbers devices its own way
    name: str
    capacity: int | None  # bytes that processes can take: the total, less the driver's reserve
    exclusive: bool = False  # the compute mode allows one context at a time
    problem: str | None = None  # why the device cannot be used
    alias: str | None = None  # a MIG instance's older name, MIG-GPU-<uuid>/<gi>/<ci>
    parent: str | None = None  # the UUID of a MIG instance's board
    shares: str | None = None  # the UUID of the first MIG instance with the same memory, if that is another

    @property
    def memory_id(self) -> str:
        """The UUID under which its memory is leased and read."""
        return self.shares or self.uuid

    @property
    def label(self) -> str:
        return f"GPU {self.index}" + (f" ({self.uuid[:12]})" if self.parent else "")


@dataclass(frozen=True)
class Inventory:
    """The machine's devices. With none and no `problem`, it is known to have no GPU."""

    devices: tuple[Device, ...] = ()
    problem: str | None = None  # a GPU exists or may exist, and NVML cannot say more
    absence: str = ""  # how we know that there is no GPU


@dataclass(frozen=True)
class Reading:
    """One look at one device. A reading with an `error` says nothing else."""

    used: int | None = None  # None: the device has no total (unified memory)
    entries: Mapping[int, int | None] | None = None  # bytes by listed ID; None: the list was refused
    error: str | None = None
    torn: bool = False  # a listed process freed memory during this reading or, with an `error`, memory never held still
    compute: frozenset[int] = frozenset()  # the IDs that are CUDA processes, as opposed to graphics or MPS clients
    mps_clients: frozenset[int] = frozenset()


def has_shrunk(before: Mapping[int, int | None] | None, after: Mapping[int, int | None] | None) -> bool:
    """Whether a process that is in both lists has freed memory."""
    return any((size or 0) < ((before or {}).get(entry) or 0) for entry, size in (after or {}).items())
