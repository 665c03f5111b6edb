"""`vacate exec -- COMMAND`: any program as a stage, with the manners that a shell user expects."""

import _thread
import contextlib
import os
import shutil
import signal
import stat
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from vacate_stages.process import command as program
from vacate_stages.process.tree import ProcessTree

from .._core import direct
from .._core.context import RunContext
from .._core.spec import StageSpec
from .._errors import CommandError, MemoryLimitError, StageCrashedError, StageTimeoutError, VacateError
from .._options import Options
from .._report import Status
from . import terminal
from .terminal import say, stop

TIMED_OUT = 124  # as timeout(1) has it


def command(
    argv: Annotated[list[str], typer.Argument(metavar="-- COMMAND [ARGUMENT]...", help="Run as given, with no shell.")],
    gpus: Annotated[int, typer.Option(help="Devices that it sees; 0 hides all.")] = 1,
    gpu_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Budget on each device: 4GiB, or auto.")
    ] = None,
    host_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Budget for its RAM.")] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds from its start.")] = None,
    retries: Annotated[int, typer.Option(help="New attempts after a crash, such as a segfault.")] = 0,
    release_timeout: Annotated[float, typer.Option(help="Seconds to wait for its memory.")] = Options.release_timeout,
    on_unreleased: Annotated[str, typer.Option(metavar="raise|warn", help="If its memory stays in use.")] = "raise",
    require_gpu: Annotated[bool, typer.Option("--require-gpu", help="Refuse to run on the CPU.")] = False,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="An extra variable; repeatable.")] = None,
    name: Annotated[str | None, typer.Option(help="Its name in messages.")] = None,
    gpu_ids: Annotated[
        str, typer.Option(metavar="auto|uuid|index", help="How CUDA_VISIBLE_DEVICES names GPUs.")
    ] = "auto",
    publish_to: Annotated[
        str | None, typer.Option(metavar="PATH", help="Where its $VACATE_OUTPUT_DIR appears, after success.")
    ] = None,
    priority: Annotated[int, typer.Option(help="A higher one goes first in the queue.")] = 0,
    queue_timeout: Annotated[float | None, typer.Option(help="Seconds to wait for a GPU.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Show which lines of Python take memory.")] = False,
) -> None:
    """Run COMMAND, end whatever it leaves behind, and exit once its GPU memory is verified free."""
    if any("=" not in entry for entry in env or ()):
        stop("--env takes NAME=VALUE.")
    given: dict[str, Any] = {
        "gpus": gpus,
        "gpu_memory": gpu_memory,
        "host_memory": host_memory,
        "timeout": timeout,
        "retries": retries,
        "release_timeout": release_timeout,
        "on_unreleased": on_unreleased,
        "require_gpu": require_gpu,
        "env": dict(entry.split("=", 1) for entry in env or ()),
        "name": name,
        "gpu_ids": gpu_ids,
        "preload": [],
        "publish_to": publish_to,
        "priority": priority,
        "queue_timeout": queue_timeout,
        "profile": profile,
    }
    try:
        options = Options().changed(given)
    except (TypeError, ValueError) as error:
        stop(str(error))
    if not shutil.which(argv[0], path=options.environment().get("PATH")):
        exists = os.sep in argv[0] and os.path.exists(argv[0])
        stop(f"{argv[0]}: {'not executable' if exists else 'command not found'}", 126 if exists else 127)
    _exit_like(_run(argv, options))


def _run(argv: list[str], options: Options) -> int:
    descriptors = _inherited_descriptors()
    group = os.getpgrp() if _has_terminal() else None
    signals = _Signals(shares_group=group is not None)
    warnings.showwarning = lambda message, *_, **__: say(str(message))
    name = options.name or os.path.basename(argv[0])
    spec = StageSpec(
        program.run_as_a_shell_would,
        name,
        options,
        tuple(descriptors),
        uses_terminal=group is not None,
        code=(options.name,) if options.name else tuple(argv),
        uses_up_input=_input_is_a_stream(),
    )
    caller = RunContext(on_start=signals.forward_to)
    try:
        arguments = argv, group, signals.ignored, bool(options.publish_to), _place_in_input()
        outcome = direct.call(spec, arguments, {}, direct.DropWithheld(), caller)
    except VacateError as error:
        stop(str(error), terminal.FAILED)
    if outcome.unreleased and outcome.error:
        outcome.warn()
        failure = f"{outcome.error} " if outcome.report.status is Status.FAILED else ""
        stop(failure + outcome.unreleased, terminal.WITHHELD)
    outcome.warn()
    report, failed = outcome.report, outcome.error
    if options.profile and not isinstance(failed, MemoryLimitError):  # whose notes have the table
        say(f"vacate: these lines took the most memory.\n{report.lines}")
    if isinstance(failed, StageCrashedError) and failed.signal:
        say(f"vacate: {failed}")
        return -failed.signal
    if failed and not isinstance(failed, CommandError):
        say(f"vacate: {failed}")
        terminal.say_notes(failed)
        raise SystemExit(TIMED_OUT if isinstance(failed, StageTimeoutError) else terminal.FAILED)
    if strays := report.killed_processes:
        say(f"vacate: ended what the command left running: {', '.join(f'{one.name} ({one.pid})' for one in strays)}")
    if isinstance(failed, CommandError):
        if failed.returncode in (126, 127):  # it may never have started, and so has said nothing itself
            say(f"vacate: {failed}")
        return failed.returncode
    if options.publish_to and report.output_dir:
        shutil.rmtree(report.output_dir.parent, ignore_errors=True)
    return 0


def _exit_like(code: int) -> None:
    # A shell stops its script or loop only if the command itself died of the Ctrl-C.
    if code == -signal.SIGINT:
        _die_of(signal.SIGINT)
    sys.exit(code if code >= 0 else 128 - code)


def _die_of(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)


def _inherited_descriptors() -> list[int]:
    """Standard streams, and others that the shell passed, as for <(...) and make's job server."""
    found = []
    for fd in sorted(map(int, os.listdir("/proc/self/fd"))):
        with contextlib.suppress(OSError):
            found += [fd] if os.get_inheritable(fd) else []
    return found[: program.MOST_DESCRIPTORS]


def _input_is_a_stream() -> bool:
    with contextlib.suppress(OSError):
        return stat.S_IFMT(os.fstat(0).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)
    return False


def _place_in_input() -> int | None:
    with contextlib.suppress(OSError):
        return os.lseek(0, 0, os.SEEK_CUR)
    return None


def _has_terminal() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0):
        return True
    return False


class _Signals:
    """Passes signals to the command while it runs. Before and after, they stop vacate in good order."""

    def __init__(self, shares_group: bool) -> None:
        self.ignored = [number for number in program.FORWARDED if signal.getsignal(number) is signal.SIG_IGN]
        self._numbers = set(program.FORWARDED) - set(self.ignored)
        self._shares_group = shares_group
        self._running: Callable[[], ProcessTree | None] = lambda: None
        for number in self._numbers:
            signal.signal(number, self._stop)
        signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
        threading.Thread(target=self._listen, daemon=True).start()

    def forward_to(self, tree: ProcessTree) -> None:
        self._running = lambda: None if tree.ended or tree.leaving else tree

    def _listen(self) -> None:
        while True:
            received = signal.sigwaitinfo(self._numbers)
            if (tree := self._running()) is None:
                _thread.interrupt_main(signal.Signals(received.si_signo))
            elif received.si_pid or not self._shares_group:  # the terminal's own reach the command directly
                tree.signal(received.si_signo)

    def _stop(self, number: int, _: Any) -> None:
        raise SystemExit(128 + number)
