"""The lines of a log of reads, and the state of each kind of input."""

import glob
import hashlib
import json
import os
import stat
from collections.abc import Callable
from typing import Any, NamedTuple

FILE = "reads.jsonl"
HEADER = '{"format": 1}'
MOST_FILES = 100_000


class Read(NamedTuple):
    worker: int
    job: int  # the index of a map's item, or -1
    site: int  # stands for the lines of the user's code that led to it
    kind: str  # a key of STATES, or "variable", "wrote", "made" or "too many"
    name: str  # a relative path starts from the caller's working folder
    state: Any = None

    def encoded(self) -> bytes:
        return f"\n{json.dumps(self)}".encode()  # the line before may have been cut short


def of_file(path: str) -> str | None:
    """No program can set a file's change time back, so its contents need not be read."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    is_file = stat.S_ISREG(status.st_mode)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}" if is_file else "no file"


def of_listing(folder: str) -> str | None:
    try:
        return _digest(sorted(filter(_is_data, os.listdir(folder))))
    except (OSError, ValueError):
        return None


def of_glob(pattern: str) -> str:
    return _digest(sorted(one for one in glob.glob(pattern, recursive=True) if all(map(_is_data, one.split("/")))))


def of_name(path: str) -> str | None:
    """All that is at a path which the code spells out. An empty file is as good as none, since none of it is read."""
    if not os.path.isdir(path):
        return None if (state := of_file(path)) is None or state.startswith("0 ") else state
    found = []
    for parent, folders, names in os.walk(path):
        folders[:] = sorted(filter(_is_data, folders))
        found += [(parent, name, of_file(os.path.join(parent, name))) for name in sorted(names)]
        if len(found) > MOST_FILES:
            return os.urandom(8).hex()
    return _digest(found)


def of_variable(name: str, value: str | None) -> str:
    return _digest([name, value])


def _is_data(name: str) -> bool:
    return name != "__pycache__" and ".vacate" not in name


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


STATES: dict[str, Callable[[str], str | None]] = {
    "file": of_file,
    "listing": of_listing,
    "glob": of_glob,
    "name": of_name,
}
