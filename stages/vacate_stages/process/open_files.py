"""The files that a process has open, from /proc."""

import contextlib
import os
import stat
from collections.abc import Iterator


def is_writing_in(folder: str) -> bool:
    """Whether this process has one open there for writing."""
    return os.access(folder, os.F_OK) and any(is_within(path, folder) for path in of("self", only_for_writing=True))


def of(pid: int | str, *, only_for_writing: bool = False) -> Iterator[str]:
    for link in (f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd")):
        with contextlib.suppress(OSError):
            if not only_for_writing or os.lstat(link).st_mode & stat.S_IWUSR:
                yield os.readlink(link)


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{os.path.realpath(folder)}/")
