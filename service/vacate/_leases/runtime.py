"""The runtime folder, through which vacate's processes on one machine know of each other."""

import contextlib
import fcntl
import functools
import os
import re
import stat
import time
from pathlib import Path

from vacate_monitors import processes

from .._errors import WorkspaceError, remedy_for

_PATIENCE = 0.5
_as_path = functools.lru_cache(maxsize=4)(Path)


def folder() -> Path:
    # Not TMPDIR or XDG_RUNTIME_DIR: they differ between one user's shells, cron jobs and batch jobs.
    return _as_path(os.path.abspath(os.environ.get("VACATE_RUNTIME_DIR") or f"/tmp/vacate-{os.getuid()}"))


def subfolder(name: str, root: Path | None = None) -> Path:
    """A folder in the runtime folder, open to whoever that is open to. Both are made if they are missing."""
    root, private = root or folder(), not os.environ.get("VACATE_RUNTIME_DIR")
    path = root / name
    try:
        if not path.is_dir():
            root.mkdir(mode=0o700 if private else 0o777, parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                # Not sticky: any user must be able to clear away another's dead lease.
                path.chmod(stat.S_IMODE(root.stat().st_mode) & ~stat.S_ISVTX)
        if private and root.lstat().st_uid != os.geteuid():
            raise PermissionError("it belongs to another user")
    except OSError as error:
        raise unusable(error) from error
    return path


def unusable(error: OSError) -> WorkspaceError:
    remedy = remedy_for(error, "Set VACATE_RUNTIME_DIR to a local folder that can")
    return WorkspaceError(f"the runtime folder {folder()} cannot be used: {error}. {remedy}.")


def why_private() -> str:
    """Says so if Slurm has given this job the runtime folder as its own, so that other jobs' leases cannot be seen."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return ""
    mounts = [line.split()[3:5] for line in os.fsdecode(processes.read_file("self", "mountinfo")).splitlines()]
    around = [(point, source) for source, point in mounts if Path(os.path.realpath(folder())).is_relative_to(point)]
    point, source = max(reversed(around), key=lambda mount: len(mount[0]), default=("", ""))
    if job not in re.findall(r"\d+", source):
        return ""
    return (
        f"Slurm has given this job its own {point}, so it cannot see the leases of other jobs on the same GPU. "
        "Set VACATE_RUNTIME_DIR to a folder on this node that all jobs share"
    )


def lock_soon(fd: int, mode: int) -> bool:
    """Take a lock, or give False after a short wait. Its holder may be suspended, and must not stop our watchdog."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, mode | fcntl.LOCK_NB)
            return True
        time.sleep(0.0005)
    return False
