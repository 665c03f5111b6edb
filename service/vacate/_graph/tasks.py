"""Bring one step of a graph to its end: reuse what is stored, or run it, and shelve the outputs."""

import contextlib
import dataclasses
import functools
import logging
import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vacate_monitors import drivers, processes
from vacate_monitors.verdict import Judgement, Verdict
from vacate_stages.messages import REQUEST_FILE, VALUE_FILE
from vacate_stages.transport import values

from .._core import direct, lifecycle, reservation
from .._core.gate import Baselines, Gate, Outcome, Published, Sealed
from .._core.release import Baseline, await_release, with_holders
from .._core.session import Request
from .._core.spec import Caller, StageSpec
from .._events import ALSO_AN_EVENT, EventKind, Notice, log
from .._leases.lease import Siblings
from .._options import Options
from .._report import Report, Seconds, Status, report_from_dict
from .._stage import Node
from .._store.workspace import FORMAT, REFERS_FILE, SHELVES, Manifest, Run, Shelf
from .constants import Constants
from .graph import Graph, Step
from .keys import Key, Keys


@dataclass(frozen=True)
class Task:
    attempt: str
    note: str  # for the user: what is reused, or why not
    work: Callable[[Caller], Outcome]


@dataclass(frozen=True)
class _Shelves:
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
        workspace.shelve(shelf, Manifest(FORMAT, *fields))


class Tasks:
    def __init__(self, graph: Graph, run: Run, resume: bool, driver: drivers.Driver) -> None:
        self.published: dict[Node[Any], Published] = {}  # the value of each finished node
        self._run, self._workspace, self._resume, self.driver = run, run.workspace, resume, driver
        self._keys = Keys(graph, run.workspace.root)
        self._constants = Constants(graph.shared, run.folder / "constants")
        self._earlier = {manifest.slot: manifest.parts for _, manifest in run.workspace.manifests()} if resume else {}

    def prepare(self, step: Step) -> Task:
        """Call it in the user's thread, since it reads the user's objects."""
        spec = step.call.spec
        key = self._keys.of(step, [self.published[source.node].path.parent.name for source in step.inputs])
        shelves, note = _Shelves(self._run, step.slot, key), ""
        if self._resume:
            stored = self._find(step, key)
            if isinstance(stored, Manifest):
                log.info("vacate: stage %r is reused from %s", step.name, self._workspace.folder(stored.attempt))
                return Task(
                    stored.attempt, "reusing its stored result", functools.partial(_reuse, spec, stored, shelves)
                )
            note = f"not reused: {stored}"
            level = logging.WARNING if step.slot in self._earlier else logging.INFO
            log.log(level, "vacate: stage %r is %s", step.name, note, extra=ALSO_AN_EVENT)
        attempt = self._run.new_attempt(step.name, key.refers)
        try:
            request = self._write_request(step, self._workspace.folder(attempt))
        except BaseException:
            shutil.rmtree(self._workspace.folder(attempt), ignore_errors=True)
            raise
        return Task(attempt, note, functools.partial(_compute, spec, request, shelves))

    def _find(self, step: Step, key: Key) -> Manifest | str:
        """The stored result, or the reason why there is none."""
        reason = key.why_not(self._earlier.get(step.slot, key.parts))
        for shelf in SHELVES:
            if manifest := self._workspace.read(self._workspace.manifest_path(shelf, key.id), Manifest):
                self._run.claim([manifest.attempt, *key.refers])
                if not self._workspace.is_whole(manifest):
                    reason = "its stored outputs are missing, changed or moved"
                elif not _can_be_judged(manifest, step.call.spec.options, self.driver):
                    reason = "its release was never verified, and cannot be now"
                else:
                    return manifest
        return reason

    def _write_request(self, step: Step, folder: Path) -> Request:
        spec, args, kwargs = step.call
        inputs = {source.node: ("result", str(self.published[source.node].path)) for source in step.inputs}
        found: list[frozenset[str] | None] = []

        def outside(value: object) -> tuple[str, str] | None:
            if type(value) is Node:
                return inputs.get(value)
            if stored := self._constants.find(value):
                found.append(stored.libraries)
                return "constant", str(stored.path)
            return None

        how = {"outside": outside} if inputs or self._constants.any() else {}  # it is called for every object
        found.append(direct.write_request(step.name, (spec.function, args, kwargs), folder, borrow=False, **how))
        libraries = None if None in found else frozenset[str]().union(*filter(None, found))
        return Request(folder, folder / "files", temporary=False, libraries=libraries)


def _compute(spec: StageSpec, request: Request, shelves: _Shelves, caller: Caller) -> Outcome:
    outcome = lifecycle.run(spec, request, shelves, caller)
    if outcome.report.status in (Status.FAILED, Status.SKIPPED):  # only the files that it wrote can be of use
        with contextlib.suppress(OSError):
            for name in (REQUEST_FILE, VALUE_FILE, REFERS_FILE):
                values.remove(request.folder / name)
            os.rmdir(request.folder)
    return outcome


def _reuse(spec: StageSpec, manifest: Manifest, shelves: _Shelves, caller: Caller) -> Outcome:
    earlier = report_from_dict(manifest.report)
    report = dataclasses.replace(earlier, status=Status.REUSED, error=None, seconds=Seconds())
    assert earlier.verdict
    judgement = Judgement(earlier.verdict, earlier.evidence.removesuffix("."), earlier.gpu_held_bytes)
    if manifest.baselines:
        began, siblings = time.monotonic(), Siblings(None, reservation.enclosing(spec.options))
        baseline, notice = Baseline.restore(caller.driver, manifest.baselines, siblings), Notice(spec.who, caller.emit)
        judgement = with_holders(await_release(baseline, spec.options.release_timeout, caller.cancel, notice))
        report = dataclasses.replace(
            report,
            verdict=judgement.verdict,
            evidence=judgement.sentence,
            gpu_held_bytes=judgement.held,
            seconds=Seconds(release=time.monotonic() - began),
        )
        if judgement.clear:
            caller.emit(EventKind.VERIFIED, report.evidence)
    sealed = Sealed(shelves.run.workspace.folder(manifest.attempt))
    return Gate(spec.options.on_unreleased, shelves).decide(sealed, report, judgement, manifest.baselines, None)


def _can_be_judged(manifest: Manifest, options: Options, driver: drivers.Driver) -> bool:
    if not manifest.baselines:
        return manifest.report["verdict"] in (Verdict.RELEASED, Verdict.NO_GPU) or options.on_unreleased == "warn"
    inventory = driver.inventory()
    broken = inventory.problem or any(device.problem for device in inventory.devices)
    here = {device.uuid for device in inventory.devices}
    return all(one.uuid in here or (broken and one.boot == processes.boot_id()) for one in manifest.baselines)
