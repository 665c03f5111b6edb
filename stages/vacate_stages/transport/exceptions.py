"""Pickle an exception without calling its constructor again, which may take other arguments than its message."""

import contextlib
from collections.abc import Callable
from typing import Any


def needs_help(error: BaseException) -> bool:
    """Whether we must pickle this exception. Most built-in ones pickle themselves."""
    kind = type(error)
    base = _builtin_base(kind)
    inherits = kind.__reduce__ is base.__reduce__ and kind.__reduce_ex__ is base.__reduce_ex__
    return inherits and (kind is not base or issubclass(kind, AttributeError | NameError))


def reduced(error: BaseException, keeps: Callable[[Any], bool] = lambda value: True) -> tuple[Any, ...]:
    """An argument that is not kept becomes its text, and an attribute None."""
    base = _builtin_base(type(error))
    _, arguments, *rest = base.__reduce__(error)
    if isinstance(error, BaseExceptionGroup):
        members = [one if keeps(one) else _Lossy(one, keeps) for one in error.exceptions]
        arguments, args = (error.message, members), (error.message, members)
    else:
        arguments, args = (tuple(one if keeps(one) else repr(one) for one in some) for some in (arguments, error.args))  # type: ignore[assignment]
    own = object.__getstate__(error)
    fields = {**(own[1] if isinstance(own, tuple) else {}), **(rest[0] if rest and rest[0] else {})}
    fields |= {"name": error.name} if isinstance(error, AttributeError | NameError) else {}
    state = args, {name: value if keeps(value) else None for name, value in fields.items()}
    return _make, (type(error), arguments), state, None, None, _fill


class _Lossy:
    def __init__(self, error: BaseException, keeps: Callable[[Any], bool]) -> None:
        self._error, self._keeps = error, keeps

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(self._error, self._keeps)


def lossy(error: BaseException, keeps: Callable[[Any], bool]) -> object:
    """Unpickles as the error, less what cannot travel."""
    return _Lossy(error, keeps)


def _builtin_base(kind: type[BaseException]) -> Any:
    """The class whose fields, such as errno, the instance has."""
    base: Any = kind
    while base.__module__ != "builtins" or base.__name__ not in __builtins__:  # type: ignore[operator]
        base = base.__base__
    return base if issubclass(base, BaseException) else Exception


def _make(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    base = _builtin_base(kind)
    error: BaseException = base.__new__(kind, *arguments)
    with contextlib.suppress(TypeError):
        base.__init__(error, *arguments)
    return error


def _fill(error: BaseException, state: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
    for name, value in {"args": state[0], **state[1]}.items():
        try:
            object.__setattr__(error, name, value)  # also if it is frozen
        except AttributeError:
            vars(error)[name] = value


def add_note(error: BaseException, note: str, *, first: bool = False) -> None:
    notes = vars(error).setdefault("__notes__", [])
    if isinstance(notes, list) and note not in notes:
        notes.insert(0 if first else len(notes), note)
