"""Make sure that a node has the same code as the driver, whose own copy is what a resume key describes."""

import hashlib
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from vacate_stages import reach, users_code

from ..._errors import StageError

Digests = Mapping[str, str]  # by the name of a top-level module or package


def of_code(roots: Iterable[Any]) -> Digests:
    """A digest for each of the user's own modules that this code may use."""
    names = set()
    for one in reach.walk(roots, _leads_to):
        if isinstance(one, ModuleType):
            names.add(one.__name__)
        elif isinstance(one, FunctionType | type) and users_code.is_users_definition(one):
            names.add(str(one.__module__))
            if isinstance(one, FunctionType):
                names.update(name for _, name in reach.references(one.__code__).imports)
    tops = {name.partition(".")[0] for name in names} - {"__main__", ""}
    return {name: digest for name in tops if (digest := _digest(name))}


def check(drivers: Digests, who: str, node: str) -> None:
    """A module that is missing has its own error, if it is needed at all."""
    for name in (one for one in drivers if _digest(one) not in (None, drivers[one])):
        raise StageError(
            f"{who} did not start, since the source of your module {name!r} on {node} differs from the driver's. "
            "Ray sends a working_dir only once, so after an edit call ray.shutdown() and ray.init(...) again."
        )


def _leads_to(value: Any) -> list[Any]:
    if not isinstance(value, ModuleType):
        return reach.parts(value)
    is_followed = users_code.is_users(value) and value is not sys.modules["__main__"]
    return [one for one in vars(value).values() if isinstance(one, ModuleType | FunctionType | type)] * is_followed


def _digest(name: str) -> str | None:
    """A digest of a module's source, or None if it is not among the user's own files."""
    spec = users_code.find_spec(name)
    if name in users_code.OURS or not (spec and spec.has_location) or not users_code.is_users_file(spec.origin):
        return None
    origin = Path(spec.origin)
    files = sorted(origin.parent.rglob("*.py")) if spec.submodule_search_locations else [origin]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()
