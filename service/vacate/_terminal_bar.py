"""A run's progress, as the last line of a terminal.

The bar gives way to everything else: it is erased before any write, and stays away while a line is unfinished, as it
is during a prompt or a stage's own bar. To know of every write, it stands in for `write` on both streams' buffers.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from ._events import Event, EventKind
from ._text import plain

_QUIET_SECONDS, _SECONDS_BETWEEN_DRAWINGS = 2.0, 0.2
_WIDTH = 20
_ERASE = "\r\x1b[K"
_WITHOUT_WRAPPING = "\x1b[?7l{}\x1b[?7h"

_line = threading.Lock()  # only one run at a time has it


def is_possible() -> bool:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return bool(sys.stderr.buffer.isatty()) and os.environ.get("TERM") != "dumb"
    return False


class Bar:
    @classmethod
    def if_shown(cls, stages: int) -> "Bar | None":
        return cls(stages) if is_possible() and _line.acquire(blocking=False) else None

    def __init__(self, stages: int) -> None:
        self._stages, self._pid, self._fd = stages, os.getpid(), sys.stderr.fileno()
        self._running: dict[int, str] = {}
        self._over: set[int] = set()
        self._is_drawn = self._is_mid_line = False
        self._lock, self._closed = threading.RLock(), threading.Event()
        buffers = {getattr(stream, "buffer", None) for stream in (sys.stdout, sys.stderr)}
        self._buffers: list[Any] = [one for one in buffers if one and not one.closed and one.isatty()]
        for buffer in self._buffers:
            buffer.write = functools.partial(self._write, buffer, buffer.write)
        threading.Thread(target=self._keep_drawing, name="vacate-progress", daemon=True).start()

    def show(self, event: Event) -> None:
        name = plain(event.label or event.stage)
        with self._lock:
            if event.report:
                self._over.add(event.index)
                self._running.pop(event.index, None)
            elif event.done is not None:
                self._running[event.index] = f"{name} {_filled(event.done, event.total)}{plain(event.message)}"
            elif event.kind is EventKind.STARTED:
                self._running.setdefault(event.index, name)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._erase()
            for buffer in self._buffers:
                del buffer.write
        _line.release()

    def _write(self, buffer: Any, write: Callable[[bytes], int], data: bytes) -> int:
        if os.getpid() != self._pid or not data:  # a fork may have got the lock while it was held
            return write(data)
        with self._lock:
            self._erase()
            self._is_mid_line, count = bytes(data[-1:]) != b"\n", write(data)
            buffer.flush()
            return count

    def _keep_drawing(self) -> None:
        seconds = _QUIET_SECONDS
        while not self._closed.wait(seconds):
            seconds = _SECONDS_BETWEEN_DRAWINGS
            with self._lock:
                if not (self._closed.is_set() or self._is_mid_line) and (text := self._text()):
                    self._is_drawn = True
                    self._put(f"{_ERASE}{_WITHOUT_WRAPPING.format(text)}\r")

    def _text(self) -> str:
        parts = sorted(self._running.values(), key=len, reverse=True)  # so that a map's count is not cut off
        if self._stages > 1:
            parts.insert(0, f"{len(self._over):,} of {self._stages:,} stages done")
        return " | ".join(parts)

    def _erase(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            self._put(_ERASE)

    def _put(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._fd, text.encode(errors="replace"))


def _filled(done: int, total: int | None) -> str:
    return f"[{'#' * (_WIDTH * done // total):-<{_WIDTH}}] " if total else ""
