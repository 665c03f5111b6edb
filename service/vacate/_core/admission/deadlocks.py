"""Know which leases cannot end while the calling code waits, so that it fails rather than waits for them.

A session's lease is pinned by the code in its ``with`` block, and a map's by the code that yields its items.
"""

import concurrent.futures
import contextvars
import os
import sys
import threading
import traceback
from types import FrameType

_WAITS = (concurrent.futures.as_completed.__code__, concurrent.futures.wait.__code__)
_inside: contextvars.ContextVar[tuple["DeadlockGuard", ...]] = contextvars.ContextVar("vacate_pins", default=())
_open: list["DeadlockGuard"] = []
os.register_at_fork(after_in_child=_open.clear)


class DeadlockGuard:
    """Pins `leases`, to which more may be added, for this thread and context until `close`."""

    def __init__(self, leases: set[str]) -> None:
        self.leases, self.thread = leases, threading.get_ident()
        _inside.set((*(pin for pin in _inside.get() if pin in _open), self))
        _open.append(self)

    def close(self) -> None:
        if self in _open:
            _open.remove(self)


def pinned() -> set[str]:
    ours = (pin for pin in list(_open) if pin in _inside.get() or _depends_on_us(pin.thread))
    return set().union(*(pin.leases for pin in ours))


def _depends_on_us(thread: int) -> bool:
    """Whether that thread is this one, or joins it, or waits for the executor's job that it runs."""
    if thread == threading.get_ident():
        return True
    ours = [threading.current_thread(), *(vars(job).get("future") for job in _objects_at_work(threading.get_ident()))]
    waited_for = [*_objects_at_work(thread), *_futures_awaited(thread)]
    return any(one in ours for one in waited_for if isinstance(one, threading.Thread | concurrent.futures.Future))


def _frames(thread: int) -> list[FrameType]:
    innermost = sys._current_frames().get(thread)
    return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []


def _futures_awaited(thread: int) -> list[object]:
    """Those for which the thread is in `as_completed`, or in a `wait` that only all of them can end."""
    waits = (frame.f_locals for frame in _frames(thread) if frame.f_code in _WAITS)
    certain = (one for one in waits if one.get("timeout") is None and one.get("return_when") != "FIRST_COMPLETED")
    return [future for one in certain for future in list(one.get("pending") or one.get("not_done") or ())]


def _objects_at_work(thread: int) -> list[object]:
    """The threads, jobs and futures whose methods the thread is in."""
    return [
        frame.f_locals["self"]
        for frame in _frames(thread)
        if frame.f_code.co_qualname in ("Thread.join", "Future.result", "Future.exception", "_WorkItem.run")
        and frame.f_locals.get("self") is not None
    ]
