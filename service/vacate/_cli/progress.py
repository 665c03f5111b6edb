"""A run's events on stderr: a line for each, and on a terminal a bar for each map."""

import sys
import time
from typing import Any

from .._events import Event, EventKind
from .._report import Report
from .._text import plain
from .terminal import say

_SECONDS_BETWEEN_PROGRESS_LINES = 3.0


class Progress:
    """Prints a run's events on stderr. Call `close` in the end."""

    def __init__(self) -> None:
        self.reports: dict[int, Report] = {}  # by node; one that is computed after all replaces its report
        self._began = time.time()
        self._quiet_until: dict[int, float] = {}
        self._bars = _Bars()

    def close(self) -> None:
        self._bars.close()

    def show(self, event: Event) -> None:
        if event.report:
            self.reports[event.index] = event.report
            self._bars.remove(event.index)
        last_item = event.done is not None and event.done == event.total
        if event.done is not None and sys.stderr.isatty():
            self._bars.show(event)
            if not last_item:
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


class _Bars:
    """While there is one, whatever else is printed appears above it."""

    def __init__(self) -> None:
        self._display: Any = None
        self._tasks: dict[int, Any] = {}

    def show(self, event: Event) -> None:
        from rich import console, progress

        if not self._tasks:
            name, news = (
                progress.TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[news]}")
            )
            screen = console.Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
            self._display = progress.Progress(
                name, progress.BarColumn(24), news, console=screen, transient=True, redirect_stdout=sys.stdout.isatty()
            )
            self._display.start()
        if event.index not in self._tasks:
            self._tasks[event.index] = self._display.add_task(plain(event.label or event.stage), total=None, news="")
        self._display.update(
            self._tasks[event.index], completed=event.done, total=event.total, news=event.message, refresh=True
        )

    def remove(self, index: int) -> None:
        if index in self._tasks:
            self._display.remove_task(self._tasks.pop(index))
            if not self._tasks:
                self._display.stop()

    def close(self) -> None:
        for index in list(self._tasks):
            self.remove(index)
