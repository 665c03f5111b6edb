"""Make a plain function or class, as Ray wants them, whose work is done in a stage."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Unpack

from .._options import StageOptions
from .._stage import Stage, stage


def isolate(work: Callable[..., Any], /, **options: Unpack[StageOptions]) -> Any:
    """For `ray.remote` and `map_batches`. A function's call is a stage, and a class's instance a session."""
    made: Stage[..., Any] = stage(work, **options)
    if inspect.isclass(made.__wrapped__):
        return _class_for(made, made.__wrapped__)
    return _like(made.__wrapped__, lambda *args, **kwargs: made(*args, **kwargs))


def _like(original: Callable[..., Any], call: Callable[..., Any]) -> Callable[..., Any]:
    """Ray reads a function's signature, and asks whether it is a generator."""

    def returning(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    def yielding(*args: Any, **kwargs: Any) -> Iterator[Any]:
        for value in call(*args, **kwargs):  # noqa: UP028 - Ray uses `send`, which a sequence lacks
            yield value

    yields = inspect.isgeneratorfunction(original) or inspect.isasyncgenfunction(original)
    wrapper: Any = functools.wraps(original, updated=())(yielding if yields else returning)
    del wrapper.__wrapped__  # Ray would look through it, and take an async original for one that it must await
    if inspect.isfunction(original):
        wrapper.__signature__ = inspect.signature(original)
    return wrapper  # type: ignore[no-any-return]


def _class_for(made: Stage[..., Any], original: type) -> type:
    def start(self: Any, /, *args: Any, **kwargs: Any) -> None:
        self._session = made.session(*args, **kwargs)
        self._handle = self._session.open()

    def end(self: Any) -> None:
        if session := vars(self).get("_session"):
            session.close()

    def forward(name: str) -> Callable[..., Any]:
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return (self._handle if name == "__call__" else getattr(self._handle, name))(*args, **kwargs)

        method: Any = _like(getattr(original, name), call)
        if not inspect.isfunction(inspect.getattr_static(original, name)):  # a static or a class method has no self
            method.__signature__ = inspect.signature(lambda self, *args, **kwargs: None)
        return method  # type: ignore[no-any-return]

    members = inspect.getmembers(original, lambda one: inspect.isfunction(one) or inspect.ismethod(one))
    methods = {name: forward(name) for name, _ in members if name == "__call__" or not name.startswith("_")}
    # Ray calls the first when an actor ends in good order, and Ray Data then drops its instance.
    ends = {"__ray_shutdown__": end, "__del__": end}
    return type(original.__name__, (), {**methods, **ends, "__init__": start, "__doc__": original.__doc__})
