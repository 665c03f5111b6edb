"""Carry an exception from the worker to the caller. Its text and traceback always arrive."""

import contextlib
import io
import os
import pickle
import traceback
from typing import Any, Literal

from .. import frameworks
from ..limits import oom_detection
from ..messages import Failure
from . import exceptions, pickling
from .pickle_errors import TransportError

_OUR_CODE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class WorkerTraceback(Exception):
    """Stands as the cause of a stage's exception, to show where in the worker it was raised."""


class ReportedError(Exception):
    """Raised by our own code in a worker. The caller words its error from `kind`; the text follows the stage's name."""

    def __init__(
        self,
        kind: Literal["exited", "no_room", "program_failed", "program_crashed"],
        text: str,
        exit_code: int | None = None,
    ) -> None:
        super().__init__(text)
        self.kind, self.exit_code = kind, exit_code


def describe(error: BaseException) -> Failure:
    text = _format(error)
    if isinstance(error, SystemExit):
        return Failure("exited", f"called sys.exit({error.code!r}) and returned no result", text)
    if isinstance(error, ReportedError):
        return Failure(error.kind, str(error), exit_code=error.exit_code)
    summary, short, may_fit = type(error).__name__, False, False
    with contextlib.suppress(Exception):
        summary += f": {error}" if str(error) else ""
        framework = frameworks.out_of_memory_in(error)
        short = framework is not None or oom_detection.explains(error)
        may_fit = framework is not None and framework.may_fit_in_one_piece(str(error))
    added = {name: value for name, value in vars(error).items() if _pickled(value)}  # its own pickling may drop these
    pickled = _pickled((error, error.args, added)) or _pickled((exceptions.lossy(error, _pickled), None, {}))
    return Failure("out_of_memory" if short else "raised", summary, text, pickled, may_fit)


def _pickled(value: Any) -> Any:
    """The pickled error, or None if it cannot be both pickled and unpickled."""
    with contextlib.suppress(Exception):
        pickling.ResultPickler(file := io.BytesIO()).dump(value)
        pickle.loads(file.getvalue())
        return file.getvalue()
    return None


def describe_transport(error: TransportError) -> Failure:
    return Failure("transport", str(error), _format(error.__cause__ or error))


def _format(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_OUR_CODE):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def worker_traceback(failure: Failure) -> WorkerTraceback | None:
    return WorkerTraceback(f"\n{failure.traceback.rstrip()}") if failure.traceback else None


def rebuild(failure: Failure) -> BaseException | None:
    """The stage's own exception, or None if it did not survive pickling."""
    try:
        error, args, added = pickle.loads(failure.exception or b"")
        if not isinstance(error, BaseException):
            return None
        vars(error).update(added | vars(error))
        _with_cause(error, error.args if args is None else args, worker_traceback(failure))
    except Exception:
        return None
    return error


class WithCauses:
    """Pickles as an exception with its chain of causes, which pickle alone would drop."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        cause = self._error.__cause__
        return _with_cause, (self._error, self._error.args, None if cause is None else WithCauses(cause))


def _with_cause(error: BaseException, args: tuple[Any, ...], cause: BaseException | None) -> BaseException:
    object.__setattr__(error, "args", args)  # its own way to unpickle may have wrapped the message twice
    object.__setattr__(error, "__cause__", cause)
    return error
