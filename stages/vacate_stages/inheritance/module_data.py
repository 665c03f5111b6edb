"""The plain data that a stage's code reaches in the user's own modules, which the worker imports afresh."""

import argparse
import contextlib
import contextvars
import dataclasses
import enum
import functools
import importlib
import io
import pickle
import sys
import threading
from collections.abc import Collection, Iterator
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from .. import reach
from ..frameworks import known
from ..preload import libraries
from ..transport.pickle_errors import Nowhere
from ..transport.pickling import is_importable
from . import generators

LARGE_ARRAY = 1 << 20  # bytes; a larger one stays the worker's own
_FEW = 100  # a container with no more members is judged member by member
_MOST_MIXED = 1000  # a larger container that is not all plain is a cache, not a configuration
_PLAIN_PACKAGES = frozenset(
    "abc argparse builtins collections datetime decimal enum fractions ipaddress pathlib re types typing uuid zoneinfo "  # noqa: SIM905
    "numpy pandas pyarrow easydict ml_collections omegaconf pydantic pydantic_core pydantic_settings yacs".split()
)
_CODE = (FunctionType, type, ModuleType, staticmethod, classmethod, property)

Path = tuple[str | tuple[Any], ...]  # attributes, and keys in tuples of one


class Place(NamedTuple):
    module: str
    path: Path
    value: Any


class ModuleData(NamedTuple):
    places: list[Place]
    imports: list[str]  # the user's modules that hold them, or that the code imports as it runs

    def apply(self) -> None:
        """In the worker. All are imported first, since one's top level may change another's data."""
        for name in self.imports:
            importlib.import_module(name)
        for place in self.places:
            with contextlib.suppress(AttributeError, LookupError, TypeError):  # it lies in something that stayed behind
                _put(place)


NONE = ModuleData([], [])


def find(reached: reach.Reached, known_plain: Collection[int] = ()) -> ModuleData:
    """`known_plain` has the ids of large objects that need not be looked through again."""
    if not reached.variables:
        return NONE
    found: dict[tuple[str, Path], Any] = {}
    staying: set[tuple[str, Path]] = set()
    importable = functools.cache(is_importable)
    for owner, name, value in reached.variables:
        home = owner if isinstance(owner, ModuleType) else sys.modules.get(owner.__module__)
        within = () if home is owner else tuple(owner.__qualname__.split("."))
        if home and importable(home) and _follow(home, within, None) is owner and not isinstance(owner, enum.EnumType):
            for path, part, is_plain in _split((*within, name), value, known_plain):
                if is_plain:
                    found[home.__name__, path] = part
                    continue
                # The stage's code may set other data along with it, as in `_model, _loaded = load(), True`.
                for names in reached.set_together[home.__name__ if len(path) == 1 else None]:
                    staying.update((home.__name__, (*path[:-1], one)) for one in names if path[-1] in names)
    places = [Place(*where, found[where]) for where in sorted(found.keys() - staying, key=ascii)]
    late = (module.__name__ for module in reached.imported_late if places and importable(module))
    return ModuleData(places, sorted({*(place.module for place in places), *late}))


def _split(path: Path, value: Any, known_plain: Collection[int]) -> Iterator[tuple[Path, Any, bool]]:
    """The value if it is plain, or else its parts, each with whether it is."""
    todo, seen = [(path, value)], set[int]()
    for path, value in todo:
        if type(value) is contextvars.ContextVar:
            with contextlib.suppress(LookupError):
                yield path, _InContext(value.get()), _is_plain(value.get(), known_plain)
        elif _is_code(value):
            continue
        elif _is_plain(value, known_plain):
            yield path, value, True
        elif id(value) not in seen:
            seen.add(id(value))
            yield path, value, False
            if issubclass(type(value), dict) and len(value) <= _MOST_MIXED:
                todo += [((*path, (key,)), one) for key, one in list(dict.items(value)) if type(key) in reach.ATOMS]
            elif type(value) is tuple and len(value) <= _FEW:  # such as a function's defaults
                todo += [((*path, (at,)), one) for at, one in enumerate(value)]
            elif _is_record(value):
                todo += [((*path, name), one) for name, one in reach.vars_of(value).items()]


def _is_code(value: Any) -> bool:
    """A method of plain data, as in `lookup = TABLE.get`, goes with that data."""
    if type(value) in (MethodType, BuiltinMethodType):
        return value.__self__ is None or issubclass(type(value.__self__), _CODE)
    return issubclass(type(value), _CODE) or (callable(value) and "__wrapped__" in reach.vars_of(value))


def _is_record(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, SimpleNamespace | argparse.Namespace | threading.local):
        return True
    return libraries.is_users_definition(kind) and _is_of_plain_class(kind)


def _is_of_plain_class(kind: type) -> bool:
    if hasattr(kind, "__del__"):  # it is a handle, and its copy's end could remove what the caller's stands for
        return False
    bases = (base for base in kind.__mro__ if not libraries.is_users_definition(base))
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


class _PlainPickler(pickle.Pickler):
    """Fails at whatever is not plain. It is not asked about built-in containers, so it is quick."""

    def reducer_override(self, obj: Any) -> Any:
        kind, library = type(obj), known.owner_of(type(obj).__module__)
        if issubclass(kind, _CODE):
            return NotImplemented
        if generators.kind_of(obj):
            return int, ()
        is_leaf = library is not None and library.is_plain(obj)
        if kind is object or not (is_leaf or _is_of_plain_class(kind)):
            raise TypeError  # a bare object is a sentinel, whose copy would not be it
        if isinstance(size := obj.nbytes if hasattr(kind, "nbytes") else 0, int) and size > LARGE_ARRAY:
            raise TypeError
        if is_leaf:
            return int, ()
        return NotImplemented


class _InContext(NamedTuple):
    value: Any


def _follow(start: Any, path: Path, *default: Any) -> Any:
    for step in path:
        start = start[step[0]] if isinstance(step, tuple) else getattr(start, step, *default)
    return start


def _put(place: Place) -> None:
    owner, last, value = _follow(sys.modules[place.module], place.path[:-1]), place.path[-1], place.value
    if isinstance(value, _InContext):
        _follow(owner, (last,)).set(value.value)
    elif _is_unchanged(owner, last, value):
        pass  # the worker's own keeps its identity, for whatever else refers to it
    elif isinstance(last, tuple) and isinstance(owner, tuple):
        _put(Place(place.module, place.path[:-1], (*owner[: last[0]], value, *owner[last[0] + 1 :])))
    elif isinstance(last, tuple):
        owner[last[0]] = value
    elif owner is not None:
        (setattr if isinstance(owner, (*_CODE, threading.local)) else object.__setattr__)(owner, last, value)


def _is_unchanged(owner: Any, last: str | tuple[Any], value: Any) -> bool:
    with contextlib.suppress(Exception):
        own = _follow(owner, (last,))
        return type(own) is type(value) and _canonical(own) == _canonical(value)
    return False


class _Comparing(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if generators.kind_of(obj):  # only the one that came with the request follows the caller's
            raise TypeError
        return NotImplemented


def _canonical(value: Any) -> bytes:
    pickler = _Comparing(file := io.BytesIO(), 5)
    pickler.fast = True  # so that it does not matter which equal strings are one object
    pickler.dump(value)
    return file.getvalue()
