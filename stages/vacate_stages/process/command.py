"""The stage behind `vacate exec`: start a program as the caller's shell would have, and wait for it."""

import errno
import fcntl
import os
import resource
import signal
import sys

from ..limits import oom_detection
from ..messages import OUTPUT_VARIABLE
from ..transport.failures import ReportedError
from . import worker

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
MOST_DESCRIPTORS = 200
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE, signal.SIGKILL)


def run(argv: list[str], group: int | None, ignored: list[int], publishes: bool, input_at: int | None) -> int:
    """The program's exit code, negative for a signal.

    In the caller's process `group`, it has the caller's terminal: Ctrl-C, Ctrl-Z and prompts work.
    """
    if publishes:
        os.makedirs(os.environ[OUTPUT_VARIABLE], exist_ok=True)
    passed = worker.passed_descriptors()
    if input_at is not None and 0 in passed:  # an earlier try may have read it
        os.lseek(passed[0], input_at, os.SEEK_SET)
    spare = max([2, *passed, *passed.values()]) + 1
    moves = [(os.POSIX_SPAWN_DUP2, fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, spare), to) for to, fd in passed.items()]
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    waited_for = {*FORWARDED, signal.SIGCHLD} - set(ignored)
    signal.pthread_sigmask(signal.SIG_BLOCK, waited_for)
    try:
        pid = os.posix_spawnp(
            argv[0],
            argv,
            os.environ,
            file_actions=moves,
            setpgroup=group or os.getpgrp(),
            setsigmask=(),
            setsigdef={*FORWARDED, signal.SIGPIPE, signal.SIGXFSZ} - set(ignored),
        )
    except OSError as error:
        print(f"vacate: {argv[0]}: {error.strerror}", file=sys.stderr)
        return 127 if error.errno == errno.ENOENT else 126
    while True:
        received = signal.sigwaitinfo(waited_for)
        if received.si_signo != signal.SIGCHLD:
            if received.si_pid == os.getppid():  # from the supervisor, not from the program's own `kill 0`
                os.kill(pid, received.si_signo)
        elif (ended := os.waitpid(pid, os.WNOHANG))[0]:
            return _passed_on(os.waitstatus_to_exitcode(ended[1]))


def _passed_on(code: int) -> int:
    """If the program crashed, so does the worker: it then counts for `retries` like any crash."""
    if code and oom_detection.was_noted():
        raise ReportedError("no_room", "ran out of GPU memory")
    if code:
        oom_detection.note("failed")
    if -code in _CRASHES:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    return code
