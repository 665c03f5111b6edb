"""`stage.map`: one worker takes item after item, so what it caches is loaded once."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack, overload

from . import _progress_bars
from ._core import executors
from ._core.context import RunContext
from ._core.maps import mapping
from ._core.spec import MAP, StageSpec
from ._events import Event, EventKind
from ._nodes import BoundCall, Node
from ._options import positive_count
from ._report import Result

T = TypeVar("T")
Items = Iterable[Any] | Node[Any]


class _Basics(TypedDict, total=False):
    kwargs: Mapping[str, Any] | None
    concurrency: int | None
    batch_size: int | None


class _Settings(_Basics, total=False):
    lazy: Literal[False]


class _CallSettings(_Settings, total=False):
    executor: Literal["local", "ray"] | None


class _LazySettings(_Basics, total=False):
    return_exceptions: bool


class _LazyCallSettings(_LazySettings, total=False):
    executor: Literal["local", "ray"] | None


class StageMap(Generic[T]):
    """Like the built-in `map`, with `kwargs` given to every item. `concurrency` is the most workers at once."""

    def __init__(self, spec: StageSpec) -> None:
        self._spec = dataclasses.replace(spec, service=MAP)

    @overload
    def __call__(
        self, *iterables: Iterable[Any], return_exceptions: Literal[False] = False, **settings: Unpack[_CallSettings]
    ) -> list[T]: ...
    @overload
    def __call__(
        self, *iterables: Iterable[Any], return_exceptions: bool, **settings: Unpack[_CallSettings]
    ) -> list[T | Exception]: ...
    @overload
    def __call__(self, *iterables: Iterable[Any], lazy: bool, **settings: Unpack[_LazyCallSettings]) -> Sequence[T]: ...
    def __call__(self, *iterables: Iterable[Any], **settings: Any) -> Any:
        """The items' values in order, once every worker is dead and its GPU memory is back."""
        return self.with_report(*iterables, **settings).value

    @overload
    def with_report(
        self, *iterables: Iterable[Any], return_exceptions: Literal[False] = False, **settings: Unpack[_CallSettings]
    ) -> Result[list[T]]: ...
    @overload
    def with_report(
        self, *iterables: Iterable[Any], return_exceptions: bool, **settings: Unpack[_CallSettings]
    ) -> Result[list[T | Exception]]: ...
    @overload
    def with_report(
        self, *iterables: Iterable[Any], lazy: bool, **settings: Unpack[_LazyCallSettings]
    ) -> Result[Sequence[T]]: ...
    def with_report(self, *iterables: Iterable[Any], **settings: Any) -> Result[Any]:
        """The same, with a report for each worker."""
        executor = settings.pop("executor", None)
        kwargs, options = _checked(**settings)
        if any(isinstance(one, Node) for one in iterables):
            raise TypeError(f"a node has no items yet; give {self._spec.name}.map.bind(node) to vacate.run")
        check_iterables(self._spec, iterables)
        with _progress_bars.showing() as show:

            def emit(kind: EventKind, message: str, done: int | None = None, total: int | None = None) -> None:
                if show:
                    show(Event(kind=kind, stage=self._spec.name, message=message, done=done, total=total))

            caller = RunContext(emit=emit, executor=executors.named(executor))
            outcome = mapping.call(self._spec, iterables, kwargs, options, caller)
        return Result(outcome.result().value, [worker.report for worker in outcome.workers])

    @overload
    def bind(
        self, *iterables: Items, return_exceptions: Literal[False] = False, **settings: Unpack[_Settings]
    ) -> Node[list[T]]: ...
    @overload
    def bind(
        self, *iterables: Items, return_exceptions: bool, **settings: Unpack[_Settings]
    ) -> Node[list[T | Exception]]: ...
    @overload
    def bind(self, *iterables: Items, lazy: bool, **settings: Unpack[_LazySettings]) -> Node[Sequence[T]]: ...
    def bind(self, *iterables: Items, **settings: Any) -> Node[Any]:
        """A node for `vacate.run`. Each iterable may be a node, or a list that holds nodes."""
        kwargs, options = _checked(**settings)
        check_iterables(self._spec, iterables)
        once = tuple(ReadOnce(one, self._spec) if isinstance(one, Iterator) else one for one in iterables)
        return Node(BoundCall(self._spec, once, kwargs, options))

    def __repr__(self) -> str:
        return f"<vacate map of {self._spec.who}>"


def _checked(**given: Any) -> tuple[dict[str, Any], mapping.MapOptions]:
    kwargs, concurrency = given.pop("kwargs", None) or {}, given.pop("concurrency", None)
    flags = {name: given.pop(name, False) for name in ("return_exceptions", "lazy")}
    batch_size = given.pop("batch_size", None)
    if "executor" in given:
        raise TypeError("a node runs where its graph does; give executor to vacate.run")
    for name in given:
        raise TypeError(
            f"map takes kwargs, concurrency, batch_size, lazy and return_exceptions, not {name!r}. For an argument "
            f"of the function, write kwargs={{{name!r}: ...}}; for an option of the stage, use .options(...)"
        )
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise TypeError(f"kwargs must be a dict of the keyword arguments for every item, not {type(kwargs).__name__}")
    concurrency = None if concurrency is None else positive_count("concurrency", concurrency, ", or None")
    batch_size = None if batch_size is None else positive_count("batch_size", batch_size, ", or None")
    for name in (one for one in flags if not isinstance(flags[one], bool)):
        raise TypeError(f"{name} must be True or False, not {flags[name]!r}")
    return dict(kwargs), mapping.MapOptions(concurrency, batch_size=batch_size, **flags)


def check_iterables(spec: StageSpec, iterables: Sequence[Any]) -> None:
    if not iterables:
        raise TypeError(
            f"the map of {spec.who} needs items; give it a list, or one for each of the function's arguments"
        )
    for one in iterables:
        iterable = isinstance(one, Iterable | Node) or hasattr(one, "__getitem__")
        if not iterable or isinstance(one, str | bytes | os.PathLike):
            raise TypeError(
                f"the map of {spec.who} needs a list or another iterable of items, and was given a single "
                f"{type(one).__name__}. Put it in a list, or in kwargs if every item should get it"
            )
        if hasattr(type(one), "columns"):
            raise TypeError(
                f"the map of {spec.who} was given a {type(one).__name__}, and would go through its columns. "
                "Give it one column, a list of rows such as frame.to_dict('records'), or a list of smaller frames"
            )
    if len(lengths := dict.fromkeys(len(one) for one in iterables if isinstance(one, Sized))) > 1:
        raise ValueError(
            f"the map of {spec.who} was given iterables of {' and '.join(map(str, lengths))} items. "
            "Make them equally long, or put what every item shares in kwargs"
        )


class ReadOnce:
    """An iterator that is bound to a node. A second run would find it empty, and succeed with no items."""

    def __init__(self, items: Iterator[Any], spec: StageSpec) -> None:
        self._items: Iterator[Any] | None = items
        self._who, self.source = spec.who, None if type(items) is itertools.repeat else id(items)

    def __iter__(self) -> Iterator[Any]:
        items, self._items = self._items, None
        if items is None:
            raise ValueError(
                f"the items of {self._who} came from an iterator that an earlier run has read; bind a list"
            )
        return items
