"""Put the caller's data into the modules that a worker has imported, and refuse what cannot be made the same."""

import collections
import contextlib
import enum
import functools
import importlib
import io
import pickle
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from .. import reach, users_code
from ..transport.pickle_errors import TransportError
from . import generators, outlines
from .outlines import MISSING

Path = tuple[str | tuple[Any], ...]  # attributes, and keys in tuples of one
Where = tuple[str, Path]  # a module, and the path in it
CALL = "()"  # as a last step: the value of a cached function
KEY_TYPES = (str, bytes, int, float, tuple, enum.Enum, type)  # whose copies are equal to them

_SIMPLE_OWNERS = ModuleType | FunctionType | CellType | threading.local
_MOST_MERGED = 1000  # a larger container gets the caller's members without a look at its own


class Place(NamedTuple):
    module: str
    path: Path
    value: Any


class InContext(NamedTuple):
    """The value of a context variable."""

    value: Any


class ByName(NamedTuple):
    module: str
    path: Path


class Uncopied(NamedTuple):
    """Stands for code, a model or a handle, or for a container that holds some."""

    outline: str
    is_made_later: bool  # the stage's code assigns or fills it, so the worker need not have it yet
    is_function: bool
    code: Any  # what to put in place of other code: a name, or the script's own function or class. It may be None.
    keys: list[Any] | None  # if it is a dict
    modes: list[bool] | None  # if it is a model


class ModuleData(NamedTuple):
    places: list[Place]
    imports: list[str]  # the user's modules that hold them, or that the code imports as it runs


class Placer:
    """Each place is set once, and is the stage's own from then on."""

    def __init__(self, as_imported: Collection[Where] = ()) -> None:
        """The places in `as_imported` are left alone."""
        self.as_imported = set(as_imported)  # those where the import has given the caller's value
        self._done = set(as_imported)
        self._skipped: set[Where] = set()  # the worker has something else there, so their parts have no place
        self._doubts: list[Place] = []
        self._stands_for: dict[int, Any] = {}  # for each of the worker's objects, the caller's
        self._merged: dict[int, Any] = {}  # the other way round

    def apply(self, data: ModuleData) -> None:
        """All modules are imported first, since one's top level may change another's data."""
        for name in data.imports:
            importlib.import_module(name)
        changed, cells = [], []
        for place in sorted((one for one in data.places if one[:2] not in self._done), key=lambda one: len(one.path)):
            self._done.add(place[:2])
            if any((place.module, place.path[:end]) in self._skipped for end in range(1, len(place.path))):
                continue
            if isinstance(place.value, Uncopied):
                with _refusing(place):
                    self._match(place, place.value)
            elif self._is_unchanged(_own_at(place), place.value):
                self.as_imported.add(place[:2])
                cells += [place] if "cell_contents" in place.path or "__defaults__" in place.path else []
            else:
                changed.append(place)
        for place in changed:
            with _refusing(place):
                if isinstance(place.value, InContext):
                    _own_at(place).set(place.value.value)
                elif (merged := self._merge(own := _own_at(place), place.value)) is not own:
                    _put(place._replace(value=merged))
        for place in cells if changed else ():
            if not self._is_unchanged(_own_at(place), place.value):
                raise _refusal(place, "the import gives that function another name too, which you have rebound")
        self._stands_for, self._merged = {}, {}

    def check(self) -> None:
        """Call it after the stage's `setup`, which may have made what was missing."""
        doubts, self._doubts = self._doubts, []
        for place in doubts:
            if (own := outlines.of(_own_at(place))) != place.value.outline:
                raise _refusal(place, f"it holds {place.value.outline} in the caller and {own} after a fresh import")

    def _match(self, place: Place, wanted: Uncopied) -> None:
        own = _own_at(place)
        if outlines.of(own) == wanted.outline:
            if wanted.keys is not None:
                for key in [one for one in dict.keys(own) - wanted.keys if isinstance(one, KEY_TYPES)]:
                    del own[key]
            if wanted.modes:
                outlines.set_modes(own, wanted.modes)
            return
        self._skipped.add(place[:2])
        if isinstance(wanted.code, ByName):
            _put(place._replace(value=follow(importlib.import_module(wanted.code.module), wanted.code.path)))
        elif wanted.code is not None:
            _put(place._replace(value=wanted.code))
            self._doubts.append(place)  # a wrapper that has its function's name arrives as that function
        elif not (wanted.is_made_later or (own is MISSING and len(place.path) > 1 and not wanted.is_function)):
            self._doubts.append(place)

    def _is_unchanged(self, own: Any, new: Any) -> bool:
        with contextlib.suppress(Exception):
            # Equal sets need not pickle alike.
            by_members = type(new) in (set, frozenset) or (type(new) in (dict, list) and len(new) > _MOST_MERGED)
            if type(own) is type(new) and (own == new if by_members else _canonical(own) == _canonical(new)):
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


@contextlib.contextmanager
def _refusing(place: Place) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _refusal(place, f"the worker could not set it ({type(error).__name__}: {error})") from error


def _refusal(place: Place, reason: str) -> TransportError:
    steps = (
        f"[{step[0]!r}]" if isinstance(step, tuple) else step if step == CALL else f".{step}" for step in place.path
    )
    return TransportError(
        f"cannot be given {place.module}{''.join(steps)} as it is in the caller, since {reason}. "
        "Make that change in a function that the stage gets as setup=, or pass the value as an argument"
    )


def follow(start: Any, path: Path, *default: Any) -> Any:
    for step in path:
        if isinstance(step, tuple):
            start = start[step[0]]
        else:
            start = start() if step == CALL else getattr(start, step, *default)
    return start


def _own_at(place: Place) -> Any:
    """It runs no property, and makes no item of a defaultdict."""
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        owner, last = follow(sys.modules[place.module], place.path[:-1]), place.path[-1]
        if isinstance(last, tuple) and isinstance(owner, dict):
            return dict.get(owner, last[0], MISSING)
        if isinstance(last, tuple) or last == CALL or isinstance(owner, _SIMPLE_OWNERS):
            return follow(owner, (last,))
        return reach.attributes_of(owner).get(last, MISSING)
    return MISSING


def _put(place: Place) -> None:
    owner, last, value = follow(sys.modules[place.module], place.path[:-1]), place.path[-1], place.value
    if isinstance(last, tuple) and isinstance(owner, tuple):
        _put(Place(place.module, place.path[:-1], (*owner[: last[0]], value, *owner[last[0] + 1 :])))
    elif isinstance(last, tuple):
        owner[last[0]] = value
    elif last == CALL:
        _put(Place(place.module, place.path[:-1], _cached_with(value, owner.__wrapped__)))
    elif isinstance(owner, _SIMPLE_OWNERS | type):
        setattr(owner, last, value)
    else:
        object.__setattr__(owner, last, value)  # a frozen record too


def _cached_with(value: Any, function: Callable[[], Any]) -> Callable[[], Any]:
    """The function under a cache that already holds the value."""
    first = [value]
    return functools.cache(functools.wraps(function)(lambda: first.pop() if first else function()))


class _Comparing(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if generators.kind_of(obj):  # only the one that came with the request follows the caller's
            raise TypeError
        return NotImplemented


def _canonical(value: Any) -> list[Any]:
    """Arrays are not copied for this."""
    parts: list[Any] = []
    pickler = _Comparing(file := io.BytesIO(), 5, buffer_callback=lambda buffer: parts.append(buffer.raw()))
    pickler.fast = True  # so that it does not matter which equal strings are one object
    pickler.dump(value)
    return [file.getvalue(), *parts]
