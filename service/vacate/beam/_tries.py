"""Take one bundle to its end, on as many workers as that needs. Each is verified before the next one starts."""

import time
from collections.abc import Callable

from apache_beam.metrics import Metrics

from .._core import gate
from .._core.direct import Finished
from .._core.gate import Outcome
from .._errors import MemoryLimitError, StageCrashedError, StageTimeoutError
from .._events import log
from .._options import Options
from .._report import Report
from ._journal import IDLE, Entry, Journal
from ._step import Bundle, Step

# From the watchdog's reading to the worker's death. An element that began within this time may be innocent.
_REACTION_SECONDS = 0.02


def run(step: Step, options: Options, bundle: Bundle, call: Callable[[Bundle], Finished]) -> None:
    journal, doubted = Journal(bundle.files.journal), set()
    journal.write(Entry(most_rows=journal.read().most_rows))
    while True:
        journal.begin_try()
        finished = call(bundle)
        outcome, entry = finished.outcome, journal.read()
        outcome.warn()
        _measure(outcome.report)
        if outcome.error is None:
            if finished.value:
                return
            continue
        error = _own_error(outcome, entry, journal.stacks_at_timeout(), step)
        if entry.at == IDLE or not isinstance(outcome.error, StageCrashedError | MemoryLimitError):
            raise error
        if outcome.unreleased and options.on_unreleased == "raise":
            held = gate.not_released(outcome.unreleased)
            held.report = outcome.report
            raise held from error
        too_large = isinstance(error, MemoryLimitError)
        if too_large and entry.rows > 1:
            journal.change(rows=(entry.rows + 1) // 2)
        elif not (step.handling and isinstance(error, step.handling.exc_class)):
            raise error
        elif too_large and entry.at not in doubted and _seconds_at_work(entry, outcome.report) < _REACTION_SECONDS:
            doubted.add(entry.at)
        else:
            bundle.deaths[entry.at] = error
        log.info("vacate: a fresh worker goes on with the bundle, since %s", gate.summary(error))


def _own_error(outcome: Outcome, entry: Entry, stacks: str, step: Step) -> BaseException:
    """A worker that runs out of time ends itself, which the lifecycle takes for a crash."""
    assert outcome.error
    if not stacks:
        return outcome.error
    error = TimeoutError()  # as Beam's own, with no text
    if entry.at == IDLE:
        error = StageTimeoutError(
            f"{step.label} ran past its timeout outside `process`. Raise timeout if it needs longer."
        )
        error.report = outcome.report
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
