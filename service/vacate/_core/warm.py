"""Answer calls from workers that stay until their room is wanted. Each serves one function in one setting."""

import atexit
import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import threading
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from vacate_stages import reach
from vacate_stages.inheritance import module_data
from vacate_stages.messages import Sealed
from vacate_stages.process import launcher
from vacate_stages.transport import digests

from .._errors import VacateError
from .._events import log
from .._report import Report, Status
from . import direct, request
from .cancel import Cancel, Level, NotStarted
from .context import RunContext
from .gate import Outcome, summary
from .loaded_worker import LoadedWorker
from .running.worker_run import WorkerRun
from .spec import WARM, StageSpec
from .worker_exit import WorkerExit

MOST_WORKERS = 16


class _Entry:
    """A worker in the pool, with what is needed to tell whether it is still up to date."""

    def __init__(self, spec: StageSpec, *, is_named: bool) -> None:
        self.worker = LoadedWorker(dataclasses.replace(spec, service=WARM), self.note_end)
        self._is_named = is_named
        self.brought: dict[Hashable, bytes] = {}  # digests of the classes and modules' data that came with arguments
        self.unreported: Outcome | None = None  # a named worker's memory has stayed, and no call has failed for that

    @property
    def is_spent(self) -> bool:
        return bool(self.worker.outcome and not self.unreported)

    def note_end(self, outcome: Outcome) -> None:
        """Record the end of a worker for which no call is waiting."""
        self.unreported = outcome if self._is_named and outcome.error and outcome.unreleased else None
        _warn_of(outcome)

    def take_unreported(self) -> Outcome | None:
        failure, self.unreported = self.unreported, None
        return failure


class _Pool:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}  # the one that was used last comes last
        self._lock = threading.RLock()
        self.call_numbers = itertools.count(1)

    def find(self, spec: StageSpec, key: Hashable) -> tuple[_Entry, list[_Entry]]:
        """The entry for this call, and any that it replaces."""
        with self._lock:
            found, replaced = self._entries.pop(key, None), []
            if found is None or found.is_spent:
                self._entries = {key: one for key, one in self._entries.items() if not one.is_spent}
                live = [one for one in self._entries.values() if not one.worker.outcome]
                replaced = [one for one in live if _replaces(spec, one.worker.spec)]
                replaced = replaced or live[: max(0, len(live) + 1 - MOST_WORKERS)]
                found = _Entry(spec, is_named=isinstance(key, str))
                atexit.unregister(_release_at_exit)
                atexit.register(_release_at_exit)  # here, since a worker forgets what was registered before its fork
            self._entries[key] = found
            return found, replaced

    def entries(self, name: str | None = None) -> list[_Entry]:
        with self._lock:
            return [entry for key, entry in self._entries.items() if name in (None, key)]


_pool = _Pool()


def call(
    spec: StageSpec, args: Sequence[Any], kwargs: Mapping[str, Any], context: RunContext, name: str | None = None
) -> Outcome:
    """Have a warm worker answer. Calls with one `name` share a worker, and if its memory stays, the next one fails."""
    began, cancel = time.monotonic(), context.cancel
    context = dataclasses.replace(context, inherited=context.inherited or request.inherit(spec))
    try:
        key = name or _key(spec)
    except Exception:
        return direct.call(spec, args, kwargs, context=context)  # which says what it is that cannot be pickled
    with cancel.deferring_signals(), contextlib.suppress(NotStarted), context.lending() as loan:
        context = dataclasses.replace(context, loan=loan)
        while True:
            entry, replaced = _pool.find(spec, key)
            for outcome in _end_all(replaced, cancel):
                _warn_of(outcome)
            if entry.worker.may_wait_for_us:  # a call of its own either runs, or says what is in its way
                return direct.call(spec, args, kwargs, context=context)
            with entry.worker.turn(cancel):
                if answered := entry.take_unreported() or _call(entry, spec, (None, args, kwargs), context, began):
                    return answered
    return Outcome(Report(stage=spec.name, status=Status.SKIPPED, kind="warm"))


def _call(
    entry: _Entry, spec: StageSpec, call: tuple[None, Any, Any], context: RunContext, began: float
) -> Outcome | None:
    """Have this entry's worker answer the call. None if it cannot, so that a new worker is needed."""
    worker, loop = entry.worker, entry.worker.loop
    assert context.inherited and context.loan
    if worker.outcome:
        return None

    def has_served_its_turn(ended: WorkerExit) -> bool:
        return ended.while_idle and bool(ended.report.calls)

    with worker.arguments(call, spec.function) as written:
        brought: dict[Hashable, bytes] = {place[:2]: digests.of(place.value) for place in written.data.places}
        brought |= {one: digests.of(one) for one in written.pickler.by_value if isinstance(one, type)}
        if any(entry.brought.get(one, digest) != digest for one, digest in brought.items()):
            worker.close(entry.note_end)  # a worker keeps the first copy of each
            return None
        entry.brought |= brought
        loop.context = dataclasses.replace(loop.context, goes_on=context.goes_on)
        output_dir = f"{worker.home}/files-{next(_pool.call_numbers)}"
        answer = worker.run(
            (functools.partial, (spec.function,), {}),
            context.inherited,
            context.loan,
            output_dir,
            lambda: written.libraries(spec.function),
            worker.job(written, context.inherited, output_dir, own_output=True),
            lambda ended: not has_served_its_turn(ended) and loop.again(ended),
        )
        if answer is not None and isinstance(loop.worker, WorkerRun):
            return _early(worker, answer, loop.worker.report_so_far(output_dir, began))
        if loop.exits and has_served_its_turn(loop.exits[-1]):
            worker.close(entry.note_end)
            return None
        return worker.close()


def _early(worker: LoadedWorker, answer: Sealed | BaseException, report: Report) -> Outcome:
    if isinstance(answer, Sealed):
        return Outcome(report, value=worker.open_early(answer, report))
    report = dataclasses.replace(report, status=Status.FAILED, error=summary(answer))
    if isinstance(answer, VacateError) and answer.report is None:
        answer.report = report
    return Outcome(report, answer)


def _key(spec: StageSpec) -> Hashable:
    """All that a fresh worker would be started with."""
    functions = spec.function, spec.options.setup
    code = digests.of((*functions, *module_data.find(reach.Reached(functions)).places))
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        cwd = None
    options = {**vars(spec.options), "env": tuple(spec.options.environment().items()), "setup": None}
    return code, spec.name, tuple(options.values()), cwd, tuple(sys.path)


def _replaces(spec: StageSpec, earlier: StageSpec) -> bool:
    """Whether it is the same stage after a change, such as of a global, or a notebook's cell that is run again."""
    new, old = spec.function, earlier.function
    if new is old:
        return spec.options == earlier.options
    names = [(getattr(one, "__module__", None), getattr(one, "__qualname__", "<lambda>")) for one in (new, old)]
    same_name = names[0] == names[1] and "<lambda>" not in names[0][1]
    return same_name and getattr(new, "__code__", None) is not getattr(old, "__code__", None)


def release() -> list[Report]:
    """End this process's warm workers, each after its current call, and give their reports once they are verified."""
    return _release(_pool.entries())


def release_named(name: str) -> None:
    """End the worker of that name. This raises if its memory stays, or if that of an earlier one has."""
    _release(entries := _pool.entries(name))
    for failure in filter(None, (entry.take_unreported() for entry in entries)):
        failure.result()


def _release(entries: Sequence[_Entry]) -> list[Report]:
    cancel, outcomes = Cancel(), []
    with cancel.deferring_signals():
        outcomes = _end_all(entries, cancel)
    for outcome in outcomes:
        outcome.warn()
    if failed := next((outcome.error for outcome in outcomes if outcome.error), None):
        raise failed
    return [outcome.report for outcome in outcomes]


def _end_all(entries: Sequence[_Entry], cancel: Cancel) -> list[Outcome]:
    outcomes = []
    for entry in (one for one in entries if not one.worker.may_wait_for_us):
        with contextlib.suppress(NotStarted), entry.worker.turn(cancel):
            if entry.worker.loop.worker:
                outcomes.append(entry.worker.close())
    return outcomes


def _release_at_exit() -> None:
    for entry in _pool.entries():
        if running := entry.worker.current_call():  # in a daemon thread, which nobody waits for
            running.raise_to(Level.STOP)
    for outcome in _end_all(_pool.entries(), Cancel()):
        _warn_of(outcome)
    launcher.shutdown()  # its own turn may have come first, while these workers still needed their templates


def _warn_of(outcome: Outcome) -> None:
    """Log what went wrong at the end of a worker for which no call is waiting."""
    error = outcome.error
    for text in (*outcome.warnings, *([summary(error), *getattr(error, "__notes__", ())] if error else ())):
        log.warning("vacate: a warm worker has ended: %s", text)
