"""The only code that opens a sealed result: given a verdict and a policy, it publishes or withholds."""

import dataclasses
import itertools
import os
import sys
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from vacate_monitors.units import format_size
from vacate_monitors.verdict import Judgement, Verdict
from vacate_stages.messages import Sealed
from vacate_stages.transport import exceptions, values

from .._errors import MemoryNotReleasedError, StageError, VacateError, not_stored
from .._leases import runtime
from .._options import Options
from .._report import Kind, Report, Result, Status, title_of
from .._store import publishing
from .worker_exit import WorkerExit


class Destination(Protocol):
    """Where a front end keeps a finished stage's outputs. The exit's baselines are for verifying them again later."""

    @property
    def next_step(self) -> str:
        """What the user does once withheld outputs' memory is free, such as "call it again"."""

    def publish(self, sealed: Sealed, ended: WorkerExit) -> None: ...

    def withhold(self, sealed: Sealed, ended: WorkerExit) -> Sequence[Path | str]:
        """Keep the outputs out of sight, and say where."""


@dataclass(frozen=True)
class Outcome:
    """What has come through the gate: a value or an error, and the report."""

    report: Report
    error: BaseException | None = None
    published: Sealed | None = None  # only the gate sets this
    value: Any = None  # once it has been `opened`
    unreleased: str | None = None  # what is wrong with its memory, as a sentence
    warnings: Sequence[str] = ()
    timeline: dict[str, Any] | None = None
    workers: Sequence[WorkerExit] = ()  # of a map

    @classmethod
    def never_ran(cls, name: str, error: BaseException, kind: Kind = "call") -> "Outcome":
        return cls(Report(stage=name, status=Status.FAILED, error=summary(error), kind=kind), error)

    def read(self) -> Any:
        assert self.published
        sealed, report = self.published, self.report
        stored = sealed.inline or Path(sealed.path)
        try:
            return values.load_result(stored, temporary=sealed.temporary, lazy=sealed.lazy)
        except Exception as cause:
            problem = (
                f"cannot be unpickled here: {type(cause).__name__}: {cause}. "
                "Return plain data, or a path under vacate.output_dir()"
            )
            problem = values.TOO_LARGE if isinstance(cause, MemoryError) else problem
            error = StageError(f"stage {report.label or report.stage!r} finished, but its result {problem}.")
            error.report = report
            raise error from cause

    def opened(self) -> "Outcome":
        """With its value, if there is one, read while its files are still there."""
        try:
            return dataclasses.replace(self, value=self.read()) if self.published else self
        except StageError as error:
            return dataclasses.replace(self, error=error)

    def warn(self) -> None:
        """Issue its warnings. Call it in the user's thread, where a filter may turn a warning into an exception."""
        for text in self.warnings:
            warnings.warn(f"vacate: {text}", RuntimeWarning, stacklevel=_users_level())

    def result(self) -> Result[Any]:
        self.warn()
        if self.error is not None:
            raise self.error
        return Result(self.value, [self.report])


class Gate:
    def __init__(self, options: Options, destination: Destination) -> None:
        self._lenient, self._destination = options.on_unreleased == "warn", destination
        self.publish_to = options.publish_to and os.path.abspath(options.publish_to)
        self.files_elsewhere: Mapping[str, Path] = {}  # folders that belong in output_dir, by their place there

    def lets_through(self, judgement: Judgement) -> bool:
        return judgement.clear or judgement.waived or self._lenient

    @staticmethod
    def let_through_early(sealed: Sealed, report: Report) -> Outcome:
        """The one exception: the user has asked for a worker that stays, and its lease lasts until its verdict."""
        return Outcome(report, published=sealed)

    def decide(self, ended: WorkerExit) -> Outcome:
        outcome = self._decide(ended)
        return dataclasses.replace(outcome, warnings=[*ended.warnings, *outcome.warnings], timeline=ended.timeline)

    def _decide(self, ended: WorkerExit) -> Outcome:
        """The exit has no sealed value if every answer was given early."""
        sealed, report, judgement, error = ended.sealed, ended.report, ended.judgement, ended.error
        unreleased = None if judgement.clear else _describe(report, judgement)
        if error is not None:
            if unreleased:
                exceptions.add_note(error, unreleased, first=True)
            return _refused(report, Status.FAILED, error, unreleased)
        if sealed is None:
            if self.lets_through(judgement):
                return self.hand_over(
                    Outcome(report, unreleased=unreleased, warnings=[unreleased] if unreleased else ())
                )
            return _refused(report, Status.FAILED, not_released(unreleased or ""), unreleased)
        try:
            if not self.lets_through(judgement):
                return self._withhold(sealed, ended, unreleased or "")
            self._destination.publish(sealed, ended if unreleased else dataclasses.replace(ended, baselines=[]))
        except OSError as cause:
            return _refused(report, Status.FAILED, not_stored(report, cause), unreleased)
        notes = [f"{unreleased} Its outputs were published, as on_unreleased says."] if unreleased else []
        return self.hand_over(Outcome(report, published=sealed, unreleased=unreleased, warnings=notes))

    def hand_over(self, outcome: Outcome) -> Outcome:
        """Put the files of an outcome that has passed the gate at the user's path, if there is one."""
        report = outcome.report
        if not self.publish_to:
            return outcome
        try:
            publishing.publish(
                {**({"": report.output_dir} if report.output_dir else {}), **self.files_elsewhere}, self.publish_to
            )
        except OSError as cause:
            kept = f" Its files are kept in {report.output_dir}." if report.output_dir else ""
            error = StageError(
                f"stage {report.label or report.stage!r} finished, but nothing was published to {self.publish_to}: "
                f"{cause}. What was there is unchanged.{kept}"
            )
            return _refused(report, Status.FAILED, error, outcome.unreleased)
        return outcome

    def _withhold(self, sealed: Sealed, ended: WorkerExit, unreleased: str) -> Outcome:
        report = dataclasses.replace(ended.report, status=Status.WITHHELD, error=unreleased)
        places = ", ".join(map(str, self._destination.withhold(sealed, dataclasses.replace(ended, report=report))))
        error = MemoryNotReleasedError(
            f"{unreleased}\nIts outputs were withheld{f' and kept in {places}' if places else ''}.\n"
            f"Run `vacate status` to see what holds the memory. Once it is free, {self._destination.next_step}. "
            "If it is another program's, waiting will not help: on_unreleased='warn' (--on-unreleased warn) with "
            "release_timeout=0 (--release-timeout 0) hands the outputs over regardless."
        )
        return _refused(report, Status.WITHHELD, error, unreleased)


def not_released(unreleased: str) -> MemoryNotReleasedError:
    """The error for a worker whose memory stays after all its answers have been given."""
    return MemoryNotReleasedError(f"{unreleased}\nRun `vacate status` to see what holds the memory.")


def _refused(report: Report, status: Status, error: BaseException, unreleased: str | None) -> Outcome:
    report = dataclasses.replace(report, status=status, error=summary(error))
    if isinstance(error, VacateError) and error.report is None:
        error.report = report
    return Outcome(report, error, unreleased=unreleased)


def _describe(report: Report, judgement: Judgement) -> str:
    who = title_of(report.kind, report.label or report.stage)
    if judgement.verdict is Verdict.HELD:
        what = format_size(judgement.held) if judgement.held else "its GPU memory"
        problem = f"{what} was still held after {report.seconds.release or 0:.1f} s"
    else:
        problem = "the release of its GPU memory could not be verified"
    private = f" {why}." if (why := runtime.why_private()) else ""
    return f"{who} exited, but {problem}: {judgement.evidence}. {judgement.advice}".rstrip() + private


def summary(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    except Exception:
        return type(error).__name__


def _users_level() -> int:
    ours = str(Path(__file__).parent.parent) + os.sep
    frames = traceback.walk_stack(sys._getframe(1))
    return 1 + sum(1 for _ in itertools.takewhile(lambda pair: pair[0].f_code.co_filename.startswith(ours), frames))
