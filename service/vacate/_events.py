"""What `on_event` receives."""

import logging
import time
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

from ._report import Report

log = logging.getLogger("vacate")
ALSO_AN_EVENT = {"also_an_event": True}


class EventKind(StrEnum):
    QUEUED = "queued"
    STARTED = "started"
    EXITED = "exited"
    VERIFIED = "verified"
    # Each stage ends with one of these four, which carries its report.
    PUBLISHED = "published"
    WITHHELD = "withheld"
    FAILED = "failed"
    SKIPPED = "skipped"
    # These can come at any point before that, and say their news in `message`.
    WAITING = "waiting"
    PROGRESS = "progress"


@dataclass(frozen=True, kw_only=True)
class Event:
    kind: EventKind
    stage: str
    message: str = ""
    report: Report | None = None
    index: int = 0  # tells apart the nodes of one run that share a stage's name
    time: float = field(default_factory=time.time)
    done: int | None = None  # of a map's items or Transform's rows, in their progress events
    total: int | None = None  # None for as long as their number is unknown
    label: str | None = None  # as in a report


class Emit(Protocol):
    def __call__(self, kind: EventKind, message: str, /, done: int | None = None, total: int | None = None) -> None: ...


class Notice:
    """Says what is being waited for: after a second, and then now and again."""

    def __init__(self, who: str, emit: Emit | None = None) -> None:
        self._who, self._emit = who, emit
        self._due = time.monotonic() + 1.0
        self._interval = 5.0

    def due(self) -> bool:
        return time.monotonic() >= self._due

    def waiting(self, message: str) -> None:
        if not self.due():
            return
        self._due, self._interval = time.monotonic() + self._interval, min(2 * self._interval, 300.0)
        log.warning("vacate: %s is %s", self._who, message, extra=ALSO_AN_EVENT)
        if self._emit:
            self._emit(EventKind.WAITING, message)
