"""What stands for a job's arguments in its resume key."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from .._graph.fingerprint import DoubtError
from ._reading.inputs import Storage, is_remote

_OF_STORES = ("AWS_", "GOOGLE_", "AZURE_", "FSSPEC_", "STORAGE_")  # how their variables start


def for_key(args: Sequence[Any], kwargs: Mapping[str, Any], env: Mapping[str, str]) -> tuple[Any, Any, list[str]]:
    """The arguments without URLs and storage_options, and the store's own version of each remote file."""
    kwargs, versions = dict(kwargs), list[str]()
    options = kwargs.pop("storage_options", None)

    def local_part(given: Any) -> Any:
        if type(given) is dict:
            return {split: local_part(one) for split, one in given.items()}
        if type(given) in (list, tuple):
            return type(given)(map(local_part, given))
        if not (isinstance(given, str | os.PathLike) and is_remote(os.fsdecode(given))):
            return given
        if not isinstance(options, Mapping | None) or any(name.startswith(_OF_STORES) for name in env):
            raise DoubtError("it reads remote files with settings that only its worker has")
        storage = Storage(options)
        try:
            found = {one.name: storage.version(one) for one in storage.find("", given)}
        except (OSError, ValueError) as error:
            raise DoubtError(f"its remote files cannot be checked for changes: {error}") from None
        if unknown := [name for name, version in found.items() if version is None]:
            raise DoubtError(f"{unknown[0]} has no version or ETag, and so cannot be checked for changes")
        versions.append(ascii([given, found]))
        return None

    inputs = kwargs["inputs"] if "inputs" in kwargs else args[1] if len(args) > 1 else None
    inputs = local_part(inputs)
    if versions and "inputs" in kwargs:
        kwargs["inputs"] = inputs
    elif versions:
        args = (args[0], inputs)
    return args, kwargs, versions
