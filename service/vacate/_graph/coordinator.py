"""Run a graph: each node once, and none before all its inputs are published, or can be read as they come.

Every running stage has a thread. Scheduling and the user's hook stay in the calling thread.
"""

import contextlib
import contextvars
import dataclasses
import functools
import heapq
import itertools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

from vacate_monitors import drivers
from vacate_stages import reach

from .. import _progress_bars
from .._core import executors, scheduler_signals
from .._core.cancel import Cancel, Level
from .._core.context import RunContext
from .._core.gate import Outcome
from .._core.maps.streams import UpstreamFailed
from .._core.running import diagnosis, preloads
from .._errors import StageError, VacateError
from .._events import Event, EventKind
from .._nodes import Node
from .._options import positive_count
from .._report import Report, Result, Status
from .._store.journal import Journal
from .._store.workspace import GraphRun, Workspace
from .console import Console
from .graph import Graph, Step, with_values
from .tasks import Task, Tasks

K = TypeVar("K")
T = TypeVar("T")
ExecutorName = Literal["local", "ray"] | None

_LAST_EVENTS = {Status.WITHHELD: EventKind.WITHHELD, Status.FAILED: EventKind.FAILED, Status.SKIPPED: EventKind.SKIPPED}
_STAGES_TO_WARM_UP = 20


@overload
def run(
    node: Node[T],
    workspace: str | os.PathLike[str] = ...,
    resume: bool = ...,
    max_workers: int | None = ...,
    on_event: Callable[[Event], object] | None = ...,
    *,
    keep_going: bool = ...,
    executor: ExecutorName = ...,
) -> Result[T]: ...
@overload
def run(
    node: list[Node[T]],
    workspace: str | os.PathLike[str] = ...,
    resume: bool = ...,
    max_workers: int | None = ...,
    on_event: Callable[[Event], object] | None = ...,
    *,
    keep_going: bool = ...,
    executor: ExecutorName = ...,
) -> Result[list[T]]: ...
@overload
def run(
    node: dict[K, Node[T]],
    workspace: str | os.PathLike[str] = ...,
    resume: bool = ...,
    max_workers: int | None = ...,
    on_event: Callable[[Event], object] | None = ...,
    *,
    keep_going: bool = ...,
    executor: ExecutorName = ...,
) -> Result[dict[K, T]]: ...
@overload
def run(
    node: Any,
    workspace: str | os.PathLike[str] = ...,
    resume: bool = ...,
    max_workers: int | None = ...,
    on_event: Callable[[Event], object] | None = ...,
    *,
    keep_going: bool = ...,
    executor: ExecutorName = ...,
) -> Result[Any]: ...
def run(
    node: Any,
    workspace: str | os.PathLike[str] = ".vacate",
    resume: bool = False,
    max_workers: int | None = None,
    on_event: Callable[[Event], object] | None = None,
    *,
    keep_going: bool = False,
    executor: ExecutorName = None,
) -> Result[Any]:
    """Run a node, or a list or dict of nodes, with all that they depend on.

    The result's value has the shape of `node`. After a failure, running stages finish, the rest
    are skipped, and the first failure is raised. With `keep_going`, only what depends on a failure
    is skipped. With `resume`, stored results are reused. With `executor="ray"`, the stages run on a Ray cluster.
    """
    max_workers = None if max_workers is None else positive_count("max_workers", max_workers, ", or None")
    if on_event is not None and not callable(on_event):
        raise TypeError(f"on_event must be a function that takes an Event, not {on_event!r}")
    return run_graph(Graph(node), workspace, resume, max_workers, on_event, keep_going, executor=executor)


def run_graph(
    graph: Graph,
    workspace: str | os.PathLike[str],
    resume: bool,
    max_workers: int | None,
    on_event: Callable[[Event], object] | None,
    keep_going: bool,
    on_begin: Callable[[Journal], object] = lambda journal: None,
    executor: str | None = None,
) -> Result[Any]:
    cluster, place = executors.named(executor), Workspace(workspace)
    if cluster:
        cluster.check_shared(place.root)
    finals = sorted({graph.steps[final].name for final in graph.finals})
    journal = Journal(place, finals)
    on_begin(journal)
    with (
        contextlib.closing(GraphRun(place, journal.folder)) as claims,
        contextlib.closing(Tasks(graph, claims, resume, keep_going, drivers.system(), cluster)) as tasks,
        _progress_bars.showing(len(graph.steps)) as show,
    ):
        most = max_workers or max(4, cluster.slots() if cluster else len(os.sched_getaffinity(0)))
        coordinator = _Coordinator(graph, journal, tasks, most, [*filter(None, (show, on_event))], keep_going)
        if not (resume or cluster):
            first = itertools.islice(graph.steps.values(), _STAGES_TO_WARM_UP)
            preloads.warm_up(list({id(step.call.spec): step.call.spec for step in first}.values()))
        while True:
            coordinator.run()
            try:
                value = with_values(graph.target, functools.cache(tasks.value_of))
            except StageError:
                if not tasks.unloadable:
                    raise
            else:
                claims.succeed()
                return Result(value, list(coordinator.reports.values()))


def _event(step: Step, kind: EventKind, message: str, **more: Any) -> Event:
    return Event(kind=kind, stage=step.name, index=step.index, label=step.call.spec.label, message=message, **more)


class _Coordinator:
    def __init__(
        self,
        graph: Graph,
        journal: Journal,
        tasks: Tasks,
        most: int,
        hearers: list[Callable[[Event], object]],
        keep_going: bool,
    ) -> None:
        self.reports: dict[Step, Report] = {}
        self._graph, self._journal, self._tasks, self._most, self._hearers = graph, journal, tasks, most, hearers
        self._cancel = Cancel()
        self._missing = {step: len(step.inputs) for step in graph.steps.values()}
        self._ready: list[tuple[int, bool, int, Step]] = []  # a heap
        self._offered: set[Step] = set()  # those that are ready, running or over
        self._turns, self._console = itertools.count(), Console(journal.folder)
        for step in self._missing:
            self._offer(step)
        self._running: dict[Step, tuple[threading.Thread, Task]] = {}
        self._news: queue.SimpleQueue[tuple[Step, Event | Outcome]] = queue.SimpleQueue()
        self._failure: BaseException | None = None
        self._after_failure = Level.NONE if keep_going else Level.SKIP

    def run(self) -> None:
        with self._cancel.deferring_signals():
            try:
                self._schedule()
            finally:
                if self._running:
                    self._cancel.raise_to(Level.STOP)
                for thread, _ in self._running.values():
                    if thread.ident:
                        thread.join()
            for step in self._missing:
                if step not in self.reports:
                    self._finish(step, Outcome(Report(stage=step.name, status=Status.SKIPPED)), None)
            if self._cancel.level is Level.DRAIN:
                self._fail(scheduler_signals.terminated(), Level.DRAIN)
        if unsynced := self._tasks.syncs.wait():
            self._fail(unsynced, self._after_failure)
        if self._failure is not None:
            own = getattr(self._failure, "reports", [])  # a user's exception may have an attribute of that name
            if isinstance(own, list | tuple) and all(isinstance(one, Report) for one in own):
                vars(self._failure)["reports"] = list(self.reports.values())
            raise self._failure

    def _schedule(self) -> None:
        while True:
            if unsynced := self._tasks.syncs.failure:
                self._fail(unsynced, self._after_failure)
            while self._ready and len(self._running) < self._most and not self._cancel.level and self._news.empty():
                self._pick(heapq.heappop(self._ready)[-1])
            if not self._running:
                if self._cancel.level or not self._tasks.unloadable:
                    return
                self._take_back(self._tasks.discard_unloadable())
                continue
            try:
                step, news = self._news.get(timeout=0.2)  # a signal that another thread takes does not wake us
            except queue.Empty:
                continue
            if isinstance(news, Event):
                self._tell(news)
            else:
                thread, task = self._running.pop(step)
                thread.join()
                if not (news.error and self._tasks.note_unloadable_inputs(step, news.error)):
                    self._finish(step, news, task.attempt)
                self._tasks.end_stream(step)

    def _offer(self, step: Step) -> None:
        """Mark the step as ready if it can begin. A map that reads a running step goes first within its priority."""
        missing = self._missing[step]
        if step not in self._offered and missing <= len(self._tasks.streams) and self._tasks.can_begin(step):
            self._offered.add(step)
            heapq.heappush(self._ready, (-step.call.spec.options.priority, not missing, next(self._turns), step))

    def _pick(self, step: Step) -> None:
        if self._tasks.can_begin(step):
            self._begin(step)
        else:  # what it was to read has failed meanwhile
            self._offered.discard(step)

    def _take_back(self, steps: list[Step]) -> None:
        """Run these steps again, with all that depends on them."""
        again = set(reach.walk(steps, lambda step: step.consumers))
        for step in again:
            self.reports.pop(step, None)
            self._offered.discard(step)
            self._tasks.published.pop(step.node, None)
        for step in sorted(again, key=lambda step: step.index):
            self._missing[step] = sum(source.node not in self._tasks.published for source in step.inputs)
            self._offer(step)

    def _begin(self, step: Step) -> None:
        try:
            task = self._tasks.prepare(step)
        except (VacateError, OSError) as cause:
            self._finish(step, Outcome.never_ran(step.name, diagnosis.of_refusal(step.call.spec, cause)), None)
            return
        self._tell(_event(step, EventKind.QUEUED, task.note))
        work = functools.partial(contextvars.copy_context().run, self._work, step, task)
        thread = threading.Thread(target=work, name=f"vacate-{step.name}")
        self._running[step] = thread, task
        thread.start()
        for consumer in step.consumers if step in self._tasks.streams else ():
            self._offer(consumer)

    def _work(self, step: Step, task: Task) -> None:
        def emit(kind: EventKind, message: str, done: int | None = None, total: int | None = None) -> None:
            self._news.put((step, _event(step, kind, message, done=done, total=total)))

        output = self._console.output_of(step.call.spec, task.attempt)
        try:
            outcome = task.work(
                RunContext(
                    self._tasks.driver, self._cancel, emit, listener=output.listener, executor=self._tasks.executor
                )
            )
        except BaseException as error:
            refusal = (
                diagnosis.of_refusal(step.call.spec, error)
                if isinstance(error, OSError) and not step.call.map
                else error
            )
            outcome = Outcome.never_ran(step.name, refusal)
        output.close(outcome.error)
        if isinstance(outcome.error, UpstreamFailed):
            report = dataclasses.replace(outcome.report, status=Status.SKIPPED, error=outcome.unreleased)
            outcome = dataclasses.replace(outcome, report=report, error=None)
        self._news.put((step, outcome))

    def _finish(self, step: Step, outcome: Outcome, attempt: str | None) -> None:
        report = self.reports[step] = dataclasses.replace(outcome.report, label=step.call.spec.label)
        kind = _LAST_EVENTS.get(report.status, EventKind.PUBLISHED)
        inputs, workers = (
            [source.index for source in step.inputs],
            [(one.report, one.timeline) for one in outcome.workers],
        )
        attempt = outcome.published.folder.name if outcome.published else attempt
        self._journal.keep(step.index, inputs, report, outcome.timeline, attempt, workers)
        if outcome.error is not None:
            self._fail(outcome.error, self._after_failure)
        elif outcome.published:
            sealed = outcome.published._replace(lazy=bool(step.call.map and step.call.map.lazy))
            self._tasks.published[step.node] = Outcome(report, published=sealed)
            for consumer in step.consumers:
                self._missing[consumer] -= 1
                self._offer(consumer)
        self._tell(_event(step, kind, report.error or "", report=report))
        try:
            outcome.warn()
        except Warning as error:
            self._fail(error, self._after_failure)

    def _tell(self, event: Event) -> None:
        try:
            for hear in self._hearers:
                hear(event)
        except BaseException as error:
            self._fail(error, Level.STOP)

    def _fail(self, error: BaseException, level: Level) -> None:
        self._failure = error if self._failure is None else self._failure
        self._cancel.raise_to(level)
