"""Describe a value that cannot be copied, so that a worker can tell whether its import has made the same thing."""

import collections
import functools
import zlib
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

from .. import reach
from ..frameworks import known

CODE = (FunctionType, type, ModuleType, staticmethod, classmethod, property)
MISSING = object()
MOST_KEYS = 1000  # a larger dict is not looked into
_MOST_WRAPPERS = 20


def is_code(value: Any) -> bool:
    """A method of plain data, as in `lookup = TABLE.get`, goes with that data."""
    if type(value) in (MethodType, BuiltinMethodType):
        return value.__self__ is None or issubclass(type(value.__self__), CODE)
    return issubclass(type(value), CODE) or (callable(value) and "__wrapped__" in reach.vars_of(value))


def of(value: Any) -> str:
    """Words for a message, which are the same in every process. Nothing of the value's own is run."""
    kind = type(value)
    if value is MISSING or kind in reach.ATOMS:
        return "nothing" if value is MISSING else f"{value!r:.40}"
    if is_code(value) or issubclass(kind, functools.partial):
        return " around ".join(map(_name_of, _layers(value)))
    if issubclass(kind, dict):
        return "a dict" if dict.__len__(value) <= MOST_KEYS else f"a dict of {dict.__len__(value)} items"
    if kind in (list, tuple, set, collections.deque):
        return f"a {kind.__name__} of {len(value)} items"
    if hasattr(kind, "write"):  # a stream is of another class in a notebook or a test
        return "a stream"
    found = (library.outline(module, value) for library, module in known.imported())
    return next(filter(None, found), f"a {kind.__name__}")


def modes_of(value: Any) -> list[bool] | None:
    """If it is a model, those of its modes that a worker's own model can be put in."""
    found = (library.modes_of(module, value) for library, module in known.imported() if library.outline(module, value))
    return next(found, None)


def set_modes(model: Any, modes: list[bool]) -> None:
    for library, module in known.imported():
        if library.outline(module, model):
            library.set_modes(module, model, modes)


def _layers(value: Any) -> list[Any]:
    found: list[Any] = []
    while value is not None and len(found) < _MOST_WRAPPERS:
        found.append(value)
        if type(value) in (staticmethod, classmethod, MethodType):
            value = value.__func__
        elif issubclass(type(value), functools.partial):
            value = value.func
        else:
            value = value.fget if type(value) is property else reach.vars_of(value).get("__wrapped__")
    return found


def _name_of(code: Any) -> str:
    if type(code) is FunctionType:
        body = code.__code__
        name = f"{code.__globals__.get('__name__')}.{body.co_qualname}"
        if body.co_name != "<lambda>":
            return name
        constants = [one for one in body.co_consts if type(one) in reach.ATOMS]
        return f"{name} {zlib.crc32(ascii([body.co_code, body.co_names, constants]).encode()):08x}"
    if issubclass(type(code), ModuleType):
        return f"the module {reach.vars_of(code).get('__name__')}"
    named = code if issubclass(type(code), type | BuiltinMethodType) else type(code)
    return f"{named.__module__}.{named.__qualname__}"
