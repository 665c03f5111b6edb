"""Wait for the threads that a stage leaves running, as Python does at exit."""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

QUIET_SECONDS = 2.0  # after which a wait is explained on stderr
SECONDS_AFTER_FAILURE = 10.0  # a thread may be waiting for a word that the failed function never gave

_JOIN_SECONDS = 0.01
_internals: Any = threading


def at_work() -> list[threading.Thread]:
    """The non-daemon threads, apart from those of executors that have no job left."""
    if threading.active_count() == 1:
        return []
    others = (one for one in threading.enumerate() if not one.daemon and one is not threading.main_thread())
    return [thread for thread in others if not _is_idle_executor(thread)]


def wait(tell: Callable[[str], None], *, failed: bool) -> list[str]:
    """Wait for the threads, and say which of them have ended with an exception meanwhile."""
    if all(one.daemon or one is threading.main_thread() for one in threading.enumerate()):
        return []
    died, began, told = _note_deaths(), time.monotonic(), False
    close_executors = _announce_exit()
    while threads := at_work():
        if failed and time.monotonic() - began >= SECONDS_AFTER_FAILURE:
            tell(f"the stage has failed; ending its threads: {_names(threads)}")
            threading.excepthook = lambda _: None  # what a thread trips over from here on is our doing
            return []
        if not told and time.monotonic() - began >= QUIET_SECONDS:
            told = True
            tell(f"the stage is over; waiting for its threads, since they are not daemons: {_names(threads)}")
        threads[0].join(_JOIN_SECONDS)
    for close in close_executors:
        close()
    return died


def _announce_exit() -> list[Callable[[], None]]:
    """Let threads that watch the main thread, or that a library stops at exit, come to their end.

    Executors are to be closed last. After a plain call they would be open, and a thread that uploads may need one.
    """
    handlers = list(reversed(_internals._threading_atexits))
    _internals._threading_atexits.clear()
    later = []
    for handler in handlers:
        cells = [cell.cell_contents for cell in getattr(handler, "__closure__", None) or ()]
        homes = [str(getattr(one, "__module__", "")) for one in (getattr(handler, "func", None), *cells)]
        if any(home.startswith("concurrent.futures") or "loky" in home for home in homes):
            later.append(handler)
        else:
            threading.Thread(target=handler, name="an exit handler", daemon=False).start()
    main: Any = threading.main_thread()
    if hasattr(main, "_handle"):  # from Python 3.13 on
        main._handle._set_done()
    elif main._tstate_lock:
        main._tstate_lock.release()
        main._stop()
    return later


def _names(threads: Sequence[threading.Thread]) -> str:
    return ", ".join(thread.name for thread in threads)


def _is_idle_executor(thread: threading.Thread) -> bool:
    if type(thread).__name__ == "_ExecutorManagerThread":  # of a pool of processes
        return not vars(thread).get("pending_work_items")
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None or frame.f_globals.get("__name__") != "concurrent.futures.thread":
        return False
    return (
        frame.f_code.co_name == "_worker"
        and not frame.f_locals.get("work_item")
        and frame.f_locals["work_queue"].empty()
    )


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
