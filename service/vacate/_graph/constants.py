"""Store a large constant once, however many nodes it is bound to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vacate_stages.transport import values


@dataclass(frozen=True)
class Stored:
    path: Path
    libraries: frozenset[str] | None


class Constants:
    def __init__(self, shared: dict[int, Any], folder: Path) -> None:
        self._shared, self._folder = shared, folder
        self._stored: dict[int, Stored | None] = {}

    def any(self) -> bool:
        return bool(self._shared)

    def find(self, value: object) -> Stored | None:
        """Where `value` is stored, or None if it belongs inside the request that uses it."""
        if id(value) not in self._shared:
            return None
        if id(value) not in self._stored:
            self._stored[id(value)] = self._store(value)
        return self._stored[id(value)]

    def _store(self, value: object) -> Stored | None:
        self._folder.mkdir(exist_ok=True)
        path = self._folder / str(len(self._stored))
        try:
            libraries = values.dump_constant(value, path)
        except Exception:  # it fails again inside the request, and that error can name the argument
            return None
        if sum(file.stat().st_size for file in values.files_of(path)) >= values.LARGE:
            return Stored(path, libraries)
        values.remove(path)
        return None
