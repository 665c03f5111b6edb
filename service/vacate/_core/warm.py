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
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vacate_stages.process import launcher
from vacate_stages.transport import pickling, values

from .._errors import VacateError
from .._events import log
from .._report import Report, Status
from . import direct
from .cancel import Cancel, Level, NotStarted
from .direct import Finished
from .gate import Outcome, Sealed, summary
from .running.loaded_worker import LoadedWorker
from .spec import RunContext, StageSpec

MOST_WORKERS = 16


class WarmSlot:
    """Has one warm worker for all the calls that name it. If a worker's memory stays, the next call fails."""

    def __init__(self) -> None:
        self.failure: Outcome | None = None

    def note_end(self, outcome: Outcome) -> None:
        _warn_of(outcome)
        if outcome.error and outcome.unreleased:
            self.failure = outcome

    def take_failure(self) -> Outcome | None:
        failure, self.failure = self.failure, None
        return failure

    def release(self) -> None:
        """End its worker, and raise if that fails."""
        _release(_pool.under(self))
        if (failure := self.take_failure()) and failure.error:
            raise failure.error


class _Pool:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._workers: dict[Hashable, LoadedWorker] = {}  # the one that was used last comes last
        self._lock = threading.RLock()

    def find(self, spec: StageSpec, key: Hashable) -> tuple[LoadedWorker, list[LoadedWorker]]:
        """The worker for this call, and any that it replaces."""
        with self._lock:
            found, replaced = self._workers.pop(key, None), []
            if found is None or found.closed:
                found = LoadedWorker(dataclasses.replace(spec, kind="warm"), _listener(key))
                self._workers = {key: one for key, one in self._workers.items() if not one.closed}
                replaced = [one for one in self._workers.values() if _replaces(spec, one.spec)]
                replaced = replaced or [*self._workers.values()][: max(0, len(self._workers) + 1 - MOST_WORKERS)]
                atexit.unregister(_release_at_exit)
                atexit.register(_release_at_exit)  # here, since a worker forgets what was registered before its fork
            self._workers[key] = found
            return found, replaced

    def under(self, key: Hashable) -> list[LoadedWorker]:
        with self._lock:
            return [self._workers[key]] if key in self._workers else []

    def all(self) -> list[LoadedWorker]:
        with self._lock:
            return list(self._workers.values())


_pool = _Pool()
_call_numbers = itertools.count(1)


def call(
    spec: StageSpec, args: Sequence[Any], kwargs: Mapping[str, Any], cancel: Cancel, owner: WarmSlot | None = None
) -> Finished:
    began = time.monotonic()
    if (key := owner or _key(spec)) is None:
        return direct.call(spec, args, kwargs)  # which says what it is that cannot be pickled
    with cancel.deferring_signals(), contextlib.suppress(NotStarted):
        while True:
            resident, replaced = _pool.find(spec, key)
            for outcome in _end_all(replaced, cancel):
                _warn_of(outcome)
            if resident.may_wait_for_us:  # a call of its own either runs, or says what is in its way
                return direct.call(spec, args, kwargs, context=RunContext(cancel=cancel))
            with resident.turn(cancel):
                if not resident.closed:
                    try:
                        return _call(resident, spec.function, (None, args, kwargs), began, owner)
                    finally:
                        if resident.session is None:
                            resident.close()
    return Finished(Outcome(Report(stage=spec.name, status=Status.SKIPPED, kind="warm")))


def _call(
    resident: LoadedWorker, function: Any, call: tuple[None, Any, Any], began: float, owner: WarmSlot | None
) -> Finished:
    written, output_dir = resident.write(call, function), f"{resident.home}/files-{next(_call_numbers)}"
    try:
        classes = {one: pickling.digest(one) for one in written.pickler.by_value if isinstance(one, type)}
        if any(resident.classes.get(one, digest) != digest for one, digest in classes.items()) and resident.session:
            resident.end()  # a worker keeps the first copy of a class
            _warn_of(resident.tries.outcome())
            resident.start_afresh()
        resident.classes |= classes
        while True:
            if owner and (failure := owner.take_failure()):
                return Finished(failure)
            if not (resident.session or _load(resident, function, written, output_dir)):
                break
            assert resident.session
            answer = resident.session.submit(resident.job(written, output_dir, own_output=True))
            if answer is not None:
                resident.tries.retries = resident.spec.options.retries
                return _early(resident, answer, resident.session.report_so_far(output_dir, began))
            resident.end()
            if resident.tries.last.while_idle and resident.tries.last.report.calls:  # it had served its turn
                _listener(owner)(resident.tries.outcome())
                resident.start_afresh()
            elif not resident.tries.again():
                break
        return Finished.of(resident.tries.outcome())
    finally:
        resident.forget(written)


def _listener(key: Hashable) -> Callable[[Outcome], None]:
    return key.note_end if isinstance(key, WarmSlot) else _warn_of


def _load(resident: LoadedWorker, function: Any, first: values.Written, output_dir: str) -> bool:
    return resident.load((functools.partial, (function,), {}), Path(output_dir), first.libraries(function))


def _early(resident: LoadedWorker, answer: Sealed | BaseException, report: Report) -> Finished:
    if isinstance(answer, Sealed):
        return Finished(Outcome(report), resident.open_early(answer, report))
    report = dataclasses.replace(report, status=Status.FAILED, error=summary(answer))
    if isinstance(answer, VacateError) and answer.report is None:
        answer.report = report
    return Finished(Outcome(report, answer))


def _key(spec: StageSpec) -> Hashable | None:
    """All that a fresh worker would be started with. None if the function cannot be pickled."""
    try:
        code = pickling.digest(spec.function)
    except Exception:
        return None
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        cwd = None
    options = {**vars(spec.options), "env": tuple(spec.options.environment().items())}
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
    return _release(_pool.all())


def _release(residents: Sequence[LoadedWorker]) -> list[Report]:
    cancel, outcomes = Cancel(), []
    with cancel.deferring_signals():
        outcomes = _end_all(residents, cancel)
    for outcome in outcomes:
        outcome.warn()
    if failed := next((outcome.error for outcome in outcomes if outcome.error), None):
        raise failed
    return [outcome.report for outcome in outcomes]


def _end_all(residents: Sequence[LoadedWorker], cancel: Cancel) -> list[Outcome]:
    outcomes = []
    for resident in (one for one in residents if not one.may_wait_for_us):
        with contextlib.suppress(NotStarted), resident.turn(cancel):
            if resident.session:
                resident.close()
                outcomes.append(resident.tries.outcome())
    return outcomes


def _release_at_exit() -> None:
    for resident in _pool.all():
        if running := resident.current_call():  # in a daemon thread, which nobody waits for
            running.raise_to(Level.STOP)
    for outcome in _end_all(_pool.all(), Cancel()):
        _warn_of(outcome)
    launcher.shutdown()  # its own turn may have come first, while these workers still needed their templates


def _warn_of(outcome: Outcome) -> None:
    """No call is waiting for this worker's end, so the log is the only place to say what went wrong."""
    error = outcome.error
    for text in (*outcome.warnings, *([summary(error), *getattr(error, "__notes__", ())] if error else ())):
        log.warning("vacate: a warm worker has ended: %s", text)
