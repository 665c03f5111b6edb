"""Stop work in good order: Ctrl-C ends the stage and waits for its memory before it is raised."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in conversions that cost more than a small call
import contextlib
import signal
import threading
from collections.abc import Iterator
from enum import IntEnum
from types import FrameType
from typing import Any

from vacate_stages.process.handling import WARNINGS

from . import scheduler_signals

_SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGALRM, *WARNINGS)


class Level(IntEnum):
    NONE = 0
    SKIP = 1  # start nothing more
    DRAIN = 2  # not even a map's next item; what runs has had SIGTERM, and ends in its own time
    STOP = 3  # end what runs, too
    HURRY = 4  # and wait no longer for its memory, as after a second Ctrl-C


class NotStarted(Exception):
    """The stage was cancelled before it began."""


class Cancel:
    def __init__(self, outer: "Cancel | None" = None) -> None:
        self.outer = outer  # whatever cancels that cancels this too
        self.heeds = Level.SKIP  # the lowest of the outer one's levels that counts
        self.lets_signals_through = False  # set it while the user's own code runs, which may block for good
        self._level = Level.NONE
        self._interruption: BaseException | None = None

    @property
    def level(self) -> Level:
        if (outer := self.outer) and (level := outer.level) > self._level and level >= self.heeds:
            return level
        return self._level

    @property
    def interruption(self) -> BaseException | None:
        outer = self.outer
        return self._interruption or (outer.interruption if outer else None)

    def raise_to(self, level: Level) -> None:
        self._level = max(self._level, level)

    def interrupt(self, error: BaseException) -> None:
        self.raise_to(Level.HURRY if self._interruption and self._level >= Level.STOP else Level.STOP)
        self._interruption = self._interruption or error

    def check(self) -> None:
        if self.level:
            raise NotStarted

    @contextlib.contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Hold back what a signal handler raises until the block is over. The third one gets through.

        A scheduler's warning goes on to the workers that handle it, and those are then given time.
        """
        previous: dict[int, Any] = {}

        def handle(number: int, frame: FrameType | None) -> None:
            is_second = number == signal.SIGTERM and self._level >= Level.DRAIN
            is_passed_on = number in WARNINGS and not is_second and scheduler_signals.pass_on(number)
            if is_draining := is_passed_on and number == signal.SIGTERM:
                self.raise_to(Level.DRAIN)
            try:
                if callable(previous[number]):
                    previous[number](number, frame)
                elif is_draining:
                    scheduler_signals.note_ending()
                elif not (is_passed_on or self._level is Level.DRAIN):
                    _signal.signal(number, _signal.SIG_DFL)
                    signal.raise_signal(number)
                if is_second and self._level is Level.DRAIN:
                    raise scheduler_signals.terminated()
            except BaseException as error:
                if self.level is Level.HURRY:
                    raise
                if is_draining:
                    self._interruption = error.with_traceback(None)
                    return
                self.interrupt(error.with_traceback(None))
                if self.lets_signals_through:
                    raise

        try:
            if threading.current_thread() is threading.main_thread():
                for number in _SIGNALS:
                    handler = _signal.getsignal(number)
                    if callable(handler) or (number in WARNINGS and handler == _signal.SIG_DFL):
                        previous[number] = handler
                        _signal.signal(number, handle)
            yield
        finally:
            for changed, handler in previous.items():
                if _signal.getsignal(changed) is handle:
                    _signal.signal(changed, handler)
        if self._interruption:
            raise self._interruption
