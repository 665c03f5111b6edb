"""Random generators, whose state must not travel unnoticed: every call would draw the same numbers."""

import importlib
import sys
from collections.abc import Iterable
from types import BuiltinMethodType, MethodType
from typing import Any

from .. import reach
from ..preload import libraries

_GLOBAL = {"random": "_inst", "numpy.random.mtrand": "_rand", "torch": "default_generator", "faker.generator": "random"}
KINDS = frozenset({"Random", "RandomState", "Generator"})


def home_of(value: object) -> str | None:
    """The module whose global generator this is. `from random import random` binds a method of one."""
    if type(value).__name__ not in KINDS:
        return None
    return next((name for name, own in _GLOBAL.items() if getattr(sys.modules.get(name), own, None) is value), None)


def global_one(module: str) -> Any:
    return getattr(importlib.import_module(module), _GLOBAL[module])


def found_in(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Generators among these values, behind their methods, and in the attributes of the user's objects."""
    found = {}
    for name, value in named:
        owner = value.__self__ if isinstance(value, MethodType | BuiltinMethodType) else value
        inside = reach.vars_of(owner) if libraries.is_users_definition(type(owner)) else {}
        candidates = {name: owner} | {f"{name}.{field}": one for field, one in inside.items()}
        found.update({label: one for label, one in candidates.items() if _is_private(one)})
    return found


def _is_private(value: object) -> bool:
    kind = type(value)
    return (
        kind.__name__ in KINDS
        and kind.__module__.partition(".")[0] in ("random", "numpy", "torch")
        and not home_of(value)
    )
