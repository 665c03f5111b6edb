"""What a lease file says. The first release reads and writes these too, so fields may be added and never changed."""

import os
import time
import uuid
from typing import Literal

import msgspec

from vacate_monitors.baseline import DeviceBaseline


class LeaseRecord(msgspec.Struct, dict=True, eq=False):
    format: Literal[1]
    stage: str
    wanted: dict[str, int | None]  # the budget on each device that would do; None is all of it
    count: int  # how many of those devices it needs
    parent: str | None = None  # the lease that it draws on
    reservation: bool = False
    # False for a lease that only bounds what runs inside it, and so need not wait for other programs' memory.
    needs_free_room: bool = msgspec.field(default=True, name="minds_strangers")
    id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    pid: int = msgspec.field(default_factory=os.getpid)
    uid: int = msgspec.field(default_factory=os.getuid)
    since: float = msgspec.field(default_factory=time.time)
    ticket: int = 0
    state: Literal["waiting", "running", "verifying"] = "waiting"
    yields: bool = False  # it waits for other programs' memory, so later requests may pass it
    yields_on: list[str] = []  # they may also pass it on these devices, which no lease's end would give it
    devices: list[str] = []
    listed: dict[str, list[int]] = {}  # its IDs in NVML's list of each device
    estimates: dict[str, int] = {}  # its use, where the driver does not attribute
    use: dict[str, int | None] = {}  # at its last sample, for observers
    baselines: list[DeviceBaseline] = []
    kind: str | None = None  # a report's kind. The first release writes none, and asks no warm worker to leave.
    optional: bool = False  # a map's extra worker, which waits for room and stands in nobody's way
    pinned: list[str] = []  # leases that cannot end while this request waits
    release_timeout: float | None = None
    holds: dict[str, tuple[int, int]] = {}  # the least that it holds, and the device's use for which that is so

    # Found by the reader, and not stored:
    alive = True
    silent_for = 0.0
    asked = False  # a warm worker has been asked to leave
    dead_for = -1.0  # seconds since a warm worker's tree ended, or its holder last looked at its memory

    def __post_init__(self) -> None:
        if not set(self.devices) <= self.wanted.keys():
            raise ValueError("a lease holds a device that it did not ask for")

    @property
    def leaving(self) -> bool:
        """Whether its processes are dead, or soon will be. Their memory may then have no listed owner."""
        return self.state == "verifying" or self.asked or self.dead_for >= 0 or not self.alive

    def describe(self) -> str:
        noun = {"session": "session", "warm": "the warm worker of", "map": "the map of"}.get(self.kind or "", "stage")
        what = "a reservation" if self.reservation else f"{noun} {self.stage!r}"
        return f"{what} (pid {self.pid})" if self.alive else f"the memory of {what}, whose caller died"
