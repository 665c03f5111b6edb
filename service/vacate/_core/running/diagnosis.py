"""Turn the way a worker ended into the error that the caller gets."""

import signal
from typing import get_args

from vacate_monitors.units import format_size
from vacate_stages.limits.caps import LEAST_ALLOWANCE, PREALLOCATE
from vacate_stages.messages import Ended, Failure, Fallback
from vacate_stages.process.command import how_it_ended
from vacate_stages.transport import exceptions, failures

from ..._errors import (
    CommandError,
    MemoryLimitError,
    StageCrashedError,
    StageError,
    StageTimeoutError,
    VacateError,
    remedy_for,
)
from ..._report import Report
from ..._text import plain
from ..spec import StageSpec
from .budgets import Breach
from .leaks import Kind, Leaks

_RETRY = "If that is a passing fault, set retries."
_ONE_PIECE = (
    f"Its framework's pool has grown in pieces, so it may fit with env={{{PREALLOCATE!r}: '1'}}, "
    "which takes the budget in one piece."
)
_SIGNAL_HINTS: dict[int, str] = {
    signal.SIGKILL: "If nobody sent it, the kernel ran out of RAM: see `dmesg`, and set host_memory",
    signal.SIGSEGV: "Native code crashed; see stderr for where",
    signal.SIGABRT: "Native code gave up; its message is above, on stderr",
    signal.SIGBUS: "A mapped file may have been truncated, or /dev/shm may be full",
}
_ERRORS = {"exited": StageCrashedError, "no_room": MemoryLimitError, "transport": StageError}


def where_it_was(who: str, stack: str) -> str:
    return f"vacate: {who} was here when it was ended, with the innermost call first.\n{stack}"


def add_whereabouts(error: BaseException, spec: StageSpec, report: Report) -> None:
    """Add notes on where the stage was, and on what took its memory."""
    if report.stack:
        exceptions.add_note(error, where_it_was(spec.who, report.stack))
    if isinstance(error, MemoryLimitError) and error.report is None:  # or else it is a nested stage's
        advice = "profile=True (--profile) shows which lines take the memory."
        text = f"these lines took the most memory.\n{report.lines}" if spec.options.profile else advice
        exceptions.add_note(error, f"vacate: {text}")


def add_what_was_left(error: MemoryLimitError, leaks: Leaks) -> None:
    for kind in get_args(Kind):
        if left := leaks.left(kind):
            exceptions.add_note(error, f"vacate: earlier items had left {format_size(left)} of {kind} in its worker.")


def of_death(spec: StageSpec, ended: Ended) -> BaseException:
    """The error for a tree that ended with no result."""
    who = spec.who
    if ended.supervisor_died:
        return StageCrashedError(f"{who} was ended because its supervisor {_death(ended.exit_code)}. {_RETRY}")
    if ended.timed_out:
        return StageTimeoutError(
            f"{who} ran past its timeout of {spec.options.timeout:g} s and was ended. Raise timeout if it needs longer."
        )
    number = max(0, -(ended.exit_code or 0))
    advice = f"{_SIGNAL_HINTS[number]}." if number in _SIGNAL_HINTS else _RETRY
    crash = StageCrashedError(f"{who} {_death(ended.exit_code)} before it had a result. {advice}")
    crash.signal = number or None
    return crash


def _death(code: int | None) -> str:
    return "and the template were both killed" if code is None else how_it_ended(code)


def of_program(spec: StageSpec, failure: Failure, last_lines: str) -> BaseException:
    """The program that the worker ran has failed. A crash counts for `retries`, as the worker's own would."""
    code = failure.exit_code or 0
    hint = f" {_SIGNAL_HINTS[-code]}." if -code in _SIGNAL_HINTS else ""
    text = f"{spec.who} {failure.summary}.{hint}"
    text += f" Its last output was:\n{plain(last_lines, one_line=False)}" if last_lines else ""
    if failure.kind == "program_crashed":
        crash = StageCrashedError(text)
        crash.signal = max(0, -code) or None
        return crash
    error = CommandError(text)
    error.returncode, error.stderr = code, last_lines
    return error


def of_failure(spec: StageSpec, failure: Failure, budget: int | None, peak: int | None) -> BaseException:
    """The error for a failure that the worker itself has reported."""
    own = failures.rebuild(failure)
    if own is not None and (failure.kind == "raised" or isinstance(own, MemoryLimitError)):
        exceptions.add_note(own, f"vacate: this was raised by {spec.who}.")
        return own
    error: BaseException
    if failure.kind == "out_of_memory":
        within = f" within its gpu_memory budget of {format_size(budget)}" if budget else ""
        peaked = f", after a peak of {format_size(peak)} on the GPU" if peak else ""
        remedy = _remedy(spec, "gpu_memory", budget) if budget else "Use less at a time."
        if failure.may_fit_in_one_piece:
            remedy = f"{_ONE_PIECE} If it does not: {remedy[0].lower()}{remedy[1:]}"
        detail = failure.summary.strip()[:500]
        error = MemoryLimitError(f"{spec.who} ran out of memory{within}{peaked}. {remedy}\n{detail}")
    elif failure.kind == "raised":
        error = StageError(f"{spec.who} raised an exception that cannot be pickled back: {failure.summary}")
    else:
        error = _ERRORS[failure.kind](f"{spec.who} {failure.summary}.")
    error.__cause__ = own or failures.worker_traceback(failure)
    return error


def of_breach(spec: StageSpec, breach: Breach) -> BaseException:
    where = "1 process" if breach.processes == 1 else f"{breach.processes} processes"
    where += f" on {breach.device}" if breach.device else ""
    if breach.basis:
        where += f" ({breach.basis}, as this driver does not say whose memory is whose)"
    return MemoryLimitError(
        f"{spec.who} passed its {breach.option} budget of {format_size(breach.budget)}: it peaked at "
        f"{format_size(breach.peak)} in {where}. {_remedy(spec, breach.option, breach.budget)}"
    )


def of_system(spec: StageSpec, what: str, cause: OSError) -> StageError:
    """The error for a calling process that has run short of something, such as descriptors."""
    error = StageError(f"{spec.who} {what}: {cause}. {remedy_for(cause, 'Check the disk, and run `vacate doctor`')}.")
    error.__cause__ = cause
    return error


def of_refusal(spec: StageSpec, cause: VacateError | OSError) -> VacateError:
    return cause if isinstance(cause, VacateError) else of_system(spec, "could not start", cause)


def fallback_for(failure: Failure | None) -> Fallback | None:
    """A pool that grows in pieces cannot join them, and can refuse what would fit in its budget."""
    if failure and failure.may_fit_in_one_piece:
        text = f"its budget taken in one piece ({PREALLOCATE}=1 does that from the start)"
        return Fallback({PREALLOCATE: "1"}, text, repeats_users_code=True)
    return None


def _remedy(spec: StageSpec, option: str, budget: int) -> str:
    if option == "gpu_memory" and spec.options.learns_budget and not spec.is_repeatable:
        return "Its budget was learned, and other stages had the rest of the device. Start it again, and it gets more."
    remedy = f"Raise {option}, or use less at a time."
    if option != "gpu_memory" or budget > LEAST_ALLOWANCE:
        return remedy
    return (
        f"{remedy} The budget includes each process's CUDA context, which takes a few hundred MiB before any data;"
        " allow 1 GiB or more."
    )
