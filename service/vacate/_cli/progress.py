"""A run's events on stderr: a line for each, apart from the counts that a terminal has in its bar."""

import time

from .. import _progress_bars, _terminal_bar
from .._events import Event, EventKind
from .._report import Report
from .._text import plain
from .terminal import say

_SECONDS_BETWEEN_PROGRESS_LINES = 3.0


class Progress:
    """Prints a run's events on stderr."""

    def __init__(self) -> None:
        self.reports: dict[int, Report] = {}  # by node; one that is computed after all replaces its report
        self._began = time.time()
        self._quiet_until: dict[int, float] = {}
        self._has_bar = _progress_bars.are_wanted() and _terminal_bar.is_possible()

    def show(self, event: Event) -> None:
        if event.report:
            self.reports[event.index] = event.report
        last_item = event.done is not None and event.done == event.total
        if event.done is not None and self._has_bar and not last_item:
            return
        if event.kind is EventKind.PROGRESS and not last_item:
            if event.time < self._quiet_until.get(event.index, 0):
                return
            self._quiet_until[event.index] = event.time + _SECONDS_BETWEEN_PROGRESS_LINES
        message = event.message.partition("\n")[0]
        if event.kind is EventKind.VERIFIED and message.startswith("No GPU"):
            return
        if event.kind in (EventKind.PROGRESS, EventKind.WAITING):
            news = message
        else:
            news = event.kind + ("" if not message else " " if event.kind is EventKind.STARTED else ": ") + message
        say(f"[{event.time - self._began:6.1f} s] {plain(event.label or event.stage)}: {news}")
