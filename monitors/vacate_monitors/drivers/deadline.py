"""Call into a driver that may never answer.

A C call cannot be interrupted, so it runs on a thread that the caller can walk away from.
"""

import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_MAX_STUCK_THREADS = 8
_PATIENCE_WHILE_STUCK = 1.0


class NoAnswerError(Exception):
    """The driver did not answer in time."""


class _Runner(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="vacate-nvml", daemon=True)
        self.jobs: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self.answers: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()
        self.last_answer = 0.0

    def run(self) -> None:
        while job := self.jobs.get():
            try:
                self.answers.put((job(), None))
            except Exception as error:
                self.answers.put((None, error))


_idle: list[_Runner] = []
_stuck: set[_Runner] = set()
os.register_at_fork(after_in_child=_idle.clear)
os.register_at_fork(after_in_child=_stuck.clear)


def answered() -> None:
    """Restart the deadline: a job of many slow calls is slow, not hung."""
    if isinstance(runner := threading.current_thread(), _Runner):
        runner.last_answer = time.monotonic()


def within(seconds: float, job: Callable[[], T]) -> T:
    """Run `job`, and raise NoAnswerError once it has gone `seconds` without calling `answered`."""
    _stuck.difference_update([runner for runner in list(_stuck) if not runner.is_alive()])
    if len(_stuck) >= _MAX_STUCK_THREADS:
        raise NoAnswerError("NVML has stopped answering")
    if _stuck:
        seconds = min(seconds, _PATIENCE_WHILE_STUCK)
    try:
        runner = _idle.pop()
    except IndexError:
        runner = _Runner()
        runner.start()
    runner.last_answer = time.monotonic()
    runner.jobs.put(job)
    try:
        value, error = _await(runner, seconds)
    except BaseException:
        runner.jobs.put(None)
        _stuck.add(runner)
        raise
    # One idle runner serves nearly every call, and the count of threads stays level.
    if _idle:
        runner.jobs.put(None)
    else:
        _idle.append(runner)
    if error:
        raise error
    result: T = value
    return result


def _await(runner: _Runner, seconds: float) -> tuple[Any, Exception | None]:
    while (left := runner.last_answer + seconds - time.monotonic()) > 0:
        try:
            return runner.answers.get(timeout=left)
        except queue.Empty:
            continue
    raise NoAnswerError(f"NVML did not answer within {seconds:g} s")
