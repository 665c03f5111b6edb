"""One request for devices: its place in the queue, then its hold on them until the verdict is in."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence

import psutil

from vacate_monitors import processes
from vacate_monitors.drivers.readings import Device, Reading
from vacate_monitors.watch import DeviceWatch

from .._errors import WorkspaceError
from .._options import Options
from .._store import upkeep
from .._store.files import encodable
from . import cancelling, policy
from .eviction import EvictionFiles
from .records import FORMAT, DeviceUse, GivesWay, LeaseRecord, MapProgress, WorkerId
from .table import LeaseFile, Table, UnknownError

_MPS_SERVER = "nvidia-cuda-mps"  # as much of its name as the kernel keeps
_STOP_SECONDS = 1.0


def capacity(device: Device) -> int:
    """The bytes that stages can have on a device. One with no total of its own shares the machine's RAM."""
    return device.capacity or int(psutil.virtual_memory().total)


class Lease:
    """Devices go by `Device.memory_id` here, so that MIG instances with one memory are booked as one."""

    def __init__(
        self,
        name: str,
        options: Options,
        devices: Sequence[Device],
        parent: str | None,
        *,
        kind: str = "call",
        gives_way: GivesWay = "never",
        reservation: bool = False,
        needs_free_room: bool = True,
        learned: Callable[[Device], int | None] | None = None,
        progress: Callable[[], MapProgress | None] = lambda: None,
    ) -> None:
        """`learned` gives the budget on a device, and is asked again for as long as the request waits."""
        self.table, self._devices, self._learned = Table(), devices, learned
        self.candidates = {device.memory_id: device for device in devices}
        size = options.gpu_memory
        wanted = {uuid: size.of(capacity(device)) if size else None for uuid, device in self.candidates.items()}
        self.record = LeaseRecord(FORMAT, encodable(name), wanted, options.gpus, parent, reservation, needs_free_room)
        self.record.kind, self.record.release_timeout = kind, min(options.release_timeout, sys.float_info.max)
        self.record.priority, self.record.gives_way, self._progress = options.priority, gives_way, progress
        self._giving_way = EvictionFiles(self.table.root, self.record.id) if gives_way == "between_items" else None
        self.eviction = EvictionFiles(self.table.root, self.record.id) if gives_way == "when_idle" else None
        if self.eviction:
            self.eviction.prepare()
        if reservation:
            self.record.use = {uuid: DeviceUse([os.getpid()]) for uuid in wanted}
        self.budgets: dict[str, int] = {}  # on each granted device that has one
        self.is_learned = False  # those budgets came from `learned`
        self._file = LeaseFile(self.table, self.record.id)
        self._lock = threading.Lock()
        self._unwritten = self._over = False

    @property
    def devices(self) -> list[Device]:
        """The devices that were granted. Stages spread over the MIG instances that share one memory."""
        choices = ([one for one in self._devices if one.memory_id == uuid] for uuid in self.record.devices)
        return [some[(self.record.ticket - 1) % len(some)] for some in choices]

    @property
    def alone(self) -> bool:
        """Whether no other lease can be on its devices."""
        return (
            not self.record.parent
            and not any(self.record.wanted.values())
            and bool(self.record.devices or not self._learned)
        )

    @property
    def may_fit(self) -> bool:
        """False if its budget is more than the devices have."""
        fitting = [uuid for uuid, size in self.record.wanted.items() if (size or 0) <= capacity(self.candidates[uuid])]
        return len(fitting) >= self.record.count

    @property
    def is_cancelled(self) -> bool:
        return cancelling.is_asked(self.table.root, self.record.id)

    @property
    def must_give_way(self) -> bool:
        """Whether it is a map's, and a request of a higher priority waits for its room."""
        return bool(self._giving_way and self._giving_way.is_asked())

    def descriptors(self) -> list[int]:
        return self._file.descriptors()

    def ask(
        self, readings: Mapping[str, Reading], pinned: Collection[str], *, optional: bool
    ) -> tuple[policy.Decision, list[LeaseRecord]]:
        """Join the queue, or stay in it, or be admitted. Also gives the other leases. Raises UnknownError."""
        me = self.record
        candidates = {uuid: _candidate(device, readings[uuid]) for uuid, device in self.candidates.items()}
        with self._lock, self.table.locked():
            if self._learned:  # under the lock, so that it has whatever was learned by a stage whose lease has gone
                me.wanted = {uuid: self._learned(self.candidates[uuid]) for uuid in me.wanted}
            if me.ticket and not self._file.is_sound():
                self._file.write(me)
            records = [record for record in self.table.read() if record.id != me.id]
            parent = policy.LeaseTree(records).parent(me)
            for uuid in self.table.with_lost_leases(me.wanted, records):
                if me.parent and not parent:
                    raise UnknownError("a lease in use has lost its file, and its holder has yet to restore it")
                candidates[uuid] = candidates[uuid]._replace(has_lost_lease=True)
            if not me.ticket:
                me.ticket = 1 + max((record.ticket for record in records), default=0)
                if parent:
                    me.wanted = {uuid: budget for uuid, budget in me.wanted.items() if uuid in parent.devices}
            if parent and len(me.wanted) < me.count:
                return policy.Decision("never", f"{parent.describe()} has only {len(me.wanted)} of its GPUs"), records
            if parent and not parent.needs_free_room:
                self._fit_within(parent, readings)
            me.progress = self._progress()
            me.pinned, me.optional = [one.id for one in records if one.id in pinned], optional
            decision = policy.decide(me, records, candidates)
            if self._learned and any(me.wanted.values()) and decision.answer in ("never", "after_strangers"):
                me.wanted = dict.fromkeys(me.wanted)  # it may be only the margin that does not fit
                decision = policy.decide(me, records, candidates)
            me.yields, me.yields_on = optional or decision.answer == "after_strangers", list(decision.out_of_reach)
            if decision.answer == "now":
                me.state, me.devices, me.since = "running", list(decision.devices), time.time()
                self.is_learned = bool(self._learned) and any(map(me.wanted.get, me.devices))
                for uuid in me.devices:
                    # With no budget of its own, a stage inside a budget gets what is left of that.
                    if budget := me.wanted[uuid] or (parent and parent.wanted[uuid] and decision.room):
                        me.wanted[uuid] = self.budgets[uuid] = budget
                upkeep.add(self._keep_up)
            self._file.write(me)
        return decision, records

    def _fit_within(self, parent: LeaseRecord, readings: Mapping[str, Reading]) -> None:
        """Under a lease that is only a bound, a larger budget is cut down to it, where otherwise it is refused."""
        me = self.record
        for uuid, budget in me.wanted.items():
            own = (readings[uuid].entries or {}).get(me.pid) or 0
            if (most := parent.wanted.get(uuid)) and (budget or 0) > most - own:
                me.wanted[uuid] = None

    def grow(self, uuid: str, least: int, wanted: int) -> bool:
        """Raise a running lease's budget to between these, if the other leases leave that much."""
        me = self.record
        with self._lock, contextlib.suppress(WorkspaceError, OSError), self.table.locked():
            leases = policy.LeaseTree([*(one for one in self.table.read() if one.id != me.id), me])
            if (room := policy.unpromised(me, leases, uuid, capacity(self.candidates[uuid]))) >= least:
                me.wanted[uuid] = self.budgets[uuid] = min(room, wanted)
                self._file.write(me)
        return self.budgets[uuid] >= least

    def note_worker(self, tree: Sequence[processes.Process]) -> None:
        """The next `update` stores it."""
        self.record.worker = WorkerId(tree[0].pid, tree[0].started) if tree else None

    def update(self, watches: Sequence[DeviceWatch], *, verifying: bool = False) -> None:
        """Tell the other processes what is ours, and leave them our baselines in case we are killed."""
        me = self.record
        use = {watch.uuid: _use_of(watch) for watch in watches}
        state = "verifying" if verifying else me.state, use, [watch.baseline() for watch in watches], self._progress()
        if verifying and self.eviction:
            self.eviction.show_attention()
        with self._lock:
            if state != (me.state, me.use, me.baselines, me.progress):
                me.state, me.use, me.baselines, me.progress = state
                self._write()

    def stop_newcomers(self) -> None:
        """Admit no more stages to its devices. That soon lapses unless it is called again, as after Ctrl-Z."""
        with self._lock:
            if self.record.stops_newcomers_until < time.time() + _STOP_SECONDS / 2:
                self.record.stops_newcomers_until = time.time() + _STOP_SECONDS
                self._write()

    def _keep_up(self) -> None:
        with self._lock:
            if not self._over and (self._unwritten or not self._file.is_sound()):
                self._write()

    def _write(self) -> None:
        self._unwritten = True
        with contextlib.suppress(WorkspaceError), self.table.locked():  # a full disk must not end the stage
            self._file.write(self.record)
            self._unwritten = False

    def release(self, *, verified: bool = True) -> None:
        """End the lease. If it is not `verified`, its file stays, and the next admission finishes the job."""
        upkeep.remove(self._keep_up)
        with self._lock:
            if not self._over:
                self._over = True
                self._file.close(remove=verified)
                cancelling.withdraw(self.table.root, self.record.id)
                if files := self.eviction or self._giving_way:
                    files.remove()


def _use_of(watch: DeviceWatch) -> DeviceUse:
    account = watch.account
    if account.unsized.pids:
        return DeviceUse(account.entries.likely_ours(), account.rise, is_estimate=True)
    return DeviceUse(
        account.entries.likely_ours(), None if account.error else account.entries.least() + account.managed
    )


def _candidate(device: Device, reading: Reading) -> policy.Candidate:
    return policy.Candidate(device.label, capacity(device), device.exclusive and not _has_mps(reading), reading)


def _has_mps(reading: Reading) -> bool:
    """An MPS server has the one context that exclusive mode allows, and lets any number of processes use it."""
    owners = list(filter(None, map(processes.owner_of, reading.compute)))
    control = os.path.join(os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps", "control")
    hidden = len(reading.compute) == 1 and not owners and os.path.exists(control)  # its PID is from outside a container
    return bool(reading.mps_clients) or hidden or any(owner.name == _MPS_SERVER for owner in owners)


class Siblings:
    """The other leases that hold devices, apart from those that a stage is inside or contains."""

    def __init__(self, own: str | None, parent: str | None) -> None:
        self._own, self._parent, self._table = own, parent, Table()

    def on(self, uuids: Collection[str]) -> list[LeaseRecord] | None:
        """The other leases on any of these devices, or None if that cannot be known."""
        try:
            records = self._read(uuids)
        except (WorkspaceError, OSError):
            return None
        return [
            one for one in policy.LeaseTree(records).unrelated(self._own, self._parent) if {*uuids} & {*one.devices}
        ]

    def ask_to_leave(self, warm: LeaseRecord) -> None:
        EvictionFiles(self._table.root, warm.id).ask()

    def _read(self, uuids: Collection[str]) -> list[LeaseRecord]:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._table.locked())
            except UnknownError:  # while a suspended process has the lock, nobody is writing either
                return self._table.observe()
            if self._table.with_lost_leases(uuids, records := self._table.read()):
                raise UnknownError("a lease has lost its file")
            return records
