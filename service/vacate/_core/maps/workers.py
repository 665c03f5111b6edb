"""A map's workers. Each has a thread here, which gives it item after item and replaces it if it ends."""

import collections
import contextvars
import dataclasses
import itertools
import math
import shutil
import threading
from pathlib import Path

from vacate_stages.messages import Job, Sealed
from vacate_stages.process import batches
from vacate_stages.transport import exceptions, values

from ..._errors import MemoryLimitError, VacateError
from ..._report import Report, Status
from ..cancel import Level, NotStarted
from ..context import RunContext, Worker
from ..gate import Gate, summary
from ..request import Request
from ..running import diagnosis
from ..running.retry_loop import RetryLoop, was_cancelled
from ..spec import StageSpec
from ..worker_exit import WorkerExit
from .item_queue import REFILL_AT, Item, ItemQueue
from .results import Results


def report_of(ended: WorkerExit, withheld: bool = False) -> Report:
    """The report of one of a map's workers, which passes the gate only together with the others."""
    if ended.error is None:
        return dataclasses.replace(ended.report, status=Status.WITHHELD) if withheld else ended.report
    return dataclasses.replace(ended.report, status=Status.FAILED, error=summary(ended.error))


class Workers:
    """All the workers of one map, and the state that their threads share."""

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
        self.spec, self.items, self.results, self.gate, self.context = spec, items, results, gate, context
        self.threads: list[threading.Thread] = []
        self.endings: list[WorkerExit] = []
        self.leases: set[str] = set()
        self.failure: BaseException | None = None  # the first, which stops the map
        self.failed_item: int | None = None
        self.failed_items = 0
        self.return_exceptions, self.goes_on = return_exceptions, return_exceptions or keep_going
        self.numbers = itertools.count()
        self.running: set[int] = set()  # of the threads, by their places in `threads`
        self.queued: set[int] = set()
        self.most_rows = math.inf  # in a batch, once one has been ended for its memory
        self.may_measure = spec.options.learns_budget
        self.lock = threading.Lock()
        self._passed_over: list[tuple[BaseException, int]] = []
        self._variables = contextvars.copy_context()

    @property
    def stopped(self) -> bool:
        return self.context.cancel.level >= Level.DRAIN

    def add(self, request: Request) -> None:
        work = [_WorkerThread(self, len(self.threads), request).keep_filled]
        thread = threading.Thread(target=self._variables.copy().run, args=work, name=f"vacate-{self.spec.name}")
        thread.start()
        self.threads.append(thread)

    def stop(self, failure: BaseException | None, item: int | None = None) -> None:
        with self.lock:
            if self.failure is None and not self.stopped:
                self.failure, self.failed_item = failure, item
            if self.context.cancel.level is not Level.DRAIN:  # or else its workers are saving their checkpoints
                self.context.cancel.raise_to(Level.STOP)

    def fail_item(self, index: int, error: BaseException) -> None:
        if f"item {index} of" not in str(error.args[:1]):
            exceptions.add_note(error, f"vacate: this was raised by {dataclasses.replace(self.spec, item=index).who}.")
        if not self.goes_on:
            return self.stop(error, index)
        if self.return_exceptions:
            self.results.place_error(index, error)
        else:
            self.results.note_gap(index)
            self._passed_over = self._passed_over or [(error, index)]
        with self.lock:
            self.failed_items += 1

    def settle(self) -> None:
        """Call it once all have ended. An item that failed, while the others went on, now fails the map."""
        if self._passed_over and self.failure is None:
            self.failure, self.failed_item = self._passed_over[0]


class _WorkerThread:
    """One thread's part: a retry loop whose work is whatever items are left."""

    def __init__(self, workers: Workers, place: int, request: Request) -> None:
        self._all, self._place, self._request = workers, place, request
        context = dataclasses.replace(
            workers.context, on_queued=self._give_up_if_not_needed, optional=self._is_optional
        )
        self._loop = RetryLoop(workers.spec, workers.gate, context)
        self._in_hand: collections.deque[Item] = collections.deque()
        self._kept: Item | None = None  # it has passed a learned budget, so no other worker should take it
        # What its worker has finished, if that may have to be done again because its node is lost.
        self._unverified: list[Item] | None = [] if context.executor and workers.spec.options.retries else None
        self._spool: int | None = None
        self._number, self._lease = 0, ""  # of its worker

    def keep_filled(self) -> None:
        workers = self._all
        try:
            self._loop.run(self._prepare, self._serve, self._again)
            if self._loop.refusal or (self._place in workers.queued and workers.context.cancel.level):
                workers.stop(self._loop.refusal)
        except BaseException as error:
            self._stop_for(error)
        finally:
            self._leave()

    def _stop_for(self, error: BaseException) -> None:
        if isinstance(error, OSError) and not isinstance(error, VacateError):
            error = diagnosis.of_system(self._all.spec, "was ended", error)
        self._all.stop(error)

    def _prepare(self) -> Request | None:
        if not (self._kept or self._all.items.wait_for_work()):
            return None
        self._loop.spec = dataclasses.replace(self._all.spec, outgrown=self._loop.spec.outgrown)
        with self._all.lock:
            self._all.queued.add(self._place)
        return self._request

    def _give_up_if_not_needed(self) -> None:
        self._all.context.on_queued()
        if self._all.items.complete and not (self._all.items or self._kept):
            raise NotStarted

    def _is_optional(self) -> bool:
        with self._all.lock:
            return not self._kept and (bool(self._all.running) or self._place != min(self._all.queued))

    def _leave(self) -> None:
        with self._all.lock:
            self._all.queued.discard(self._place)
            self._all.running.discard(self._place)
            self._all.leases.discard(self._lease)

    def _serve(self, worker: Worker) -> None:
        workers = self._all
        workers.context.cancel.heeds = Level.DRAIN  # a map that has begun is finished, like any running stage
        with workers.lock:
            self._number, self._lease = next(workers.numbers), worker.lease_id
            # A map that has begun waits again for as long as it takes, so that its items are not lost.
            workers.spec = workers.spec.with_options(queue_timeout=None)
            self._loop.spec = self._loop.spec.with_options(queue_timeout=None)
            workers.queued.discard(self._place)
            workers.running.add(self._place)
            workers.leases.add(worker.lease_id)
        try:
            self._spool = workers.results.new_spool() if self._spool is None else self._spool
            workers.results.worker_started(self._number, worker.baselines())
            if worker.submit(self._request.as_loading_job(self._number)) is not None:
                self._give_items(worker, str(workers.results.spool_path(self._spool)))
        except BaseException as error:
            self._stop_for(error)

    def _give_items(self, worker: Worker, spool: str) -> None:
        workers, in_hand, request = self._all, self._in_hand, self._request
        files, checkpoints, ends = request.output_dir, request.checkpoint_dir, not workers.goes_on

        def has_work() -> bool:
            found = workers.items.wait_for_work(lambda: worker.stays() and not worker.must_give_way)
            return found and not (worker.is_over() or worker.must_give_way)

        while self._kept or in_hand or has_work():
            takes_more = not in_hand or (len(in_hand) <= REFILL_AT and not worker.must_give_way)
            while item := self._kept or (takes_more and workers.items.take(len(in_hand))):
                self._kept = None
                if len(item.indices) > workers.most_rows:
                    workers.items.put_back(workers.items.split(item))
                    continue
                in_hand.append(item)
                checkpoint = f"{checkpoints}/{workers.results.checkpoint_name(item.index)}"
                job = Job(
                    item.request,
                    result_to="spool",
                    result=spool,
                    output_dir=f"{files}/{item.index}",
                    last_if_failed=ends,
                    own_output=True,
                    checkpoint_dir=checkpoint,
                    inherited=item.inherited,
                    watching=request.watching
                    and request.watching._replace(worker=self._number, job=item.index, spelled=(), words=()),
                    feeds_a_map=request.feeds_a_map,
                    item=item.index,
                    batch=item.part,
                )
                worker.send(job, item.index)
            if not in_hand:
                continue
            if (answer := worker.collect()) is None:
                return
            self._finish(in_hand.popleft(), answer, worker.last_job_seconds)
            if workers.may_measure and workers.queued and not in_hand and worker.has_measured:
                workers.may_measure = False  # its end teaches the budget, with which the workers that wait can share
                return

    def _again(self, ended: WorkerExit) -> bool:
        workers, loop, in_hand = self._all, self._loop, self._in_hand
        self._leave()
        workers.endings.append(ended)
        if ended.lost:
            return self._go_on_elsewhere(ended)
        if was_cancelled(ended):
            workers.stop(ended.error)
        if self._kept:  # it was never sent
            in_hand.append(self._kept)
        item = in_hand.popleft() if in_hand and not (ended.while_idle or self._kept) else None
        # An item starts again from the learned budget, unless it is the one that this worker was enlarged for.
        outgrown = loop.spec.outgrown if ended.outgrown and not ended.report.calls else ()
        loop.spec = dataclasses.replace(loop.spec, outgrown=outgrown)
        blameless = bool(item) or ended.error is None or workers.stopped
        # It failed in loading, which a retry may cure, or in closing its items' files.
        curable = not blameless and (ended.while_idle or not ended.report.calls) and loop.again(ended)
        workers.results.worker_ended(self._number, ended, spoiled=not (blameless or (curable and ended.while_idle)))
        self._kept = None
        if item and self._is_tried_again(item, ended):
            self._kept = in_hand.popleft() if ended.outgrown else None
        if not (blameless or curable):
            workers.stop(ended.error)
        if not workers.gate.lets_through(ended.judgement):
            workers.stop(None)
        if loop.spec.options != workers.spec.options and ended.fallback:  # that holds for all later workers
            workers.spec = dataclasses.replace(loop.spec, item=None, outgrown=())
        workers.items.put_back(in_hand)
        in_hand.clear()
        while self._unverified:
            self._forget(self._unverified.pop())
        return True

    def _go_on_elsewhere(self, ended: WorkerExit) -> bool:
        workers, done = self._all, self._unverified or []
        workers.results.worker_ended(self._number, ended, spoiled=True)
        if not self._loop.again(ended):
            workers.stop(ended.error)
            return False
        items = collections.deque([*done, *self._in_hand, *filter(None, [self._kept])])
        for item in done:
            for index in item.indices:
                workers.results.take_back(index, item.index)
        for item in items:
            shutil.rmtree(self._request.output_dir / str(item.index), ignore_errors=True)
        workers.items.put_back(items, finished=done)
        done.clear()
        self._in_hand.clear()
        self._kept = self._spool = None  # the lost worker may still be writing to its spool
        return True

    def _forget(self, item: Item) -> None:
        for index in item.indices:
            self._all.results.forget(index)
        with self._all.lock:
            is_last = item.is_last_part()
        if is_last and isinstance(item.request, str):
            values.remove(Path(item.request))

    def _is_tried_again(self, item: Item, ended: WorkerExit) -> bool:
        """Decide what becomes of the item that a worker ended with. Each item has retries of its own."""
        loop, error = self._loop, ended.error
        if ended.sealed:
            self._finish(item, ended.sealed, None)
            return False
        if error and not self._all.stopped:
            loop.spec, left, loop.retries = dataclasses.replace(loop.spec, item=item.index), loop.retries, item.retries
            again, item.retries, loop.retries = loop.again(ended), loop.retries, left
            if not again:
                if self._all.return_exceptions and isinstance(error, VacateError) and error.report is None:
                    error.report = report_of(ended)
                self._finish(item, error, None)
                return False
            shutil.rmtree(self._request.output_dir / str(item.index), ignore_errors=True)
        self._in_hand.appendleft(item)
        return True

    def _finish(self, item: Item, answer: Sealed | BaseException, seconds: float | None) -> None:
        workers, rows = self._all, item.indices
        if isinstance(answer, Sealed):
            assert self._spool is not None
            for index, location in zip(rows, answer.locations, strict=True):
                workers.results.item_done(index, item.index, self._number, self._spool, location)
        elif len(rows) > 1 and (workers.goes_on or isinstance(answer, MemoryLimitError)):
            return self._try_halves(item, answer)
        else:
            if isinstance(answer, MemoryLimitError):  # then it was this row, and not the size of its batch
                workers.most_rows = math.inf
            if len(rows) > 1:
                exceptions.add_note(answer, f"vacate: that was a batch of {len(rows)} items, up to item {rows[-1]}.")
            workers.fail_item(item.index, answer)
        if self._unverified is not None and isinstance(answer, Sealed):
            self._unverified.append(item)
        else:
            self._forget(item)
        if isinstance(answer, Sealed) or self._all.goes_on:
            self._all.items.finish(item, seconds)

    def _try_halves(self, item: Item, error: BaseException) -> None:
        """Only a row that fails alone is an error."""
        workers = self._all
        shutil.rmtree(self._request.output_dir / str(item.index), ignore_errors=True)
        halves = workers.items.split(item)
        if isinstance(error, MemoryLimitError) and len(halves[0].indices) < workers.most_rows:
            workers.most_rows = len(halves[0].indices)
            batches.warn_of(len(halves[0].indices))
        workers.items.put_back(halves)
