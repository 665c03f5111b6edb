"""What a function reaches: the one walk through users' code, which runs none of it.

Preloading, learned budgets, warm workers' keys, resume keys and the messages about pickling all ask here.
"""

import contextlib
import dis
import functools
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from .preload import libraries


class References(NamedTuple):
    """What a piece of code mentions, with the functions and classes that it defines."""

    globals: list[str]
    imports: list[tuple[int, str]]  # the number of leading dots, and the module
    names: frozenset[str]  # of globals, attributes and modules alike
    texts: frozenset[str]


def walk(roots: Iterable[Any], leads_to: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """Each of the `roots`, and all that they lead to, once."""
    todo, seen = list(roots), {}
    while todo:
        if id(value := todo.pop()) not in seen:
            seen[id(value)] = value  # so that its id is not reused
            yield value
            todo += leads_to(value)


def parts(value: Any) -> list[Any]:
    return [part for _, part in named_parts(value)]


def named_parts(value: Any) -> Iterator[tuple[str, Any]]:
    """What calling it may use, each with the text that would follow its own name. Libraries' code is not entered."""
    kind = type(value)
    if issubclass(kind, functools.partial):
        yield ".func", value.func
        yield from ((f".args[{at}]", one) for at, one in enumerate(value.args))
        yield from ((f".keywords[{name!r}]", one) for name, one in value.keywords.items())
    elif kind is MethodType:
        yield from ((".__self__", value.__self__), (".__func__", value.__func__), (".__class__", type(value.__self__)))
    elif kind in (staticmethod, classmethod):
        yield ".__func__", value.__func__
    elif kind is FunctionType:
        yield from _parts_of_function(value)
    elif not issubclass(kind, type):
        yield ".__class__", kind
    elif libraries.is_users_definition(value):
        yield from ((f".__bases__[{at}]", one) for at, one in enumerate(value.__bases__))
        yield from ((f".{name}", one) for name, one in vars(value).items())
    # A stage, a tf.function or a cached function.
    if callable(value) and (wrapped := vars_of(value).get("__wrapped__")) is not None:
        yield ".__wrapped__", wrapped


def _parts_of_function(function: FunctionType) -> Iterator[tuple[str, Any]]:
    yield from ((f" -> its variable {name}", one) for name, one in closure_of(function).items())
    if libraries.is_users_definition(function):
        namespace = function.__globals__
        used = references(function.__code__).globals
        yield from ((f" -> its global {name}", namespace[name]) for name in used if name in namespace)
        yield from ((f".__defaults__[{at}]", one) for at, one in enumerate(function.__defaults__ or ()))
        yield from ((f".__kwdefaults__[{name!r}]", one) for name, one in (function.__kwdefaults__ or {}).items())


def closure_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


def vars_of(value: object) -> dict[str, Any]:
    """An object's own attributes."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def nested_code(code: CodeType) -> Iterator[CodeType]:
    todo = [code]
    while todo:
        yield (code := todo.pop())
        todo += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


@functools.lru_cache(maxsize=1024)
def references(code: CodeType) -> References:
    used, imports = set(), set()
    names: set[str] = set()
    texts: set[str] = set()
    for part in nested_code(code):
        names.update(part.co_names)
        texts.update(one for one in part.co_consts if type(one) is str)
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval != "__name__":
                used.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                imports.add((steps[at - 2].argval, step.argval))
    return References(sorted(used), sorted(imports), frozenset(names), frozenset(texts))
