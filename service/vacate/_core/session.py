"""One lease, one process tree and one monitor, from admission to the verdict. It neither publishes nor retries."""

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vacate_monitors.baseline import DeviceBaseline
from vacate_monitors.units import format_size
from vacate_monitors.verdict import Judgement, Verdict, combine
from vacate_monitors.watch import UnreadableError
from vacate_stages.messages import Fallback, Job
from vacate_stages.process import descriptors, launcher
from vacate_stages.process.tree import ProcessTree, Setup

from .._errors import StageCrashedError, WorkspaceError
from .._events import EventKind, Notice
from .._leases import devices
from .._report import Report, Seconds, Status
from . import cautions, diagnosis, preloads
from .cancel import Level
from .gate import Sealed
from .monitor import Monitor
from .placement import Placement
from .release import Baseline, await_release, with_holders
from .spec import Caller, StageSpec

_CANCEL_POLL_SECONDS = 0.1
_HEARTBEAT_SECONDS = 10.0
_UNKNOWN_LEASES_SECONDS = 10.0


@dataclass(frozen=True)
class Request:
    """A function with its arguments, written in `folder`."""

    folder: Path
    output_dir: Path
    temporary: bool  # the value is read at once, and the folder then removed
    libraries: frozenset[str] | None  # those found in it; None forbids preloading


@dataclass(frozen=True)
class Ending:
    """All that is known of a session once its tree is dead."""

    report: Report  # as it stands if the outputs are published
    judgement: Judgement
    baselines: list[DeviceBaseline]
    error: BaseException | None
    fallback: Fallback | None  # what to change for another try, if it ran out of memory
    warnings: list[str]
    timeline: dict[str, Any]
    worker_was_dead: bool  # the idle worker had died before it was used, so the stage is not to blame


class _Phases:
    def __init__(self) -> None:
        self.began, self._clock = time.time(), time.monotonic()
        self.seconds: dict[str, float] = {}

    def end(self, phase: str, at: float | None = None) -> None:
        now = max(self._clock, at or time.monotonic())
        self.seconds[phase], self._clock = now - self._clock, now


class Session:
    """Make one with `open`, which alone raises. Then call `close`, whatever happens."""

    def __init__(
        self, spec: StageSpec, caller: Caller, place: Placement, tree: ProcessTree, baseline: Baseline, phases: _Phases
    ) -> None:
        self._spec, self._caller, self._place, self._tree = spec, caller, place, tree
        self._baseline, self._phases = baseline, phases
        self._escapes = place.watch_for_escapes(caller, tree.pids.supervisor)
        self._monitor = Monitor(tree, spec.options, place.lease, baseline, place.siblings, self._escapes, caller.cancel)
        self._warnings = cautions.callers_own_memory(place, baseline)
        self._error: BaseException | None = None
        self._output_dir: Path | None = None

    @classmethod
    def open(cls, spec: StageSpec, first: Request, caller: Caller) -> "Session":
        """Wait for devices, and start a worker that suits the `first` request. If this raises, nothing has run."""
        phases, env = _Phases(), spec.options.environment()
        descriptors.require_spare(len(spec.descriptors))
        place = Placement.wait_for(spec, env, caller)
        phases.end("queued")
        try:
            modules = preloads.modules_for(spec, first.libraries)
            tree = ProcessTree(launcher.borrow(modules, env, not spec.uses_terminal, caller.cancel.check))
            with contextlib.ExitStack() as undo:
                undo.callback(tree.close)
                place, baseline = _take_baseline(spec, place, caller)
                session = cls(spec, caller, place, tree, baseline, phases)
                session._start(first, env)
                undo.pop_all()
            return session
        except BaseException as error:
            place.release()
            if isinstance(error, launcher.LaunchError):
                raise StageCrashedError(f"{spec.who} could not start: {error}") from error
            raise

    def _start(self, first: Request, env: Mapping[str, str]) -> None:
        spec, lease = self._spec, self._place.lease
        if lease:
            lease.update(self._baseline.watches)
        setup = Setup(
            folder=first.folder,
            temporary=first.temporary,
            env=self._place.environment(env, capped=spec.caps_frameworks),
            preload=spec.options.preload or (),
            keep_open=lease.descriptors() if lease else (),
            descriptors=spec.descriptors,
            before_relaying=self._monitor.start,
            on_progress=functools.partial(self._caller.emit, EventKind.PROGRESS),
            on_spawning=self._escapes.prepare,
        )
        self._tree.start(setup)

    def submit(self, request: Request) -> Sealed:
        """Run the session's one job, to the end of the worker. `close` then says whether it failed."""
        tree, cancel = self._tree, self._caller.cancel
        self._output_dir = request.output_dir
        try:
            if self._spec.options.timeout:
                tree.set_deadline(self._spec.options.timeout)
            tree.send(Job(str(request.folder), str(request.output_dir), request.temporary, last=True))
            self._phases.end("start")
            self._caller.emit(EventKind.STARTED, self._place.describe())
            self._caller.on_start(tree)
            began = heartbeat = time.monotonic()
            while not (tree.ended or tree.leaving or cancel.level >= Level.STOP):
                tree.listen(self._monitor.start_if_due(_CANCEL_POLL_SECONDS))
                if (now := time.monotonic()) - heartbeat >= _HEARTBEAT_SECONDS:
                    heartbeat = now
                    self._caller.emit(EventKind.PROGRESS, f"running for {now - began:.0f} s; {self._usage()}")
        except BaseException as error:  # whatever it is, teardown and verification come first
            self._error = error
        return Sealed(request.folder, request.temporary)

    def _usage(self) -> str:
        gpu = f"GPU {format_size(peak)}, " if (peak := self._monitor.gpu_peak()) else ""
        return f"peak so far: {gpu}host {format_size(self._monitor.sampler.host.peak)}"

    def close(self) -> Ending:
        """End the tree, wait for its memory, and give up the lease."""
        decided = False
        try:
            self._tear_down()
            error, fallback = self._diagnose()
            self._caller.emit(EventKind.EXITED, "")
            judgement = self._verify()
            # Giving up early is no verdict: the lease file stays, and the next admission looks again.
            decided = judgement.clear or (self._caller.cancel.level < Level.HURRY and self._tree.ended is not None)
            if decided:
                self._baseline.remember_leftovers()
        finally:
            self._place.release(verified=decided)
        capacities = {device.memory_id: device.capacity for device in self._place.devices}
        timeline = self._monitor.timeline(self._phases.began, capacities)
        warnings = self._warnings + cautions.escapes(self._spec, self._monitor.sampler.escaped_to)
        report, baselines = self._report(judgement), self._baseline.stored()
        unused = isinstance(error, StageCrashedError) and not self._tree.accepted
        return Ending(report, judgement, baselines, error, fallback, warnings, timeline, unused)

    def _tear_down(self) -> None:
        tree = self._tree
        with self._noting_errors():
            if tree.leaving and not tree.ended:
                self._monitor.look_last(tree.leaving)
                self._warnings += cautions.writers(self._spec, self._monitor.children_at_the_end(), self._output_dir)
                tree.let_leave()
                tree.wait_until_dead(politely=True)
        for step in (tree.wait_until_dead, self._monitor.stop, tree.close):
            with self._noting_errors():
                step()
        self._phases.end("run", tree.ended.teardown_began if tree.ended else None)
        self._phases.end("teardown")
        if tree.leaving:
            preloads.learn(self._spec, tree.leaving.libraries)
            for watch in self._baseline.watches:
                watch.facts.loaded_cuda = watch.facts.loaded_cuda or tree.leaving.loaded_cuda

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._error = self._error or error

    def _diagnose(self) -> tuple[BaseException | None, Fallback | None]:
        spec, tree, monitor, cancel = self._spec, self._tree, self._monitor, self._caller.cancel
        if error := self._error or monitor.failure:
            return diagnosis.of_system(spec, "was ended", error) if isinstance(error, OSError) else error, None
        assert tree.ended
        # A worker that caught our SIGTERM and then returned may have only a part of its result.
        leaving = tree.leaving if tree.leaving and tree.leaving.at <= tree.ended.teardown_began else None
        failure = ((leaving.last_job.failure if leaving.last_job else None) or leaving.failure) if leaving else None
        fallback = tree.fallback or diagnosis.fallback_for(failure)
        if monitor.breach and not (failure and failure.kind == "out_of_memory"):
            return diagnosis.of_breach(spec, monitor.breach), fallback
        if cancel.level >= Level.STOP and not leaving:
            return cancel.interruption or InterruptedError(f"{spec.who} was stopped"), None
        if tree.ended.supervisor_died or not (leaving and leaving.last_job):
            return diagnosis.of_death(spec, tree.ended), None
        budget = min(self._place.budgets.values(), default=None)
        return diagnosis.of_failure(spec, failure, budget, monitor.gpu_peak()) if failure else None, fallback

    def _verify(self) -> Judgement:
        spec, caller, lease, choice = self._spec, self._caller, self._place.lease, self._place.choice
        doubts = [f"the GPU could not be watched: {one}" for one in (choice.problem, self._escapes.problem) if one]
        if self._tree.ended is None:
            doubts.append("its processes were not seen to end")
        judgements = [Judgement(Verdict.UNVERIFIED, doubt) for doubt in doubts]
        if watches := self._baseline.watches:
            notice, timeout = Notice(spec.who, caller.emit), spec.options.release_timeout
            on_wait = functools.partial(lease.update, watches, verifying=True) if lease else lambda: None
            judgements.append(with_holders(await_release(self._baseline, timeout, caller.cancel, notice, on_wait)))
        self._phases.end("release")
        return combine(judgements or [Judgement(Verdict.NO_GPU, f"no GPU was used or checked, since {choice.absence}")])

    def _report(self, judgement: Judgement) -> Report:
        monitor, ended, output_dir = self._monitor, self._tree.ended, self._output_dir
        return Report(
            stage=self._spec.name,
            status=Status.SUCCEEDED,
            verdict=judgement.verdict,
            evidence=judgement.sentence,
            devices=(*(one.uuid for one in self._place.devices), *(one.uuid for one in monitor.sampler.escaped_to)),
            gpu_peak_bytes=monitor.gpu_peak(),
            gpu_held_bytes=judgement.held,
            host_peak_bytes=monitor.sampler.host.peak,
            killed_processes=monitor.strays(ended.strays if ended else ()),
            seconds=Seconds(**self._phases.seconds),
            output_dir=output_dir if output_dir and os.path.isdir(output_dir) else None,
        )


def _take_baseline(spec: StageSpec, place: Placement, caller: Caller) -> tuple[Placement, Baseline]:
    """A device that cannot be read is refused, or else noted in the placement as unwatched."""
    patience = time.monotonic() + _UNKNOWN_LEASES_SECONDS
    alone = place.lease is None or place.lease.alone
    while time.monotonic() < patience:
        caller.cancel.check()
        try:
            if baseline := Baseline.take(caller.driver, place.devices, place.siblings, alone=alone):
                return place, baseline
        except UnreadableError as error:
            if spec.options.on_unreleased == "raise":
                raise devices.unreadable(spec.who, str(error)) from None
            return dataclasses.replace(place, choice=devices.Choice(problem=str(error))), Baseline(place.siblings)
        time.sleep(_CANCEL_POLL_SECONDS)
    raise WorkspaceError(
        f"{spec.who} did not start, because the other leases on its GPU cannot be read. Run `vacate status`."
    )
