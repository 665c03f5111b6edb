"""Put a step's outputs on a shelf of the workspace, and take them through the gate again when it resumes."""

import contextlib
import dataclasses
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vacate_monitors import drivers, processes
from vacate_monitors.baseline import DeviceBaseline
from vacate_stages.messages import VALUE_FILE, Sealed

from .._core.admission import nesting
from .._core.context import RunContext
from .._core.gate import Gate, Outcome
from .._core.spec import StageSpec
from .._core.verification import Verification, await_release, with_holders
from .._core.worker_exit import WorkerExit
from .._events import EventKind, Notice
from .._leases.lease import Siblings
from .._options import Options
from .._report import Seconds, Status, report_from_dict
from .._store.workspace import MANIFEST_FORMAT, GraphRun, Manifest, Shelf
from . import draws, reads
from .keys import Key


@dataclass(frozen=True)
class WorkspaceDestination:
    """The destination of a step's outputs."""

    run: GraphRun
    slot: str
    key: Key
    env: Mapping[str, str]  # that the step was given
    next_step: str = "run again with resume=True (--resume)"

    def publish(self, sealed: Sealed, ended: WorkerExit) -> None:
        self._shelve("published", sealed, ended)

    def withhold(self, sealed: Sealed, ended: WorkerExit) -> Sequence[Path]:
        self._shelve("withheld", sealed, ended)
        return [sealed.folder]

    def _shelve(self, shelf: Shelf, sealed: Sealed, ended: WorkerExit) -> None:
        workspace, key, attempt = self.run.workspace, self.key, sealed.folder.name
        reads.settle(sealed.folder, self.env)
        draws.note(sealed.folder, ended.drawn)
        manifest = Manifest(
            format=MANIFEST_FORMAT,
            key=key.id,
            slot=self.slot,
            parts=key.parts,
            attempt=attempt,
            files=workspace.files(attempt),
            report=ended.report.to_dict(),
            baselines=ended.baselines,
            subject=key.subject,
            judgement=ended.judgement,
            boot=processes.boot_id(),
        )
        self.run.shelve(shelf, manifest)


def as_published(spec: StageSpec) -> StageSpec:
    """What was once published is never withheld again, whatever its verdict was, and is not waited for."""
    return spec.with_options(on_unreleased="warn", release_timeout=0)


def exit_in(manifest: Manifest) -> WorkerExit:
    return WorkerExit(report_from_dict(manifest.report), manifest.judgement, manifest.baselines)


def reuse(spec: StageSpec, manifest: Manifest, destination: WorkspaceDestination, context: RunContext) -> Outcome:
    sealed = Sealed(str(destination.run.workspace.folder(manifest.attempt) / VALUE_FILE))
    ended = verified_again(spec, exit_in(manifest), context)
    return Gate(spec.options, destination).decide(dataclasses.replace(ended, sealed=sealed))


def verified_again(spec: StageSpec, stored: WorkerExit, context: RunContext) -> WorkerExit:
    """If the stored worker left baselines, its memory is waited for now."""
    report = dataclasses.replace(stored.report, status=Status.REUSED, error=None, seconds=Seconds())
    if not (baselines := stored.baselines) or (report.node and not _are_here(baselines, context.driver)):
        return dataclasses.replace(stored, report=report)
    began, siblings = time.monotonic(), Siblings(None, nesting.enclosing(spec.options))
    verification, notice = Verification.restore(context.driver, baselines, siblings), Notice(spec.who, context.emit)
    with contextlib.closing(verification):
        judgement = with_holders(await_release(verification, spec.options.release_timeout, context.cancel, notice))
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


def can_be_judged(stored: WorkerExit, options: Options, driver: drivers.Driver) -> bool:
    if options.on_unreleased == "warn":
        return True
    if not (baselines := stored.baselines):
        return stored.judgement.clear
    return _are_here(baselines, driver)


def _are_here(baselines: Sequence[DeviceBaseline], driver: drivers.Driver) -> bool:
    inventory = driver.inventory()
    broken = inventory.problem or any(device.problem for device in inventory.devices)
    here = {device.uuid for device in inventory.devices}
    return all(one.uuid in here or (broken and one.boot == processes.boot_id()) for one in baselines)
