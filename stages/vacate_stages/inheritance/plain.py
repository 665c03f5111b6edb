"""Tell plain data, of which a copy is as good as the original, from models and handles."""

import argparse
import dataclasses
import enum
import functools
import pickle
import sys
import threading
from collections.abc import Collection
from types import FunctionType, SimpleNamespace
from typing import Any

from .. import reach, users_code
from ..frameworks import known
from ..transport import pickling
from ..transport.pickle_errors import Nowhere
from . import generators
from .outlines import CODE

FEW = 100  # a container with no more members is judged member by member
_PLAIN_PACKAGES = frozenset(
    "abc argparse builtins collections datetime decimal enum fractions functools ipaddress operator pathlib re types "  # noqa: SIM905
    "typing uuid zoneinfo numpy pandas polars pyarrow scipy sklearn "
    "easydict ml_collections omegaconf pydantic pydantic_core pydantic_settings yacs".split()
)


def is_plain(value: Any) -> bool:
    def members(one: Any) -> Collection[Any]:
        is_small = type(one) in (dict, list, tuple) and len(one) <= FEW
        return ([*one, *one.values()] if type(one) is dict else one) if is_small else ()

    parts = [one for one in reach.walk([value], members) if type(one) not in reach.ATOMS and not members(one)]
    try:
        if parts:
            _PlainPickler(Nowhere(), 5, buffer_callback=lambda _: False).dump(parts)
    except Exception:
        return False
    return True


def is_record(value: Any) -> bool:
    kind: Any = type(value)
    if issubclass(kind, SimpleNamespace | argparse.Namespace | threading.local):
        return True
    return users_code.is_users_definition(kind) and _is_of_plain_class(kind)


def travels_by_value(code: Any) -> bool:
    """Whether it is a function or a class of the script, or of any module that a worker cannot import, and pickles."""
    if not (issubclass(type(code), FunctionType | type) and users_code.is_users_definition(code)):
        return False
    home = sys.modules.get(str(code.__globals__.get("__name__") if type(code) is FunctionType else code.__module__))
    if home and pickling.is_importable(home):
        return False
    return pickling.can_pickle(code, pickling.Pickler)


@functools.lru_cache(maxsize=256)
def _is_of_plain_class(kind: type) -> bool:
    if hasattr(kind, "__del__"):  # it is a handle, and its copy's end could remove what the caller's stands for
        return False
    bases = (base for base in kind.__mro__ if not users_code.is_users_definition(base))
    return kind.__name__ != "memmap" and all(
        dataclasses.is_dataclass(base) or base.__module__.partition(".")[0] in _PLAIN_PACKAGES for base in bases
    )


@functools.lru_cache(maxsize=256)
def _may_not_unpickle(kind: type) -> bool:
    """Such a record is then carried attribute by attribute."""
    own = {name for base in kind.__mro__ if users_code.is_users_definition(base) for name in vars(base)}
    is_built_in = issubclass(kind, tuple | enum.Enum)
    return not is_built_in and bool(own & {"__new__", "__getattr__"}) and not own & {"__reduce__", "__setstate__"}


class _PlainPickler(pickle.Pickler):
    """Fails at whatever is not plain. It is not asked about built-in containers, so it is quick."""

    def reducer_override(self, obj: Any) -> Any:
        kind: Any = type(obj)
        library = known.owner_of(kind.__module__)
        if issubclass(kind, CODE):
            has_no_name = kind is FunctionType and "<" in obj.__qualname__
            return (int, ()) if has_no_name and travels_by_value(obj) else NotImplemented
        if generators.kind_of(obj) or (library and library.is_plain(obj)):
            return int, ()
        if kind is object or not _is_of_plain_class(kind) or _may_not_unpickle(kind):
            raise TypeError  # a bare object is a sentinel, whose copy would not be it
        return NotImplemented
