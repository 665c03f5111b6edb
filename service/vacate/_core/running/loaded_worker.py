"""A worker that stays between calls, with something loaded in it. Sessions and warm stages are both made of one."""

import contextlib
import dataclasses
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vacate_stages.messages import VALUE_FILE, Job
from vacate_stages.transport import values

from ..._report import Report
from .. import direct, request
from ..admission import deadlocks
from ..cancel import Cancel
from ..gate import Gate, Outcome, Sealed
from ..request import Call, Request
from ..spec import RunContext, StageSpec
from .lifecycle import RetryLoop
from .worker_run import WorkerRun

_POLL_SECONDS = 0.05


class LoadedWorker:
    """Every method but `turn` is for the thread whose turn it is. Call `close` in the end."""

    def __init__(self, spec: StageSpec, on_unattended_end: Callable[[Outcome], None]) -> None:
        """If the worker ends between calls, a thread of ours verifies it and calls `on_unattended_end`."""
        self.spec, self.home, self.pid = spec, direct.new_home(spec), os.getpid()
        self.session: WorkerRun | None = None
        self.closed = False
        self.classes: dict[type, bytes] = {}  # digests of those that came to its worker by value, in arguments
        self._scratch = direct.new_scratch(spec)
        self._arguments, self._value = self._scratch.path / "arguments", self._scratch.path / VALUE_FILE
        self._checkpoint = f"{self._scratch.path}/checkpoint"
        self._cancel, self._lock = Cancel(), threading.RLock()
        self._on_unattended_end = on_unattended_end
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forget the workers that have ended."""
        context = RunContext(cancel=self._cancel, on_queued=self._scratch.guard)
        self.tries = RetryLoop(self.spec, direct.SaveWithheld(self.home), context)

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
        return self.session is None and self.current_call() is not None and bool(deadlocks.pinned())

    def current_call(self) -> Cancel | None:
        """What would cancel the call that is running now. Any thread may ask."""
        return self._cancel.outer

    def load(self, call: Call, output_dir: Path, libraries: frozenset[str] | None = frozenset()) -> bool:
        """Start a worker that keeps the value of `call`. If that fails, `tries.outcome` says why."""
        first = Request.write(self.spec, call, self._scratch.path, output_dir, temporary=True)
        first = dataclasses.replace(first, libraries=request.all_libraries(first.libraries, libraries))
        try:
            while session := self.tries.open(first):
                self.session = session
                if session.submit(first.as_loading_job()):
                    threading.Thread(target=self._attend, args=[session], name="vacate-resident", daemon=True).start()
                    return True
                self.end()
                if not self.tries.again():
                    break
            return False
        finally:
            values.remove(self._scratch.path / "request")

    def write(self, call: Call, called: Any = None) -> values.Written:
        return request.write(self.spec, call, self._arguments, borrow=True, called=called)

    def job(self, written: values.Written, output_dir: str, *, own_output: bool) -> Job:
        return Job(
            written.request,
            "caller",
            str(self._value),
            output_dir,
            own_output=own_output,
            checkpoint_dir=self._checkpoint,
        )

    def open_early(self, sealed: Sealed, report: Report) -> Any:
        try:
            return Gate.let_through_early(sealed).open(report)
        finally:
            if sealed.inline is None:
                values.remove(self._value)

    def forget(self, written: values.Written) -> None:
        if isinstance(written.request, str):
            values.remove(self._arguments)
        if self.spec.kind == "warm" and os.access(self._checkpoint, os.F_OK):
            shutil.rmtree(self._checkpoint, ignore_errors=True)

    def end(self) -> None:
        """End the worker and verify it. `tries` then has its ending."""
        session, self.session = self.session, None
        if session:
            self.tries.add(session.close())

    def close(self) -> None:
        try:
            self.end()
        finally:
            self.closed = True  # only now, so that its successor starts after its verdict
            self._scratch.close()

    def _attend(self, session: WorkerRun) -> None:
        while True:
            session.wait_for_end(_POLL_SECONDS)
            with self._lock:
                if self.session is not session:
                    return
                if not session.stays():
                    self.close()
                    self._on_unattended_end(self.tries.outcome())
                    return
