"""Name a stage's code, so that what was learned of it is found again in another process.

Unlike a resume key, this leaves out all data. A wrong match costs a second try, while a name that changed with each
shard or each run would never learn anything.
"""

import functools
import hashlib
from collections.abc import Iterable
from types import CodeType, FunctionType, MethodType
from typing import Any

from vacate_stages import reach, users_code

_LITERALS = (int, float, complex, str, bytes, type(None))


def of(roots: Iterable[Any]) -> str:
    """A digest of the texts and the code among `roots`, with the user's functions and classes that those use."""
    roots = list(roots)
    labels = {ascii([one for one in roots if isinstance(one, str)])}
    code = [one for one in roots if one is not None and not isinstance(one, str)]
    labels.update(map(_label, reach.walk(code, lambda one: filter(callable, reach.parts(one)))))
    return hashlib.sha256(ascii(sorted(labels)).encode()).hexdigest()


def _label(value: Any) -> str:
    kind = type(value)
    if not issubclass(kind, FunctionType | type):
        return getattr(value, "__qualname__", "") if kind.__module__ == "builtins" and kind is not MethodType else ""
    if not users_code.is_users_definition(value):
        return f"{value.__module__}.{value.__qualname__}"
    return f"{value.__qualname__} {_shape(value.__code__)}" if kind is FunctionType else str(value.__qualname__)


@functools.lru_cache(maxsize=1024)
def _shape(function: CodeType) -> str:
    """A description of the code that stays the same after a change of comments or line numbers."""
    parts = [(one.co_code, one.co_names, _literals(one.co_consts)) for one in reach.nested_code(function)]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _literals(constants: tuple[Any, ...]) -> list[Any]:
    plain = (_literals(one) if isinstance(one, tuple) else one for one in constants)
    return [hex(one) if type(one) is int else one for one in plain if isinstance(one, (*_LITERALS, list))]
