"""The temporary folder of a direct call. It holds pickled arguments, so it must not outlive a killed caller.

A supervisor removes it if the caller dies while the stage runs, and a small guard if it dies in the queue.
Whatever both miss, the next call that uses the same TMPDIR sweeps away: a folder in use is locked.
"""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from vacate_stages.process.descriptors import Private

from .._errors import WorkspaceError, remedy_for
from . import upkeep

PREFIX = "vacate-scratch-"
_SWEEP_SHARE = 0.005  # of the time, so that a crowded TMPDIR does not slow down every call

_next_sweep: dict[str, float] = {}


class Scratch:
    def __init__(self) -> None:
        try:
            _sweep(tempfile.gettempdir())
            self.path = Path(tempfile.mkdtemp(prefix=PREFIX)).absolute()
        except OSError as error:
            remedy = remedy_for(error, "Make that folder, or set TMPDIR to one that can be written")
            raise WorkspaceError(f"no temporary folder can be made: {error}. {remedy}.") from error
        # systemd's cleaner leaves a locked folder alone. Others go by its files' times, which `_refresh` sets.
        self._lock = Private(lambda: os.open(self.path, os.O_RDONLY | os.O_DIRECTORY))
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder; then nobody sweeps it
            fcntl.flock(self._lock.fd, fcntl.LOCK_EX)
        self._guard: tuple[subprocess.Popen[bytes], Private] | None = None
        upkeep.add(self._refresh)

    def guard(self) -> None:
        """Start a process that removes the folder as soon as this one is gone."""
        if self._guard:
            return
        with contextlib.suppress(OSError):
            outlet, inlet = os.pipe()
            lifeline = Private(lambda: inlet)
            with contextlib.ExitStack() as undo, open(outlet, "rb") as stdin:
                undo.callback(lifeline.close)
                command = ["/bin/sh", "-c", 'read -r _; exec rm -rf -- "$0"', str(self.path)]
                quiet = subprocess.DEVNULL
                process = subprocess.Popen(command, stdin=stdin, stdout=quiet, stderr=quiet, start_new_session=True)
                self._guard = process, lifeline
                undo.pop_all()

    def _refresh(self) -> None:
        for path in (self.path, *self.path.iterdir()):
            status = path.lstat()
            # A file with a second name may be a stored result, whose time its manifest relies on.
            if time.time() - status.st_mtime > upkeep.STALE_SECONDS and (path == self.path or status.st_nlink == 1):
                os.utime(path, follow_symlinks=False)

    def close(self) -> None:
        upkeep.remove(self._refresh)
        shutil.rmtree(self.path, ignore_errors=True)
        self._lock.close()
        if self._guard:
            process, lifeline = self._guard
            process.kill()
            process.wait()
            lifeline.close()


def _sweep(parent: str) -> None:
    if (began := time.monotonic()) < _next_sweep.get(parent, 0):
        return
    with contextlib.suppress(OSError):
        for name in os.listdir(parent):
            if name.startswith(PREFIX):
                _remove_if_abandoned(os.path.join(parent, name))
    _next_sweep[parent] = began + (time.monotonic() - began) / _SWEEP_SHARE


def _remove_if_abandoned(path: str) -> None:
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    with contextlib.suppress(OSError), contextlib.closing(Private(lambda: os.open(path, flags))) as folder:
        fcntl.flock(folder.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # An empty one may be new, with its owner about to lock it.
        if os.fstat(folder.fd).st_uid == os.geteuid() and os.listdir(path):
            shutil.rmtree(path, ignore_errors=True)
