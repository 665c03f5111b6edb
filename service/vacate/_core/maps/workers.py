"""A map's workers. Each has a thread here, which gives it item after item and replaces it if it ends."""

import collections
import contextvars
import dataclasses
import itertools
import shutil
import threading
from pathlib import Path

from vacate_stages.messages import Job
from vacate_stages.transport import exceptions, values

from ..._errors import VacateError
from ..._events import EventKind
from ..cancel import Level, NotStarted
from ..gate import Gate, Sealed
from ..request import Request
from ..running import diagnosis, lifecycle
from ..running.worker_exit import WorkerExit
from ..running.worker_run import WorkerRun
from ..spec import Outgrown, RunContext, StageSpec
from .item_queue import Item, ItemQueue
from .results import Results


class Workers:
    def __init__(
        self,
        spec: StageSpec,
        items: ItemQueue,
        results: Results,
        gate: Gate,
        context: RunContext,
        return_exceptions: bool,
        keep_going: bool,
    ) -> None:
        self.threads: list[threading.Thread] = []
        self.endings: list[WorkerExit] = []
        self.leases: set[str] = set()
        self.failure: BaseException | None = None  # the first, which stops the map
        self.failed_item: int | None = None
        self.failed_items = 0
        self._spec, self._items, self._results, self._gate, self._context = spec, items, results, gate, context
        self._return_exceptions, self._goes_on = return_exceptions, return_exceptions or keep_going
        self._passed_over: list[tuple[BaseException, int]] = []
        self._variables = contextvars.copy_context()
        self._numbers = itertools.count()
        self._running: set[int] = set()  # of the threads, by their numbers
        self._queued: set[int] = set()
        self._may_measure = spec.options.learns_budget
        self._lock = threading.Lock()

    def add(self, request: Request) -> None:
        work = [self._keep_one_at_work, len(self.threads), request]
        thread = threading.Thread(target=self._variables.copy().run, args=work, name=f"vacate-{self._spec.name}")
        thread.start()
        self.threads.append(thread)

    def stop(self, failure: BaseException | None, item: int | None = None) -> None:
        with self._lock:
            if self.failure is None and self._context.cancel.level < Level.STOP:
                self.failure, self.failed_item = failure, item
            self._context.cancel.raise_to(Level.STOP)

    def fail_item(self, index: int, error: BaseException) -> None:
        if f"item {index} of" not in str(error.args[:1]):
            exceptions.add_note(error, f"vacate: this was raised by {dataclasses.replace(self._spec, item=index).who}.")
        if not self._goes_on:
            return self.stop(error, index)
        if self._return_exceptions:
            self._results.place_error(index, error)
        elif not self._passed_over:
            self._passed_over.append((error, index))
        with self._lock:
            self.failed_items += 1

    def settle(self) -> None:
        """Call it once all have ended. An item that failed, while the others went on, now fails the map."""
        if self._passed_over and self.failure is None:
            self.failure, self.failed_item = self._passed_over[0]

    def _keep_one_at_work(self, place: int, request: Request) -> None:
        try:
            spool: int | None = None
            retries, dead_workers = self._spec.options.retries, 0
            kept: Item | None = None  # it has passed a learned budget, so no other worker should take it
            outgrown: tuple[Outgrown, ...] = ()
            while kept or self._items.wait_for_work():
                spec = dataclasses.replace(self._spec, outgrown=outgrown)
                if not (session := self._open(place, spec, request, needed=kept is not None)):
                    break
                worker = next(self._numbers)
                in_hand: collections.deque[Item] = collections.deque()
                try:
                    spool = self._results.new_spool() if spool is None else spool
                    self._serve(session, worker, spool, request, in_hand, kept)
                except BaseException as error:
                    self._stop_for(error)
                ending = self._close(place, session)
                if kept and not (in_hand or ending.report.calls):  # it was never sent
                    self._items.put_back(collections.deque([kept]))
                # An item starts again from the learned budget, unless it is the one that this worker was enlarged for.
                outgrown = (*(() if ending.report.calls else outgrown), ending.outgrown) if ending.outgrown else ()
                item = in_hand.popleft() if in_hand and not ending.while_idle else None
                dead_workers = dead_workers + 1 if ending.while_idle and not ending.report.calls else 0
                blameless = ending.error is None or (ending.while_idle and dead_workers < lifecycle.MOST_DEAD_WORKERS)
                stopped = self._context.cancel.level >= Level.STOP
                self._results.worker_ended(worker, ending, spoiled=not (item or blameless or stopped))
                if item and spool is not None:
                    self._settle(spec, item, ending, worker, spool, request, in_hand)
                elif not blameless:  # it failed in loading, which a retry may cure, or in closing its items' files
                    left = None if ending.report.calls else self._another_try(spec, retries, ending)
                    if left is None:
                        self.stop(ending.error)
                    retries = left or 0
                if not self._gate.lets_through(ending.judgement):
                    self.stop(None)
                kept = in_hand.popleft() if item and in_hand and in_hand[0].index == item.index and outgrown else None
                self._items.put_back(in_hand)
        except BaseException as error:
            self._stop_for(error)

    def _stop_for(self, error: BaseException) -> None:
        self.stop(
            diagnosis.of_system(self._spec, "was ended", error)
            if isinstance(error, OSError) and not isinstance(error, VacateError)
            else error
        )

    def _open(self, place: int, spec: StageSpec, request: Request, *, needed: bool) -> WorkerRun | None:
        def give_up_if_not_needed() -> None:
            self._context.on_queued()
            if self._items.complete and not (self._items or needed):
                raise NotStarted

        def optional() -> bool:
            with self._lock:
                return not needed and (bool(self._running) or place != min(self._queued))

        with self._lock:
            self._queued.add(place)
        session = None
        try:
            context = dataclasses.replace(self._context, on_queued=give_up_if_not_needed, optional=optional)
            session = WorkerRun.open(spec, request, context)
            self._context.cancel.heeds = Level.STOP  # a map that has begun is finished, like any running stage
        except NotStarted:
            if self._context.cancel.level:
                self.stop(None)
        except (VacateError, OSError) as cause:
            self.stop(diagnosis.of_refusal(self._spec, cause))
        finally:
            with self._lock:
                self._queued.discard(place)
                if session:
                    self._running.add(place)
                    self.leases.add(session.lease_id)
        return session

    def _serve(
        self,
        session: WorkerRun,
        worker: int,
        spool: int,
        request: Request,
        in_hand: collections.deque[Item],
        first: Item | None,
    ) -> None:
        self._results.worker_started(worker, session.baselines())
        if not session.submit(request.as_loading_job()):
            return
        result, files, ends = str(self._results.spool_path(spool)), request.output_dir, not self._goes_on
        checkpoints = request.checkpoint_dir
        while first or in_hand or (self._items.wait_for_work(session.stays) and not session.is_over()):
            while item := first or self._items.take(len(in_hand)):
                first = None
                in_hand.append(item)
                checkpoint = f"{checkpoints}/{self._results.checkpoint_name(item.index)}"
                session.send(
                    Job(item.request, "spool", result, f"{files}/{item.index}", False, ends, True, checkpoint),
                    item.index,
                )
            if not in_hand:
                continue
            if (answer := session.collect()) is None:
                return
            self._finish(in_hand.popleft(), answer, worker, spool, session.last_job_seconds)
            if self._may_measure and self._queued and not in_hand and session.has_measured:
                self._may_measure = False  # its end teaches the budget, with which the workers that wait can share
                return

    def _close(self, place: int, session: WorkerRun) -> WorkerExit:
        try:
            ending = session.close()
        finally:
            with self._lock:
                self._running.discard(place)
                self.leases.discard(session.lease_id)
        self.endings.append(ending)
        if ending.judgement.clear:
            self._context.emit(EventKind.VERIFIED, ending.report.evidence)
        return ending

    def _settle(
        self,
        spec: StageSpec,
        item: Item,
        ending: WorkerExit,
        worker: int,
        spool: int,
        request: Request,
        again: collections.deque[Item],
    ) -> None:
        """Decide what becomes of the item that a worker ended with."""
        if ending.sealed:
            self._finish(item, ending.sealed, worker, spool, None)
        elif self._context.cancel.level >= Level.STOP or ending.error is None:
            again.appendleft(item)
        elif (left := self._another_try(dataclasses.replace(spec, item=item.index), item.retries, ending)) is None:
            if self._return_exceptions and isinstance(ending.error, VacateError) and ending.error.report is None:
                ending.error.report = lifecycle.report_of(ending)
            self._finish(item, ending.error, worker, spool, None)
        else:
            shutil.rmtree(request.output_dir / str(item.index), ignore_errors=True)
            again.appendleft(dataclasses.replace(item, retries=left))

    def _another_try(self, spec: StageSpec, retries: int, ending: WorkerExit) -> int | None:
        """The retries left, if there is to be another try. What it changes in the spec holds for all later workers."""
        if not self._gate.lets_through(ending.judgement) or self._context.cancel.level >= Level.STOP:
            return None
        if (again := lifecycle.another_try(spec, retries, ending, self._context)) is None:
            return None
        self._spec = dataclasses.replace(again[0], item=None, outgrown=())
        return again[1]

    def _finish(
        self, item: Item, answer: Sealed | BaseException, worker: int, spool: int, seconds: float | None
    ) -> None:
        if isinstance(item.request, str):
            values.remove(Path(item.request))
        if isinstance(answer, Sealed):
            assert answer.location
            self._results.item_done(item.index, worker, spool, answer.location)
        else:
            self.fail_item(item.index, answer)
        if isinstance(answer, Sealed) or self._goes_on:
            self._items.finish(seconds)
