"""One lease, one process tree and one monitor, from admission to the verdict. It neither publishes nor retries."""

import collections
import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from vacate_monitors.baseline import DeviceBaseline
from vacate_monitors.family import Family
from vacate_monitors.host import HostWatch
from vacate_monitors.sampler import Sampler
from vacate_monitors.units import format_size
from vacate_monitors.verdict import Judgement, Verdict, combine
from vacate_monitors.watch import DeviceWatch, UnreadableError
from vacate_stages.limits import oom_detection
from vacate_stages.locating import stacks
from vacate_stages.messages import Done, Failure, Fallback, Finish, Grew, Job, KeepWarm, KilledProcess, Sealed
from vacate_stages.process import descriptors, launcher
from vacate_stages.process.tree import ProcessTree, Setup

from ..._errors import MemoryLimitError, StageCancelledError, StageCrashedError
from ..._events import EventKind, Notice
from ..._leases import devices
from ..._leases.books import BookFiles
from ..._lines import Lines
from ..._report import Report, Seconds, Status
from ..._store import publishing
from ..._store.files import encodable
from .. import scheduler_signals
from ..admission.placement import Placement
from ..cancel import Level
from ..context import RunContext
from ..randomness import Loan
from ..request import Request
from ..spec import Outgrown, StageSpec
from ..verification import Verification, await_release, tell_others, with_holders
from ..worker_exit import WorkerExit
from . import diagnosis, preloads, user_warnings
from .leaks import Leaks
from .monitor import Monitor
from .profile import Profile
from .sigterm import Sigterm
from .watchdog import Watchdog, host_budget
from .worker_counts import WorkerCounts

_CANCEL_POLL_SECONDS = 0.1
_HEARTBEAT_SECONDS = 10.0
_MOST_NEWS_AT_ONCE = 1000
_STILL_WARM = Judgement(Verdict.WARM, "the worker is still alive and keeps its memory, which is verified when it ends")


class _Sent(NamedTuple):
    job: Job | None  # None for the word to finish
    at: float
    item: int | None
    delivered: bool = True


class _Phases:
    def __init__(self) -> None:
        self.began, self._clock = time.time(), time.monotonic()
        self.seconds: dict[str, float] = {}

    def end(self, phase: str, at: float | None = None) -> None:
        now = max(self._clock, at or time.monotonic())
        self.seconds[phase], self._clock = self.seconds.get(phase, 0.0) + now - self._clock, now


class WorkerRun:
    """Make one with `open`, which alone raises. Then call `close`, whatever happens. It is for one thread at a time."""

    def __init__(
        self,
        *,
        spec: StageSpec,
        context: RunContext,
        place: Placement,
        tree: ProcessTree,
        watches: list[DeviceWatch],
        phases: _Phases,
        output_dir: Path,
    ) -> None:
        self._spec, self._context, self._place, self._tree = spec, context, place, tree
        self._phases, self._output_dir = phases, output_dir
        self._family = Family(tree.pids.supervisor, tree.pids.worker, tree.has_ended)
        host = HostWatch(tree.pids.worker, host_budget(spec.options))
        self._sampler = Sampler(self._family, watches, place.watch_other_gpus(spec, context), host)
        counts = WorkerCounts(tree, place, self._sampler)
        self._watchdog = Watchdog(tree, place, self._sampler, counts, context.cancel)
        self._monitor = Monitor(tree, self._sampler, counts, self._watchdog)
        self._profile = Profile() if spec.options.profile else None
        self._leaks = Leaks(self._sampler, place.budgets)
        self._sigterm = Sigterm(spec, tree, lambda: bool(self._unanswered))
        self._was_late = False  # it has given a value after SIGTERM, which must not pass for a whole one
        self._stack: str | None = None
        self._left_running: list[KilledProcess] = []  # when the worker had run its last job
        self._warnings = user_warnings.callers_own_memory(place, watches)
        self._error: BaseException | None = None
        self._unanswered: collections.deque[_Sent] = collections.deque()
        self._calls = 0
        self._last_done: Done | None = None
        self._heartbeat = 0.0
        self.last_job_seconds = 0.0
        self.lease_id = place.lease.record.id if place.lease else ""

    @classmethod
    def open(cls, spec: StageSpec, first: Request, context: RunContext) -> "WorkerRun":
        """Wait for devices, and start a worker that suits the `first` request. If this raises, nothing has run."""
        phases, env = _Phases(), spec.options.environment()
        descriptors.require_spare(len(spec.descriptors))
        if spec.options.publish_to:
            publishing.check(spec.options.publish_to)
        template = preloads.modules_for(spec, first.libraries), env, not spec.uses_terminal, context.cancel.check

        def import_libraries() -> None:
            launcher.wait_for_imports(*template)
            phases.end("start")

        try:
            with contextlib.ExitStack() as undo:
                place = Placement.wait_for(spec, first, env, context, import_libraries)
                undo.callback(place.release)
                phases.end("queued")
                tree = ProcessTree(launcher.borrow(*template))
                undo.callback(tree.close)
                place, watches = _take_baselines(spec, place, context)
                undo.callback(Verification(watches, None).close)
                run = cls(
                    spec=spec,
                    context=context,
                    place=place,
                    tree=tree,
                    watches=watches,
                    phases=phases,
                    output_dir=first.output_dir,
                )
                run._start(first, env)
                undo.pop_all()
            return run
        except launcher.LaunchError as error:
            raise StageCrashedError(f"{spec.who} could not start: {error}") from error

    def _start(self, first: Request, env: Mapping[str, str]) -> None:
        spec, lease = self._spec, self._place.lease
        eviction = lease.eviction if lease else None
        idle = spec.options.keep_warm if spec.service.gives_way == "when_idle" else None
        if lease:
            lease.note_worker(self._family.alive)
            lease.update(self._sampler.gpus)
        profiling = self._profile.variables(one.memory_id for one in self._place.devices) if self._profile else {}
        setup = Setup(
            folder=first.folder,
            temporary=first.temporary,
            env=self._place.environment(spec, env) | profiling,
            preload=spec.options.preload or (),
            keep_open=[*(lease.descriptors() if lease else ()), *first.keep_open],
            descriptors=spec.descriptors,
            before_relaying=self._monitor.start,
            on_progress=functools.partial(self._context.emit, EventKind.PROGRESS),
            on_importing=functools.partial(preloads.prepare_for_next, spec, first.libraries),
            on_growth=self._on_growth,
            keep_warm=KeepWarm(idle, str(eviction.asked) if eviction else None) if idle else None,
            ended=str(eviction.ended) if eviction else None,
            listener=(listener := self._context.listener()),
            marks_items=listener is not None and spec.service.has_items,
        )
        self._tree.start(setup)
        scheduler_signals.listeners.add(self._sigterm)

    def _on_growth(self, grew: Grew) -> Literal["go on", "leave", "stay paused"]:
        if not self._monitor.look_now():
            return "stay paused"
        is_replaceable = grew.items >= 0 and not self._spec.service.keeps_state
        return "leave" if is_replaceable and self._leaks.must_leave(grew) else "go on"

    def submit(self, job: Job, loan: Loan | None = None) -> Sealed | BaseException | None:
        self.send(job)
        answer = self.collect()
        if loan and (
            done := self._last_done if answer is not None else self._tree.leaving and self._tree.leaving.last_job
        ):
            loan.note(done.generators)
        return answer

    def send(self, job: Job | None, item: int | None = None) -> None:
        """Several jobs may wait for their answers at once, unless the stage has a timeout."""
        self._unanswered.append(_Sent(job, time.monotonic(), item))
        try:
            if self._spec.options.timeout and (job or not self._spec.bounds_its_own_end):
                self._tree.set_deadline(self._spec.options.timeout)
            if not self._tree.send(job or Finish()):
                self._unanswered[-1] = self._unanswered[-1]._replace(delivered=False)
            if not self._heartbeat:
                self._heartbeat = time.monotonic()
                self._phases.end("start")
                self._context.emit(EventKind.STARTED, self._place.describe())
                self._context.on_start(self._tree)
        except BaseException as error:  # whatever it is, teardown and verification come first
            self._error = self._error or error

    def collect(self) -> Sealed | BaseException | None:
        """The oldest job's value or exception. None if the worker is at its end, and then `close` says why."""
        tree = self._tree
        try:
            while not (tree.done or self.is_over()):
                tree.listen(self._monitor.start_if_due(_CANCEL_POLL_SECONDS))
                if (
                    self._spec.service.has_one_job
                    and not tree.prompts.waiting
                    and (now := time.monotonic()) - self._heartbeat >= _HEARTBEAT_SECONDS
                ):
                    self._heartbeat, running = now, now - self._unanswered[0].at
                    self._context.emit(EventKind.PROGRESS, f"running for {running:.0f} s; {self._usage()}")
            if tree.done and self._is_whole(tree.done[0]):
                is_late = self._is_late(tree.done[0])
                answer = self._answer(tree.done.popleft())
                return None if is_late else answer
        except BaseException as error:
            self._error = self._error or error
        return None

    def is_over(self) -> bool:
        return bool(self._tree.ended or self._tree.leaving or self._error) or self._context.cancel.level >= Level.STOP

    def _is_whole(self, done: Done) -> bool:
        """Whether the job ended before we stopped it. One that caught our SIGTERM may have returned only a part."""
        timeout, stopped_at = self._spec.options.timeout, self._watchdog.stopped_at
        if timeout and done.ended >= max(self._unanswered[0].at, self._tree.resumed_at) + timeout:
            while not self._tree.ended:
                self._tree.listen(None)
            return False
        return stopped_at is None or done.ended < stopped_at

    def _is_late(self, done: Done) -> bool:
        """A direct call gets such a value, as a plain call would. A graph or a map must not keep it as finished."""
        job = self._unanswered[0].job if self._unanswered else None
        self._was_late |= bool(job and (job.watching or job.item is not None) and self._sigterm.came_before(done))
        return self._was_late

    def _answer(self, done: Done) -> Sealed | BaseException:
        sent, self.last_job_seconds, self._last_done = self._unanswered[0], done.ended - done.began, done
        if self._spec.options.timeout:
            self._tree.set_deadline(None)
        self._monitor.start()
        answer = self._of_failure(sent, done.answer) if isinstance(done.answer, Failure) else done.answer
        self._calls += _calls_behind(answer)
        self._unanswered.popleft()
        return answer

    def stays(self) -> bool:
        """Between jobs: pass on what the worker prints, and say whether it can take another."""
        with self._noting_errors():
            for _ in range(_MOST_NEWS_AT_ONCE):
                if self.is_over() or not self._tree.listen(0):
                    break
        return not self.is_over()

    @property
    def must_give_way(self) -> bool:
        return bool(self._place.lease and self._place.lease.must_give_way)

    def wait_for_end(self, timeout: float) -> None:
        """Wait up to that long for the tree to end. Any thread may call this."""
        self._tree.wait_for_end(timeout)

    def baselines(self) -> list[DeviceBaseline]:
        return [watch.baseline() for watch in self._sampler.gpus]

    def report_so_far(self, output_dir: str, began: float) -> Report:
        """For a call that was answered early. It `began` before this worker, if it had to wait for that."""
        phases = self._phases.seconds if self._calls == 1 else {"queued": 0.0, "start": 0.0}
        seconds = Seconds(**phases, run=max(0.0, time.monotonic() - began - sum(phases.values())))
        if self._profile:
            self._profile.read_on()
        return self._report(_STILL_WARM, seconds, output_dir)

    def _usage(self) -> str:
        gpu = f"GPU {format_size(peak)}, " if (peak := self._watchdog.gpu_peak()) else ""
        return f"peak so far: {gpu}host {format_size(self._sampler.host.peak)}"

    def close(self) -> WorkerExit:
        """End the tree, wait for its memory, and give up the lease."""
        decided = False
        try:
            if not self._unanswered and self.stays():
                self.send(None)
                self.collect()
            self._tear_down()
            error, fallback = self._diagnose()
            if isinstance(error, MemoryLimitError):
                diagnosis.add_what_was_left(error, self._leaks)
            outgrown = self._record_peak(error)  # before the lease ends, so that the stages that wait get the budget
            self._context.emit(EventKind.EXITED, "")
            judgement = self._verify()
            # Giving up early is no verdict: the lease file stays, and the next admission looks again.
            decided = judgement.clear or (self._context.cancel.level < Level.HURRY and self._tree.ended is not None)
            if decided:
                Verification(self._sampler.gpus, None).close()
        finally:
            scheduler_signals.listeners.discard(self._sigterm)
            self._place.release(verified=decided)
        timeline = self._watchdog.timeline(self._phases.began)
        timeline |= {"lines": self._profile.for_timeline()} if self._profile else {}
        warnings = self._warnings + user_warnings.escapes(self._spec, self._sampler.others.used)
        warnings += user_warnings.unenforced_budget(self._spec, self._watchdog.budgets.unenforced(self._sampler.gpus))
        last_job = self._tree.leaving and self._tree.leaving.last_job
        sealed = last_job.answer if last_job and isinstance(last_job.answer, Sealed) and error is None else None
        self._calls += _calls_behind(sealed) if sealed else 0
        report = self._report(judgement, Seconds(**self._phases.seconds), self._output_dir)
        return WorkerExit(
            report,
            judgement,
            self.baselines(),
            error=error,
            sealed=sealed,
            fallback=fallback,
            warnings=warnings,
            timeline=timeline,
            while_idle=self._was_idle(),
            outgrown=outgrown,
            is_left_to_next=not decided and self._place.lease is not None,
            notice=self._leaks.notice and f"{self._spec.who} {self._leaks.notice}",
            drawn=self._tree.leaving.drawn if self._tree.leaving else frozenset(),
        )

    def _record_peak(self, error: BaseException | None) -> Outgrown | None:
        """Store the peak for gpu_memory="auto". Gives the learned budget if the worker failed by passing that."""
        spec, place, watchdog = self._spec, self._place, self._watchdog
        short = isinstance(error, MemoryLimitError) and not (watchdog.breach and watchdog.breach.device is None)
        if short and not (spec.options.gpu_memory or place.has_learned_budget):
            oom_detection.note()  # it had all that was left of the budget around it, if there is one
        if place.learner is None:
            return None
        return place.learner.record_peak(
            place.devices,
            place.budgets if place.has_learned_budget else {},
            self._peak_to_learn(),
            how="short" if short else "failed" if error else "worked",
            did_work=self._calls > 0 or any(one.job for one in self._unanswered),
            has_doubtful_children=self._family.had_children and not watchdog.stopped_at,
        )

    def _peak_to_learn(self) -> int | None:
        """A leak at most doubles it. That leaves room for some items before each new worker."""
        peak, leaked = self._watchdog.gpu_peak(), self._leaks.left("GPU memory")
        return min(peak, 2 * (peak - leaked)) if peak and leaked < peak and self._leaks.growth("GPU memory") else peak

    @property
    def has_measured(self) -> bool:
        """Whether it has its devices to itself only to be measured, and has a peak to show."""
        measuring = self._place.learner and not (self._place.has_learned_budget or self._spec.outgrown)
        return bool(measuring and self._watchdog.gpu_peak())

    def _was_idle(self) -> bool:
        tree = self._tree
        if self._error or self._watchdog.stopped_at or self._context.cancel.level >= Level.STOP or not tree.ended:
            return False
        if tree.leaving:
            return not (tree.leaving.waits or tree.leaving.failure)
        oldest = self._unanswered[0] if self._unanswered else None
        if oldest is None or not oldest.delivered or tree.ended.teardown_began < oldest.at:
            return True
        return not (tree.accepted or tree.ended.timed_out)

    def _tear_down(self) -> None:
        tree = self._tree
        with self._noting_errors():
            if tree.leaving and not tree.ended:
                if tree.leaving.waits:
                    self._monitor.look_last(tree.leaving, may_count=self._watchdog.stopped_at is None)
                    self._watchdog.review(paused=True)
                    children = (one for one in self._family.alive if one.pid != self._family.worker)
                    self._left_running = [KilledProcess(one.pid, one.name) for one in children]
                    tree.let_go_on()
                    self._monitor.see_it_leave()
                tree.wait_until_dead(politely=True)
        review = self._watchdog.review_gpu_budgets
        for step in (tree.wait_until_dead, self._monitor.stop, review, self._note_where, tree.close):
            with self._noting_errors():
                step()
        self._phases.end("run", tree.ended.teardown_began if tree.ended else None)
        self._phases.end("teardown")
        if tree.leaving:
            preloads.learn(self._spec, tree.leaving.libraries)

    def _note_where(self) -> None:
        if self._profile:
            self._profile.close()
        tree = self._tree
        if tree.ended and tree.ended.dumps and (text := stacks.describe(tree.ended.dumps, tree.pids.worker)):
            self._stack = text
            tree.note(diagnosis.where_it_was(self._spec.who, text))

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._error = self._error or error

    def _diagnose(self) -> tuple[BaseException | None, Fallback | None]:
        tree, watchdog, cancel = self._tree, self._watchdog, self._context.cancel
        sent = self._unanswered[0] if self._unanswered else _Sent(None, 0.0, None)
        spec = self._spec if sent.item is None else dataclasses.replace(self._spec, item=sent.item)
        if error := self._error or watchdog.failure:
            return diagnosis.of_system(spec, "was ended", error) if isinstance(error, OSError) else error, None
        assert tree.ended
        # A worker that caught our SIGTERM and then returned may have only a part of its result.
        leaving = tree.leaving if tree.leaving and tree.leaving.at <= tree.ended.teardown_began else None
        failure = ((leaving.last_job.failure if leaving.last_job else None) or leaving.failure) if leaving else None
        fallback = tree.fallback or diagnosis.fallback_for(failure)
        if watchdog.breach and not (failure and failure.kind == "out_of_memory"):
            return diagnosis.of_breach(spec, watchdog.breach), fallback
        if watchdog.was_cancelled and not leaving:
            return StageCancelledError(f"{self._spec.who} was cancelled with `vacate cancel`."), None
        if cancel.level >= Level.STOP and not leaving:
            return cancel.interruption or InterruptedError(f"{spec.who} was stopped"), None
        is_late = self._is_late(leaving.last_job) if leaving and leaving.last_job else self._was_late
        has_quit = not leaving or (failure and (failure.kind == "exited" or failure.exit_code is not None))
        if cancel.level is Level.DRAIN and not tree.ended.timed_out and (is_late or has_quit):
            return cancel.interruption or scheduler_signals.terminated(), None
        if is_late and not (failure or tree.ended.timed_out):
            return StageCancelledError(f"{spec.who} returned after SIGTERM, so its value may be only a part."), None
        if tree.ended.supervisor_died or not leaving:
            return diagnosis.of_death(spec, tree.ended), None
        return self._of_failure(sent, failure) if failure else None, fallback

    def _of_failure(self, sent: _Sent, failure: Failure) -> BaseException:
        spec, budget = dataclasses.replace(self._spec, item=sent.item), min(self._place.budgets.values(), default=None)
        if failure.exit_code is not None:
            return diagnosis.of_program(spec, failure, self._tree.last_lines())
        return diagnosis.of_failure(spec, failure, budget, self._watchdog.gpu_peak())

    def _verify(self) -> Judgement:
        spec, context, lease, choice = self._spec, self._context, self._place.lease, self._place.choice
        doubts = [
            f"the GPU could not be watched: {one}" for one in (choice.problem, self._sampler.others.problem) if one
        ]
        if self._tree.ended is None:
            doubts.append("its processes were not seen to end")
        judgements = [Judgement(Verdict.UNVERIFIED, doubt) for doubt in doubts]
        if watches := self._sampler.gpus:
            verification = Verification(watches, self._place.siblings, lease.eviction if lease else None)
            notice, timeout = Notice(spec.who, context.emit), spec.options.release_timeout
            on_wait = functools.partial(tell_others, lease, watches)
            judgements.append(with_holders(await_release(verification, timeout, context.cancel, notice, on_wait)))
        self._phases.end("release")
        return combine(judgements or [Judgement(Verdict.NO_GPU, f"no GPU was used or checked, since {choice.absence}")])

    def _report(self, judgement: Judgement, seconds: Seconds, output_dir: Path | str) -> Report:
        watchdog, ended = self._watchdog, self._tree.ended
        # Some of what the stage left running, such as a pool, dies with the worker and needs no signal.
        strays = {one.pid: one for one in (*self._left_running, *(ended.strays if ended else ()))}
        return Report(
            stage=self._spec.name,
            label=self._spec.label,
            status=Status.SUCCEEDED,
            verdict=judgement.verdict,
            evidence=judgement.sentence,
            devices=(*(one.uuid for one in self._place.devices), *(one.uuid for one in self._sampler.others.used)),
            gpu_peak_bytes=watchdog.gpu_peak(),
            gpu_held_bytes=judgement.held,
            host_peak_bytes=self._sampler.host.peak,
            killed_processes=tuple(strays.values()),
            seconds=seconds,
            output_dir=Path(output_dir) if os.access(output_dir, os.F_OK) else None,
            kind=self._spec.service.kind,
            calls=None if self._spec.service.has_one_job else self._calls,
            gpu_budget_bytes=min(self._place.budgets.values(), default=None),
            gpu_budget_auto=self._spec.options.learns_budget,
            lines=self._profile.lines if self._profile else Lines(),
            stack=self._stack,
            gpu_growth_bytes=self._leaks.growth("GPU memory"),
            host_growth_bytes=self._leaks.growth("RAM"),
            gpu_budgets_outgrown=(*(one.budget for one in self._spec.outgrown), *watchdog.outgrown),
        )


def _calls_behind(answer: Sealed | BaseException) -> int:
    """Loading is no call, and each row of a batch is one."""
    return len(answer.locations) or bool(answer.path) if isinstance(answer, Sealed) else 1


def _take_baselines(spec: StageSpec, place: Placement, context: RunContext) -> tuple[Placement, list[DeviceWatch]]:
    """A device that cannot be read is refused, or else noted in the placement as unwatched."""
    context.cancel.check()
    try:
        return place, [
            DeviceWatch.begin(
                context.driver, one, encodable(spec.who), BookFiles(one.memory_id, place.siblings), context.recorder
            )
            for one in place.devices
        ]
    except UnreadableError as error:
        if spec.options.on_unreleased == "raise":
            raise devices.unreadable(spec.who, str(error)) from None
        return dataclasses.replace(place, choice=devices.Choice(problem=str(error))), []
