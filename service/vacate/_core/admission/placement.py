"""Where a worker runs: its devices, its lease on them, and the limits that keep it there."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from vacate_monitors.drivers.readings import Device
from vacate_monitors.other_gpus import OtherGpus
from vacate_stages.limits import confinement, environment
from vacate_stages.limits.caps import Cap
from vacate_stages.probe import ContextSizes

from ..._errors import WorkspaceError
from ..._leases import devices, runtime
from ..._leases.books import BookFiles
from ..._leases.lease import Lease, Siblings, capacity
from ..._store.files import encodable
from ..context import RunContext
from ..request import Request
from ..spec import StageSpec
from . import nesting
from .learned_budgets import Learner
from .waiting import admit


@dataclass(frozen=True)
class Placement:
    choice: devices.Choice
    lease: Lease | None  # None if it has no device
    names: list[str]  # its devices' entries in CUDA_VISIBLE_DEVICES
    siblings: Siblings
    learner: Learner | None = None

    @classmethod
    def wait_for(
        cls, spec: StageSpec, first: Request, env: Mapping[str, str], context: RunContext, get_ready: Callable[[], None]
    ) -> "Placement":
        """`get_ready` does what is slow and needs no GPU, so that the lease does not keep others waiting for that."""
        choice = devices.choose(context.driver, spec.who, spec.options, env)
        parent = nesting.enclosing(spec.options)
        if not choice.devices:
            return cls(choice, None, [], Siblings(None, parent))
        names = devices.names(context.driver, choice.devices, spec.options, env)
        learner = Learner(spec, first) if spec.options.learns_budget else None
        learned = learner.budget_on if learner else None
        lease = Lease(
            spec.name,
            spec.options,
            choice.devices,
            parent,
            kind=spec.service.kind,
            gives_way=spec.service.gives_way,
            learned=learned,
            progress=context.progress,
        )
        try:
            if lease.may_fit:  # or else it is refused at once
                get_ready()
            admit(lease, spec.who, spec.options, context)
        except BaseException:
            lease.release()
            raise
        return cls(
            choice, lease, [names[one.uuid] for one in lease.devices], Siblings(lease.record.id, parent), learner
        )

    @property
    def devices(self) -> list[Device]:
        return self.lease.devices if self.lease else []

    @property
    def budgets(self) -> dict[str, int]:
        return self.lease.budgets if self.lease else {}

    @property
    def has_learned_budget(self) -> bool:
        return bool(self.lease and self.lease.is_learned)

    @property
    def grows_in_place(self) -> bool:
        return bool(self.learner and self.learner.grows_in_place and self.has_learned_budget)

    def caps(self, spec: StageSpec) -> dict[str, int]:
        """The budgets that the frameworks are told of."""
        return self.budgets if spec.caps_frameworks and not self.grows_in_place else {}

    def describe(self) -> str:
        if self.lease:
            return "on " + ", ".join(device.label for device in self.devices)
        return f"on the CPU, since {self.choice.absence}" if self.choice.absence else "with no check of its GPU"

    def environment(self, spec: StageSpec, base: Mapping[str, str]) -> dict[str, str]:
        if not self.lease:
            return environment.for_stage(base, environment.Limits(None if self.choice.problem else []))
        listed = confinement.unambiguous(self.names) if spec.options.gpu_ids == "auto" else self.names
        limits = environment.Limits(listed)
        if self.caps(spec):
            sizes = self.context_sizes()
            caps = {
                name: Cap(self.budgets[device.memory_id], capacity(device), sizes.get(device.uuid))
                for name, device in zip(self.names, self.devices, strict=True)
                if device.memory_id in self.budgets
            }
            limits = environment.Limits(listed, caps, sizes.command())
        learning = self.learner.variables(learned=self.has_learned_budget) if self.learner else {}
        return environment.for_stage(base, limits) | {environment.LEASE: self.lease.record.id} | learning

    def watch_other_gpus(self, spec: StageSpec, context: RunContext) -> OtherGpus:
        given = {uuid for device in self.devices for uuid in (device.uuid, device.memory_id)}
        return OtherGpus(
            context.driver,
            title=encodable(spec.who),
            given=given,
            names=self.names,
            leased=lambda uuid: self.siblings.on([uuid]) != [],
            book_of=BookFiles,
        )

    @staticmethod
    def context_sizes() -> ContextSizes:
        with contextlib.suppress(WorkspaceError):  # then each stage measures its context again
            runtime.subfolder("contexts")
        return ContextSizes(runtime.folder() / "contexts")

    def release(self, *, verified: bool = True) -> None:
        if self.lease:
            self.lease.release(verified=verified)
