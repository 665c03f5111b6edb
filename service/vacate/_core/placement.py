"""Where a session runs: its devices, its lease on them, and the limits that keep it there."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from vacate_monitors.drivers.readings import Device
from vacate_monitors.escapes import EscapeWatch
from vacate_monitors.inquiry import Inquiry
from vacate_stages import probe
from vacate_stages.limits import environment
from vacate_stages.limits.caps import Cap
from vacate_stages.process.asking import Witnesses

from .._errors import WorkspaceError
from .._leases import devices, runtime
from .._leases.lease import Lease, Siblings, capacity
from . import reservation
from .admission import admit
from .spec import Caller, StageSpec


@dataclass(frozen=True)
class Placement:
    choice: devices.Choice
    lease: Lease | None  # None if it has no device
    names: list[str]  # its devices' entries in CUDA_VISIBLE_DEVICES
    siblings: Siblings

    @classmethod
    def wait_for(cls, spec: StageSpec, env: Mapping[str, str], caller: Caller) -> "Placement":
        choice = devices.choose(caller.driver, spec.who, spec.options, env)
        parent = reservation.enclosing(spec.options)
        if not choice.devices:
            return cls(choice, None, [], Siblings(None, parent))
        lease = Lease(spec.name, spec.options, choice.devices, parent, kind=spec.kind)
        try:
            admit(lease, spec.who, spec.options.release_timeout, caller)
        except BaseException:
            lease.release()
            raise
        return cls(choice, lease, devices.names(lease.devices, spec.options), Siblings(lease.record.id, parent))

    @property
    def devices(self) -> list[Device]:
        return self.lease.devices if self.lease else []

    @property
    def budgets(self) -> dict[str, int]:
        return self.lease.budgets if self.lease else {}

    def describe(self) -> str:
        if self.lease:
            return "on " + ", ".join(device.label for device in self.devices)
        return f"on the CPU, since {self.choice.absence}" if self.choice.absence else "with no check of its GPU"

    def environment(self, base: Mapping[str, str], *, capped: bool) -> dict[str, str]:
        if not self.lease:
            return environment.for_stage(base, environment.Limits(None if self.choice.problem else []))
        limits = environment.Limits(self.names)
        if capped and self.budgets:
            folder = _contexts_folder()
            caps = {
                name: Cap(self.budgets[device.memory_id], capacity(device), probe.known_context(folder, device.uuid))
                for name, device in zip(self.names, self.devices, strict=True)
                if device.memory_id in self.budgets
            }
            limits = environment.Limits(self.names, caps, probe.context_command(folder))
        return environment.for_stage(base, limits) | {environment.LEASE: self.lease.record.id}

    def watch_for_escapes(self, caller: Caller, root: int) -> EscapeWatch:
        given = {uuid for device in self.devices for uuid in (device.uuid, device.memory_id)}
        return EscapeWatch(caller.driver, root, given, self.names, lambda uuid: self.siblings.on([uuid]) != [])

    def inquiry(self, caller: Caller, root: int) -> Inquiry:
        return Inquiry(caller.driver, Witnesses(_contexts_folder), root)

    def release(self, *, verified: bool = True) -> None:
        if self.lease:
            self.lease.release(verified=verified)


def _contexts_folder() -> Path:
    folder = runtime.folder() / "contexts"
    with contextlib.suppress(WorkspaceError):  # then each stage measures its context again
        runtime.subfolder(folder.name)
    return folder
