"""Find the heavy libraries that a call needs, so that its template can have them imported."""

import re
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from .. import reach, users_code
from . import libraries

# A stage that sets one of these before an import of its own must get that import fresh.
_SET_BEFORE_IMPORT = re.compile(
    r"KERAS_BACKEND|TF_USE_LEGACY_KERAS|TF_ENABLE_ONEDNN_OPTS|JAX_[A-Z0-9_]+|[A-Z]+_NUM_THREADS|PYTORCH_\w*ALLOC_CONF"
    r"|HF_(?!TOKEN)\w+|(HUGGINGFACE|TRANSFORMERS)_\w+|XDG_CACHE_HOME"
)


def needed_by(definitions: Iterable[object], by_name: Iterable[ModuleType]) -> frozenset[str] | None:
    """The heavy libraries that these functions, classes and modules use, directly or through helpers.

    `by_name` are user modules that the worker will import, top level and all. None means that the
    code chooses a setting which its libraries read at import, so nothing should be preloaded.
    """
    found: set[str] = set()
    for one in reach.walk([*definitions, *by_name], _leads_to):
        kind = type(one)
        if issubclass(kind, ModuleType):
            found.add(str(object.__getattribute__(one, "__dict__").get("__name__")))
        elif kind is FunctionType and users_code.is_users_definition(one):
            found.update(imports := _imports_of(one))
            used = reach.references(one.__code__)
            if imports and ("load_dotenv" in used.names or any(map(_SET_BEFORE_IMPORT.fullmatch, used.texts))):
                return None
        elif issubclass(kind, FunctionType | type) and not users_code.is_users_definition(one):
            found.add(module := str(one.__module__))
            if kind is FunctionType and module.startswith("vacate."):  # a front end's stage
                found.update(_imports_of(one))
    patches_others = any(name.startswith("unsloth") for name in found)  # so it must be imported before them
    return None if patches_others else libraries.heavy_among(found)


def _leads_to(value: Any) -> list[Any]:
    if issubclass(type(value), ModuleType):
        namespace = reach.vars_of(value) if users_code.is_users(value) else {}
        return [] if namespace.get("__name__") == "__main__" else [_home(one) for one in namespace.values()]
    if type(value) is not FunctionType:
        return reach.parts(value)
    if not users_code.is_users_definition(value):
        return []
    return [*reach.parts(value), *map(sys.modules.get, _imports_of(value))]


def _imports_of(function: FunctionType) -> list[str]:
    return [name for _, name in reach.references(function.__code__).imports]


def _home(value: object) -> object:
    """The module that a global comes from."""
    if issubclass(type(value), ModuleType):
        return value
    owner = value if issubclass(type(value), FunctionType | type) else type(value)
    return sys.modules.get(str(owner.__module__))
