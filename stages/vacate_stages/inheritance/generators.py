"""Random generator objects. A worker has only a copy, so each job says what state that copy starts from."""

import hashlib
import importlib
import pickle
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..frameworks import known
from ..frameworks.base import GeneratorKind

Generators = Mapping[int, Any]  # by their ids in the caller
Starts = Mapping[int, bytes | int]  # for each of them, a state or a seed

_GLOBAL = {"random": "_inst", "numpy.random.mtrand": "_rand", "torch": "default_generator", "faker.generator": "random"}
_GLOBAL_KINDS = frozenset({"Random", "RandomState", "Generator"})
_CLASS_NAMES = _GLOBAL_KINDS | {"BitGenerator"}
_copies: dict[int, Any] = {}  # in a worker


def home_of(value: object) -> str | None:
    """The module whose global generator this is. `from random import random` binds a method of one."""
    if type(value).__name__ not in _GLOBAL_KINDS:
        return None
    return next((name for name, own in _GLOBAL.items() if getattr(sys.modules.get(name), own, None) is value), None)


def global_one(module: str) -> Any:
    return getattr(importlib.import_module(module), _GLOBAL[module])


def kind_of(value: object) -> GeneratorKind | None:
    bases = type(value).__mro__
    names = {base.__name__ for base in bases}
    if names.isdisjoint(_CLASS_NAMES) or "SystemRandom" in names:
        return None
    kinds = (kind for library, module in known.imported() for kind in library.generator_kinds(module))
    return next((kind for kind in kinds if kind.kind in bases), None)


def _kind(generator: object) -> GeneratorKind:
    kind = kind_of(generator)
    assert kind
    return kind


def state_of(generator: object) -> bytes:
    return pickle.dumps(_kind(generator).state_of(generator), 5)


def start(generator: object, where: bytes | int) -> None:
    if isinstance(where, int):
        _kind(generator).seed(generator, where)
    else:
        _kind(generator).set_state(generator, pickle.loads(where))


def seed_from(state: bytes, salt: object) -> int:
    """A seed for a stream that is independent of this state's own, and of that for any other salt."""
    return int.from_bytes(hashlib.sha256(state + ascii(salt).encode()).digest()[:8]) >> 1


def reduced(generator: Any) -> tuple[Any, ...]:
    """Like the original, its copy is one object for all the requests that a worker gets."""
    make, args, *rest = generator.__reduce_ex__(5)
    return _arrive, (id(generator), make, args), *rest


def _arrive(number: int, make: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    if number not in _copies:
        _copies[number] = make(*args)
    return _copies[number]


def start_copies(starts: Starts) -> None:
    for number in starts.keys() & _copies.keys():
        start(_copies[number], starts[number])


def states_of_copies(starts: Starts) -> dict[int, bytes]:
    """The states of the worker's copies that went on from their original's state."""
    lent = (number for number, where in starts.items() if isinstance(where, bytes) and number in _copies)
    return {number: state_of(_copies[number]) for number in lent}


def copies() -> frozenset[int]:
    return frozenset(_copies)


def forget_copies(*, but: Collection[int]) -> None:
    for number in _copies.keys() - but:
        del _copies[number]
