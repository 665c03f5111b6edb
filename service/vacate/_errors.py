"""The errors that vacate raises. A stage's own exception is raised again as it was."""

import errno
from collections.abc import Sequence

from ._report import Report


class VacateError(Exception):
    """The base of vacate's errors. `report` is the stage's, or None if nothing ran."""

    report: Report | None = None
    reports: Sequence[Report] = ()  # of all the nodes, if `vacate.run` has raised it


class StageError(VacateError):
    """An exception or a value could not travel between the caller and the worker."""


class StageCrashedError(VacateError):
    """The worker, or its supervisor, ended before the stage had a result."""

    signal: int | None = None  # the one that killed the worker


class CommandError(VacateError):
    """A command's program has failed. `returncode` is negative for a signal, and `stderr` has its last lines."""

    returncode: int = 1
    stderr: str = ""


class StageTimeoutError(VacateError, TimeoutError):
    """The stage ran past its `timeout`, or waited past its `queue_timeout`."""


class StageCancelledError(VacateError):
    """The stage was ended with `vacate cancel`."""


class MemoryLimitError(VacateError):
    """The stage passed a budget, or its framework ran out of memory (then the cause)."""


class MemoryNotReleasedError(VacateError):
    """The stage finished, but its GPU memory was not seen to come back. Its outputs are withheld."""


class DeviceError(VacateError):
    """There is no usable device, or the request can never fit."""


class WorkspaceError(VacateError):
    """A workspace or runtime folder cannot be used."""


def remedy_for(error: OSError, otherwise: str) -> str:
    """What to do about an error of the system's, as a sentence with no full stop."""
    if error.errno in (errno.ENOSYS, errno.ENOLCK):
        return f"Its file system has no flock, which Lustre has only when it is mounted with -o flock. {otherwise}"
    return {
        errno.EMFILE: "Close some files, or raise the limit with `ulimit -n`",
        errno.ENFILE: "The whole machine is out of file descriptors: end some programs, or raise fs.file-max",
        errno.ENOMEM: "Free some RAM",
        errno.EAGAIN: "End some processes, or raise the limit with `ulimit -u`",
    }.get(error.errno or 0, otherwise)


def not_stored(report: Report, cause: OSError) -> StageError:
    remedy = remedy_for(cause, "Free some space")
    error = StageError(
        f"stage {report.label or report.stage!r} finished, but its outputs could not be stored: {cause}. {remedy}."
    )
    error.__cause__ = cause
    return error
