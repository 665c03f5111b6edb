"""Decide how long to wait for the threads that a stage leaves running.

Python itself waits for ever. A stage must neither hang on a thread that some library forgot, nor be
published while a thread is still writing its output. So a thread is waited for while the process is
busy or the output folder changes, and through pauses too if it has that folder within reach.
"""

import collections
import contextlib
import gc
import io
import os
import stat
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any

from .. import reach
from ..messages import OUTPUT_VARIABLE
from ..preload import libraries

IDLE_SECONDS = 2.0
LONGEST_PAUSE = 60.0  # of a thread that has the output folder within reach

_LOOK_SECONDS = 0.5
_JOIN_SECONDS = 0.01
_BUSY_SHARE = 0.1  # of a core; a thread that only polls takes far less
_MOST_OBJECTS = 20_000


class UnfinishedError(Exception):
    """A thread may have more to write. The text follows the stage's name in a sentence."""


def wait(output_dir: str, tell: Callable[[str], None], *, failed: bool) -> None:
    """Return once the non-daemon threads are done or idle. A stage that has `failed` has no output to wait for."""
    if _others():
        _wait_while_working(output_dir, tell, failed)
        closer = threading.Thread(target=_close_executors, daemon=True)
        closer.start()
        closer.join(IDLE_SECONDS)
    if left := _at_work():
        tell(f"the stage is over; ending its {'' if failed else 'idle '}threads: {_names(left)}")
    threading.excepthook = lambda _: None  # what a thread trips over from here on is our doing


def output_in_use(output_dir: str) -> bool:
    """Whether a file there is open for writing, or a non-daemon thread may yet write there."""
    if threading.active_count() > 1 and any(_may_write_more(thread, output_dir, False) for thread in _at_work()):
        return True
    if not os.access(output_dir, os.F_OK):
        return False
    for link in (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR and _names_output(os.readlink(link), output_dir):
                return True
    return False


def _others() -> list[threading.Thread]:
    return [one for one in threading.enumerate() if not one.daemon and one is not threading.main_thread()]


def _names(threads: Sequence[threading.Thread]) -> str:
    return ", ".join(thread.name for thread in threads)


def _at_work() -> list[threading.Thread]:
    return [thread for thread in _others() if not _is_idle_executor(thread)]


def _is_idle_executor(thread: threading.Thread) -> bool:
    """An open executor keeps its threads when it has no job left."""
    if type(thread).__module__ == "concurrent.futures.process":
        return not vars(thread).get("pending_work_items")
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None or frame.f_globals.get("__name__") != "concurrent.futures.thread":
        return False
    return (
        frame.f_code.co_name == "_worker"
        and not frame.f_locals.get("work_item")
        and frame.f_locals["work_queue"].empty()
    )


def _close_executors() -> None:
    """Not while a thread is at work: from here on, no executor takes another job."""
    for handler in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        handler()


def _wait_while_working(output_dir: str, tell: Callable[[str], None], failed: bool) -> None:
    began = active_at = time.monotonic()
    files, cpu, wrote, told = _files_in(output_dir), _cpu_seconds(), False, False
    died = _note_deaths()
    while threads := _still_at_work_after(_LOOK_SECONDS):
        now, before = time.monotonic(), (files, cpu)
        if failed and now - began >= IDLE_SECONDS:
            return
        files, cpu = _files_in(output_dir), _cpu_seconds()
        wrote |= files != before[0]
        if files != before[0] or cpu - before[1] > _BUSY_SHARE * _LOOK_SECONDS:
            active_at = now
        if now - active_at >= IDLE_SECONDS:
            threads = [thread for thread in threads if _may_write_more(thread, output_dir, wrote)]
            if not threads:
                break
            if now - active_at >= LONGEST_PAUSE or all(_is_stuck(_stack(thread)) for thread in threads):
                raise UnfinishedError(
                    f"returned while its thread {_names(threads)} had stalled, and may have had more to write to "
                    "output_dir(). Join the thread before returning, or make it a daemon if its work does not matter"
                )
        if not told and now - began >= IDLE_SECONDS:
            told = True
            tell(f"the stage has returned; waiting for its threads that are still at work: {_names(threads)}")
    if died and os.path.isdir(output_dir):
        raise UnfinishedError(
            f"returned, and then its thread {died[0]}, so output_dir() may be incomplete. See stderr for the traceback"
        )


def _still_at_work_after(seconds: float) -> list[threading.Thread]:
    until = time.monotonic() + seconds
    while (threads := _at_work()) and time.monotonic() < until:
        threads[0].join(_JOIN_SECONDS)
    return threads


def _note_deaths() -> list[str]:
    """A list that grows whenever a non-daemon thread ends with an exception."""
    died: list[str] = []
    usual = threading.excepthook

    def note(death: threading.ExceptHookArgs) -> None:
        if death.thread and not death.thread.daemon and death.exc_type is not SystemExit:
            died.append(f"{death.thread.name} raised {death.exc_type.__name__}")
        usual(death)

    threading.excepthook = note
    return died


def _files_in(folder: str) -> dict[str, tuple[int, int]]:
    found = {}
    for parent, _, names in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                found[path] = status.st_size, status.st_mtime_ns
    return found


def _cpu_seconds() -> float:
    """Of the non-daemon threads alone, since a daemon's work is not waited for."""
    seconds = 0.0
    for thread in _others():
        with contextlib.suppress(OSError):
            seconds += time.clock_gettime(~(thread.native_id or 0) << 3 | 6)  # the kernel's name for a thread's clock
    return seconds


def _stack(thread: threading.Thread) -> list[FrameType]:
    innermost = sys._current_frames().get(thread.ident or 0)
    return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []


def _is_users(frame: FrameType) -> bool:
    return not libraries.is_library_path(frame.f_code.co_filename) and "<frozen " not in frame.f_code.co_filename


def _is_blocked(stack: Sequence[FrameType]) -> bool:
    """Whether it waits, with no time limit, for another thread: on an event, a condition, a queue or a join."""
    return bool(stack) and stack[0].f_globals is vars(threading) and stack[0].f_locals.get("timeout", 0) in (None, -1)


def _is_stuck(stack: Sequence[FrameType]) -> bool:
    """Whether it is blocked on something that no running thread has within reach."""
    if not _is_blocked(stack):
        return False
    awaited = id(stack[0].f_locals.get("self"))
    others = (_stack(one) for one in threading.enumerate() if one is not threading.current_thread())
    return not any(awaited in map(id, _within_reach(other)) for other in others if not _is_blocked(other))


def _may_write_more(thread: threading.Thread, output_dir: str, wrote: bool) -> bool:
    stack = _stack(thread)
    users = any(map(_is_users, stack))
    if _is_blocked(stack) and not users:
        return False
    reached = [one for one in _within_reach(stack) if _names_output(one, output_dir)]
    if _is_stuck(stack):  # it will write nothing more, so only a file that it has open is unfinished
        return any(isinstance(one, io.IOBase) and one.writable() for one in reached)
    return bool(reached) or (users and (wrote or os.path.realpath("/proc/self/cwd").startswith(output_dir)))


def _within_reach(stack: Sequence[FrameType]) -> Iterator[object]:
    """The thread's variables, and all that they lead to, apart from libraries' code and the logging set-up."""
    todo: collections.deque[Any] = collections.deque()
    for frame in stack:
        todo += frame.f_locals.values()
        todo += _used_by(frame.f_code, frame.f_globals) if _is_users(frame) else ()
    seen: dict[int, object] = {}
    while todo and len(seen) < _MOST_OBJECTS:
        if id(one := todo.popleft()) in seen:
            continue
        yield seen.setdefault(id(one), one)
        kind = type(one)
        if kind is FunctionType and libraries.is_users_definition(one):
            todo += [*_used_by(one.__code__, one.__globals__), one.__closure__, one.__defaults__]
        elif issubclass(kind, type):
            todo += vars(one).values() if libraries.is_users_definition(one) else ()
        elif not issubclass(kind, FunctionType | ModuleType | FrameType) and kind.__module__ != "logging":
            todo += gc.get_referents(one)[:_MOST_OBJECTS]


def _used_by(code: Any, namespace: dict[str, Any]) -> list[object]:
    names = [name for part in reach.nested_code(code) for name in part.co_names]
    texts = [one for part in reach.nested_code(code) for one in part.co_consts if type(one) is str]
    return [*texts, *[OUTPUT_VARIABLE] * ("output_dir" in names), *(namespace.get(name) for name in names)]


def _names_output(one: object, output_dir: str) -> bool:
    if isinstance(one, io.IOBase):
        with contextlib.suppress(OSError, ValueError):
            one = os.readlink(f"/proc/self/fd/{one.fileno()}")
    if not isinstance(one, str | os.PathLike):
        return False
    text = os.fsdecode(one)
    return text == OUTPUT_VARIABLE or f"{text}/".startswith((f"{output_dir}/", f"{os.path.realpath(output_dir)}/"))
