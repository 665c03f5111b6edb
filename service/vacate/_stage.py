"""Stages, and the nodes that bind them to arguments."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, NamedTuple, NoReturn, ParamSpec, TypeVar, Unpack, overload

from vacate_stages.messages import OUTPUT_VARIABLE

from ._core import direct
from ._core.spec import StageSpec
from ._options import Options, StageOptions
from ._report import Result

P = ParamSpec("P")
T = TypeVar("T")


class Stage(Generic[P, T]):
    """A function that runs in a worker of its own. Make one with `vacate.stage`."""

    __wrapped__: Callable[P, T]

    def __init__(self, function: Callable[P, T], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._spec = StageSpec(function, options.name or _name_of(function), options)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run the stage, and return its value once its processes are dead and its GPU memory is back."""
        return self.with_report(*args, **kwargs).value

    def with_report(self, /, *args: P.args, **kwargs: P.kwargs) -> Result[T]:
        """The same, with the stage's report."""
        return direct.call(self._spec, args, kwargs).result()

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


class BoundCall(NamedTuple):
    spec: StageSpec
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Node(Generic[T]):
    """A stage with its arguments, which it holds by reference. Nothing runs until `vacate.run`."""

    __slots__ = ("_call",)

    def __init__(self, call: BoundCall) -> None:
        self._call = call

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} has no value here. A node can be given only to vacate.run or to bind, "
            "by itself or inside lists, tuples and dicts"
        )

    def __repr__(self) -> str:
        return f"<vacate.Node {self._call.spec.name!r}>"


def spec_of(stage: Stage[..., Any]) -> StageSpec:
    """For vacate's own packages, as is `call_of`: an attribute would look public to users."""
    return stage._spec


def call_of(node: Node[Any]) -> BoundCall:
    return node._call


@overload
def stage(function: Callable[P, T], /, **options: Unpack[StageOptions]) -> Stage[P, T]: ...
@overload
def stage(**options: Unpack[StageOptions]) -> Callable[[Callable[P, T]], Stage[P, T]]: ...
def stage(function: Any = ..., /, **options: Unpack[StageOptions]) -> Any:
    """Make a function a stage: ``@stage``, ``@stage(gpu_memory="4GiB")`` or ``stage(function, ...)``."""
    checked = Options().changed(options)
    if function is ...:
        return lambda function: stage(function, **options)
    if isinstance(function, Stage):
        return function.options(**options)
    if not callable(function):
        raise TypeError(f"a stage needs a function, not {function!r}; give options by name, as in gpu_memory='4GiB'")
    for kind, test in _LAZY_KINDS.items():
        if test(function) or test(type(function).__call__):
            raise TypeError(
                f"{_name_of(function)} is {kind}, whose work would happen after its worker is gone; "
                "wrap it in a plain function that returns the finished result"
            )
    return Stage(function, checked)


_LAZY_KINDS: dict[str, Callable[[object], bool]] = {
    "a generator function": inspect.isgeneratorfunction,
    "an async function": inspect.iscoroutinefunction,
    "an async generator function": inspect.isasyncgenfunction,
}


def _name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def output_dir() -> Path:
    """The running stage's own folder for files. It is never moved, so paths into it stay valid."""
    if OUTPUT_VARIABLE not in os.environ:
        raise RuntimeError("vacate.output_dir() works only inside a stage; call it from the stage's function")
    folder = Path(os.environ[OUTPUT_VARIABLE])
    folder.mkdir(parents=True, exist_ok=True)
    return folder
