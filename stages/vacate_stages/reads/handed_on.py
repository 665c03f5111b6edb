"""The files that a stage names in the values which it hands to a map. They must not change afterwards."""

import os
import re
import time
import zlib
from typing import Any, NamedTuple

from ..transport.pickle_errors import TransportError
from . import names, states

_RECENT_NS = 20_000_000  # a file that was written within this time could be written again with the same times
_FILE_NAME = re.compile(r"\S*(/[\w-]+|\.[A-Za-z]\w{0,9})")
_MOST_READ = 16 << 20
_REMEDY = "Give each value a file of its own, and finish writing it before you hand it on"


class _Look(NamedTuple):
    state: str | None
    checksum: int | None

    @classmethod
    def at(cls, path: str) -> "_Look":
        is_recent = time.time_ns() - states.changed_at(path) < _RECENT_NS
        return cls(states.of_name(path), _checksum(path) if is_recent else None)

    def holds_for(self, path: str) -> bool:
        return self.state == states.of_name(path) and (self.checksum is None or self.checksum == _checksum(path))


class HandedOn:
    def __init__(self) -> None:
        self._named: dict[str, _Look] = {}  # as each was when a value first named it
        self._shown: dict[str, _Look] = {}  # as each was when the map could first read it
        self._waiting: list[str] = []

    def add(self, value: Any) -> None:
        """A folder counts only if it is the whole value, since one that many values share may grow."""
        is_a_path = isinstance(value, str | os.PathLike)
        for path in map(os.path.abspath, filter(_may_become_a_file, names.texts_in(value))):
            if os.path.isdir(path) and not is_a_path:
                continue
            if path not in self._named:
                self._named[path] = _Look.at(path)
                self._waiting.append(path)
            elif not self._named[path].holds_for(path):
                raise TransportError(f"handed {path} to a map, changed it, and handed it on again. {_REMEDY}")

    def waiting(self) -> list[str]:
        return self._waiting

    def show(self) -> bool:
        """The map may read the values so far from now on."""
        self._shown |= {path: _Look.at(path) for path in self._waiting}
        self._waiting = []
        return True

    def fault(self) -> str | None:
        """Once the stage has finished all its writing."""
        changed = (path for path, look in self._shown.items() if not look.holds_for(path))
        return next((f"changed {path} after it had handed that file to a map. {_REMEDY}" for path in changed), None)


def _may_become_a_file(text: str) -> bool:
    return os.path.exists(text) or bool(_FILE_NAME.fullmatch(text) and os.path.isdir(os.path.dirname(text) or "."))


def _checksum(path: str) -> int | None:
    try:
        with open(path, "rb") as file:
            return zlib.crc32(file.read(_MOST_READ))
    except OSError:
        return None
