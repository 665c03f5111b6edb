"""Put the caller's data into the modules that a worker has imported."""

import collections
import contextlib
import enum
import importlib
import io
import pickle
import sys
import threading
from collections.abc import Collection
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from .. import users_code
from . import generators

Path = tuple[str | tuple[Any], ...]  # attributes, and keys in tuples of one
CALL = "()"  # as a last step: the value of a cached function, which can only be changed in place

_MOST_MERGED = 1000  # a larger container gets the caller's members without a look at its own


class Place(NamedTuple):
    module: str
    path: Path
    value: Any


class InContext(NamedTuple):
    """The value of a context variable."""

    value: Any


class ModuleData(NamedTuple):
    places: list[Place]
    imports: list[str]  # the user's modules that hold them, or that the code imports as it runs


class Placer:
    """Each place is set once, and is the stage's own from then on."""

    def __init__(self, as_imported: Collection[tuple[str, Path]] = ()) -> None:
        """The places in `as_imported` are left alone."""
        self.as_imported = set(as_imported)  # those where the import has given the caller's value
        self._done = set(as_imported)
        self._stands_for: dict[int, Any] = {}  # for each of the worker's objects, the caller's
        self._merged: dict[int, Any] = {}  # the other way round

    def apply(self, data: ModuleData) -> None:
        """All modules are imported first, since one's top level may change another's data."""
        for name in data.imports:
            importlib.import_module(name)
        changed = []
        for place in (one for one in data.places if one[:2] not in self._done):
            self._done.add(place[:2])
            if self._is_unchanged(_own_at(place), place.value):
                self.as_imported.add(place[:2])
            else:
                changed.append(place)
        for place in changed:
            with contextlib.suppress(AttributeError, LookupError, TypeError):  # it lies in something that stayed behind
                if isinstance(place.value, InContext):
                    _own_at(place).set(place.value.value)
                elif (merged := self._merge(own := _own_at(place), place.value)) is not own:
                    _put(place._replace(value=merged))
        self._stands_for, self._merged = {}, {}

    def _is_unchanged(self, own: Any, new: Any) -> bool:
        with contextlib.suppress(Exception):
            is_large = type(new) in (dict, list) and len(new) > _MOST_MERGED
            if type(own) is type(new) and (own == new if is_large else _canonical(own) == _canonical(new)):
                if self._stands_for.setdefault(id(own), new) is new:
                    self._merged[id(new)] = own
                return True
        return False

    def _merge(self, own: Any, new: Any) -> Any:
        """The worker's object is changed in place where it can be, since closures and defaults may refer to it."""
        kind = type(own)
        is_alike = kind is type(new) or (kind is collections.defaultdict and type(new) is dict)
        if id(new) in self._merged or not is_alike or self._is_unchanged(own, new):
            return self._merged.get(id(new), own if is_alike else new)
        is_record = kind is SimpleNamespace or kind.__name__ == "Namespace" or users_code.is_users_definition(kind)
        is_record &= not issubclass(kind, enum.Enum | dict | list | set | tuple | str | int | float)
        is_container = kind in (list, set, dict, collections.defaultdict, collections.OrderedDict, collections.Counter)
        if not (is_container or (is_record and not hasattr(kind, "__slots__"))) or generators.kind_of(new):
            return new
        if self._stands_for.setdefault(id(own), new) is not new:  # the caller has bound one of its names to another
            return new
        self._merged[id(new)] = own
        if kind is list:
            kept = own[: len(new)] if len(new) <= _MOST_MERGED else []
            own[:] = [*map(self._merge, kept, new), *new[len(kept) :]]
        elif kind is set:
            own.clear()
            own.update(new)
        else:
            self._merge_items(*((own, new) if is_container else (vars(own), vars(new))))
        return own

    def _merge_items(self, own: dict[Any, Any], new: dict[Any, Any]) -> None:
        kept = dict(own) if len(new) <= _MOST_MERGED else {}
        own.clear()
        for key, value in new.items():
            own[key] = self._merge(kept[key], value) if key in kept else value


_MISSING = object()


def follow(start: Any, path: Path, *default: Any) -> Any:
    for step in path:
        if isinstance(step, tuple):
            start = start[step[0]]
        else:
            start = start() if step == CALL else getattr(start, step, *default)
    return start


def _own_at(place: Place) -> Any:
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        owner, last = follow(sys.modules[place.module], place.path[:-1]), place.path[-1]
        is_absent = isinstance(last, tuple) and isinstance(owner, dict) and last[0] not in owner
        return _MISSING if is_absent else follow(owner, (last,))
    return _MISSING


def _put(place: Place) -> None:
    owner, last, value = follow(sys.modules[place.module], place.path[:-1]), place.path[-1], place.value
    if isinstance(last, tuple) and isinstance(owner, tuple):
        _put(Place(place.module, place.path[:-1], (*owner[: last[0]], value, *owner[last[0] + 1 :])))
    elif isinstance(last, tuple):
        owner[last[0]] = value
    elif isinstance(owner, ModuleType | type | FunctionType | CellType | threading.local):
        setattr(owner, last, value)
    elif last != CALL:
        object.__setattr__(owner, last, value)  # a frozen record too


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
