"""One warm worker for all the copies of a step that a runner makes in one process."""

import collections
import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from .._core import warm


class _Owners:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._owners: dict[str, warm.WarmSlot] = collections.defaultdict(warm.WarmSlot)
        self._users: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def join(self, step_id: str) -> warm.WarmSlot:
        with self._lock:
            self._users[step_id] += 1
            return self._owners[step_id]

    def leave(self, step_id: str, *, for_good: bool = False) -> None:
        """The last to leave ends the worker, and gets the error if its memory stays."""
        with self._lock:
            self._users[step_id] -= 1
            if self._users[step_id] > 0 and not for_good:
                return
            del self._users[step_id]
            owner = self._owners.pop(step_id, None)
        if owner:
            with _outlasting_sigterm():
                owner.release()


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


owners = _Owners()
