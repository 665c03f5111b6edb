"""Run a program as a stage: for `vacate.command`, or with the caller's shell's manners for `vacate exec`."""

import errno
import fcntl
import os
import signal
import subprocess
from collections.abc import Mapping
from typing import Any

from ..limits import caps, oom_detection
from ..messages import OUTPUT_VARIABLE
from ..transport.failures import ReportedError
from . import worker

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
MOST_DESCRIPTORS = 200
_GPU_FRACTION = "{gpu_fraction}"
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE, signal.SIGKILL)


def start(argv: list[str], env: Mapping[str, str], **more: Any) -> subprocess.Popen[bytes]:
    argv, env = _with_gpu_fraction(argv, env)
    try:
        return subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, **more)
    except OSError as error:
        raise _not_started(argv[0], error) from None


def _with_gpu_fraction(argv: list[str], more: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """A program's arguments, and its whole environment."""

    def filled(text: str) -> str:
        return text.replace(_GPU_FRACTION, f"{caps.fraction():.6f}") if _GPU_FRACTION in text else text

    return list(map(filled, argv)), {name: filled(text) for name, text in {**os.environ, **more}.items()}


def check(code: int) -> None:
    """Fail the stage unless the program has succeeded."""
    if code and oom_detection.was_noted():
        raise ReportedError("no_room", "ran out of GPU memory")
    if code:
        oom_detection.note("failed")
        raise ReportedError("program_crashed" if -code in _CRASHES else "program_failed", how_it_ended(code), code)


def how_it_ended(code: int) -> str:
    names = {number.value: number.name for number in signal.Signals}
    return f"exited with code {code}" if code >= 0 else f"was killed by {names.get(-code, f'signal {-code}')}"


def _not_started(name: str, error: OSError) -> ReportedError:
    text = f"could not start {name!r}: {error.strerror}. Check its name, its rights, and the PATH"
    return ReportedError("program_failed", text, 127 if error.errno == errno.ENOENT else 126)


def run_as_a_shell_would(
    argv: list[str], group: int | None, ignored: list[int], publishes: bool, input_at: int | None
) -> None:
    """In the caller's process `group`, the program has the caller's terminal: Ctrl-C, Ctrl-Z and prompts work."""
    if publishes:
        os.makedirs(os.environ[OUTPUT_VARIABLE], exist_ok=True)
    argv, env = _with_gpu_fraction(argv, {})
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
            env,
            file_actions=moves,
            setpgroup=group or os.getpgrp(),
            setsigmask=(),
            setsigdef={*FORWARDED, signal.SIGPIPE, signal.SIGXFSZ} - set(ignored),
        )
    except OSError as error:
        raise _not_started(argv[0], error) from None
    while True:
        received = signal.sigwaitinfo(waited_for)
        if received.si_signo != signal.SIGCHLD:
            if received.si_pid == os.getppid():  # from the supervisor, not from the program's own `kill 0`
                os.kill(pid, received.si_signo)
        elif (ended := os.waitpid(pid, os.WNOHANG))[0]:
            return check(os.waitstatus_to_exitcode(ended[1]))
