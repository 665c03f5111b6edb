"""Make a Python process write down where its threads are, whenever it gets a signal. That needs no GIL.

Every Python that a stage starts imports this module.
"""

import contextlib
import faulthandler
import os
import signal

from ..process.descriptors import Private, in_memory

SIGNAL = signal.SIGURG  # a process ignores it by default, so it harms none that has since become another program
FILE_NAME = "vacate-stack"  # others find the file under this name, among the process's descriptors


def install() -> None:
    """For this process, and for each of its forks."""
    _register()
    os.register_at_fork(after_in_child=_register)


def _register() -> None:
    faulthandler.unregister(SIGNAL)
    with contextlib.suppress(OSError):
        faulthandler.register(SIGNAL, Private(lambda: in_memory(FILE_NAME)).fd)
