"""Keep files that are in use alive. They lie in /tmp, where cleaners remove whatever looks old."""

import contextlib
import os
import threading
import time
from collections.abc import Callable

from .._errors import VacateError

STALE_SECONDS = 30.0  # a file is touched once it is this old
_INTERVAL = 0.25


class _Upkeep:
    """One thread serves the whole process, since a thread for each lease would slow down every short stage."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._chores: set[Callable[[], None]] = set()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def add(self, chore: Callable[[], None]) -> None:
        """Call `chore` a few times a second until it is removed."""
        with self._changed:
            self._chores.add(chore)
            self._changed.notify()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="vacate-upkeep", daemon=True)
                self._thread.start()

    def remove(self, chore: Callable[[], None]) -> None:
        self._chores.discard(chore)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chores)
            time.sleep(_INTERVAL)
            for chore in list(self._chores):
                with contextlib.suppress(OSError, VacateError):  # it is tried again next time
                    chore()


_upkeep = _Upkeep()
add, remove = _upkeep.add, _upkeep.remove
