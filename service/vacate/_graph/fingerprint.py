"""Hash values and code so that equal things hash alike in every process.

Pickles will not do: they hold line numbers, identities, and sets in the order of one process's hashes.
"""

import hashlib
import importlib.util
import io
import itertools
import marshal
import os
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from vacate_stages import reach, users_code
from vacate_stages.frameworks import known
from vacate_stages.inheritance import generators, outlines
from vacate_stages.transport.pickling import is_dispatcher, is_importable
from vacate_stages.transport.values import MOVED_MODULES

from .._stage import Stage, spec_of
from . import sources

_NUMBERS = frozenset({int, float, complex, bool, type(None), type(...)})
_PLAIN = _NUMBERS | {str, bytes}
_LABELS_AT_ONCE = 1000
_MANY_ROWS = 100
_flatten = itertools.chain.from_iterable
_FIRST_HOMES = {now: first for first, now in MOVED_MODULES.items()}
_STATELESS = (type(threading.Lock()), type(threading.RLock()), threading.local, type(sys.stdout), io.TextIOWrapper)
_CLASS_BOOKKEEPING = frozenset(
    {"__dict__", "__weakref__", "__module__", "__doc__", "__slotnames__", "__firstlineno__", "_abc_impl"}
)


class DoubtError(Exception):
    """Something has no fingerprint, so a stored result cannot be trusted. The text says what."""


class Walker:
    """Hashes data. The user's code that it meets is set aside in `code`, and strings in `texts` and `columns`."""

    def __init__(
        self, stand_in: Callable[[Any], str | None] = lambda _: None, hashed_apart: Sequence[Iterable[int]] = ()
    ) -> None:
        """`stand_in` gives the label of a node, or of an object whose id is in one of `hashed_apart`."""
        self._hashed_apart = hashed_apart
        self.code: list[Any] = []
        self.texts: list[str] = []
        self.columns: list[Any] = []  # NumPy's and Arrow's arrays of text
        self._stand_in = stand_in

    def digest(self, root: Any, ancestors: dict[int, int] | None = None) -> str:
        """The hash of a label for each part of `root`, in order. Stored resume keys depend on every byte of it."""
        seen = ancestors.copy() if ancestors else {}
        kept: list[Any] = []  # so that the ids in `seen` are not reused
        labels: list[Any] = []
        plain: list[Any] = []
        hashed, todo = hashlib.sha256(), [root]
        while todo:
            value = todo.pop()
            kind = type(value)
            if kind in _PLAIN:
                labels.append(value)
                plain.append(value)
            elif id(value) in seen:
                labels.append(("again", seen[id(value)]))
            elif value is not root and (elsewhere := self._stand_in(value)) is not None:
                labels.append(("elsewhere", elsewhere))
            elif kind is pickle.PickleBuffer:
                labels.append(("buffer", hashlib.sha256(value.raw()).digest()))
            elif kind is set or kind is frozenset:
                context = None if set(map(type, value)) <= _PLAIN | {tuple} else {**seen, id(value): -1}
                labels.append((kind.__name__, sorted(self.digest(member, context) for member in value)))
            else:
                label, parts = (("dict", len(value)), [*_flatten(value.items())]) if kind is dict else self._open(value)
                labels.append(label)
                flat = _PLAIN.issuperset(map(type, parts))
                if not (flat and kind is tuple):  # the compiler decides whether equal, flat tuples are one object
                    seen[id(value)] = len(seen)
                    kept.append(value)
                if flat:
                    labels += parts
                    plain += parts
                elif len(parts) >= _MANY_ROWS and self._is_table(parts, seen):
                    seen.update(zip(map(id, parts), itertools.count(len(seen))))
                    kept.append(parts)
                    hashed.update(_bytes_of(labels))
                    labels.clear()
                    self._hash_table(parts, hashed.update)
                else:
                    todo += reversed(parts)
            if len(labels) > _LABELS_AT_ONCE or not todo:
                hashed.update(_bytes_of(labels))
                self.texts += _texts_among(plain)
                labels.clear()
                plain.clear()
        return hashed.hexdigest()

    def _is_table(self, rows: list[Any], seen: dict[int, int]) -> bool:
        """Whether these are flat dicts, each met for the first time."""
        if set(map(type, rows)) != {dict} or len(ids := set(map(id, rows))) < len(rows):
            return False
        cells = itertools.chain(_flatten(rows), _flatten(map(dict.values, rows)))
        fresh = seen.keys().isdisjoint(ids) and all(ids.isdisjoint(some) for some in self._hashed_apart)
        return fresh and _PLAIN.issuperset(map(type, cells))

    def _hash_table(self, rows: list[dict[Any, Any]], update: Callable[[memoryview], None]) -> None:
        """What `digest` would do for each row, without a loop in Python."""
        for at in range(0, len(rows), _MANY_ROWS):
            some = rows[at : at + _MANY_ROWS]
            heads = zip(zip(itertools.repeat("dict"), map(len, some)))
            labels = list(_flatten(_flatten(zip(heads, map(_flatten, map(dict.items, some)), strict=True))))
            update(_bytes_of(labels))
            self.texts += set(_texts_among(labels))

    def _open(self, value: Any) -> tuple[Any, list[Any]]:
        kind = type(value)
        if kind in (list, tuple):
            if _NUMBERS.issuperset(map(type, value)):
                return (kind.__name__, value), []
            return (kind.__name__, len(value)), list(value)
        if kind is bytearray:
            return ("bytearray", value), []
        if issubclass(kind, os.PathLike) and not users_code.is_users_definition(kind):
            return "path", [os.fsdecode(value)]
        if issubclass(kind, FunctionType | type | ModuleType):
            return self._open_code(value)
        if home := generators.home_of(value):  # its state stays behind
            return ("generator", home), []
        if _is_text_column(value):
            self.columns.append(value)
        if library := known.owner_of(kind.__module__):
            self.texts += library.paths_in(value)
        if kind is random.SystemRandom:
            return "stateless", []
        if kind is Stage:
            spec = spec_of(value)
            setup = [spec.options.setup] if spec.options.setup else []
            return "stage", [spec.function, dict(spec.options.env), spec.options.version, *setup]
        if (wrapped := reach.vars_of(value).get("__wrapped__")) and not users_code.is_users_definition(kind):
            return "wrapper", [kind, wrapped]  # tf.function, jax.jit, functools.cache
        return ("stateless", []) if isinstance(value, _STATELESS) else _reduced(value)

    def _open_code(self, value: Any) -> tuple[Any, list[Any]]:
        self.code.append(value)
        return "code", []


class ShallowWalker(Walker):
    """Hashes a constant or a function's own code. Other code counts only by its name."""

    def _open(self, value: Any) -> tuple[Any, list[Any]]:
        if type(value) is not CodeType:
            return super()._open(value)
        shape = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags
        names = value.co_names, value.co_varnames, value.co_freevars
        return (value.co_code, value.co_exceptiontable, shape, names), list(value.co_consts)

    def _open_code(self, value: Any) -> tuple[Any, list[Any]]:
        return outlines.of(value), []


class CodeWalker(ShallowWalker):
    """Hashes code, with the helpers and constants that it uses."""

    def __init__(self) -> None:
        super().__init__()
        self.covered: set[tuple[str, str]] = set()  # the variables whose values are in the hash, by module and name
        self.used: dict[str, Any] = {}  # the user's functions and constants that it has met, by name
        self.sources = sources.Reader()

    def digest_with_sources(self, root: Any) -> str:
        return self.digest(root) + self.sources.digest_of_the_rest()

    def _open_code(self, value: Any) -> tuple[Any, list[Any]]:
        if isinstance(value, ModuleType):  # we cannot tell which parts of it are used
            return _module_label(self.sources, value, [sources.EVERYTHING]), []
        if is_dispatcher(value):
            return "dispatcher", [dict(value.registry)]
        module, name = str(value.__module__), value.__qualname__
        if not users_code.is_users_definition(value):
            made_by_a_call = isinstance(value, FunctionType) and "<locals>" in name
            parts = [*reach.closure_of(value).values(), value.__defaults__] if made_by_a_call else []
            return (_FIRST_HOMES.get(module, module), name, sources.stamp(module)), parts
        home = sys.modules.get(module)
        label = (
            name,
            _module_label(self.sources, home, [name.partition(".")[0]]) if home and "<locals>" not in name else None,
        )
        self.covered.add((module, name.partition(".")[0]))
        if isinstance(value, FunctionType):
            self.used[full_name(module, name)] = value.__code__, value.__defaults__, value.__kwdefaults__
            return label, self._function_parts(value)
        members = sorted(item for item in vars(value).items() if not _is_bookkeeping(item[0]))
        self.used |= {full_name(module, f"{name}.{member}"): one for member, one in members if type(one) in _PLAIN}
        return label, [type(value), value.__bases__, dict(members)]

    def _function_parts(self, function: FunctionType) -> list[Any]:
        _, imports, attributes, *_ = reach.references(function.__code__)
        used, namespace = reach.globals_of(function), function.__globals__
        self.covered.update((str(namespace.get("__name__")), name) for name in used)
        self._note_used(str(namespace.get("__name__")), {name: namespace[name] for name in used if name in namespace})
        self._note_used(function.__module__, reach.closure_of(function))
        parts: list[Any] = [function.__code__, function.__defaults__, function.__kwdefaults__]
        todo: list[Any] = [
            *reach.closure_of(function).values(),
            *(namespace[name] for name in used if name in namespace),
        ]
        wanted = [sources.EVERYTHING] if reach.DYNAMIC & attributes else sorted(attributes)
        entered: set[int] = set()
        for value in todo:
            if not issubclass(type(value), ModuleType):
                parts.append(value)
            elif id(value) not in entered:
                entered.add(id(value))
                parts.append(_module_label(self.sources, value, wanted if is_importable(value) else ()))
                if users_code.is_users(value):
                    todo += [vars(value)[name] for name in sorted(attributes) if name in vars(value)]
                    self._note_used(
                        value.__name__, {name: vars(value)[name] for name in attributes & vars(value).keys()}
                    )
                    self.covered.update((value.__name__, name) for name in attributes)
        for level, name in imports:
            module = importlib.util.resolve_name("." * level + name, namespace.get("__package__"))
            parts.append(self.sources.digest(module, wanted, attributes))
        return parts

    def _note_used(self, module: str, variables: dict[str, Any]) -> None:
        self.used |= {full_name(module, name): one for name, one in variables.items() if not outlines.is_code(one)}


def full_name(module: str, name: str) -> str:
    name = name.rpartition("<locals>.")[2]
    return name if module == "__main__" else f"{module}.{name}"


def _is_bookkeeping(member: str) -> bool:
    """What pydantic derives from a class's fields has the class's address in it."""
    return member in _CLASS_BOOKKEEPING or (member.startswith("__pydantic_") and member != "__pydantic_fields__")


def _is_text_column(value: Any) -> bool:
    kind = type(value)
    if kind.__module__ == "numpy":
        return kind.__name__ in ("ndarray", "str_", "bytes_") and value.dtype.kind in "UST"
    return kind.__module__ == "pyarrow.lib" and kind.__name__ in ("StringArray", "LargeStringArray", "StringViewArray")


def _texts_among(values: list[Any]) -> Iterable[str]:
    return itertools.compress(values, map(isinstance, values, itertools.repeat(str)))


def _bytes_of(labels: list[Any]) -> memoryview:
    # marshal writes a list as five bytes and then its items. Versions after 2 also record identities.
    return memoryview(marshal.dumps(labels, 2))[5:]


def _module_label(reader: sources.Reader, module: ModuleType, names: Iterable[str]) -> str | None:
    if not users_code.is_users(module):
        return f"{module.__name__} {sources.stamp(module.__name__, names)}"
    if is_importable(module):
        return reader.digest(module.__name__, names)
    if sources.EVERYTHING in names:
        raise DoubtError(f"it uses the module {module.__name__} as a whole, and that has no source to read")
    return None  # it travels by value, so what is in memory is what runs


def _reduced(value: Any) -> tuple[Any, list[Any]]:
    reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
    library = known.owner_of(type(value).__module__)
    try:
        if library and (content := library.content_of(value)) is not NotImplemented:
            return ("content", library.name), [content]
        if (reduction := library.reduce(value) if library else NotImplemented) is NotImplemented:
            reduction = reduce(value) if reduce else value.__reduce_ex__(5)
    except Exception as error:
        raise DoubtError(f"it uses a {type(value).__name__}, which cannot be compared with an earlier one") from error
    if isinstance(reduction, str):
        return ("global", reduction), []
    make, args, state, items, pairs = (*reduction, None, None, None)[:5]
    return "object", [make, args, state, list(items or ()), list(pairs or ())]
