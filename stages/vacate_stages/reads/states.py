"""The lines of a log of reads, and the state of each kind of input."""

import ast
import contextlib
import glob
import hashlib
import itertools
import json
import os
import posix
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

FILE = "reads.jsonl"
HEADER = '{"format": 2}'
HEADERS = ('{"format": 1}', HEADER)  # the second only adds kinds
MOST_FILES = 100_000  # below one path
MOST_READS = 100_000  # of one job
Scans = dict[str, tuple[list[str], list[tuple[str, str | None]]]]  # the folders that have been looked through already
_as_json = json.JSONEncoder().encode


class Read(NamedTuple):
    worker: int
    job: int  # the index of a map's item, or -1
    site: int  # stands for the lines of the user's code that led to it
    kind: str  # a key of STATES, or "variable", "wrote", "made", "seen ending" or "too many"
    name: str  # a relative path starts from the caller's working folder
    state: Any = None

    def encoded(self) -> bytes:
        """It begins with a line break, since the line before may have been cut short."""
        state = "null" if self.state is None else _as_json(self.state)
        return f'\n[{self.worker}, {self.job}, {self.site}, "{self.kind}", {_as_json(self.name)}, {state}]'.encode()


def of_file(path: str, folder_fd: int | None = None) -> str | None:
    """No program can set a file's change time back, so its contents need not be read."""
    try:
        status = posix.stat(path, dir_fd=folder_fd)  # os.stat may be watched, which makes it slower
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


def of_folder(folder: str, scans: Scans | None = None) -> str | None:
    """Its names, with its files' sizes and times."""
    try:
        folders, files = _scan(folder, scans)
    except (OSError, ValueError):
        return None
    return _digest([folders, "/".join(f"{name}/{state}" for name, state in files if ".vacate" not in name)])


def _scan(folder: str, scans: Scans | None) -> tuple[list[str], list[tuple[str, str | None]]]:
    """Its folders, and its other names with their states."""
    scans = {} if scans is None else scans
    if folder not in scans:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)  # so that the kernel need not walk each file's whole path
        try:
            is_folder = {one.name: one.is_dir() for one in os.scandir(fd)}
            files = [(name, of_file(name, fd)) for name in sorted(is_folder) if not is_folder[name]]
        finally:
            os.close(fd)
        scans[folder] = sorted(filter(_is_data, filter(is_folder.get, is_folder))), files
    return scans[folder]


def of_matches(pattern: str) -> str:
    found = sorted(one for one in glob.glob(pattern, recursive=True) if all(map(_is_data, one.split("/"))))
    return _digest([(os.path.basename(one), of_file(one)) for one in found])


def of_presence(path: str) -> str | None:
    return "folder" if os.path.isdir(path) else "file" if os.path.exists(path) else None


def of_link(path: str) -> str | None:
    return os.readlink(path) if os.path.islink(path) else None


def of_source(path: str) -> str | None:
    """A module's code, without its comments."""
    try:
        with open(path, "rb") as file:
            return _digest(ast.dump(ast.parse(file.read())))
    except (OSError, ValueError, SyntaxError):
        return None


def of_name(path: str, scans: Scans | None = None) -> str | None:
    """All that is at a path which a text names. An empty file or a socket is as good as none, since it has no data."""
    if not os.path.isdir(path):
        if (state := of_file(path)) is None or state.startswith(("0 ", "no file")):
            return None
        return " ".join(filter(None, [state, *map(of_journal, journals_of(path))]))
    found = files_below(path, scans)
    return os.urandom(8).hex() if len(found) > MOST_FILES else _digest(found)


def journals_of(path: str) -> list[str]:
    """While SQLite or DuckDB has a database open, its newest rows may be in a file beside it."""
    return [f"{path}-wal", f"{path}.wal"]


def of_journal(path: str) -> str | None:
    """A mere reader makes an empty one, and sets its change time if it runs as root."""
    return None if (state := of_file(path)) is None or state.startswith("0 ") else state.rpartition(" ")[0]


def files_below(folder: str, scans: Scans | None = None) -> list[tuple[str, str, str | None]]:
    """Each one's folder, name and state. It stops once there are more than MOST_FILES."""
    found, todo = list[tuple[str, str, str | None]](), [folder]
    while todo and len(found) <= MOST_FILES:
        with contextlib.suppress(OSError):
            folders, files = _scan(parent := todo.pop(), scans)
            found += [(parent, name, state) for name, state in files]
            todo += itertools.filterfalse(os.path.islink, (os.path.join(parent, name) for name in reversed(folders)))
    return found


def changed_at(path: str) -> int:
    state = of_file(path)
    return int(state.split()[2]) if state and state != "no file" else 0


def with_parents(path: str) -> Iterator[str]:
    while path.strip("/"):
        yield path
        path = os.path.dirname(path)


def of_variable(name: str, env: Mapping[str, str]) -> str:
    """A name that ends with a star stands for all that begin with it, in any letter case."""
    if name.endswith("*"):
        return _digest(sorted(item for item in env.items() if item[0].upper().startswith(name[:-1])))
    return _digest([name, env.get(name)])


def _is_data(name: str) -> bool:
    return name != "__pycache__" and ".vacate" not in name


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


STATES: dict[str, Callable[[str], str | None]] = {
    "file": of_file,
    "journal": of_journal,
    "folder": of_folder,
    "matches": of_matches,
    "presence": of_presence,
    "link": of_link,
    "source": of_source,
    "name": of_name,  # a text names it
    "handed": of_name,  # a library has been given its path
    "ending": of_matches,  # the files that a name which the code computes may be
    "output": of_file,
    "listing": of_listing,  # these two are only in logs of format 1
    "glob": of_glob,
}
