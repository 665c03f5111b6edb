"""One warm worker for all the copies of a step that a runner makes in one process."""

import collections
import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from .._core import warm


class _Copies:
    """Counts each step's copies. Its warm worker goes by the step's id."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def join(self, step_id: str) -> None:
        with self._lock:
            self._counts[step_id] += 1

    def leave(self, step_id: str, *, for_good: bool = False) -> None:
        """One copy of a step is done. The last one ends the worker, and gets the error if its memory stays."""
        with self._lock:
            self._counts[step_id] -= 1
            if self._counts[step_id] > 0 and not for_good:
                return
            del self._counts[step_id]
        with _outlasting_sigterm():
            warm.release_named(step_id)


@contextlib.contextmanager
def _outlasting_sigterm() -> Iterator[None]:
    """A worker pool sends SIGTERM just after it lets teardown begin, and SIGKILL only ten seconds later."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield
    finally:
        try:
            if received:
                warm.release()  # the other steps' turn will not come
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if received:
                signal.raise_signal(signal.SIGTERM)


copies = _Copies()
