"""The file by which `vacate cancel` asks a lease's holder to end its stage. It sends no signal."""

import contextlib
import os
import stat
from pathlib import Path

from . import runtime

_FOLDER = "cancelled"


def ask(root: Path, lease: str) -> None:
    withdraw(root, lease)
    with (runtime.subfolder(_FOLDER, root) / lease).open("xb") as file:
        file.write(_words(lease))


def is_asked(root: Path, lease: str) -> bool:
    """Whether this user has cancelled the lease. In a shared folder, anyone else can make or rename a file too."""
    if not os.access(path := f"{root}/{_FOLDER}/{lease}", os.F_OK):
        return False
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and file.read(100) == _words(lease)
    return False


def withdraw(root: Path, lease: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(f"{root}/{_FOLDER}/{lease}")


def _words(lease: str) -> bytes:
    return f"cancel {lease}".encode()
