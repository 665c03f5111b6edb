"""Name a stage's code, so that what was learned of it is found again in another process.

Unlike a resume key, this leaves out all data. A wrong match costs a second try, while a name that changed with each
shard or each run would never learn anything.
"""

import functools
import hashlib
from collections.abc import Iterable
from types import CodeType, FunctionType, MethodType
from typing import Any

from vacate_stages.preload import libraries

_LITERALS = (int, float, complex, str, bytes, type(None))


def of(roots: Iterable[Any]) -> str:
    """A digest of the texts and the code among `roots`, with the user's functions and classes that those use."""
    roots = list(roots)
    labels = {ascii([one for one in roots if isinstance(one, str)])}
    todo, seen = [one for one in roots if one is not None and not isinstance(one, str)], {}
    while todo:
        if id(value := todo.pop()) not in seen:
            seen[id(value)] = value
            label, parts = _open(value)
            labels.add(label)
            todo += filter(callable, parts)
    return hashlib.sha256(ascii(sorted(labels)).encode()).hexdigest()


def _open(value: Any) -> tuple[str, list[Any]]:
    kind = type(value)
    if issubclass(kind, functools.partial):
        return "", [value.func, *value.args, *value.keywords.values()]
    if kind is MethodType:
        return "", [value.__func__, value.__self__, type(value.__self__)]
    if kind is FunctionType:
        parts = [*libraries.closure_values(value), vars(value).get("__wrapped__")]
        if not libraries.is_users_definition(value):
            return f"{value.__module__}.{value.__qualname__}", parts
        names = {name for code in libraries.nested_code(value.__code__) for name in code.co_names}
        used = [value.__globals__[name] for name in names & value.__globals__.keys()]
        return f"{value.__qualname__} {_shape(value.__code__)}", [*parts, *used, *(value.__defaults__ or ())]
    if issubclass(kind, type):
        if not libraries.is_users_definition(value):
            return f"{value.__module__}.{value.__qualname__}", []
        return value.__qualname__, [*value.__bases__, *vars(value).values()]
    own = libraries.vars_of(value)
    return "" if kind.__module__ != "builtins" else getattr(value, "__qualname__", ""), [kind, own.get("__wrapped__")]


@functools.lru_cache(maxsize=1024)
def _shape(function: CodeType) -> str:
    """It is the same after a change of comments or line numbers."""
    parts = [(one.co_code, one.co_names, _literals(one.co_consts)) for one in libraries.nested_code(function)]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _literals(constants: tuple[Any, ...]) -> list[Any]:
    plain = (_literals(one) if isinstance(one, tuple) else one for one in constants)
    return [hex(one) if type(one) is int else one for one in plain if isinstance(one, (*_LITERALS, list))]
