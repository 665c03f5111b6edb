"""A worker that stays between calls, with something loaded in it. Sessions and warm stages are both made of one."""

import contextlib
import dataclasses
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vacate_stages.inheritance.generators import Generators
from vacate_stages.inheritance.placing import Where
from vacate_stages.messages import REQUEST_FILE, VALUE_FILE, Inherited, Job, Sealed
from vacate_stages.transport import values

from .._report import Report
from . import direct, request
from .admission import deadlocks
from .cancel import Cancel
from .context import RunContext, Worker
from .gate import Gate, Outcome
from .randomness import Loan
from .request import Call, Request
from .running.retry_loop import RetryLoop
from .running.worker_run import WorkerRun
from .spec import StageSpec
from .worker_exit import WorkerExit

_POLL_SECONDS = 0.05


class LendingJob(NamedTuple):
    job: Job
    generators: Generators  # among its arguments


class LoadedWorker:
    """Every method but `turn` and `current_call` is for the thread whose turn it is. Call `close` in the end."""

    def __init__(self, spec: StageSpec, on_unattended_end: Callable[[Outcome], None] = lambda outcome: None) -> None:
        """If the worker ends between calls, a thread of ours verifies it and calls `on_unattended_end`."""
        self.spec, self.home, self.pid = spec, direct.new_home(spec), os.getpid()
        self.outcome: Outcome | None = None  # once it is closed
        self._scratch = direct.new_scratch(spec)
        self._arguments, self._value = self._scratch.path / "arguments", self._scratch.path / VALUE_FILE
        self._checkpoint = f"{self._scratch.path}/checkpoint"
        self._cancel, self._lock = Cancel(), threading.RLock()
        self._on_unattended_end = on_unattended_end
        self._generators: Generators = {}  # those that the loaded value may hold
        self._placed: frozenset[Where] = frozenset()  # the data in modules that came with it
        context = RunContext(cancel=self._cancel, on_queued=self._scratch.guard)
        self.loop = RetryLoop(spec, Gate(spec.options, direct.SaveWithheld(self.home)), context)

    @contextlib.contextmanager
    def turn(self, cancel: Cancel) -> Iterator[None]:
        """Wait for the worker to be ours. During the block, `cancel` ends it. Raises NotStarted."""
        while not self._lock.acquire(timeout=_POLL_SECONDS):
            cancel.check()
        before, self._cancel.outer = self._cancel.outer, cancel
        try:
            yield
        finally:
            self._cancel.outer = before
            self._lock.release()

    @property
    def may_wait_for_us(self) -> bool:
        """Whether another thread is queueing for its worker, perhaps behind a session that this one has open."""
        return self.loop.worker is None and self.current_call() is not None and bool(deadlocks.pinned())

    def current_call(self) -> Cancel | None:
        """What would cancel the call that is running now."""
        return self._cancel.outer

    def run(
        self,
        load: Call,
        inherited: Inherited,
        loan: Loan,
        output_dir: Path | str,
        libraries: Callable[[], frozenset[str] | None] = frozenset,
        job: LendingJob | None = None,
        again: Callable[[WorkerExit], bool] | None = None,
    ) -> Sealed | BaseException | None:
        """Have a worker that keeps the value of `load` answer the `job`. None if none stays: `close` says why."""
        loading: list[Job] = []

        def prepare() -> Request:
            values.remove(self._scratch.path / REQUEST_FILE)
            first = Request.write(self.spec, load, inherited, self._scratch.path, Path(output_dir), temporary=True)
            loading[:], self._generators = [first.as_loading_job()], first.generators
            self._placed = first.placed
            loan.start_again()
            return self.loop.cleared(
                dataclasses.replace(first, libraries=request.all_libraries(first.libraries, libraries()))
            )

        def work(worker: Worker) -> Sealed | BaseException | None:
            if loading:
                loaded = self.submit(worker, LendingJob(loading.pop(), {}), loan)
                if loaded is not None:
                    threading.Thread(target=self._attend, args=[worker], name="vacate-loaded", daemon=True).start()
                if loaded is None or job is None:
                    return loaded
            return job and self.submit(worker, job, loan)

        answer = self.loop.run(prepare, work, again)
        self.loop.retries = self.spec.options.retries
        return answer

    @contextlib.contextmanager
    def arguments(self, call: Call, called: Any) -> Iterator[values.Written]:
        written = request.write(self.spec, call, self._arguments, borrow=True, called=called, placed=self._placed)
        try:
            yield written
        finally:
            if isinstance(written.request, str):
                values.remove(self._arguments)
            if self.spec.service.has_separate_calls and os.access(self._checkpoint, os.F_OK):
                shutil.rmtree(self._checkpoint, ignore_errors=True)

    def job(self, written: values.Written, inherited: Inherited, output_dir: str, *, own_output: bool) -> LendingJob:
        job = Job(
            written.request,
            result_to="caller",
            result=str(self._value),
            output_dir=output_dir,
            own_output=own_output,
            checkpoint_dir=self._checkpoint,
            inherited=inherited,
        )
        return LendingJob(job, written.pickler.generators)

    def submit(self, worker: Worker, given: LendingJob, loan: Loan) -> Sealed | BaseException | None:
        inherited = loan.given_to(given.job.inherited, {**self._generators, **given.generators})
        return worker.submit(given.job._replace(inherited=inherited), loan)

    def open_early(self, sealed: Sealed, report: Report) -> Any:
        try:
            return Gate.let_through_early(sealed, report).read()
        finally:
            if sealed.inline is None:
                values.remove(self._value)

    def close(self, tell: Callable[[Outcome], None] = lambda outcome: None) -> Outcome:
        """End the worker, verify it, and read the value that it ended with, if any. `tell` hears of that first."""
        if self.outcome:
            return self.outcome
        with contextlib.closing(self._scratch):
            self.loop.end()
            tell(outcome := self.loop.outcome().opened())
            self.outcome = outcome  # only now, so that its successor starts after its verdict
            return outcome

    def _attend(self, worker: WorkerRun) -> None:
        while True:
            worker.wait_for_end(_POLL_SECONDS)
            with self._lock:
                if self.loop.worker is not worker:
                    return
                if not worker.stays():
                    self.close(self._on_unattended_end)
                    return
