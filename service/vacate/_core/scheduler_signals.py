"""Pass a scheduler's warning on to the running workers that handle it, so that they can save a checkpoint."""

import os
import signal
from typing import Protocol


class Listener(Protocol):
    def handles(self, number: int) -> bool: ...
    def pass_on(self, number: int) -> None: ...


listeners: set[Listener] = set()  # one for each of this process's workers
os.register_at_fork(after_in_child=listeners.clear)

_is_ending = False


def pass_on(number: int) -> bool:
    """False if no worker handles it, and then none gets it. If one handles SIGTERM, the others end by it."""
    workers = listeners.copy()
    handling = {one for one in workers if one.handles(number)}
    for one in workers if handling and number == signal.SIGTERM else handling:
        one.pass_on(number)
    return bool(handling)


def note_ending() -> None:
    """SIGTERM would have ended this process by now, had a worker not handled it."""
    global _is_ending
    _is_ending = True


def is_ending() -> bool:
    return _is_ending


def terminated() -> SystemExit:
    """It gives the exit code that a shell shows after SIGTERM."""
    return SystemExit(128 + signal.SIGTERM)
