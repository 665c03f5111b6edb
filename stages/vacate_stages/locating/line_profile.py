"""With profile=True: follow the main thread through the user's code, and note the lines at which memory rises.

Memory is read when a line ends, unless that line was too quick to have taken any, and also every 10 ms. Each note is
written at once, so that the profile outlives a process that is killed.
"""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from ..limits.environment import PROFILE
from ..reads.ignored import is_users_code
from . import levels
from .holdings import Holdings

_QUICK_SECONDS = 50e-6  # too short to get a MiB from the kernel or from the driver
_SAMPLE_SECONDS = 0.01
_PARTS_OF_A_LINE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")

Tracer = Callable[[FrameType, str, Any], Any]


class Place(NamedTuple):
    file: str
    line: int
    function: str


class Note(NamedTuple):
    """The most that a place has held so far, in one process."""

    time: float
    place: Place
    gpu_bytes: int | None
    host_bytes: int


class _Profiler:
    def __init__(self, path: str, *devices: str) -> None:
        self._path, self._gpu = path, levels.GpuLevel(devices)
        held, self._most_ram = levels.ram()
        self._on_gpu, self._in_ram = Holdings(0), Holdings(held)
        self._place: Place | None = None
        self._since = time.perf_counter()
        # What is running already is ours, though a template's `python -c` looks like the user's.
        self._is_users = {frame.f_code: False for frame, _ in traceback.walk_stack(sys._getframe())}
        self._others: Any = None  # such as coverage.py's, since Python has room for only one
        self._lock, self._is_at_work = threading.Lock(), threading.Event()
        threading.Thread(target=self._sample, name="vacate-profile", daemon=True).start()
        os.register_at_fork(after_in_child=self._leave_a_fork_alone)

    def start(self) -> None:
        self._move_to(None)
        self._is_at_work.set()
        self._others = sys.gettrace()
        sys.settrace(self._on_call)

    def stop(self) -> None:
        sys.settrace(self._others)
        self._is_at_work.clear()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        before, tracer = self._place, sys.gettrace()
        sys.settrace(self._others)
        self._move_to(Place("", 0, name))
        try:
            yield
        finally:
            self._move_to(before)
            sys.settrace(tracer)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Tracer | None:
        others: Tracer | None = self._others
        if others:
            others = others(frame, event, argument)
            sys.settrace(self._on_call)  # coverage.py puts its own tracer back
        if not self._follows(frame):
            return others

        def on_event(frame: FrameType, event: str, argument: Any) -> Tracer:
            nonlocal others
            others = others and others(frame, event, argument)
            at: FrameType | None = frame.f_back if event == "return" else frame
            while at and not self._follows(at):
                at = at.f_back
            self._move_to(at and Place(at.f_code.co_filename, at.f_lineno or 0, at.f_code.co_name))
            return on_event

        frame.f_trace_lines = True
        return on_event

    def _follows(self, frame: FrameType) -> bool:
        if (known := self._is_users.get(code := frame.f_code)) is None:
            is_made = "__autograph_generated" in code.co_filename or "/torchinductor_" in code.co_filename
            is_made |= code.co_filename == "<string>" and frame.f_globals.get("__name__") != "__main__"
            known = not is_made and code.co_name not in _PARTS_OF_A_LINE
            known = self._is_users[code] = known and is_users_code(frame.f_globals, code.co_filename)
        return known

    def _move_to(self, place: Place | None) -> None:
        if time.perf_counter() - self._since >= _QUICK_SECONDS:
            self._read()
        self._place, self._since = place, time.perf_counter()

    def _sample(self) -> None:
        while self._is_at_work.wait():
            time.sleep(_SAMPLE_SECONDS)
            self._read()

    def _read(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if not self._path:
                return
            on_gpu, (in_ram, most_ram) = self._gpu.read(), levels.ram()
            place, is_news = self._place, False  # only now, since the main thread may have moved on meanwhile
            if most_ram > self._most_ram:  # perhaps only for a moment
                is_news, self._most_ram = self._in_ram.move_to(most_ram, place), most_ram
            is_news |= self._in_ram.move_to(in_ram, place)
            is_news |= on_gpu is not None and self._on_gpu.move_to(on_gpu, place)
            if is_news and place:
                gpu_bytes = None if on_gpu is None else self._on_gpu.most[place]
                note = Note(time.time(), place, gpu_bytes, self._in_ram.most[place])
                with open(self._path, "ab", buffering=0) as notes:
                    notes.write(f"{json.dumps(note)}\n".encode())

    def _leave_a_fork_alone(self) -> None:
        self._path, self._lock = "", threading.Lock()
        sys.settrace(self._others)


_profiler: _Profiler | None = None


def start() -> None:
    """In a worker, before each job; in a Python that a stage has started, for good."""
    global _profiler
    _profiler = _profiler or _Profiler(*os.environ[PROFILE].split())
    _profiler.start()


def stop() -> None:
    if _profiler:
        _profiler.stop()


def phase(name: str) -> contextlib.AbstractContextManager[None]:
    """For work of our own: what it takes is put down to this name, and to no line."""
    return _profiler.phase(name) if _profiler else contextlib.nullcontext()
