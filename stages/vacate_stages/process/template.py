"""Import the heavy libraries once, then fork supervisors from that state.

The template never runs an op or initialises CUDA, and holds none of the user's modules.
It is also the second subreaper: if a supervisor is killed, the template ends its tree.
"""

import functools
import os
import signal
import sys
import time

from vacate_monitors import processes
from vacate_monitors.processes import Process

from ..messages import Ended, KilledProcess, Unforkable
from ..preload import heap, importing
from . import finishing, handling, reaper, supervisor, worker
from .channel import Channel


def main(control_fd: int, caller_pid: int) -> None:
    control = Channel(control_fd)
    caller = processes.find(caller_pid)
    request, _ = control.receive()
    if caller is None or request is None:
        return
    signal.pthread_sigmask(signal.SIG_SETMASK, handling.WARNINGS)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    handling.note_sigterm()
    sys.path += [entry for entry in request.path if entry not in sys.path]
    answer = importing.load(request, caller)
    if isinstance(answer, Unforkable):
        control.send(answer)
        return
    children = reaper.Reaper(caller)
    finishing.forget_inherited_handlers()
    worker.prepare_template()
    heap.settle()
    control.send(answer)
    _serve(control, children, caller)


def _serve(control: Channel, children: reaper.Reaper, caller: Process) -> None:
    supervisors: dict[int, Channel] = {}
    while supervisors or (control.fileno() >= 0 and children.caller_alive):
        if control.fileno() in children.wait([control.fileno()]):
            request, fds = control.receive()
            if request is None:
                control.close()
            for fd in fds:
                channel = Channel(os.dup(fd))  # ours; the supervisor keeps `fd`
                supervisors[reaper.fork(functools.partial(_supervise, fd, caller))] = channel
                os.close(fd)
        while dead := supervisors.keys() & children.exits.keys():
            began = time.monotonic()
            strays = tuple(_end_orphans(children, supervisors))
            for pid in dead:
                channel = supervisors.pop(pid)
                channel.send(Ended(children.exits[pid], strays, began, supervisor_died=True))
                channel.close()
        children.exits.clear()


def _supervise(fd: int, caller: Process) -> None:
    supervisor.serve(Channel(fd), caller)


def _end_orphans(children: reaper.Reaper, supervisors: dict[int, Channel]) -> list[KilledProcess]:
    """End all that is below the template and not below a living supervisor."""

    def orphans() -> list[Process] | None:
        children.reap()
        looked_after = supervisors.keys() - children.exits.keys()
        found = []
        for process in processes.descendants(os.getpid()):
            if process.pid in looked_after or process.parent in looked_after:
                looked_after.add(process.pid)
            else:
                found.append(process)
        # Nothing is reaped during the scan, so a process that hands over to a child stays in sight.
        return found or None

    return reaper.end(orphans, children.pause)
