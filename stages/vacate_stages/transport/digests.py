"""Digests that are equal for two values that a worker would get alike. They hold within one process only."""

import hashlib
import pickle
from typing import Any

from ..inheritance import generators
from .pickling import RequestPickler


class _Sink:
    def __init__(self) -> None:
        self.hash = hashlib.sha1(usedforsecurity=False)

    def write(self, data: Any) -> None:
        self.hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


def of(value: Any) -> bytes:
    sink: Any = _Sink()
    _Digesting(sink, lambda buffer: bool(sink.write(buffer))).dump(value)
    return bytes(sink.hash.digest())


class _Digesting(RequestPickler):
    """A generator counts by its identity, since each job brings its state."""

    def _reduce_instance(self, obj: Any) -> Any:
        return (int, (id(obj),)) if generators.kind_of(obj) else super()._reduce_instance(obj)
