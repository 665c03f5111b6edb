"""Make a Python process write down where its threads are, whenever it gets one of three signals.

The first has a handler in Python, which is always safe. The other two need no GIL, and so also work while the main
thread is inside a library's C code. But they can crash the process if a thread that they read is running Python just
then: under Python 3.11 and 3.12, about one dump in 25 does.

Every Python that a stage starts imports this module.
"""

import _thread
import contextlib
import faulthandler
import os
import signal
import sys
from types import FrameType

from ..process.descriptors import Private, in_memory

SAFELY = signal.SIGURG  # a process ignores it by default, so it harms none that has since become another program
ALL_AT_ONCE, MAIN_AT_ONCE = signal.SIGRTMAX - 1, signal.SIGRTMAX - 2
FILE_NAME = "vacate-stack"  # others find the file under this name, among the process's descriptors

_file: Private | None = None


def install() -> None:
    """For this process, and for each of its forks."""
    _open_file()
    signal.signal(SAFELY, _dump)
    os.register_at_fork(after_in_child=_open_file)


def _open_file() -> None:
    global _file
    with contextlib.suppress(OSError):
        _file = Private(lambda: in_memory(FILE_NAME))
        faulthandler.register(ALL_AT_ONCE, _file.fd)
        faulthandler.register(MAIN_AT_ONCE, _file.fd, all_threads=False)


def _dump(_: int, interrupted: FrameType | None) -> None:
    """In faulthandler's form, which has the main thread last."""
    others, lines = sys._current_frames(), []
    del others[_thread.get_ident()]
    for frame in (*others.values(), interrupted):
        lines.append("Thread")
        while frame:
            lines.append(f'  File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}')
            frame = frame.f_back
    if _file and _file.intact():
        os.write(_file.fd, "\n".join([*lines, ""]).encode("ascii", "backslashreplace"))
