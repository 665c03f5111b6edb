"""Own one worker at a time, and outlast the last process that it starts.

One thread, one loop, no user code. The next worker is forked before it is needed.
"""

import contextlib
import os
import shutil
import signal
import time
from pathlib import Path

from vacate_monitors import processes
from vacate_monitors.processes import Process

from ..locating import stacks
from ..messages import Begin, Deadline, Ended, Ready, Signal, Stop
from . import handling, reaper, worker
from .channel import Channel
from .descriptors import Private, adopt

_HEAD_START = 0.003  # for the caller's verification, before our next fork competes with it for a core


def serve(channel: Channel, caller: Process) -> None:
    children = reaper.Reaper(caller)
    scratch: list[str] = []
    while _serve_one(channel, children, scratch):
        time.sleep(_HEAD_START)
        scratch[:] = filter(os.path.exists, scratch)
    for _ in range(5):  # a dying caller's socket closes a moment before its death shows
        if children.caller_alive and any(map(os.path.exists, scratch)):
            children.pause(0.1)
    if not children.caller_alive:
        for folder in scratch:
            shutil.rmtree(folder, ignore_errors=True)


def _serve_one(channel: Channel, children: reaper.Reaper, scratch: list[str]) -> bool:
    """See one worker through, from its fork to its tree's end. False if the caller wants no more."""
    pid = _fork_worker(channel)
    begin, deadline = None, None
    kept: list[Private] = []
    wanted, timed_out = True, False
    while pid not in children.exits or begin is None:
        ready = children.wait([channel.fileno()], None if deadline is None else deadline - time.monotonic())
        if channel.fileno() in ready:
            message, fds = channel.receive()
            kept += map(adopt, fds)
            if isinstance(message, Begin):
                begin = message
                while signal.sigtimedwait(handling.WARNINGS, 0):  # those came before this worker's time
                    pass
                scratch += filter(None, [message.scratch])
            elif isinstance(message, Deadline) and begin:
                deadline = None if message.seconds is None else time.monotonic() + message.seconds
            elif isinstance(message, Signal) and begin:
                _pass_on(message)
            elif isinstance(message, Stop) and begin:  # before Begin, it was meant for the last worker
                break
            wanted = message is not None
        if not (wanted := wanted and children.caller_alive):
            break
        if deadline is not None and time.monotonic() >= deadline and pid not in children.exits:
            timed_out = True
            break
    began = time.monotonic()
    is_cut_short = begin and wanted and pid not in children.exits
    dumps = stacks.collect(processes.descendants(os.getpid()), reaper.send, runs_on=False) if is_cut_short else ()
    strays = tuple(process for process in children.end_all() if process.pid != pid)
    if begin and begin.ended:
        with contextlib.suppress(OSError):
            Path(begin.ended).touch()
    for descriptor in kept:
        descriptor.close()
    ended = Ended(children.exits.get(pid), strays, began, timed_out, dumps=dumps)
    children.exits.clear()
    return channel.send(ended) and wanted


def _pass_on(order: Signal) -> None:
    """Not if it has gone to every process of the job, since the worker would then get it twice."""
    if not (order.number in handling.WARNINGS and signal.sigtimedwait([order.number], handling.SPREADING_SECONDS)):
        for process in filter(None, map(processes.find, order.pids)):
            if processes.is_within(process.pid, os.getpid()):
                reaper.send(process, order.number)


def _fork_worker(channel: Channel) -> int:
    ours, theirs = Channel.pair()
    theirs.descriptor.share_with_forks()
    supervisor = os.getpid()
    pid = reaper.fork(lambda: worker.serve(theirs, supervisor))
    channel.send(Ready(supervisor, pid), [ours.fileno()])
    ours.close()
    theirs.close()
    return pid
