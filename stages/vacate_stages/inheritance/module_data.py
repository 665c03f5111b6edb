"""What a stage's code reaches in the user's own modules, which the worker imports afresh.

Plain data is copied. Anything else is described, so that the worker can check what its import has made.
"""

import collections
import contextlib
import contextvars
import enum
import functools
import inspect
import sys
from collections.abc import Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any

from .. import reach, users_code
from ..transport.pickling import is_importable
from . import outlines, plain
from .placing import CALL, KEY_TYPES, ByName, InContext, ModuleData, Path, Place, Uncopied, Where, follow

NONE = ModuleData([], [])
_CACHED = type(functools.cache(abs))
_TAKES_ANY = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def find(reached: reach.Reached, but: Collection[Where] = ()) -> ModuleData:
    """`but` has the places that the worker is given in any case."""
    if not reached.variables:
        return NONE
    found: dict[Where, Any] = {}
    staying: dict[Where, Any] = {}
    importable = functools.cache(is_importable)
    for owner, name, value in reached.variables:
        home = owner if isinstance(owner, ModuleType) else sys.modules.get(owner.__module__)
        within = () if home is owner else tuple(owner.__qualname__.split("."))
        if not home or (home.__name__, whole := (*within, name)) in but or _is_defined_at(home, whole, value):
            continue
        if importable(home) and follow(home, within, None) is owner and not isinstance(owner, enum.EnumType):
            for path, part, is_plain in _split(whole, value):
                (found if is_plain else staying)[home.__name__, path] = part
    handles = (
        where for where, value in staying.items() if not outlines.is_code(value) or _is_made_later(where, reached)
    )
    for flag in {one for where in handles for one in _flags_of(where, found, reached)}:
        found.pop(flag, None)
    found |= {where: _uncopied(where, value, reached) for where, value in staying.items()}
    places = [Place(*where, found[where]) for where in sorted(found, key=ascii)]
    # A function that is missing from a registry may be added to it as its own module is imported.
    homes = (
        sys.modules.get(str(one.__globals__.get("__name__"))) for one in staying.values() if type(one) is FunctionType
    )
    more = [*reached.imported_late, *(home for home in homes if home and users_code.is_users(home))]
    late = (module.__name__ for module in more if places and importable(module))
    return ModuleData(places, sorted({*(place.module for place in places), *late}))


def _is_defined_at(home: ModuleType, path: Path, value: Any) -> bool:
    """Whether the variable holds what a `def`, a `class` or an `import` of that very name makes, as most do."""
    if issubclass(type(value), ModuleType):
        return str(reach.vars_of(value).get("__name__")).rpartition(".")[2] == path[-1]
    if issubclass(type(value), type):
        return bool(value.__module__ == home.__name__ and tuple(value.__qualname__.split(".")) == path)
    function = value.__func__ if type(value) in (staticmethod, classmethod) else value
    if type(function) is not FunctionType or not set(function.__code__.co_freevars) <= {"__class__"}:
        return False
    return function.__globals__ is vars(home) and tuple(function.__code__.co_qualname.split(".")) == path


def _flags_of(where: Where, found: dict[Where, Any], reached: reach.Reached) -> Iterator[Where]:
    """The plain data that would be wrong beside the worker's own model or handle, such as a `loaded` flag."""
    module, (*parent, name) = where
    functions = reached.assigning[None if parent else module]
    loaders = {one.function for one in functions if name in one.sets}
    for one in functions:
        # As in `_model, _loaded = load(), True`. A flag's function may also leave the loading to others.
        is_loader = name in one.sets or not loaders.isdisjoint(one.mentions)
        may_be_one = bool(loaders) if parent else name in one.mentions
        for other in ((module, (*parent, assigned)) for assigned in one.sets):
            if is_loader or (may_be_one and type(found.get(other)) is bool):
                yield other


def _is_made_later(where: Where, reached: reach.Reached) -> bool:
    """Whether the stage's own code assigns the variable or fills it, as a loader or a cache does."""
    module, path = where
    name = next(step for step in reversed(path) if isinstance(step, str))
    if name == "cell_contents":
        return reached.assigns_closures
    assigned = (one.sets for one in (*reached.assigning[None], *reached.assigning[module]))
    return name in reached.filled or any(name in sets for sets in assigned)


def _uncopied(where: Where, value: Any, reached: reach.Reached) -> Uncopied:
    outline, is_code = outlines.of(value), outlines.is_code(value)
    keys = [key for key in dict.keys(value) if isinstance(key, KEY_TYPES)] if _is_looked_into(value) else None
    keys = keys and [*filter(plain.is_plain, keys)]
    code = (_by_name(value, where) or (value if _travels(value) else None)) if is_code else None
    return Uncopied(
        outline, _is_made_later(where, reached), type(value) is FunctionType, code, keys, outlines.modes_of(value)
    )


def _by_name(code: Any, where: Where) -> ByName | None:
    """Another name for it that a worker can import."""
    if issubclass(type(code), ModuleType):
        is_known = sys.modules.get(name := str(reach.vars_of(code).get("__name__"))) is code
        return ByName(name, ()) if is_known and is_importable(code) else None
    if (home := sys.modules.get(str(getattr(code, "__module__", None)))) and is_importable(home):
        for attribute in ("__qualname__", "__name__"):
            name_there = ByName(home.__name__, tuple(str(getattr(code, attribute, "")).split(".")))
            if name_there != where and (
                (found := follow(home, name_there.path, None)) is code or _is_bound(found, code)
            ):
                return name_there
    return None


def _is_bound(one: Any, other: Any) -> bool:
    """Whether both are the same method of the same class, which each look-up makes anew."""
    return inspect.ismethod(one) and inspect.ismethod(other) and one == other


def _travels(code: Any) -> bool:
    inner = code.__func__ if type(code) in (staticmethod, classmethod) else code
    return plain.travels_by_value(inner.fget if type(inner) is property else inner)


def _split(path: Path, value: Any) -> Iterator[tuple[Path, Any, bool]]:
    """The value if it is plain, or else it and its parts, each with whether it is."""
    todo, seen = [(path, value)], set[int]()
    for path, value in todo:
        if type(value) is contextvars.ContextVar:
            with contextlib.suppress(LookupError):
                if plain.is_plain(value.get()):
                    yield path, InContext(value.get()), True
        elif type(value) is _CACHED and _has_its_one_value(value) and plain.is_plain(value()):
            yield (*path, CALL), value(), True
        elif outlines.is_code(value):
            yield path, value, False
            if _has_variables(value) and id(value) not in seen:
                seen.add(id(value))
                todo += [((*path, "__defaults__"), value.__defaults__)] if value.__defaults__ else []
                closure, names = reach.closure_of(value), value.__code__.co_freevars
                todo += [
                    ((*path, "__closure__", (names.index(name),), "cell_contents"), closure[name]) for name in closure
                ]
        elif type(value) is collections.defaultdict and plain.is_plain(items := dict(value)):
            yield path, items if _is_local(value.default_factory) else value, True
        elif plain.is_plain(value):
            yield path, value, True
        elif id(value) not in seen:
            seen.add(id(value))
            yield path, value, False
            if _is_looked_into(value):
                todo += [((*path, (key,)), one) for key, one in list(dict.items(value)) if plain.is_plain(key)]
            elif type(value) in (tuple, list) and len(value) <= outlines.MOST_KEYS:  # such as a function's defaults
                todo += [((*path, (at,)), one) for at, one in enumerate(value)]
            elif plain.is_record(value):
                todo += [((*path, name), one) for name, one in reach.attributes_of(value).items()]


def _has_variables(code: Any) -> bool:
    return (
        type(code) is FunctionType and "<locals>" in code.__code__.co_qualname and users_code.is_users_definition(code)
    )


def _is_looked_into(value: Any) -> bool:
    """`sys.modules` and a module's globals belong to their process."""
    if not issubclass(type(value), dict) or value is sys.modules:
        return False
    return dict.__len__(value) <= outlines.MOST_KEYS and not dict.__contains__(value, "__spec__")


def _has_its_one_value(cached: Any) -> bool:
    """As a `get_settings()` under functools.cache does, once it has been called. Another call then runs nothing."""
    code = getattr(cached.__wrapped__, "__code__", None)
    takes_nothing = code and not (code.co_argcount or code.co_kwonlyargcount or code.co_flags & _TAKES_ANY)
    return bool(takes_nothing and cached.cache_info().currsize)


def _is_local(factory: Any) -> bool:
    return "<" in getattr(factory, "__qualname__", "<") and factory is not None
