"""Recognise a stage's processes when nobody is left to be their ancestor.

Needed only if the supervisor and the template are both killed. A worker is tagged in two ways:
with a named mapping, which a fork inherits, and with a variable, which a new program inherits.
"""

import contextlib
import mmap
import os
import time
from collections.abc import Iterable

from vacate_monitors import processes
from vacate_monitors.processes import Process

from ..messages import KilledProcess
from . import reaper
from .descriptors import in_memory

VARIABLE = "VACATE_STAGE_ID"


def tag_this_process(token: str) -> mmap.mmap:
    """Map a file that has the token in its name. The tag lasts for as long as the mapping is kept."""
    fd = in_memory(f"vacate-{token}")
    os.ftruncate(fd, 1)
    mapping = mmap.mmap(fd, 1, access=mmap.ACCESS_READ)
    os.close(fd)
    return mapping


def end_tagged(token: str, known: Iterable[Process]) -> list[KilledProcess]:
    """End the `known` processes, those that are tagged with the token, and all that they started."""
    suspects = list(known)

    def remaining() -> list[Process] | None:
        roots = [process for process in processes.everyone() if _is_tagged(process, token)]
        roots += filter(processes.still_alive, suspects)
        found = {one.pid: one for root in roots for one in (root, *processes.descendants(root.pid)) if one.alive}
        suspects[:] = found.values()
        return suspects or None

    # A process that forks and exits during one search hides its child from that search.
    return reaper.end(lambda: remaining() or remaining(), time.sleep)


def _is_tagged(process: Process, token: str) -> bool:
    """The mapping comes first, since a fork that starts a program loses that and gains the variable."""
    with contextlib.suppress(OSError):
        if process.forked and f"/memfd:vacate-{token}".encode() in processes.read_file(process.pid, "maps"):
            return True
    return processes.starting_variable(process.pid, VARIABLE) == token
