"""A node's checkpoint_dir(): a folder in the workspace, named by its resume key, that one run uses at a time."""

import contextlib
import fcntl
import os
import shutil
import time
import uuid
from pathlib import Path

from vacate_stages.process.descriptors import Private

from .workspace import Workspace

_PATIENCE = 5.0  # for the processes of a run that has just been killed


class Checkpoint:
    """A locked place for a node's checkpoint. The stage makes the folder if it wants one. Call `close` in the end."""

    def __init__(self, workspace: Workspace, key: str | None, *, resume: bool) -> None:
        self.folder = workspace.root / "checkpoints" / (key or uuid.uuid4().hex)
        self.folder.parent.mkdir(exist_ok=True)
        deadline = time.monotonic() + _PATIENCE * (resume and self.folder.exists())
        while (lock := _lock(self.folder)) is None:
            if time.monotonic() < deadline:
                time.sleep(0.05)
            else:  # another run is computing the same node
                self.folder, key = self.folder.with_name(uuid.uuid4().hex), None
        self.lock, self._resumable = lock, key is not None
        self.reads = self.folder.with_suffix(".reads")  # the log of the attempt that last had it
        if not resume:
            self.clear()

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.reads.unlink(missing_ok=True)

    def close(self, *, finished: bool) -> None:
        if finished or not (self._resumable and self.folder.exists()):
            self.clear()
        self.folder.with_suffix(".lock").unlink(missing_ok=True)
        self.lock.close()


def unused_since(workspace: Workspace, moment: float) -> list[Path]:
    """The checkpoints that no run is using, and in which nothing has changed since that moment."""
    found = []
    for folder in (workspace.root / "checkpoints").glob("*/"):
        with contextlib.suppress(FileNotFoundError):
            if max(path.lstat().st_mtime for path in (folder, *folder.rglob("*"))) < moment and (lock := _lock(folder)):
                folder.with_suffix(".lock").unlink()
                lock.close()
                found.append(folder)
    return found


def _lock(folder: Path) -> Private | None:
    path = folder.with_suffix(".lock")
    while True:
        lock = Private(lambda: os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
        try:
            fcntl.flock(lock.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock.fd).st_nlink:  # or else its last holder has removed it meanwhile
                return lock
        except BlockingIOError:
            lock.close()
            return None
        lock.close()
