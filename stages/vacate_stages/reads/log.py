"""Add to the log of reads, which a stage's whole tree shares."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import states
from .states import Read


class Watching(NamedTuple):
    """Tells a job where to record what it reads, and what its code spells out for libraries that read unseen."""

    log: str
    cwd: str  # the caller's
    worker: int = 0
    job: int = -1
    spelled: Sequence[tuple[str, str]] = ()  # each with its kind of read
    words: Sequence[str] = ()  # that may name variables


class Log:
    def __init__(self, watching: Watching) -> None:
        self.watching = watching
        self.noted: dict[tuple[int, str, str], Any] = {}  # in this job: each state, by site, kind and name
        self._fd, self._status = -1, os.stat(os.devnull)

    def begin_job(self, watching: Watching) -> None:
        self.watching, self.noted = watching, {}

    def note(self, site: int, kind: str, name: str, state: Callable[[], Any]) -> bool:
        """Add it unless this job has done so already. Says whether it is new."""
        if (site, kind, name) in self.noted or len(self.noted) > states.MOST_READS:
            return False
        self.noted[site, kind, name] = now = state()
        self.add(site, kind if len(self.noted) <= states.MOST_READS else "too many", name, now)
        return True

    def note_latest(self, site: int, kind: str, name: str, state: Any) -> None:
        """For a question that a loop repeats until the answer changes, as when it waits for a file."""
        if self.noted.get((site, kind, name), state) != state:
            del self.noted[site, kind, name]
        self.note(site, kind, name, lambda: state)

    def add(self, site: int, kind: str, name: str, state: Any = None, job: int | None = None) -> None:
        line = Read(self.watching.worker, self.watching.job if job is None else job, site, kind, name, state).encoded()
        if self._is_open() or self._open():
            os.write(self._fd, line)

    def absolute(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.watching.cwd, name))

    def _is_open(self) -> bool:
        """A stage may close any descriptor, and open another file under its number."""
        try:
            return os.path.samestat(os.fstat(self._fd), self._status)
        except OSError:
            return False

    def _open(self) -> bool:
        try:
            self._fd = os.open(self.watching.log, os.O_WRONLY | os.O_APPEND)
        except FileNotFoundError:
            return False
        self._status = os.fstat(self._fd)
        return True
