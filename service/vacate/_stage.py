"""Stages, and the ways to run one."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import os
import shutil
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, Unpack, overload

from vacate_stages import users_code
from vacate_stages.messages import CHECKPOINT_VARIABLE, OUTPUT_VARIABLE, Inherited
from vacate_stages.process import jobs
from vacate_stages.reach import vars_of

from ._core import awaiting, direct, warm
from ._core.cancel import Cancel
from ._core.context import RunContext
from ._core.gate import Outcome
from ._core.randomness import Loan
from ._core.request import inherit
from ._core.spec import SESSION, StageSpec
from ._maps import StageMap
from ._nodes import BoundCall, Node
from ._options import Options, StageOptions
from ._report import Result
from ._sessions import StageSession

P = ParamSpec("P")
T = TypeVar("T")

_local: contextvars.ContextVar[Mapping[str, str]] = contextvars.ContextVar("vacate_local_folders")


class Stage(Generic[P, T]):
    """A function that runs in a worker of its own. Make one with `vacate.stage`."""

    __wrapped__: Callable[P, T]

    def __init__(self, function: Callable[P, T], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._spec = StageSpec(
            function, options.name or _name_of(function), options, code=vars_of(function).get("_runs", ())
        )
        if inspect.isfunction(function):  # tools such as Dagster read a callable object's annotations from here
            vars(self)["__call__"] = functools.wraps(function)(lambda *args, **kwargs: self(*args, **kwargs))
            vars(self)["__signature__"] = inspect.signature(function)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run the stage, and return its value once its processes are dead and its GPU memory is back."""
        return self.with_report(*args, **kwargs).value

    def with_report(self, /, *args: P.args, **kwargs: P.kwargs) -> Result[T]:
        """The same, with the stage's report."""
        return self._call(args, kwargs, Cancel()).result()

    async def aio(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        """A call that leaves the event loop free. Cancelling it ends the stage and waits for its memory."""
        with Loan() as loan:
            call = functools.partial(self._call, args, kwargs, inherited=inherit(self._spec), loan=loan)
            value: T = (await awaiting.finished(call)).result().value
        return value

    def local(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        """For debugging: call the function in this process. Only `setup` applies, and no memory is verified."""
        home = direct.new_home(self._spec)
        previous = _local.set({OUTPUT_VARIABLE: str(home / "files"), CHECKPOINT_VARIABLE: str(home / "checkpoint")})
        try:
            if self._spec.options.setup and not vars(self).get("_is_set_up"):
                jobs.run_to_the_end(self._spec.options.setup())
                vars(self)["_is_set_up"] = True
            value: T = jobs.run_to_the_end(self.__wrapped__(*args, **kwargs))
            return value
        finally:
            _local.reset(previous)
            shutil.rmtree(home / "checkpoint", ignore_errors=True)

    def _call(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        cancel: Cancel,
        inherited: Inherited | None = None,
        loan: Loan | None = None,
    ) -> Outcome:
        context = RunContext(cancel=cancel, inherited=inherited, loan=loan)
        if self._spec.options.keep_warm and not self._spec.options.publish_to:
            return warm.call(self._spec, args, kwargs, context)
        return direct.call(self._spec, args, kwargs, context=context)

    @property
    def map(self) -> StageMap[T]:
        """Call it with items, as ``stage.map(shards)``. It also has `with_report` and `bind`."""
        return StageMap(self._spec)

    def session(self, /, *args: P.args, **kwargs: P.kwargs) -> StageSession[T]:
        """For a ``with`` block, which gets a handle on what the stage returns. That stays in the worker."""
        return StageSession(dataclasses.replace(self._spec, service=SESSION), args, kwargs)

    def options(self, **options: Unpack[StageOptions]) -> "Stage[P, T]":
        """A copy of this stage with other options."""
        return Stage(self.__wrapped__, self._spec.options.changed(options))

    def bind(self, /, *args: Any, **kwargs: Any) -> "Node[T]":
        """A node for `vacate.run`. Nodes among the arguments, also inside lists, tuples and dicts, become values."""
        try:
            if self._signature:
                self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"cannot bind stage {self._spec.name!r}: {error}") from None
        return Node(BoundCall(self._spec, args, kwargs))

    @functools.cached_property
    def _signature(self) -> inspect.Signature | None:
        with contextlib.suppress(TypeError, ValueError):
            return inspect.signature(self.__wrapped__, follow_wrapped=False)
        return None

    def __get__(self, instance: object, owner: type | None = None) -> "Stage[..., T]":
        """As a method, a stage gets a copy of its instance."""
        if instance is None or not inspect.isfunction(self.__wrapped__):
            return self
        return Stage(self.__wrapped__.__get__(instance, owner), self._spec.options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Stage, (self.__wrapped__, self._spec.options)

    def __repr__(self) -> str:
        return f"<vacate.Stage {self._spec.name!r}>"


def spec_of(stage: Stage[..., Any]) -> StageSpec:
    """The spec behind a stage, for vacate's own packages. An attribute would look public to users."""
    return stage._spec


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, T]], /) -> Stage[P, T]: ...
    @overload
    def __call__(self, function: Callable[P, Iterator[T] | AsyncIterator[T]], /) -> Stage[P, Sequence[T]]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> Stage[P, T]: ...


@overload
def stage(function: Callable[P, Coroutine[Any, Any, T]], /, **options: Unpack[StageOptions]) -> Stage[P, T]: ...
@overload
def stage(
    function: Callable[P, Iterator[T] | AsyncIterator[T]], /, **options: Unpack[StageOptions]
) -> Stage[P, Sequence[T]]: ...
@overload
def stage(function: Callable[P, T], /, **options: Unpack[StageOptions]) -> Stage[P, T]: ...
@overload
def stage(**options: Unpack[StageOptions]) -> _Decorator: ...
def stage(function: Any = ..., /, **options: Unpack[StageOptions]) -> Any:
    """Make a function a stage: ``@stage``, ``@stage(gpu_memory="4GiB")`` or ``stage(function, ...)``."""
    checked = Options().changed(options)
    users_code.claim(sys._getframe(1).f_globals.get("__name__"))
    if function is ...:
        return lambda function: stage(function, **options)
    if isinstance(function, Stage):
        return function.options(**options)
    if not callable(function):
        raise TypeError(f"a stage needs a function, not {function!r}; give options by name, as in gpu_memory='4GiB'")
    return Stage(function, checked)


def _name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def output_dir() -> Path:
    """The running stage's own folder for files. It is never moved, so paths into it stay valid."""
    return _own_folder("output_dir", OUTPUT_VARIABLE)


def checkpoint_dir() -> Path:
    """A folder that outlives the running stage's retries and, in a graph, its run. It is removed after success."""
    return _own_folder("checkpoint_dir", CHECKPOINT_VARIABLE)


def _own_folder(function: str, variable: str) -> Path:
    if not (path := _local.get(os.environ).get(variable)):
        raise RuntimeError(f"vacate.{function}() works only inside a stage; call it from the stage's function")
    os.makedirs(path, exist_ok=True)
    return Path(path)
