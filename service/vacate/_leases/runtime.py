"""The runtime folder, through which vacate's processes on one machine know of each other."""

import contextlib
import fcntl
import os
import stat
import time
from pathlib import Path

from .._errors import WorkspaceError, remedy_for

_PATIENCE = 0.5


def folder() -> Path:
    # Not TMPDIR or XDG_RUNTIME_DIR: they differ between one user's shells, cron jobs and batch jobs.
    shared = os.environ.get("VACATE_RUNTIME_DIR")
    return Path(shared).absolute() if shared else Path(f"/tmp/vacate-{os.getuid()}")


def subfolder(name: str, root: Path | None = None) -> Path:
    """A folder in the runtime folder, open to whoever that is open to. Both are made if they are missing."""
    root = root or folder()
    private = root == Path(f"/tmp/vacate-{os.getuid()}") and not os.environ.get("VACATE_RUNTIME_DIR")
    try:
        if not (root / name).is_dir():
            root.mkdir(mode=0o700 if private else 0o777, parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                (root / name).mkdir()
                # Not sticky: any user must be able to clear away another's dead lease.
                (root / name).chmod(stat.S_IMODE(root.stat().st_mode) & ~stat.S_ISVTX)
        if private and root.lstat().st_uid != os.geteuid():
            raise PermissionError("it belongs to another user")
    except OSError as error:
        raise unusable(error) from error
    return root / name


def unusable(error: OSError) -> WorkspaceError:
    remedy = remedy_for(error, "Set VACATE_RUNTIME_DIR to one that can")
    return WorkspaceError(f"the runtime folder {folder()} cannot be used: {error}. {remedy}.")


def lock_soon(fd: int, mode: int) -> bool:
    """False after a short wait: the holder may be suspended, and must not stop everyone's watchdog."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, mode | fcntl.LOCK_NB)
            return True
        time.sleep(0.0005)
    return False
