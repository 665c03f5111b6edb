"""Take one call to its end: a session for each try, and then the gate."""

import contextlib
import dataclasses
import shutil
from collections.abc import Callable, Iterator

from vacate_monitors.units import format_size
from vacate_stages.messages import VALUE_FILE
from vacate_stages.transport import values

from ..._errors import MemoryLimitError, StageCrashedError, VacateError
from ..._events import ALSO_AN_EVENT, EventKind, log
from ..._leases import history
from ..._report import Report, Status
from ..cancel import NotStarted
from ..gate import Destination, Gate, Outcome, summary
from ..request import Request
from ..spec import RunContext, StageSpec
from . import diagnosis
from .worker_exit import WorkerExit, worst_of
from .worker_run import WorkerRun

MOST_DEAD_WORKERS = 6

_observers: list[Callable[[Report], None]] = []


@contextlib.contextmanager
def observing(observer: Callable[[Report], None]) -> Iterator[None]:
    """Be told of every stage that ends in this process meanwhile, on whichever thread."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def announce(report: Report) -> None:
    history.add(report)
    for observer in list(_observers):
        observer(report)


def run(spec: StageSpec, request: Request, destination: Destination, context: RunContext) -> Outcome:
    """Never raises for the stage's sake: its failure is in the outcome."""
    tries = RetryLoop(spec, destination, context)
    while session := tries.open(request):
        try:
            session.submit(request.as_only_job())
        finally:
            tries.add(session.close())
        if not tries.again():
            break
    return tries.outcome()


class RetryLoop:
    """The sessions that one piece of work takes."""

    def __init__(self, spec: StageSpec, destination: Destination, context: RunContext) -> None:
        self.spec, self.retries = spec, spec.options.retries
        self._context, self.gate = context, Gate(spec.options, destination)
        self._endings: list[WorkerExit] = []
        self._dead_workers = 0
        self._refusal: BaseException | None = None

    def open(self, request: Request) -> WorkerRun | None:
        """None if it cannot start, and then `outcome` says why."""
        try:
            if self._endings:
                values.remove(request.folder / VALUE_FILE)
                shutil.rmtree(request.output_dir, ignore_errors=True)
            return WorkerRun.open(self.spec, request, self._context)
        except NotStarted:
            return None
        except (VacateError, OSError) as cause:
            self._refusal = diagnosis.of_refusal(self.spec, cause)
            return None

    def add(self, ending: WorkerExit) -> None:
        self._endings.append(ending)
        if all(one.judgement.clear for one in self._endings) and not ending.while_idle:
            self._context.emit(EventKind.VERIFIED, ending.report.evidence)

    @property
    def last(self) -> WorkerExit:
        return self._endings[-1]

    def again(self) -> bool:
        """Whether the last session's ending calls for another."""
        ending = self.last
        if not self.gate.lets_through(ending.judgement) or self._context.cancel.level:
            return False
        if ending.while_idle and self._dead_workers < MOST_DEAD_WORKERS:
            self._dead_workers += 1
            return True
        if again := another_try(self.spec, self.retries, ending, self._context):
            self.spec, self.retries = again
        return again is not None

    def outcome(self) -> Outcome:
        if self._endings:
            ending = worst_of(self._endings, "after an earlier try, ")
            outcome = through_gate(self.gate, dataclasses.replace(ending, error=self._refusal or ending.error))
        elif self._refusal:
            outcome = Outcome.never_ran(self.spec.name, self._refusal, self.spec.kind)
        else:
            outcome = Outcome(Report(stage=self.spec.name, status=Status.SKIPPED, kind=self.spec.kind))
        announce(outcome.report)
        return outcome


def report_of(ending: WorkerExit, withheld: bool = False) -> Report:
    """For one of a map's workers, which has no gate of its own."""
    if ending.error is None:
        return dataclasses.replace(ending.report, status=Status.WITHHELD) if withheld else ending.report
    return dataclasses.replace(ending.report, status=Status.FAILED, error=summary(ending.error))


def through_gate(gate: Gate, ending: WorkerExit) -> Outcome:
    outcome = gate.decide(ending.sealed, ending.report, ending.judgement, ending.baselines, ending.error)
    return dataclasses.replace(outcome, warnings=[*ending.warnings, *outcome.warnings], timeline=ending.timeline)


def another_try(spec: StageSpec, retries: int, ending: WorkerExit, context: RunContext) -> tuple[StageSpec, int] | None:
    """If the failure is worth another session, say so, and give the spec for it and the retries left."""
    error = ending.error
    if ending.outgrown:
        spec = dataclasses.replace(spec, outgrown=(*spec.outgrown, ending.outgrown))
        more = "with more" if len(spec.outgrown) == 1 else "with the device to itself"
        reason = (
            f"{spec.who} passed its learned budget of {format_size(ending.outgrown.budget)}; running it again {more}"
        )
    elif not isinstance(error, VacateError) or error.report:  # one with a report is a nested stage's
        return None
    elif isinstance(error, StageCrashedError) and retries:
        retries, reason = retries - 1, f"trying again, since {error}"
    elif isinstance(error, MemoryLimitError) and (fallback := ending.fallback):
        reason = f"{spec.who} ran out of memory; trying again with {fallback.text}"
        spec = spec.with_options(env={**spec.options.env, **fallback.env})
    else:
        return None
    log.warning("vacate: %s", reason, extra=ALSO_AN_EVENT)
    context.emit(EventKind.QUEUED, reason)
    return spec, retries
