"""Know which leases cannot end while the calling code waits, so that it fails rather than waits for them.

A session's lease is pinned by the code in its ``with`` block, and a map's by the code that yields its items.
"""

import concurrent.futures
import contextvars
import os
import sys
import threading
import traceback

_inside: contextvars.ContextVar[tuple["Pin", ...]] = contextvars.ContextVar("vacate_pins", default=())
_open: list["Pin"] = []
os.register_at_fork(after_in_child=_open.clear)


class Pin:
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
    waited_for = (
        one for one in _objects_at_work(thread) if isinstance(one, threading.Thread | concurrent.futures.Future)
    )
    return any(one in ours for one in waited_for)


def _objects_at_work(thread: int) -> list[object]:
    """The threads, jobs and futures whose methods the thread is in."""
    innermost = sys._current_frames().get(thread)
    frames = (frame for frame, _ in traceback.walk_stack(innermost)) if innermost else ()
    return [
        frame.f_locals["self"]
        for frame in frames
        if frame.f_code.co_qualname in ("Thread.join", "Future.result", "Future.exception", "_WorkItem.run")
        and frame.f_locals.get("self") is not None
    ]
