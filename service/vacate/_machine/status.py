"""The machine's state as plain data, for `vacate status` and the node service."""

import functools
import pwd
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from vacate_monitors import processes
from vacate_monitors.drivers import Driver
from vacate_monitors.drivers.readings import NO_MIG_INSTANCE, Device, Inventory, Reading
from vacate_monitors.samples import TOLERANCE, total
from vacate_monitors.verdict import Verdict

from .._errors import WorkspaceError
from .._leases import history
from .._leases.records import LeaseRecord
from .._leases.table import Table

FORMAT = 1
_SECONDS_BETWEEN_SCANS = 10  # for the holders of device files, which means reading every process's mappings


@dataclass(frozen=True)
class DeviceReading:
    device: Device
    reading: Reading
    holders: Sequence[processes.Process] = ()


@dataclass(frozen=True)
class MachineReading:
    """All that needs the driver, which may be slow to answer."""

    inventory: Inventory
    devices: Sequence[DeviceReading]

    @property
    def problem(self) -> str | None:
        failed = (
            f"{one.device.label}: {one.reading.error}"
            for one in self.devices
            if one.reading.error and not one.reading.torn and one.reading.error != NO_MIG_INSTANCE
        )
        return self.inventory.problem or next(failed, None)


def look(driver: Driver) -> MachineReading:
    inventory = driver.inventory()
    return MachineReading(inventory, [look_at(driver, device) for device in inventory.devices])


def look_at(driver: Driver, device: Device) -> DeviceReading:
    reading = Reading(error=device.problem) if device.problem else driver.read(device.memory_id)
    unlisted = (reading.used or 0) - total(reading.entries or {})
    holders = _holders(unlisted, int(time.time() // _SECONDS_BETWEEN_SCANS)) if unlisted > TOLERANCE else ()
    return DeviceReading(device, reading, holders)


@functools.lru_cache(maxsize=16)
def _holders(_unlisted: int, _period: int) -> list[processes.Process]:
    return processes.device_holders()


def describe(seen: MachineReading) -> dict[str, Any]:
    """docs/formats.md describes the result. A figure that is unknown is None."""
    problem, now, known = seen.problem, time.time(), True
    try:
        leases = sorted(Table().observe(), key=lambda record: record.place)
    except (OSError, WorkspaceError) as error:
        leases, known, problem = [], False, problem or f"the runtime folder cannot be read: {error}"
    totals = history.read()
    recent = [one._asdict() for one in totals.recent] if totals else []
    status: dict[str, Any] = {
        "format": FORMAT,
        "time": now,
        "problem": problem,
        "no_gpu": seen.inventory.absence or None,
        "gpus": [describe_device(one, leases, recent) for one in seen.devices],
        "queue": [
            {**_owner(lease), "gpus": lease.count, "budget_bytes": next(iter(lease.wanted.values()), None)}
            for lease in leases
            if lease.state == "waiting" and lease.alive and not lease.optional
        ],
        "verdicts": totals and totals.verdicts,
        "recent": recent,
    }
    return status if known else status | {"queue": None, "gpus": [gpu | {"leases": None} for gpu in status["gpus"]]}


def describe_device(
    seen: DeviceReading, leases: Sequence[LeaseRecord], recent: Sequence[dict[str, Any]] = ()
) -> dict[str, Any]:
    uuid, reading = seen.device.memory_id, seen.reading
    entries, here = reading.entries or {}, [lease for lease in leases if uuid in lease.devices]
    leased = {listed for lease in here for listed in lease.use_on(uuid).entries}
    others = {listed: size for listed, size in entries.items() if listed not in leased}
    # Estimates are the device's rise, so the largest contains the rest.
    owned = max(total(entries), 0, *(lease.estimate_on(uuid) for lease in here if lease.state == "running"))
    unowned = None if reading.used is None or None in entries.values() else max(0, reading.used - owned)
    accounted_for = {*entries, *(lease.pid for lease in leases)}
    suspected = (unowned or 0) > TOLERANCE
    withheld = [one["stage"] for one in recent if uuid in one["devices"] and one["verdict"] != Verdict.RELEASED]
    return {
        "uuid": seen.device.uuid,
        "label": seen.device.label,
        "name": seen.device.name,
        "problem": reading.error,
        "capacity_bytes": seen.device.capacity,
        "used_bytes": reading.used,
        "leases": [_lease(lease, uuid, reading) for lease in here],
        "other_processes": [
            {"pid": listed, "name": (owner := processes.owner_of(listed)) and owner.name, "bytes": size}
            for listed, size in sorted(others.items())
        ],
        "unowned_bytes": unowned,
        "likely_holders": [
            {"pid": one.pid, "name": one.name} for one in seen.holders if suspected and one.pid not in accounted_for
        ],
        "likely_left_by": withheld[-1] if suspected and withheld else None,
    }


def _lease(lease: LeaseRecord, uuid: str, reading: Reading) -> dict[str, Any]:
    use = lease.use_on(uuid).bytes if lease.alive and lease.state != "verifying" else None
    if lease.reservation and reading.entries is not None:
        use = reading.entries.get(lease.pid)
    state: str = "abandoned" if not lease.alive else "reserved" if lease.reservation else lease.state
    if state == "running" and lease.kind in ("session", "warm"):
        state = lease.kind if lease.dead_for < 0 else "verifying"
    return {
        **_owner(lease),
        "state": state,
        "budget_bytes": lease.wanted[uuid],
        "use_bytes": use,
        "worker_pid": lease.worker.pid if lease.worker and lease.alive and state != "verifying" else None,
        "nested": bool(lease.parent),
    }


def _owner(lease: LeaseRecord) -> dict[str, Any]:
    try:
        user = pwd.getpwuid(lease.uid).pw_name
    except (KeyError, OverflowError):
        user = str(lease.uid)
    return {
        "id": lease.id,
        "stage": lease.stage,
        "user": user,
        "pid": lease.pid,
        "seconds": max(0.0, time.time() - lease.since),
        "priority": lease.priority,
        "progress": lease.progress and msgspec.structs.asdict(lease.progress),
    }
