"""Adopt orphans, notice deaths, and end a process tree so that nothing of it is left."""

import contextlib
import ctypes
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable

from vacate_monitors import processes
from vacate_monitors.processes import Process

from ..messages import KilledProcess
from .channel import readable
from .descriptors import Private, adopt

GRACE_SECONDS = 2.0  # between SIGTERM and SIGKILL; the driver can take far longer to free after SIGKILL

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL_SECONDS = 0.1
_libc = ctypes.CDLL(None, use_errno=True)


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)


class Reaper:
    """Makes this single-threaded process the parent of every orphan below it, and watches the caller."""

    def __init__(self, caller: Process) -> None:
        if _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0):
            raise OSError(ctypes.get_errno(), "this kernel has no PR_SET_CHILD_SUBREAPER, which vacate needs")
        self.exits: dict[int, int] = {}
        self._caller = caller
        self._wake, self._waker = map(adopt, os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC))
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._waker.fd, warn_on_full_buffer=False)
        # A closed socket does not prove the caller's death: its forked helpers can keep it open.
        try:
            self._caller_handle: Private | None = Private(lambda: os.pidfd_open(caller.pid))
        except (OSError, AttributeError):  # gVisor and old kernels have no pidfd
            self._caller_handle = None
        self.caller_alive = processes.still_alive(caller)

    def wait(self, fds: Iterable[int], timeout: float | None = None) -> set[int]:
        """Wait until one of `fds` is readable, a child or the caller dies, or the time is up."""
        handle = self._caller_handle.fd if self._caller_handle and self.caller_alive else -1
        if self._caller_handle is None:
            timeout = _POLL_SECONDS if timeout is None else min(timeout, _POLL_SECONDS)
        ready = readable([*fds, self._wake.fd, handle], timeout)
        if self._wake.fd in ready:
            os.read(self._wake.fd, 4096)
        if handle in ready or (self._caller_handle is None and not processes.still_alive(self._caller)):
            self.caller_alive = False
        self.reap()
        return ready

    def reap(self) -> bool:
        """Collect dead children into `exits`. False once this process has no child at all."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            self.exits[pid] = os.waitstatus_to_exitcode(status)

    def end_all(self) -> list[KilledProcess]:
        """End every descendant. Only the kernel's "no children" ends this, since a scan can miss one."""
        return end(lambda: processes.descendants(os.getpid()) if self.reap() else None, self.pause)

    def pause(self, seconds: float) -> None:
        self.wait([], seconds)


def end(remaining: Callable[[], list[Process] | None], pause: Callable[[float], None]) -> list[KilledProcess]:
    """SIGTERM, a grace, then SIGKILL for what `remaining` finds, until it returns None."""
    asked: dict[tuple[int, int], KilledProcess] = {}
    last_chance = time.monotonic() + GRACE_SECONDS
    while (found := remaining()) is not None:
        for process in found:
            if not process.alive:
                continue
            key = process.pid, process.started
            if time.monotonic() > last_chance:
                send(process, signal.SIGKILL)
            elif key not in asked:
                send(process, signal.SIGTERM)
                send(process, signal.SIGCONT)  # a stopped process cannot act on SIGTERM
            asked.setdefault(key, KilledProcess(process.pid, process.name))
        pause(0.01)
    return list(asked.values())


def send(process: Process, number: int) -> None:
    """Signal one process, and never another that has taken its number since."""
    if process.pid <= 1 or process.pid == os.getpid():
        return
    try:
        handle: int | None = os.pidfd_open(process.pid)
    except (OSError, AttributeError):
        handle = None
    try:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if not processes.still_alive(process):
                return
            if handle is None:
                os.kill(process.pid, number)
            else:
                signal.pidfd_send_signal(handle, number)
    finally:
        if handle is not None:
            os.close(handle)


def fork(child: Callable[[], None]) -> int:
    """Run `child` in a fork that has none of the reaper's signal set-up, and that never returns."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        child()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)
