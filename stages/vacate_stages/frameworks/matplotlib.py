"""Matplotlib: its rcParams, and so the style that the caller has chosen."""

from collections.abc import Collection, Mapping
from typing import Any

from .base import Library

_OF_THE_PROCESS = frozenset({"backend", "backend_fallback", "interactive"})


class Matplotlib(Library):
    name = "matplotlib"
    prefixes = ("MPL", "MATPLOTLIB")

    def read_settings(self, module: Any) -> dict[str, Any]:
        """Read rcParams as a plain dict, since Matplotlib's own way to read them would choose a backend."""
        return {name: value for name, value in dict.items(module.rcParams) if name not in _OF_THE_PROCESS}

    def default_of(self, module: Any, name: str) -> Any:
        return dict.get(module.rcParamsOrig, name)

    def write_setting(self, module: Any, name: str, value: Any) -> None:
        module.rcParams[name] = value

    def keyed(self, changed: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        return dict(changed) if "savefig" in names else {}
