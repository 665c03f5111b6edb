"""Take one call to its end: a session for each try, and then the gate."""

import contextlib
import dataclasses
import itertools
import shutil
from collections.abc import Callable, Iterator, Sequence

from vacate_monitors.verdict import combine
from vacate_stages.messages import VALUE_FILE
from vacate_stages.transport import values

from .._errors import MemoryLimitError, StageCrashedError, VacateError
from .._events import ALSO_AN_EVENT, EventKind, log
from .._leases import history
from .._report import Report, Status
from . import diagnosis
from .cancel import NotStarted
from .gate import Destination, Gate, Outcome, Sealed
from .session import Ending, Request, Session
from .spec import Caller, StageSpec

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


def run(spec: StageSpec, request: Request, destination: Destination, caller: Caller) -> Outcome:
    """Never raises for the stage's sake: its failure is in the outcome."""
    outcome = _run(spec, request, Gate(spec.options.on_unreleased, destination), caller)
    announce(outcome.report)
    return outcome


def _run(spec: StageSpec, request: Request, gate: Gate, caller: Caller) -> Outcome:
    tries: list[Ending] = []
    sealed = Sealed(request.folder, request.temporary)
    dead_workers = itertools.count()
    while True:
        try:
            if tries:
                values.remove(request.folder / VALUE_FILE)
                shutil.rmtree(request.output_dir, ignore_errors=True)
            session = Session.open(spec, request, caller)
        except NotStarted:
            if not tries:
                return Outcome(Report(stage=spec.name, status=Status.SKIPPED))
            break
        except (VacateError, OSError) as cause:
            error = diagnosis.of_system(spec, "could not start", cause) if isinstance(cause, OSError) else cause
            if not tries:
                return Outcome.never_ran(spec.name, error)
            tries[-1] = dataclasses.replace(tries[-1], error=error)
            break
        try:
            sealed = session.submit(request)
        finally:
            ending = session.close()
        if ending.worker_was_dead and next(dead_workers) < MOST_DEAD_WORKERS:
            continue
        tries.append(ending)
        again = another_try(spec, ending) if gate.lets_through(ending.judgement) and not caller.cancel.level else None
        if all(one.judgement.clear for one in tries):
            caller.emit(EventKind.VERIFIED, ending.report.evidence)
        if again is None:
            break
        spec, reason = again
        log.warning("vacate: %s", reason, extra=ALSO_AN_EVENT)
        caller.emit(EventKind.QUEUED, reason)
    ending = worst_of(tries)
    outcome = gate.decide(sealed, ending.report, ending.judgement, ending.baselines, ending.error)
    return dataclasses.replace(outcome, warnings=[*ending.warnings, *outcome.warnings], timeline=ending.timeline)


def another_try(spec: StageSpec, ending: Ending) -> tuple[StageSpec, str] | None:
    """The spec for a new session, and the reason for it."""
    error, options = ending.error, spec.options
    if not isinstance(error, VacateError) or error.report:  # one with a report is a nested stage's
        return None
    if isinstance(error, StageCrashedError) and options.retries:
        return spec.with_options(retries=options.retries - 1), f"trying again, since {error}"
    if isinstance(error, MemoryLimitError) and (fallback := ending.fallback):
        reason = f"{spec.who} ran out of memory; trying again with {fallback.text}"
        return spec.with_options(env={**options.env, **fallback.env}), reason
    return None


def worst_of(tries: Sequence[Ending]) -> Ending:
    """The last try, with the worst verdict and the highest peaks of them all."""
    last, reports = tries[-1], [one.report for one in tries]
    if len(tries) == 1:
        return last
    unreleased = [one for one in tries if not one.judgement.clear]
    judgement = combine([one.judgement for one in unreleased or [last]])
    if unreleased and last.judgement.clear:
        judgement = dataclasses.replace(judgement, evidence=f"after an earlier try, {judgement.evidence}")
    report = dataclasses.replace(
        last.report,
        verdict=judgement.verdict,
        evidence=judgement.sentence,
        devices=tuple(dict.fromkeys(uuid for one in reports for uuid in one.devices)),
        gpu_held_bytes=judgement.held,
        gpu_peak_bytes=_highest([one.gpu_peak_bytes for one in reports]),
        host_peak_bytes=_highest([one.host_peak_bytes for one in reports]),
        killed_processes=tuple(stray for one in reports for stray in one.killed_processes),
    )
    baselines = [baseline for one in unreleased for baseline in one.baselines]
    warnings = [text for one in tries for text in one.warnings]
    return dataclasses.replace(last, report=report, judgement=judgement, baselines=baselines, warnings=warnings)


def _highest(peaks: Sequence[int | None]) -> int | None:
    """A try that crashed early has no peak, which must not make the finished one's unknown."""
    return None if peaks[-1] is None else max(peak or 0 for peak in peaks)
