"""Hydra: the running job's configuration, from which it also knows the original working folder."""

import functools
import pickle
import sys
from collections.abc import Collection, Mapping
from typing import Any

import cloudpickle

from .base import Library, Setting

_USING_THE_FOLDER = ("to_absolute_path", "get_original_cwd")


def _holder() -> Any:
    return sys.modules["hydra.core.hydra_config"].HydraConfig.instance()


class _Job:
    """Hydra makes the configuration read-only, so each one is pickled once."""

    def __init__(self) -> None:
        self._last: tuple[Any, tuple[str, bytes]] | None = None

    def read(self, hydra: Any) -> tuple[str, bytes] | None:
        if not hasattr(hydra, "compose") or (config := _holder().cfg) is None:
            return None
        if not self._last or self._last[0] is not config:
            self._last = config, (config.hydra.runtime.get("cwd"), cloudpickle.dumps(config))
        return self._last[1]

    def write(self, hydra: Any, job: tuple[str, bytes] | None) -> None:
        """It is unpickled when it is first used, since a module that it needs may still be importing Hydra."""
        holder = _holder()
        lazy = type(holder).cfg = functools.cached_property(lambda _: job and pickle.loads(job[1]))
        lazy.__set_name__(type(holder), "cfg")
        vars(holder).pop("cfg", None)


_job = _Job()


def _version_base(hydra: Any) -> str | None:
    base = hydra.version.getbase()
    return str(base) if hasattr(base, "major") else None


def _set_version_base(hydra: Any, base: str | None) -> None:
    if base:
        hydra.version.VersionBase.instance().setbase(hydra.version.Version(base))


class Hydra(Library):
    name = "hydra"
    settings = {
        "job": Setting(_job.read, _job.write, None),
        "version_base": Setting(_version_base, _set_version_base, None),
    }
    needs_settings_to_unpickle = True  # a module's top level may use them

    def keyed(self, changed: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        """The job has a new folder for each run, so it counts only where the code asks for it."""
        if (job := changed.get("job")) and "HydraConfig" in names:
            return {"job": job}
        return {"folder": job[0]} if job and any(name in names for name in _USING_THE_FOLDER) else {}
