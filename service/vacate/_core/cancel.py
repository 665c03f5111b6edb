"""Stop work in good order: Ctrl-C ends the stage and waits for its memory before it is raised."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from enum import IntEnum
from types import FrameType
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)


class Level(IntEnum):
    NONE = 0
    SKIP = 1  # start nothing more
    STOP = 2  # end what runs, too
    HURRY = 3  # and wait no longer for its memory, as after a second Ctrl-C


class NotStarted(Exception):
    """The stage was cancelled before it began."""


class Cancel:
    def __init__(self) -> None:
        self.level = Level.NONE
        self.interruption: BaseException | None = None

    def raise_to(self, level: Level) -> None:
        self.level = max(self.level, level)

    def interrupt(self, error: BaseException) -> None:
        self.raise_to(Level.HURRY if self.interruption else Level.STOP)
        self.interruption = self.interruption or error

    def check(self) -> None:
        if self.level:
            raise NotStarted

    @contextlib.contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Hold back what a signal handler raises until the block is over. The third one gets through."""
        previous: dict[int, Any] = {}

        def handle(number: int, frame: FrameType | None) -> None:
            try:
                previous[number](number, frame)
            except BaseException as error:
                if self.level is Level.HURRY:
                    raise
                self.interrupt(error.with_traceback(None))

        try:
            if threading.current_thread() is threading.main_thread():
                for number in _SIGNALS:
                    if callable(handler := signal.getsignal(number)):
                        previous[number] = handler
                        signal.signal(number, handle)
            yield
        finally:
            for changed, handler in previous.items():
                if signal.getsignal(changed) is handle:
                    signal.signal(changed, handler)
        if self.interruption:
            raise self.interruption
