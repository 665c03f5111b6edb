"""The plain data that a stage's code reaches in the user's own modules, which the worker imports afresh."""

import argparse
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import inspect
import pickle
import sys
import threading
from collections.abc import Collection, Iterator
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from .. import reach, users_code
from ..frameworks import known
from ..transport.pickle_errors import Nowhere
from ..transport.pickling import is_importable
from . import generators
from .placing import CALL, InContext, ModuleData, Path, Place, follow

LARGE_ARRAY = 1 << 20  # bytes; a value with more in its arrays stays the worker's own
_FEW = 100  # a container with no more members is judged member by member
_MOST_MIXED = 1000  # a larger container that is not all plain is a cache, not a configuration
_PLAIN_PACKAGES = frozenset(
    "abc argparse builtins collections datetime decimal enum fractions ipaddress pathlib re types typing uuid zoneinfo "  # noqa: SIM905
    "numpy pandas pyarrow easydict ml_collections omegaconf pydantic pydantic_core pydantic_settings yacs".split()
)
_Where = tuple[str, Path]
_CACHED = type(functools.cache(abs))
_TAKES_ANY = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_CODE = (FunctionType, type, ModuleType, staticmethod, classmethod, property)


NONE = ModuleData([], [])


def find(reached: reach.Reached, known_plain: Collection[int] = ()) -> ModuleData:
    """`known_plain` has the ids of large objects that need not be looked through again."""
    if not reached.variables:
        return NONE
    found: dict[tuple[str, Path], Any] = {}
    staying: dict[tuple[str, Path], Any] = {}
    importable = functools.cache(is_importable)
    for owner, name, value in reached.variables:
        home = owner if isinstance(owner, ModuleType) else sys.modules.get(owner.__module__)
        within = () if home is owner else tuple(owner.__qualname__.split("."))
        if home and importable(home) and follow(home, within, None) is owner and not isinstance(owner, enum.EnumType):
            for path, part, is_plain in _split((*within, name), value, known_plain):
                (found if is_plain else staying)[home.__name__, path] = part
    kept_back = {where for one in staying.items() for where in _belonging_to(*one, found, reached)}
    places = [Place(*where, found[where]) for where in sorted(found.keys() - kept_back, key=ascii)]
    late = (module.__name__ for module in reached.imported_late if places and importable(module))
    return ModuleData(places, sorted({*(place.module for place in places), *late}))


def _belonging_to(where: _Where, own: Any, found: dict[_Where, Any], reached: reach.Reached) -> Iterator[_Where]:
    """The plain data that would be wrong beside the worker's `own` model, handle or large array."""
    module, (*parent, name) = where
    functions = reached.assigning[None if parent else module]
    for sets, mentions in functions:
        # As in `_model, _loaded = load(), True`. A flag's function may also leave the loading to others.
        is_loader = any(name in other for other, _ in functions) if parent else name in mentions
        for other in ((module, (*parent, one)) for one in sets):
            if name in sets or (is_loader and type(found.get(other)) is bool):
                yield other
    if hasattr(type(own), "shape") and (rows := tuple(own.shape)[:1]):  # as its labels would be
        for other, value in found.items():
            length = (len(value),) if type(value) is list else tuple(getattr(value, "shape", ()))[:1]
            if other[0] == module and length == rows:
                yield other


def _split(path: Path, value: Any, known_plain: Collection[int]) -> Iterator[tuple[Path, Any, bool]]:
    """The value if it is plain, or else its parts, each with whether it is."""
    todo, seen = [(path, value)], set[int]()
    for path, value in todo:
        if type(value) is contextvars.ContextVar:
            with contextlib.suppress(LookupError):
                yield path, InContext(value.get()), _is_plain(value.get(), known_plain)
        elif type(value) is FunctionType and users_code.is_users_definition(value) and id(value) not in seen:
            seen.add(id(value))
            for at, name in enumerate(value.__code__.co_freevars):
                if name in (closure := reach.closure_of(value)):
                    todo.append(((*path, "__closure__", (at,), "cell_contents"), closure[name]))
        elif type(value) is _CACHED and _has_its_one_value(value) and _is_plain(value(), known_plain):
            yield (*path, CALL), value(), True
        elif _is_code(value):
            continue
        elif type(value) is collections.defaultdict and _is_plain(items := dict(value), known_plain):
            yield path, items if _is_local(value.default_factory) else value, True
        elif _is_plain(value, known_plain):
            yield path, value, True
        elif id(value) not in seen:
            seen.add(id(value))
            yield path, value, False
            if issubclass(type(value), dict) and len(value) <= _MOST_MIXED:
                todo += [((*path, (key,)), one) for key, one in list(dict.items(value)) if _is_plain(key, ())]
            elif type(value) in (tuple, list) and len(value) <= _FEW:  # such as a function's defaults
                todo += [((*path, (at,)), one) for at, one in enumerate(value)]
            elif _is_record(value):
                todo += [((*path, name), one) for name, one in reach.vars_of(value).items()]


def _is_code(value: Any) -> bool:
    """A method of plain data, as in `lookup = TABLE.get`, goes with that data."""
    if type(value) in (MethodType, BuiltinMethodType):
        return value.__self__ is None or issubclass(type(value.__self__), _CODE)
    return issubclass(type(value), _CODE) or (callable(value) and "__wrapped__" in reach.vars_of(value))


def _has_its_one_value(cached: Any) -> bool:
    """As a `get_settings()` under functools.cache does, once it has been called. Another call then runs nothing."""
    code = getattr(cached.__wrapped__, "__code__", None)
    takes_nothing = code and not (code.co_argcount or code.co_kwonlyargcount or code.co_flags & _TAKES_ANY)
    return bool(takes_nothing and cached.cache_info().currsize)


def _is_local(factory: Any) -> bool:
    return "<" in getattr(factory, "__qualname__", "<") and factory is not None


def _is_record(value: Any) -> bool:
    kind: Any = type(value)
    if issubclass(kind, SimpleNamespace | argparse.Namespace | threading.local):
        return True
    return users_code.is_users_definition(kind) and _is_of_plain_class(kind)


@functools.lru_cache(maxsize=256)
def _is_of_plain_class(kind: type) -> bool:
    if hasattr(kind, "__del__"):  # it is a handle, and its copy's end could remove what the caller's stands for
        return False
    bases = (base for base in kind.__mro__ if not users_code.is_users_definition(base))
    return all(dataclasses.is_dataclass(base) or base.__module__.partition(".")[0] in _PLAIN_PACKAGES for base in bases)


def _is_plain(value: Any, known_plain: Collection[int]) -> bool:
    def members(one: Any) -> Collection[Any]:
        is_small = type(one) in (dict, list, tuple) and len(one) <= _FEW
        return ([*one, *one.values()] if type(one) is dict else one) if is_small else ()

    if type(value) in (bytes, bytearray):
        return len(value) <= LARGE_ARRAY
    parts = (one for one in reach.walk([value], members) if type(one) not in reach.ATOMS and not members(one))
    try:
        if unknown := [one for one in parts if id(one) not in known_plain]:
            _PlainPickler(Nowhere(), 5, buffer_callback=lambda _: False).dump(unknown)
    except Exception:
        return False
    return True


@functools.lru_cache(maxsize=256)
def _may_not_unpickle(kind: type) -> bool:
    """Such a record is then carried attribute by attribute."""
    own = {name for base in kind.__mro__ if users_code.is_users_definition(base) for name in vars(base)}
    is_built_in = issubclass(kind, tuple | enum.Enum)
    return not is_built_in and bool(own & {"__new__", "__getattr__"}) and not own & {"__reduce__", "__setstate__"}


class _PlainPickler(pickle.Pickler):
    """Fails at whatever is not plain. It is not asked about built-in containers, so it is quick."""

    array_bytes = 0

    def reducer_override(self, obj: Any) -> Any:
        kind: Any = type(obj)
        library = known.owner_of(kind.__module__)
        if issubclass(kind, _CODE):
            return NotImplemented
        if generators.kind_of(obj):
            return int, ()
        is_leaf = library is not None and library.is_plain(obj)
        if kind is object or not (is_leaf or _is_of_plain_class(kind)):
            raise TypeError  # a bare object is a sentinel, whose copy would not be it
        self.array_bytes += int(obj.nbytes) if hasattr(kind, "nbytes") and hasattr(kind, "__len__") else 0
        if self.array_bytes > LARGE_ARRAY or _may_not_unpickle(kind):
            raise TypeError
        if is_leaf:
            return int, ()
        return NotImplemented
