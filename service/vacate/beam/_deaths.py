"""Decide, when a worker ends in the middle of a bundle, whether and how a fresh one goes on with it."""

import time
from collections.abc import Callable

from apache_beam.metrics import Metrics

from .._core import gate
from .._core.context import RunContext
from .._core.gate import Outcome
from .._core.worker_exit import WorkerExit
from .._errors import MemoryLimitError, StageCrashedError, StageTimeoutError
from .._events import log
from .._options import Options
from .._report import Report
from ._journal import IDLE, Entry, Journal, write_deaths
from ._step import Bundle, Step

# From the watchdog's reading to the worker's death. An element that began within this time may be innocent.
_REACTION_SECONDS = 0.02


def run(step: Step, options: Options, bundle: Bundle, call: Callable[[RunContext], Outcome]) -> None:
    journal, doubted, deaths = Journal(bundle.files.journal), set(), {}
    journal.write(Entry(most_rows=journal.read().most_rows))
    journal.begin_try()

    def goes_on(ended: WorkerExit) -> bool:
        entry = journal.read()
        if ended.error is None:
            if entry.complete:
                return False
        elif not _is_an_elements_doing(ended.error, entry):
            return False
        else:
            error = _own_error(ended.error, ended.report, journal, step)
            too_large = isinstance(error, MemoryLimitError)
            if too_large and entry.rows > 1:
                journal.change(rows=(entry.rows + 1) // 2)
            elif not (step.handling and isinstance(error, step.handling.exc_class)):
                return False
            elif too_large and entry.at not in doubted and _seconds_at_work(entry, ended.report) < _REACTION_SECONDS:
                doubted.add(entry.at)
            else:
                deaths[entry.at] = error
                write_deaths(bundle.files.deaths, deaths)
            log.info("vacate: a fresh worker goes on with the bundle, since %s", gate.summary(error))
        _measure(ended.report)
        journal.begin_try()
        return True

    outcome = call(RunContext(goes_on=goes_on))
    outcome.warn()
    _measure(outcome.report)
    if outcome.error is None:
        return
    error = _own_error(outcome.error, outcome.report, journal, step)
    if outcome.unreleased and options.on_unreleased == "raise" and _is_an_elements_doing(outcome.error, journal.read()):
        held = gate.not_released(outcome.unreleased)
        held.report = outcome.report
        raise held from error
    raise error


def _is_an_elements_doing(error: BaseException, entry: Entry) -> bool:
    return entry.at != IDLE and isinstance(error, StageCrashedError | MemoryLimitError)


def _own_error(error: BaseException, report: Report, journal: Journal, step: Step) -> BaseException:
    """A worker that runs out of time ends itself, which the lifecycle takes for a crash."""
    if not (stacks := journal.stacks_at_timeout()):
        return error
    error = TimeoutError()  # as Beam's own, with no text
    if journal.read().at == IDLE:
        error = StageTimeoutError(
            f"{step.label} ran past its timeout outside `process`. Raise timeout if it needs longer."
        )
        error.report = report
    error.add_note(stacks)
    return error


def _seconds_at_work(entry: Entry, report: Report) -> float:
    return time.monotonic() - (report.seconds.teardown or 0) - (report.seconds.release or 0) - entry.began


def _measure(report: Report) -> None:
    queued, release = report.seconds.queued, report.seconds.release
    figures = {
        "gpu_peak_bytes": report.gpu_peak_bytes,
        "host_peak_bytes": report.host_peak_bytes,
        "queue_ms": None if queued is None else round(queued * 1000),
        "release_ms": None if release is None or not report.devices else round(release * 1000),
    }
    for name, figure in figures.items():
        if figure is not None:
            Metrics.distribution("vacate", name).update(figure)
