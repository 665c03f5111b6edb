"""What a lease file says."""

import os
import time
import uuid
from typing import Final, Literal

import msgspec

from vacate_monitors.baseline import DeviceBaseline

FORMAT: Final = 3
# When a holder leaves for a request that needs its room. Between items, it does so only for a higher priority.
GivesWay = Literal["never", "when_idle", "between_items"]


class DeviceUse(msgspec.Struct, frozen=True):
    """What a lease's holder saw of its stage on one device, at its last sample."""

    entries: list[int]  # its IDs in the driver's list
    bytes: int | None = None
    is_estimate: bool = False  # `bytes` is the whole device's rise, since the driver gives no size


class MapProgress(msgspec.Struct, frozen=True):
    done: int
    total: int | None
    seconds_left: float | None


class WorkerId(msgspec.Struct, frozen=True):
    pid: int
    started: int  # as /proc gives it, since the PID alone may be another process's by now, or in another container


class LeaseRecord(msgspec.Struct, dict=True, eq=False):
    format: Literal[3]
    stage: str
    wanted: dict[str, int | None]  # the budget on each device that would do; None is all of it
    count: int  # how many of those devices it needs
    parent: str | None = None  # the lease that it draws on
    reservation: bool = False
    # False for a lease that only bounds what runs inside it, and so need not wait for other programs' memory.
    needs_free_room: bool = True
    id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    pid: int = msgspec.field(default_factory=os.getpid)
    uid: int = msgspec.field(default_factory=os.getuid)
    since: float = msgspec.field(default_factory=time.time)
    ticket: int = 0
    state: Literal["waiting", "running", "verifying"] = "waiting"
    yields: bool = False  # it waits for other programs' memory, so later requests may pass it
    yields_on: list[str] = []  # they may also pass it on these devices, which no lease's end would give it
    devices: list[str] = []
    use: dict[str, DeviceUse] = {}
    baselines: list[DeviceBaseline] = []
    kind: str = "call"  # a report's kind
    gives_way: GivesWay = "never"
    optional: bool = False  # a map's extra worker, which waits for room and stands in nobody's way
    pinned: list[str] = []  # leases that cannot end while this request waits
    release_timeout: float | None = None
    priority: int = 0
    progress: MapProgress | None = None
    worker: WorkerId | None = None
    stops_newcomers_until: float = 0.0  # its verdict is in doubt, and a stream of new stages could keep it so

    # Found by the reader, and not stored:
    alive = True
    silent_for = 0.0
    stops_newcomers = False
    asked = False  # a warm worker has been asked to leave
    dead_for = -1.0  # seconds since a warm worker's tree ended, or its holder last looked at its memory

    def __post_init__(self) -> None:
        if not set(self.devices) <= self.wanted.keys():
            raise ValueError("a lease holds a device that it did not ask for")

    @property
    def place(self) -> tuple[int, int]:
        """Its place in the queue. The lowest goes first."""
        return -self.priority, self.ticket

    def use_on(self, uuid: str) -> DeviceUse:
        return self.use.get(uuid) or DeviceUse([])

    def estimate_on(self, uuid: str) -> int:
        use = self.use_on(uuid)
        return (use.bytes or 0) if use.is_estimate else 0

    @property
    def leaving(self) -> bool:
        """Whether its processes are dead, or soon will be. Their memory may then have no listed owner."""
        return self.state == "verifying" or self.asked or self.dead_for >= 0 or not self.alive

    def describe(self) -> str:
        noun = {"session": "session", "warm": "the warm worker of", "map": "the map of"}.get(self.kind, "stage")
        what = "a reservation" if self.reservation else f"{noun} {self.stage!r}"
        return f"{what} (pid {self.pid})" if self.alive else f"the memory of {what}, whose caller died"
