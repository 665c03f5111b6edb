"""Digests that are equal for two values that a worker would get alike. They hold within one process only."""

import contextlib
import hashlib
import pickle
from collections.abc import Callable, Sized
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from .. import reach, users_code
from ..inheritance import generators
from ..inheritance.placing import Place
from .pickling import RequestPickler

BULK_BYTES = 1 << 20  # an object whose pickle is larger is read only once
_MOST_MEMBERS = 100  # a container with no more than these is judged member by member
_PROBED_BYTES = 1000


class _Known(NamedTuple):
    value: Any  # kept, so that its id is not reused
    probe: object
    digest: bytes


Bulk = dict[int, _Known]  # by id


class _TooLargeError(Exception):
    pass


class _Sink:
    def __init__(self, most: int | None) -> None:
        self.hash, self._left = hashlib.sha1(usedforsecurity=False), most

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        if self._left is not None:
            self._left -= view.nbytes
            if self._left < 0:
                raise _TooLargeError
        self.hash.update(view)


def of(value: Any, most: int | None = None, stand_in: Callable[[Any], bytes | None] | None = None) -> bytes:
    sink: Any = _Sink(most)
    kind: Any = _Sparing if stand_in else _Digesting
    pickler = kind(sink, lambda buffer: bool(sink.write(buffer)))
    pickler.stand_in = stand_in
    pickler.dump(value)
    return bytes(sink.hash.digest())


class _Digesting(RequestPickler):
    """A generator counts by its identity, since each job brings its state."""

    def _reduce_instance(self, obj: Any) -> Any:
        return (int, (id(obj),)) if generators.kind_of(obj) else super()._reduce_instance(obj)


class _Sparing(_Digesting):
    stand_in: Callable[[Any], bytes | None]

    def persistent_id(self, obj: Any) -> bytes | None:
        return self.stand_in(obj)


def sparing_bulk(function: Any, known: Bulk) -> tuple[bytes, Bulk]:
    """A function's digest, and the large objects that it reaches. Those that are `known` are not read again."""
    used: Bulk = {}

    def stand_in(value: Any) -> bytes | None:
        if (found := known.get(id(value))) and found.probe == _probe(value):
            return used.setdefault(id(value), found).digest
        return None

    with contextlib.suppress(_TooLargeError):
        return of(function, BULK_BYTES, stand_in if known else None), used
    known = known | {
        id(one): _Known(one, _probe(one), of(one))
        for one in reach.walk([function], lambda one: _members(one) or ())
        if _members(one) is None and stand_in(one) is None and _is_large(one)
    }
    return of(function, None, stand_in), used


def _members(value: Any) -> list[Any] | None:
    """None for data that is taken as a whole."""
    kind = type(value)
    if kind in (list, tuple, dict, Place):
        return None if len(value) > _MOST_MEMBERS else list(value.values() if kind is dict else value)
    if issubclass(kind, FunctionType | type | ModuleType):
        return reach.parts(value)
    own = reach.vars_of(value)
    if own and not isinstance(value, dict | list | set) and (callable(value) or users_code.is_users_definition(kind)):
        return [*reach.parts(value), *own.values()]
    return reach.parts(value) if callable(value) else None


def _is_large(value: Any) -> bool:
    try:
        of(value, BULK_BYTES)
    except Exception as error:  # any other error comes again if the value really has to travel
        return isinstance(error, _TooLargeError)
    return False


def _probe(value: Any) -> object:
    """What a quick look shows of a change in place: the length, the shape, and bytes from all over an array."""
    probed = b""
    with contextlib.suppress(TypeError, ValueError, BufferError), memoryview(value) as view:
        probed = view.cast("B")[:: view.nbytes // _PROBED_BYTES | 1].tobytes()
    with contextlib.suppress(Exception):
        return isinstance(value, Sized) and len(value), str(getattr(value, "shape", "")), probed
    return probed
