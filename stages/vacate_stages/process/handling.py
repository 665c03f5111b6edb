"""The signals by which a scheduler warns a job: who handles one, and whether a worker has had SIGTERM.

Templates and supervisors keep these blocked. So they outlive one that goes to every process of the job, and a
pending one tells a supervisor that its worker has had that signal too.
"""

import _signal  # type: ignore[import-not-found]  # `signal` calls it, however that was imported
import signal
import time
from typing import Any

from vacate_monitors import processes

WARNINGS = frozenset({signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2})
SPREADING_SECONDS = 0.1  # within which a signal for every process has reached them all

had_sigterm = False  # in a worker: a handler in Python has been given it


def handles(pid: int, supervisor: int, number: int) -> bool:
    if processes.has_signal(pid, "SigCgt", number):
        return True
    # It may have had the signal already, and have taken its handler away so that a second one ends it.
    if not processes.has_signal(supervisor, "ShdPnd", number):
        return False
    time.sleep(SPREADING_SECONDS)
    return (process := processes.find(pid)) is not None and not process.exiting


class _Noting:
    def __init__(self, handler: Any) -> None:
        self.handler = handler

    def __call__(self, *arguments: Any) -> Any:
        global had_sigterm
        had_sigterm = True
        return self.handler(*arguments)


def note_sigterm() -> None:
    """In a template, for its workers. What a stage returns after SIGTERM may be only a part of its result."""
    install, find = _signal.signal, _signal.getsignal

    def plain(handler: Any) -> Any:
        return handler.handler if type(handler) is _Noting else handler

    def install_noting(number: int, handler: Any) -> Any:
        return plain(install(number, _Noting(handler) if number == signal.SIGTERM and callable(handler) else handler))

    _signal.signal, _signal.getsignal = install_noting, lambda number: plain(find(number))
