"""Pickle code by name where a worker can import it, and by value where it cannot."""

import contextlib
import functools
import importlib
import linecache
import operator
import os
import pickle
import random
import sys
import typing
import uuid
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import IO, Any, TypeVar

import cloudpickle
from cloudpickle import cloudpickle as reducers

from .. import frameworks, reach, users_code
from ..frameworks import known
from ..frameworks.base import RefusedError
from ..inheritance import generators
from . import classes, exceptions

_MOST_DECORATORS = 20
_CACHED = type(functools.cache(abs))
_DISPATCHER = functools.singledispatch(abs).__code__  # type: ignore[attr-defined]
_called_a_stage_on_import: "weakref.WeakSet[ModuleType]" = weakref.WeakSet()
_cache_tokens: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
_caches: dict[str, Any] = {}  # in a worker, by token


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also notes the code that it meets, from which the libraries to preload are found."""

    shares_caches = True  # a cached function that reaches one worker twice is the same function there

    def __init__(self, file: IO[bytes], buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self.definitions: list[Any] = []
        self.by_name: list[ModuleType] = []
        self.by_value: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is CodeType:
            return _with_source, (*self.dispatch_table[kind](obj), obj.co_filename, _lines_in_memory(obj.co_filename))
        if kind is MethodType and getattr(type(obj.__self__), getattr(obj, "__name__", ""), None) is obj.__func__:
            return _bound, (obj.__func__, obj.__self__)
        if kind is _CACHED and self._is_unreachable_by_name(obj):  # its cache stays behind
            token = _cache_tokens.setdefault(obj, uuid.uuid4().hex) if self.shares_caches else None
            return _cached, (obj.__wrapped__, obj.cache_parameters(), token)
        if kind is functools.cached_property:  # before Python 3.12, it has a lock
            return kind, (obj.func,), {"attrname": obj.attrname}
        if kind is functools.singledispatchmethod:
            return kind, (obj.func,), {"dispatcher": obj.dispatcher}
        if kind is random.SystemRandom:  # it has no state
            return kind, ()
        if home := generators.home_of(obj):
            return generators.global_one, (home,)
        if issubclass(kind, BaseException) and exceptions.needs_help(obj):
            return exceptions.reduced(obj)
        if kind is TypeVar and _must_travel_by_value(sys.modules.get(obj.__module__)):
            return reducers._make_typevar, reducers._decompose_typevar(obj)
        if kind is not FunctionType and not issubclass(kind, type | ModuleType):
            return self._reduce_instance(obj)
        if is_dispatcher(obj) and self._is_unreachable_by_name(obj):
            return functools.singledispatch, (obj.__wrapped__,), dict(obj.registry), None, None, _register
        if isinstance(obj, type) and (generic := vars(obj).get("__pydantic_generic_metadata__")) and generic["origin"]:
            return operator.getitem, (generic["origin"], generic["args"])  # pydantic's Box[int] has no name of its own
        self.definitions.append(obj)
        is_module = issubclass(kind, ModuleType)
        module = obj if is_module else sys.modules.get(str(obj.__module__))
        by_value = _must_travel_by_value(module)
        if module is not None and not by_value and users_code.is_users(module) and module.__name__ != "__main__":
            self.by_name.append(module)
        if is_module and kind is not ModuleType and not by_value and sys.modules.get(name := _name_of(obj)) is obj:
            return importlib.import_module, (name,)  # cloudpickle knows no subclass, such as torch.backends.cudnn's
        if kind is FunctionType and module is not None and (depth := _depth_under_decorators(obj, module)):
            return _undecorated, (module.__name__, obj.__qualname__, depth)
        reduction = self._reduce_by_value(obj) if by_value else super().reducer_override(obj)
        if reduction is NotImplemented or is_module or len(reduction) < 6:
            return reduction
        if kind.__name__ == "_TypedDictMeta":  # cloudpickle cannot make one again
            return _typed_dict, (obj.__name__, obj.__annotations__, obj.__optional_keys__)
        self.by_value.append(obj)
        if kind is FunctionType:
            library = known.owner_of(home_name := obj.__globals__.get("__name__"))
            if not (library and library.keeps_its_globals):
                reduction[2][1]["__globals__"] |= {name: obj.__globals__[name] for name in reach.globals_in_texts(obj)}
                return reduction
            reduction[2][1]["__globals__"].clear()
            return reduction[0], (reduction[1][0], _GlobalsOf(str(home_name)), *reduction[1][2:]), *reduction[2:]
        reduction[2][0].pop("__slotnames__", None)  # pickle's own cache, whose arrival would look like changed code
        return classes.tracked(obj, reduction)

    def _reduce_instance(self, obj: Any) -> Any:
        return NotImplemented

    def _is_unreachable_by_name(self, cached: Any) -> bool:
        module = sys.modules.get(str(getattr(cached, "__module__", None)))
        named = module is not None and _look_up(module, getattr(cached, "__qualname__", "")) is cached
        return not (module and named and is_importable(module))

    def _reduce_by_value(self, obj: Any) -> Any:
        """cloudpickle's public way to ask for this is a global registry, which would change others' pickles too."""
        if isinstance(obj, ModuleType):
            namespace = {name: value for name, value in vars(obj).items() if name != "__builtins__"}
            return reducers.dynamic_subimport, (obj.__name__, namespace)
        return reducers._dynamic_class_reduce(obj) if isinstance(obj, type) else self._dynamic_function_reduce(obj)


class RequestPickler(Pickler):
    """Also notes the random generators that it meets."""

    def __init__(self, file: IO[bytes], buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None) -> None:
        super().__init__(file, buffer_callback)
        self.generators: dict[generators.Key, Any] = {}

    def _reduce_instance(self, obj: Any) -> Any:
        if generators.kind_of(obj):
            self.generators[id(obj)] = obj
            return generators.reduced(obj)
        library = known.owner_of(type(obj).__module__)
        return library.reduce(obj) if library else NotImplemented


class _GlobalsOf:
    def __init__(self, module: str) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return _globals_of, (self._module,)


def _globals_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


class ResultPickler(Pickler):
    """A result never brings the GPU into the caller."""

    shares_caches = False

    def __init__(self, file: IO[bytes], buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None) -> None:
        super().__init__(file, buffer_callback)
        self._frameworks = frameworks.in_use()

    def reducer_override(self, obj: Any) -> Any:
        kind: Any = type(obj)
        if _is_keras_state(kind):
            raise RefusedError(
                "a Keras model, layer or variable would take GPU memory in the caller. "
                "Save the model under vacate.output_dir() and return the path"
            )
        if (library := known.owner_of(kind.__module__)) and (
            reduced := library.reduce_result(obj)
        ) is not NotImplemented:
            return reduced
        for framework in self._frameworks:
            if (on_host := framework.to_host(obj)) is not NotImplemented:
                return _same, (on_host,)
        return super().reducer_override(obj)


def can_pickle(value: Any, kind: type[Pickler]) -> bool:
    with open(os.devnull, "wb") as nowhere, contextlib.suppress(Exception):
        kind(nowhere, lambda _: False).dump(value)
        return True
    return False


def _name_of(module: ModuleType) -> str:
    return str(object.__getattribute__(module, "__dict__").get("__name__"))  # a lazy one would load at any other look


def _lines_in_memory(filename: str) -> list[str] | None:
    """The source of a notebook's cell, which is in no file."""
    entry: Any = linecache.cache.get(filename, ())
    return entry[2] if len(entry) == 4 and entry[1] is None else None


def _with_source(
    make: Callable[..., CodeType], args: tuple[Any, ...], filename: str, lines: list[str] | None
) -> CodeType:
    """cloudpickle drops the file's name, and tracebacks and TensorFlow's AutoGraph need the source."""
    if lines:
        linecache.cache.setdefault(filename, (0, None, lines, filename))
    return make(*args).replace(co_filename=filename)


def _typed_dict(name: str, fields: dict[str, Any], optional: frozenset[str]) -> Any:
    make: Any = typing.TypedDict
    made = make(name, fields)
    made.__optional_keys__, made.__required_keys__ = optional, frozenset(fields) - optional
    return made


def _bound(function: Any, instance: object) -> MethodType:
    """Bind the class's own function where that is the same code, so that equal methods stay equal."""
    own: Any = getattr(type(instance), function.__name__, None)
    same = isinstance(own, FunctionType) and own.__code__ == getattr(function, "__code__", None)
    return MethodType(own if same else function, instance)


def _cached(function: Callable[..., Any], parameters: dict[str, Any], token: str | None = None) -> Any:
    cached = functools.lru_cache(**parameters)(function)
    return _caches.setdefault(token, cached) if token else cached


def is_dispatcher(value: object) -> bool:
    return type(value) is FunctionType and value.__code__ is _DISPATCHER


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def _same(value: Any) -> Any:
    return value


@functools.lru_cache(maxsize=256)
def _is_keras_state(kind: type) -> bool:
    bases = ((base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__)
    return any(package in ("keras", "tf_keras") and name in ("Layer", "Variable") for package, name in bases)


def is_importable(module: ModuleType) -> bool:
    """Whether importing its name in a worker would give this very module."""
    if not users_code.is_users(module):
        return True
    top = sys.modules.get(module.__name__.partition(".")[0])
    if module.__name__ == "__main__" or getattr(module, "__spec__", None) is None or top is None:
        return False
    # A module that calls a stage at its top level would call it again in the worker.
    if any(getattr(one.__spec__, "_initializing", False) for one in (top, module)):
        _called_a_stage_on_import.add(module)
    if module in _called_a_stage_on_import or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        return False
    spec, file = users_code.find_spec(top.__name__), getattr(top, "__file__", None)
    if spec is None or spec.origin is None or file is None:
        return spec is not None and spec.origin == file
    return bool(spec.origin == file or os.path.realpath(spec.origin) == os.path.realpath(file))


def _must_travel_by_value(module: ModuleType | None) -> bool:
    """Whether cloudpickle might send the module's code by a name that a worker cannot import."""
    return module is not None and module.__name__ != "__main__" and not is_importable(module)


def _look_up(module: Any, qualname: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), qualname.split("."), module)


def _depth_under_decorators(function: FunctionType, module: ModuleType) -> int:
    """How many wrappers stand between the module's name for `function` and it; 0 if none leads there."""
    found = _look_up(module, function.__qualname__)
    for depth in range(_MOST_DECORATORS):
        if found is function:
            return depth if depth and is_importable(module) else 0
        if (found := getattr(found, "__wrapped__", None)) is None:
            break
    return 0


def _undecorated(module: str, qualname: str, depth: int) -> Any:
    found = functools.reduce(getattr, qualname.split("."), importlib.import_module(module))
    for _ in range(depth):
        found = getattr(found, "__wrapped__", found)
    return found


def settle_in_main(definitions: list[Any]) -> list[dict[str, Any]]:
    """Let plain pickle find code that came by value, as a stage's own pool needs. Returns its globals."""
    main = sys.modules["__main__"]
    for one in definitions:
        name = one.__qualname__
        homeless = one.__module__ == "__main__" or one.__module__ not in sys.modules
        if homeless and name.isidentifier() and not hasattr(main, name):
            one.__module__ = "__main__"
            setattr(main, name, one)
    spaces = {id(one.__globals__): one.__globals__ for one in definitions if isinstance(one, FunctionType)}
    return [space for space in spaces.values() if "__spec__" not in space]  # one that has it is a library's own
