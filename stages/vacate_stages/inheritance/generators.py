"""Random generators: objects, and each library's global one. Each job says where the worker's copy starts."""

import contextlib
import hashlib
import importlib
import pickle
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ..frameworks import known
from ..frameworks.base import GeneratorKind

Key = int | str  # an object's id in the caller, or the name of a library
Start = bytes | int  # a state or a seed
Generators = Mapping[Key, Any]
Starts = Mapping[Key, Start]

_GLOBAL = {"random": "_inst", "numpy.random.mtrand": "_rand", "torch": "default_generator", "faker.generator": "random"}
_GLOBAL_KINDS = frozenset({"Random", "RandomState", "Generator"})
_CLASS_NAMES = _GLOBAL_KINDS | {"BitGenerator", "SeedSequence"}
_copies: dict[Key, Any] = {}  # in a worker


class Global(NamedTuple):
    """Stands for a library's global generator."""

    kind: GeneratorKind
    module: Any


def global_ones() -> dict[Key, Global]:
    """Those that a worker should follow."""
    found: dict[Key, Global] = {}
    for library, module in known.imported():
        with contextlib.suppress(AttributeError):  # it is some other module of that name, or a stand-in in a test
            if library.global_generator and library.uses_global_generator(module):
                found[library.name] = Global(library.global_generator, module)
    return found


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
    kinds = (pair for library, module in known.imported() for pair in library.generator_kinds(module).items())
    return next((kind for base, kind in kinds if base in bases), None)


def _with_kind(generator: Any) -> tuple[GeneratorKind, Any]:
    if type(generator) is Global:
        return generator
    kind = kind_of(generator)
    assert kind
    return kind, generator


def state_of(generator: object) -> bytes:
    kind, generator = _with_kind(generator)
    return pickle.dumps(kind.state_of(generator), 5)


def start(generator: object, where: Start) -> None:
    kind, generator = _with_kind(generator)
    if isinstance(where, int):
        kind.seed(generator, where)
    else:
        kind.set_state(generator, pickle.loads(where))


def seed_from(where: Start, salt: object) -> int:
    """A seed for a stream that is independent of this one, and of that for any other salt."""
    given = where.to_bytes(8) if isinstance(where, int) else where
    return int.from_bytes(hashlib.sha256(given + ascii(salt).encode()).digest()[:8]) >> 1


def reduced(generator: Any) -> tuple[Any, ...]:
    """Like the original, its copy is one object for all the requests that a worker gets."""
    make, args, *rest = generator.__reduce_ex__(5)
    return _arrive, (id(generator), make, args), *rest


def _arrive(number: int, make: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    if number not in _copies:
        _copies[number] = make(*args)
    return _copies[number]


def copies() -> Generators:
    return _copies


def forget_copies(*, but: Collection[Key]) -> None:
    for number in _copies.keys() - but:
        del _copies[number]
