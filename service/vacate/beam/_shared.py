"""One warm worker for all the copies of a step that a runner makes in one process."""

import collections
import os
import threading

from .._core import warm


class _Owners:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._owners: dict[str, warm.Owner] = collections.defaultdict(warm.Owner)
        self._users: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def join(self, step_id: str) -> warm.Owner:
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
            owner.release()


owners = _Owners()
