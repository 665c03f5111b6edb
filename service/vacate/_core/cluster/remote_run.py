"""The driver's handle on a worker's run on some node. It behaves as a `WorkerRun` does, and the node may vanish."""

import collections
import dataclasses
import io
import os
import tarfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ray

from vacate_monitors.baseline import DeviceBaseline
from vacate_monitors.verdict import Judgement, Verdict
from vacate_stages.messages import Job, Log, Sealed
from vacate_stages.transport import exceptions, logs, warning_relay
from vacate_stages.transport.output import CallersStream

from ..._errors import StageCrashedError, StageError, StageTimeoutError
from ..._events import Notice
from ..._report import Report, Status
from ..cancel import Level, NotStarted
from ..context import RunContext
from ..randomness import Loan
from ..request import Request
from ..spec import StageSpec
from ..worker_exit import WorkerExit
from . import parcels, sources
from .node import NodeSide
from .parcels import Caller, DriverMessage, NodeMessage, Order, Reply

_POLL_SECONDS, _SECONDS_BETWEEN_CHECKS = 1.0, 5.0
_MODULES_ADVICE = (
    "vacate: this ran on a Ray node, which may lack one of your modules. Send them with "
    "ray.init(runtime_env={'working_dir': '.'}) or its 'py_modules', or install them on every node."
)
_Actor = ray.remote(max_restarts=0, max_task_retries=0)(NodeSide)


class Demand(NamedTuple):
    resources: dict[str, Any]  # the options for an actor
    awaited: str  # for as long as Ray has not placed it


class RemoteRun:
    def __init__(self, spec: StageSpec, first: Request, context: RunContext, resources: dict[str, Any]) -> None:
        self.lease_id, self.last_job_seconds = "", 0.0
        self._spec, self._context, self._copies_spool = spec, context, first.temporary
        # The actor opens nothing of the user's. That is in the jobs, which only the worker opens.
        bare = dataclasses.replace(spec.with_options(setup=None, publish_to=None), function=len, code=())
        first = dataclasses.replace(first, call=b"", keep_open=(), generators={}, placed=frozenset())
        disabled, loggers = logs.snapshot()
        users_loggers = {name: one for name, one in loggers.items() if name.partition(".")[0] != "ray"}
        code = sources.of_code([spec.function, spec.options.setup])
        caller = Caller(os.getcwd(), code, (disabled, users_loggers), warning_relay.snapshot())
        self._actor = _Actor.options(**resources).remote(bare, first, caller)
        self._news = NodeMessage([], [], False, False, False, [], "an unknown node")
        self._baselines: list[DeviceBaseline] = []
        self._unsent: list[Order] = []
        self._unanswered: collections.deque[Order] = collections.deque()
        self._replies: collections.deque[Reply] = collections.deque()
        self._listener: Any = None
        self._streams = {name: CallersStream(name) for name in ("stdout", "stderr")}
        self._loss: BaseException | None = None
        self._is_at_its_end, self._heard_at = False, 0.0

    @classmethod
    def open(cls, spec: StageSpec, first: Request, context: RunContext, demand: Callable[[], Demand]) -> "RemoteRun":
        run = cls(spec, first, context, (asked := demand()).resources)
        try:
            run._wait_for_a_node(asked.awaited, demand)
            while not (run._replies or run._loss):  # it may have to queue on its node too
                context.on_queued()
                context.cancel.check()
                run._exchange(_POLL_SECONDS / 4)
            if (reply := run._next_reply()) and reply.error:
                raise parcels.unpack_error(reply.error)
        except BaseException:
            ray.kill(run._actor)
            raise
        run._listener = context.listener()
        return run

    def _wait_for_a_node(self, awaited: str, demand: Callable[[], Demand]) -> None:
        spec, context, placed = self._spec, self._context, self._actor.__ray_ready__.remote()
        notice, since, checked = Notice(spec.who, context.emit), time.monotonic(), time.monotonic()
        while not ray.wait([placed], timeout=_POLL_SECONDS / 4)[0]:
            context.cancel.check()
            context.on_queued()
            if (now := time.monotonic()) - checked > _SECONDS_BETWEEN_CHECKS:
                checked, awaited = now, demand().awaited  # the only node that suits it may have gone
                if not context.optional():
                    notice.waiting(f"waiting for {awaited}")
            since, most = now if context.optional() else since, spec.options.queue_timeout
            if most is not None and now - since > most + _SECONDS_BETWEEN_CHECKS:  # an actor takes a while to start
                raise StageTimeoutError(
                    f"{spec.who} got no place on the Ray cluster within its queue_timeout of {most:g} s. "
                    f"It was waiting for {awaited}."
                )
        if context.cancel.level:
            raise NotStarted

    @property
    def has_measured(self) -> bool:
        return self._news.has_measured

    @property
    def must_give_way(self) -> bool:
        return self._news.must_give_way

    def baselines(self) -> list[DeviceBaseline]:
        return self._baselines

    def submit(self, job: Job, loan: Loan | None = None) -> Sealed | BaseException | None:
        self.send(job)
        return self.collect()

    def send(self, job: Job, item: int | None = None) -> None:
        copies = self._copies_spool and job.result_to == "spool"
        order = Order(job, item, parcels.files_of(job.request), os.path.getsize(job.result) if copies else None)
        self._unsent.append(order)
        self._unanswered.append(order._replace(files={}))

    def collect(self) -> Sealed | BaseException | None:
        reply = None if self._is_at_its_end else self._next_reply()
        if reply is None or (reply.value is None and reply.error is None):
            self._is_at_its_end = True
            return None
        self.last_job_seconds = reply.seconds
        self._keep(reply, self._unanswered.popleft())
        if self._loss:  # perhaps before its files came
            return None
        return reply.value if isinstance(reply.value, Sealed) else _error_in(reply)

    def is_over(self) -> bool:
        stopped = self._context.cancel.level >= Level.STOP
        return self._is_at_its_end or self._news.is_over or self._loss is not None or stopped

    def stays(self) -> bool:
        if time.monotonic() - self._heard_at > _POLL_SECONDS:
            self._exchange(0.0)
        return not self.is_over()

    def close(self) -> WorkerExit:
        try:
            self._unsent.clear()
            self._exchange(_POLL_SECONDS, closes=True)
            while (reply := self._next_reply()) and not isinstance(reply.value, WorkerExit):
                if reply.error and not self._unanswered:
                    self._loss = _error_in(reply)
                    break
                if self._unanswered and not self._is_at_its_end:
                    self._keep(reply, self._unanswered.popleft())
            if reply and self._unanswered:
                self._keep(reply, self._unanswered[0])
        finally:
            ray.kill(self._actor)  # which gives its resources back
            if self._listener:
                self._listener.close()
        if self._loss or not (reply and isinstance(reply.value, WorkerExit)):
            return self._lost()
        return dataclasses.replace(reply.value, error=_error_in(reply))

    def _lost(self) -> WorkerExit:
        spec, node = self._spec, self._news.node
        error = StageCrashedError(
            f"{spec.who} was lost with its Ray actor at {node}. If that node has gone, set retries to go on elsewhere."
        )
        error.__cause__ = self._loss
        judgement = Judgement(Verdict.UNVERIFIED, f"nothing more was heard from {node}")
        report = Report(
            stage=spec.name,
            label=spec.label,
            status=Status.FAILED,
            verdict=judgement.verdict,
            evidence=judgement.sentence,
            kind=spec.service.kind,
            node=node,
        )
        return WorkerExit(report, judgement, [], error, lost=True)

    def _next_reply(self) -> Reply | None:
        """Wait for the node's next reply. None if the node is lost."""
        while not (self._replies or self._loss):
            self._exchange(_POLL_SECONDS)
        return self._replies.popleft() if self._replies else None

    def _exchange(self, patience: float, *, closes: bool = False) -> None:
        context = self._context
        word = DriverMessage(
            self._unsent, closes, context.optional(), context.cancel.level, context.progress(), patience
        )
        self._unsent, self._heard_at = [], time.monotonic()
        if news := self._ask(self._actor.exchange, word):
            self._news, self._baselines = news, self._baselines or news.baselines
            self._replies += news.replies
            for method, args in news.calls:
                if method == "emit":
                    self._context.emit(*args)
                elif method == "deliver":
                    logs.deliver(args[0]) if isinstance(args[0], Log) else warning_relay.deliver(args[0])
                elif self._listener:
                    getattr(self._listener, method)(*args)
                elif method == "hear":
                    self._streams[args[0]].write(args[1])

    def _ask(self, method: Any, *args: Any) -> Any:
        try:
            return None if self._loss else ray.get(method.remote(*args))
        except ray.exceptions.RayError as error:
            self._loss = error
            return None

    def _keep(self, reply: Reply, order: Order) -> None:
        if reply.spooled:
            with open(order.job.result, "ab") as spool:
                spool.write(reply.spooled)
        folder = order.job.output_dir
        if reply.has_files and not os.path.exists(folder) and (packed := self._ask(self._actor.hand_over, folder)):
            with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
                archive.extractall(folder, filter="tar")


def _error_in(reply: Reply) -> BaseException | None:
    if reply.error is None:
        return None
    try:
        error = parcels.unpack_error(reply.error)
    except Exception as cause:
        return StageError(f"a stage on a Ray node raised an exception that cannot be unpickled here: {cause!r}")
    if "No module named" in str(error):
        exceptions.add_note(error, _MODULES_ADVICE)
    return error
