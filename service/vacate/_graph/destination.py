"""Put a step's outputs on a shelf of the workspace, and take them through the gate again when it resumes."""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vacate_monitors import drivers, processes
from vacate_monitors.baseline import DeviceBaseline
from vacate_monitors.verdict import Judgement, Verdict
from vacate_stages.messages import REQUEST_FILE, VALUE_FILE
from vacate_stages.transport import values

from .._core import reservation
from .._core.gate import Baselines, Gate, Outcome, Sealed
from .._core.running import lifecycle
from .._core.running.verification import Baseline, await_release, with_holders
from .._core.running.worker_exit import WorkerExit
from .._core.spec import RunContext, StageSpec
from .._events import EventKind, Notice
from .._leases.lease import Siblings
from .._options import Options
from .._report import Report, Seconds, Status, report_from_dict
from .._store.workspace import FORMAT, Manifest, Run, Shelf
from .keys import Key


@dataclass(frozen=True)
class WorkspaceDestination:
    """The destination of a step's outputs."""

    run: Run
    slot: str
    key: Key
    next_step: str = "run again with resume=True (--resume)"

    def publish(self, sealed: Sealed, report: Report, baselines: Baselines) -> None:
        self._shelve("published", sealed, report, baselines)

    def withhold(self, sealed: Sealed, report: Report, baselines: Baselines) -> Sequence[Path]:
        self._shelve("withheld", sealed, report, baselines)
        return [sealed.folder]

    def _shelve(self, shelf: Shelf, sealed: Sealed, report: Report, baselines: Baselines) -> None:
        workspace, key, attempt = self.run.workspace, self.key, sealed.folder.name
        values.remove(sealed.folder / REQUEST_FILE)
        fields = key.id, self.slot, key.parts, attempt, workspace.files(attempt), report.to_dict(), list(baselines)
        self.run.shelve(shelf, Manifest(FORMAT, *fields, key.subject))


def as_published(spec: StageSpec) -> StageSpec:
    """What was once published is never withheld again, whatever its verdict was, and is not waited for."""
    return spec.with_options(on_unreleased="warn", release_timeout=0)


def reuse(spec: StageSpec, manifest: Manifest, shelves: WorkspaceDestination, context: RunContext) -> Outcome:
    ending = verified_again(spec, report_from_dict(manifest.report), manifest.baselines, context)
    sealed = Sealed(str(shelves.run.workspace.folder(manifest.attempt) / VALUE_FILE))
    return lifecycle.through_gate(Gate(spec.options, shelves), dataclasses.replace(ending, sealed=sealed))


def verified_again(
    spec: StageSpec, earlier: Report, baselines: list[DeviceBaseline], context: RunContext
) -> WorkerExit:
    """A stored worker's ending. If it left `baselines`, its memory is waited for now."""
    report = dataclasses.replace(earlier, status=Status.REUSED, error=None, seconds=Seconds())
    if not baselines:
        assert earlier.verdict
        return WorkerExit(
            report, Judgement(earlier.verdict, earlier.evidence.removesuffix("."), earlier.gpu_held_bytes), []
        )
    began, siblings = time.monotonic(), Siblings(None, reservation.enclosing(spec.options))
    baseline, notice = Baseline.restore(context.driver, baselines, siblings), Notice(spec.who, context.emit)
    judgement = with_holders(await_release(baseline, spec.options.release_timeout, context.cancel, notice))
    report = dataclasses.replace(
        report,
        verdict=judgement.verdict,
        evidence=judgement.sentence,
        gpu_held_bytes=judgement.held,
        seconds=Seconds(release=time.monotonic() - began),
    )
    if judgement.clear:
        context.emit(EventKind.VERIFIED, report.evidence)
    return WorkerExit(report, judgement, baselines)


def can_be_judged(report: Report, baselines: Baselines, options: Options, driver: drivers.Driver) -> bool:
    if options.on_unreleased == "warn":
        return True
    if not baselines:
        return report.verdict in (Verdict.RELEASED, Verdict.NO_GPU)
    inventory = driver.inventory()
    broken = inventory.problem or any(device.problem for device in inventory.devices)
    here = {device.uuid for device in inventory.devices}
    return all(one.uuid in here or (broken and one.boot == processes.boot_id()) for one in baselines)
