"""`stage.session`: what a stage returns stays in its worker, and a handle calls it there."""

import atexit
import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, Generic, NoReturn, TypeVar, cast

from vacate_stages.messages import Sealed

from ._core import warm
from ._core.admission.deadlocks import DeadlockGuard
from ._core.cancel import Cancel, Level, NotStarted
from ._core.gate import Outcome, not_released
from ._core.loaded_worker import LoadedWorker
from ._core.randomness import Loan
from ._core.request import Call, inherit
from ._core.spec import StageSpec
from ._errors import MemoryLimitError, MemoryNotReleasedError, StageCrashedError, StageError
from ._events import log
from ._report import Report, Status

T = TypeVar("T")

_left_open: list["StageSession[Any]"] = []  # by `open`, the oldest first
os.register_at_fork(after_in_child=_left_open.clear)


class StageSession(Generic[T]):
    """A context manager, made by `Stage.session`. Its `report` is None until the worker has ended."""

    def __init__(self, spec: StageSpec, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._spec, self._call = spec, (spec.function, args, kwargs)
        self._worker: _Worker | None = None
        self._guard: DeadlockGuard | None = None

    @property
    def report(self) -> Report | None:
        return self._worker.outcome.report if self._worker and self._worker.outcome else None

    def open(self) -> T:
        """Start it outside a `with` block. It stays until `close`, `vacate.release()` or the end of the program."""
        handle = self.__enter__()
        _left_open.append(self)
        atexit.unregister(_close_at_exit)
        atexit.register(_close_at_exit)  # only now, so that it runs before the templates are shut down
        return handle

    def close(self) -> None:
        """End the worker and verify it, as the end of a `with` block does. It does nothing to a closed session."""
        self.__exit__(None, None, None)

    def __enter__(self) -> T:
        if self._guard:
            raise RuntimeError(f"{self._spec.who} is open already. Close it first, or make a second one.")
        self._worker = _Worker(self._spec)
        self._guard = DeadlockGuard({self._worker.start(self._call)})
        return cast(T, Handle(self._worker))

    def __exit__(self, kind: object, error: BaseException | None, frames: TracebackType | None) -> None:
        if self in _left_open:
            _left_open.remove(self)
        if self._guard and self._worker:
            self._guard.close()
            self._guard = None
            self._worker.finish(error)

    def __repr__(self) -> str:
        return f"<vacate {self._spec.who}, {'open' if self._guard else 'closed'}>"


def release() -> list[Report]:
    """End this process's warm workers, and the sessions and servers from `open`. Gives their verified reports."""
    sessions, reports = list(_left_open), list[Report]()
    with contextlib.ExitStack() as ending:  # one that fails does not keep the others open
        ending.callback(lambda: reports.extend(warm.release()))
        for session in sessions:
            ending.callback(session.close)
    return [*(one.report for one in sessions if one.report), *reports]


def _close_at_exit() -> None:
    for session in _left_open[::-1]:
        session.__exit__(SystemExit, leaving := SystemExit(), None)  # which waits for no other thread's call
        for note in getattr(leaving, "__notes__", ()):
            log.warning("vacate: %s", note)


class _Worker:
    def __init__(self, spec: StageSpec) -> None:
        self.spec = spec
        self._loaded = LoadedWorker(spec)
        self._output_dir = str(self._loaded.home / "files")
        self._report = Report(stage=spec.name, status=Status.FAILED, kind="session")  # for a value that cannot be read
        self._told = False  # the user has had the error that it ended with

    @property
    def outcome(self) -> Outcome | None:
        return self._loaded.outcome

    def start(self, call: Call) -> str:
        """Gives its lease's id."""
        loaded, cancel = self._loaded, Cancel()
        try:
            with cancel.deferring_signals(), loaded.turn(cancel), Loan() as loan:
                if (
                    loaded.run(call, inherit(self.spec), loan, self._output_dir) is not None
                    and loaded.loop.worker
                    and not cancel.level
                ):
                    return loaded.loop.worker.lease_id
                loaded.close()
            self._raise_its_error()
        except BaseException:
            with loaded.turn(Cancel()):
                loaded.close()
            raise

    def ask(self, target: tuple[str, str] | None, /, *args: Any, **kwargs: Any) -> Any:
        loaded, cancel = self._loaded, Cancel()
        if os.getpid() != loaded.pid:
            raise StageError(f"{self.spec.who} belongs to the process that opened it. Open another in this fork.")
        with cancel.deferring_signals(), contextlib.suppress(NotStarted), loaded.turn(cancel):
            if worker := loaded.loop.worker:
                with loaded.arguments((target, args, kwargs), _any_arguments) as written, Loan() as loan:
                    job = loaded.job(written, inherit(self.spec), self._output_dir, own_output=False)
                    answer = loaded.submit(worker, job, loan)
                if isinstance(answer, Sealed):
                    return loaded.open_early(answer, self._report)
                if answer is not None:
                    raise answer
                self._told |= loaded.close().error is cancel.interruption is not None  # which is raised in any case
        self._raise_its_error()

    def finish(self, error: BaseException | None) -> None:
        """`error` is what the block is being left with."""
        loaded, cancel = self._loaded, Cancel()
        if os.getpid() != loaded.pid:
            return
        if error:
            loaded.loop.gate.publish_to = None
        if error and (running := loaded.current_call()):  # another thread's, which nobody will wait for now
            running.raise_to(Level.STOP)
        with cancel.deferring_signals():
            with contextlib.suppress(NotStarted), loaded.turn(cancel):
                loaded.close()
            if running := loaded.current_call():
                running.raise_to(Level.STOP)
            with loaded.turn(Cancel()):
                loaded.close()
        outcome, told, self._told = self.outcome, self._told, True
        assert outcome
        outcome.warn()
        unreleased = outcome.unreleased if self.spec.options.on_unreleased == "raise" else None
        if error is not None and not isinstance(error, Exception):  # Ctrl-C, sys.exit and cancellation must go on
            if unreleased and unreleased not in getattr(error, "__notes__", ()):
                error.add_note(unreleased)
        elif unreleased:
            held = not_released(unreleased)
            held.report = outcome.report
            raise held from error or (None if isinstance(outcome.error, MemoryNotReleasedError) else outcome.error)
        elif outcome.error and not (error or told):
            raise outcome.error
        elif isinstance(outcome.error, StageCrashedError | MemoryLimitError) and not told:
            raise outcome.error from error  # the block's error is most likely its consequence

    def _raise_its_error(self) -> NoReturn:
        error, told, self._told = self.outcome.error if self.outcome else None, self._told, True
        if error and not told:
            raise error
        why = "an earlier failure ended its worker" if error else "its `with` block has ended, or it was told to close"
        closed = StageError(f"{self.spec.who} is closed, since {why}. Open a new one with .session(...).")
        closed.report = self.outcome.report if self.outcome else None
        raise closed from error


def _any_arguments(*args: Any, **kwargs: Any) -> None:
    """Stands for a method in messages, since its signature is known only in the worker."""


class Handle:
    """Stands for the value in the worker. Its own names are mangled, so that none hides one of that value's."""

    __slots__ = ("__methods", "__worker")

    def __init__(self, worker: _Worker) -> None:
        self.__worker, self.__methods = worker, set[str]()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__worker.ask(None, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """A method, or a copy of any other attribute."""
        if name.startswith(("__", "_Handle_", "_ipython_", "_repr_")):  # tools probe for these
            raise AttributeError(name)
        if name not in self.__methods:
            is_method, value = self.__worker.ask(("describe", name))
            if not is_method:
                return value
            self.__methods.add(name)
        return _Method(self, name, functools.partial(self.__worker.ask, ("call", name)))

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_Handle_"):
            raise AttributeError(f"{name!r} cannot be set through a session's handle. Call a method that sets it.")
        object.__setattr__(self, name, value)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"the handle of {self.__worker.spec.who} works only in its own process. Pass on its results")

    def __repr__(self) -> str:
        return f"<vacate handle of {self.__worker.spec.who}{', closed' if self.__worker.outcome else ''}>"


class _Method:
    """Something callable in the worker, such as a method or a model's layer."""

    def __init__(self, handle: Handle, name: str, call: Callable[..., Any]) -> None:
        self.__handle, self.__call = handle, call
        self.__name__ = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__call(*args, **kwargs)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"{self.__name__!r} stays in the session's worker and can only be called. "
            f"To use its {name!r}, give the session's object a method that does."
        )

    def __reduce__(self) -> NoReturn:
        self.__handle.__reduce__()
