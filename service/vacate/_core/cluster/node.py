"""The Ray actor behind one worker. It holds what Ray has allotted from before the worker's start until its verdict."""

import contextlib
import dataclasses
import io
import os
import queue
import shutil
import socket
import sys
import tarfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from vacate_monitors.baseline import DeviceBaseline
from vacate_stages.messages import VALUE_FILE, Job, Log, Sealed, Warned
from vacate_stages.transport import logs, values, warning_relay

from ..._events import EventKind
from ..._leases.records import MapProgress
from .. import direct
from ..admission.allotment import within_allotment
from ..cancel import Cancel
from ..context import RunContext
from ..request import Request
from ..running.worker_run import WorkerRun
from ..spec import StageSpec
from . import sources
from .parcels import Caller, DriverMessage, NodeMessage, Order, Reply, pack_error

_IDLE_SECONDS = 0.05
_GATHERING_SECONDS = 0.1  # so that a stage that prints much does not keep the driver busy


class _Forwarder:
    """Stands for the driver's listener, and for its handlers of log records and warnings."""

    def __init__(self, note: Callable[..., None]) -> None:
        self._note = note

    def hear(self, stream: str, data: bytes, item: int | None) -> None:
        self._note("hear", stream, data, item)

    def note(self, text: str, item: int | None) -> None:
        self._note("note", text, item)

    def send(self, message: Log | Warned, /) -> bool:
        self._note("deliver", message)
        return True

    def flush(self) -> None: ...

    def close(self) -> None: ...


class NodeSide:
    """Runs one worker on a node. It does so on a thread, so that the driver can tell it to stop at any time."""

    def __init__(self, spec: StageSpec, first: Request, caller: Caller) -> None:
        self._name = f"{socket.gethostname()} ({ray.get_runtime_context().get_node_id()[:8]})"
        self._spec, self._first, self._caller = within_allotment(spec), first, caller
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()  # None closes
        self._changed = threading.Condition()
        self._replies: list[Reply] = []
        self._calls: list[tuple[str, tuple[Any, ...]]] = []
        self._cancel, self._is_optional = Cancel(), False
        self._progress: MapProgress | None = None
        self._state = False, False, False  # is over, must give way, has measured
        self._baselines: list[DeviceBaseline] = []
        self._spool: tuple[Path, int] | None = None  # our copy of the driver's, and how much of it the driver has
        threading.Thread(target=self._live, name="vacate-node", daemon=True).start()

    def exchange(self, word: DriverMessage) -> NodeMessage:
        self._cancel.raise_to(word.level)
        self._progress, self._is_optional = word.progress, word.optional
        for order in (*word.orders, *[None] * word.closes):
            self._orders.put(order)
        with self._changed:
            self._changed.wait_for(lambda: self._replies, min(word.patience, _GATHERING_SECONDS))
            self._changed.wait_for(lambda: self._replies or self._calls, word.patience)
            replies, calls, self._replies, self._calls = self._replies, self._calls, [], []
            baselines, self._baselines = self._baselines, []
        return NodeMessage(replies, calls, *self._state, baselines, self._name)

    def hand_over(self, folder: str) -> bytes:
        """Give an item's files to a driver that cannot see this node's folders."""
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            archive.add(folder, ".")
        shutil.rmtree(folder)
        for parent in Path(folder).parents[:2]:
            with contextlib.suppress(OSError):
                parent.rmdir()
        return packed.getvalue()

    def _note(self, method: str, *args: Any) -> None:
        with self._changed:
            self._calls.append((method, args))
            self._changed.notify()

    def _reply(self, reply: Reply) -> None:
        with self._changed:
            self._replies.append(reply)
            self._changed.notify()

    def _emit(self, kind: EventKind, message: str, /, done: int | None = None, total: int | None = None) -> None:
        self._note("emit", kind, f"at {self._name}, {message}" if kind is EventKind.STARTED else message, done, total)

    def _live(self) -> None:
        try:
            with contextlib.closing(direct.new_scratch(self._spec)) as scratch:
                scratch.guard()
                last = self._serve(self._open(scratch.path), scratch.path)
        except BaseException as error:
            last = Reply(error=pack_error(error))
        self._reply(last)

    def _open(self, scratch: Path) -> WorkerRun:
        caller, forwarder = self._caller, _Forwarder(self._note)
        sys.path[:] = map(os.path.abspath, sys.path)
        sources.check(caller.sources, self._spec.who, self._name)
        if os.path.isdir(caller.cwd):  # so that relative paths mean what they do to the driver
            os.chdir(caller.cwd)
        logs.forward(caller.logging, forwarder)
        warning_relay.Forwarder(forwarder.send).apply(caller.warning_filters)
        first = dataclasses.replace(self._first, folder=scratch) if self._first.temporary else self._first
        context = RunContext(
            cancel=self._cancel,
            emit=self._emit,
            progress=lambda: self._progress,
            listener=lambda: forwarder,
            optional=lambda: self._is_optional,
        )
        return WorkerRun.open(self._spec, first, context)

    def _serve(self, run: WorkerRun, scratch: Path) -> Reply:
        try:
            self._baselines, unanswered = run.baselines(), None
            self._reply(Reply())
            while order := self._next_order(run):
                if unanswered is None:  # or else the worker is at its end, and the driver has been told
                    run.send(job := self._here(order, scratch), order.item)
                    answer = run.collect()
                    self._state = run.is_over(), run.must_give_way, run.has_measured
                    self._reply(self._answer(order, answer, run.last_job_seconds))
                    unanswered = order if answer is None else None
                    if answer is not None and isinstance(job.request, str):
                        values.remove(Path(job.request))
        finally:
            ended = run.close()
        report = dataclasses.replace(ended.report, node=self._name)
        reply = self._answer(unanswered, ended.sealed, 0.0) if unanswered else Reply()
        return reply._replace(
            value=dataclasses.replace(ended, report=report, error=None), error=pack_error(ended.error)
        )

    def _next_order(self, run: WorkerRun) -> Order | None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._orders.get(timeout=_IDLE_SECONDS)
            self._state = not run.stays(), run.must_give_way, run.has_measured

    def _here(self, order: Order, scratch: Path) -> Job:
        """The job, with this node's folders in place of the driver's own."""
        job = order.job
        for ending, content in order.files.items():
            (scratch / f"request{ending}").write_bytes(content)
        job = job._replace(request=str(scratch / "request")) if order.files else job
        if self._first.temporary and not self._first.folder.is_dir():
            job = job._replace(checkpoint_dir=f"{scratch}/checkpoints/{order.item}")
        if order.spool_size is None:
            return job
        if self._spool is None:  # its records have offsets, so it begins where the driver's ends
            self._spool = scratch / VALUE_FILE, order.spool_size
            with self._spool[0].open("xb") as file:
                file.truncate(order.spool_size)
        return job._replace(result=str(self._spool[0]))

    def _answer(self, order: Order, answer: Sealed | BaseException | None, seconds: float) -> Reply:
        if not isinstance(answer, Sealed):
            return Reply(error=pack_error(answer), seconds=seconds)
        if order.spool_size is None or self._spool is None:
            return Reply(answer, seconds=seconds)
        with self._spool[0].open("rb") as file:
            file.seek(self._spool[1])
            spooled, self._spool = file.read(), (self._spool[0], file.tell())
        return Reply(answer, None, seconds, spooled, os.access(order.job.output_dir, os.F_OK))
