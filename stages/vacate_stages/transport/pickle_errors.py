"""Name the part of a value that cannot be pickled."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

from .. import reach
from ..frameworks.base import RefusedError

Outside = Callable[[object], object]  # gives a reference for an object that is stored elsewhere, or None

_MOST_STEPS = 50
_MOST_TRIES = 10_000


class TransportError(Exception):
    """A value cannot cross to the other process. The text follows the stage's name in a sentence."""


class Nowhere:
    def write(self, data: object) -> None:
        pass


def explain(error: BaseException, roots: Iterable[tuple[str, Any]], pickler: type, outside: Outside | None) -> str:
    """Say which of the named `roots`, and which part of it, made pickling fail with `error`."""
    if isinstance(error, RecursionError) or "recursion" in str(error):
        return "it is nested more deeply than Python's recursion limit lets pickle go; flatten it"
    path, culprit = "", None
    seen: set[int] = set()
    parts, tries = roots, itertools.count()
    for _ in range(_MOST_STEPS):
        for name, part in parts:
            if id(part) not in seen and next(tries) < _MOST_TRIES and _fails(part, seen, pickler, outside):
                path, culprit = path + name, part
                seen.add(id(part))
                parts = _parts(part)
                break
        else:
            break
    where = f"{path} (a {type(culprit).__name__})" if path else "it"
    if isinstance(error, RefusedError):
        return f"{where} is refused: {error}"
    return f"{where} cannot be pickled: {error}. Pass plain data or a path, and make such objects where they are used"


def _fails(value: Any, ancestors: set[int], pickler: type, outside: Outside | None) -> bool:
    def persistent_id(_: object, one: object) -> object:
        # A part that only leads back to its owner is not to blame for the owner's other parts.
        return 0 if id(one) in ancestors else outside(one) if outside else None

    try:
        type("Trial", (pickler,), {"persistent_id": persistent_id})(Nowhere(), lambda _: False).dump(value)
    except Exception:
        return True
    return False


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"[{key!r:.60}]", item
            yield " (a key)", key
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from ((f".{name}", item) for name, item in zip(value._fields, value, strict=False))
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, set | frozenset):
        yield from ((" (a member)", item) for item in value)
    elif isinstance(value, MethodType | functools.partial | FunctionType):
        yield from reach.named_parts(value)
    yield from ((f".{name}", item) for name, item in dict(getattr(value, "__dict__", {})).items())
    for name in getattr(type(value), "__slots__", ()):
        yield f".{name}", getattr(value, name, None)
    yield ".__class__", type(value)
