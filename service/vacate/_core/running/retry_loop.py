"""The one loop that takes a piece of work to its end, on as many workers as that needs."""

import dataclasses
import shutil
from collections.abc import Callable
from typing import TypeVar

from vacate_monitors.units import format_size
from vacate_stages.messages import VALUE_FILE
from vacate_stages.transport import values

from ..._errors import MemoryLimitError, StageCancelledError, StageCrashedError, VacateError
from ..._events import ALSO_AN_EVENT, EventKind, log
from ..._leases import history
from ..._report import Report, Status
from .. import scheduler_signals
from ..admission.allotment import within_allotment
from ..cancel import Level, NotStarted
from ..context import RunContext, Worker
from ..gate import Destination, Gate, Outcome
from ..randomness import Loan
from ..request import Request
from ..spec import StageSpec
from ..worker_exit import WorkerExit, worst_of
from . import diagnosis
from .worker_run import WorkerRun

T = TypeVar("T")

_MOST_DEAD_WORKERS = 6  # in a row, that die before they are given anything to do


def run_once(
    spec: StageSpec, request: Request, destination: Destination, context: RunContext, loan: Loan | None = None
) -> Outcome:
    """One call. It never raises for the stage's sake: its failure is in the outcome."""
    loop = RetryLoop(spec, Gate(spec.options, destination), context)

    def work(worker: Worker) -> object:
        job = request.as_only_job()
        if context.goes_on and loan:  # it does not start again, so neither do its random numbers
            if loop.exits:
                loan.move_on()
            job = job._replace(inherited=loan.given_to(job.inherited, request.generators))
        elif loan:
            loan.start_again()
        return worker.submit(job, loan)

    loop.run(lambda: loop.cleared(request), work)
    return loop.outcome()


def was_cancelled(ended: WorkerExit) -> bool:
    """Whether `vacate cancel` ended this worker. An error that already has a report is a nested stage's."""
    return isinstance(ended.error, StageCancelledError) and ended.error.report is None


class RetryLoop:
    """Each worker is verified before the next one starts. It is for one thread at a time."""

    def __init__(self, spec: StageSpec, gate: Gate, context: RunContext) -> None:
        self.spec, self.gate, self.context = spec, gate, context
        self.retries = spec.options.retries
        self.worker: Worker | None = None
        self.exits: list[WorkerExit] = []
        self.refusal: BaseException | None = None  # why the last worker could not start
        self._dead_workers = 0

    def run(
        self,
        prepare: Callable[[], Request | None],
        work: Callable[[Worker], T | None],
        again: Callable[[WorkerExit], bool] | None = None,
    ) -> T | None:
        """Give `work` one worker after another. If it has an answer, that is returned, and its worker stays.

        `prepare` gives the request that a new worker must suit, or None if none is needed after all.
        `again` takes the place of the method of that name.
        """
        while worker := self.worker or self._start(prepare()):
            answer = None
            try:
                answer = work(worker)
            finally:
                ended = self.end() if answer is None else None
            if ended is None:
                return answer
            if not (again or self.again)(ended):
                break
        return None

    def _start(self, request: Request | None) -> Worker | None:
        try:
            if request and scheduler_signals.is_ending():
                self.refusal = scheduler_signals.terminated()
            elif request and (executor := self.context.executor):
                self.worker = executor.open(self.spec, request, self.context)
            elif request:
                self.worker = WorkerRun.open(within_allotment(self.spec), request, self.context)
        except NotStarted:
            pass
        except (VacateError, OSError) as cause:
            self.refusal = diagnosis.of_refusal(self.spec, cause)
        return self.worker

    def cleared(self, request: Request) -> Request:
        """The request, without what earlier tries have written for it."""
        if self.exits:
            values.remove(request.folder / VALUE_FILE)
            if not self.context.goes_on:  # such work resumes, so its files so far are wanted
                shutil.rmtree(request.output_dir, ignore_errors=True)
        return request

    def end(self) -> WorkerExit | None:
        """End the worker, if there is one, and verify it."""
        worker, self.worker = self.worker, None
        if worker is None:
            return None
        self.exits.append(ended := worker.close())
        if ended.notice:
            log.warning("vacate: %s", ended.notice, extra=ALSO_AN_EVENT)
            self.context.emit(EventKind.WAITING, ended.notice)
        if ended.error:
            diagnosis.add_whereabouts(self.context.cancel.interruption or ended.error, self.spec, ended.report)
        if all(one.judgement.clear for one in self.exits) and not ended.while_idle:
            self.context.emit(EventKind.VERIFIED, ended.report.evidence)
        return ended

    def again(self, ended: WorkerExit) -> bool:
        """Whether this exit calls for another worker. If so, `spec` and `retries` are made ready for that."""
        cancel, goes_on = self.context.cancel, self.context.goes_on
        is_in_the_way = not (ended.lost or self.gate.lets_through(ended.judgement))
        if is_in_the_way or cancel.level >= max(cancel.heeds, Level.SKIP):
            return False
        if was_cancelled(ended):
            return False
        self._dead_workers = self._dead_workers + 1 if ended.while_idle and not ended.report.calls else 0
        if ended.while_idle and self._dead_workers <= _MOST_DEAD_WORKERS:
            return True
        if reason := self._change_for_another_try(ended):
            log.warning("vacate: %s", reason, extra=ALSO_AN_EVENT)
            self.context.emit(EventKind.QUEUED, reason)
            return True
        self.retries = self.spec.options.retries
        return bool(goes_on and goes_on(ended))

    def _change_for_another_try(self, ended: WorkerExit) -> str | None:
        """Says why the failure is worth another try, if it is."""
        spec, error = self.spec, ended.error
        if ended.outgrown:
            self.spec = dataclasses.replace(spec, outgrown=(*spec.outgrown, ended.outgrown))
            more = "with the device to itself" if spec.outgrown else "with more"
            return (
                f"{spec.who} passed its learned budget of {format_size(ended.outgrown.budget)}; running it again {more}"
            )
        if not isinstance(error, VacateError) or error.report:  # one with a report is a nested stage's
            return None
        if isinstance(error, StageCrashedError) and self.retries:
            self.retries -= 1
            return f"trying again, since {error}"
        if isinstance(error, MemoryLimitError) and (fallback := ended.fallback):
            if fallback.repeats_users_code and not spec.options.learns_budget:
                if not self.retries:
                    return None
                self.retries -= 1
            self.spec = spec.with_options(env={**spec.options.env, **fallback.env})
            return f"{spec.who} ran out of memory; trying again with {fallback.text}"
        return None

    def outcome(self) -> Outcome:
        """Take the worst of all tries through the gate."""
        if self.exits:
            worst = worst_of(self.exits, "after an earlier try, ")
            outcome = self.gate.decide(dataclasses.replace(worst, error=self.refusal or worst.error))
        elif self.refusal:
            outcome = Outcome.never_ran(self.spec.name, self.refusal, self.spec.service.kind)
        else:
            outcome = Outcome(Report(stage=self.spec.name, status=Status.SKIPPED, kind=self.spec.service.kind))
        history.add(outcome.report, is_final=not any(one.is_left_to_next for one in self.exits))
        return outcome
