"""A step's bundles, inside its worker. Beam's own DoFnRunner calls the DoFn, so it behaves as in a ParDo."""

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Iterator
from typing import IO, Any

from apache_beam.runners import common
from apache_beam.runners.worker import statesampler
from apache_beam.utils.windowed_value import WindowedBatch

from vacate_stages.limits import oom_detection
from vacate_stages.process import worker
from vacate_stages.transport.failures import ReportedError

from .._events import log
from . import _chunks, _sides
from ._journal import IDLE, Journal, read_deaths
from ._outputs import MetricRecorder, Receivers
from ._settings import Settings
from ._step import Bundle, Handling, Step, dead_letter

_BATCH_SIZE = 4096  # as Beam's own, for process_batch


class Host:
    """Has the DoFn from `setup`, at the worker's first bundle, to `teardown`, at the worker's end."""

    def __init__(self, step: Step, settings: Settings) -> None:
        self._step, self._settings = step, settings
        self._sides = _sides.Reader(step.multimaps, step.windowed_sides)
        self._first_runner: Any = None

    def run(self, bundle: Bundle) -> None:
        """Go on from where the journal says, and note there whether the rest needs a fresh worker."""
        with contextlib.ExitStack() as stack:
            modes = "rb", "r+b", "rb", "r+b", "rb"
            inputs, outputs, sides, journal, deaths = (
                stack.enter_context(open(_path(bundle.pid, fd), mode))
                for fd, mode in zip(bundle.files, modes, strict=True)
            )
            self._settings.install()
            views = self._sides.views(sides, bundle.sides)
            attempt, complete = _Attempt(self._step, views, outputs, Journal(journal.fileno())), False
            try:
                if self._first_runner is None:
                    attempt.call(attempt.runner.setup)
                    self._first_runner = attempt.runner
                    worker.before_leaving(self._tear_down)
                complete = attempt.run(inputs, read_deaths(deaths))
            finally:
                if bundle.last or not complete:  # Beam, too, never uses a DoFn again after a failed bundle
                    worker.leave_after_this_job()
                    attempt.call(self._tear_down)
            attempt.save()
            Journal(journal.fileno()).change(complete=complete)

    def _tear_down(self) -> None:
        runner, self._first_runner = self._first_runner, None
        if runner:
            runner.teardown()


def _path(pid: int, fd: int) -> str:
    """A worker that stays has no copies of later bundles' descriptors."""
    passed = worker.passed_descriptors()
    return f"/proc/{os.getpid()}/fd/{passed[fd]}" if fd in passed else f"/proc/{pid}/fd/{fd}"


class _Attempt:
    """One worker's part of one bundle."""

    def __init__(self, step: Step, views: list[_sides.View], outputs: IO[bytes], journal: Journal) -> None:
        self._step, self._views, self._outputs, self._journal = step, views, outputs, journal
        journal.begin_try()
        outputs.seek(journal.read().written)
        outputs.truncate()  # of what a worker that died has left
        self._receivers, self._metrics = Receivers(step, outputs), MetricRecorder(outputs)
        statesampler.set_current_tracker(self._metrics)
        self.runner = common.DoFnRunner(step.dofn, step.args, step.kwargs, views, step.windowing, self._receivers)
        if step.model:
            step.model.journal = journal

    def call(self, method: Any) -> Any:
        """For work that is no element's, and so never makes a dead letter."""
        began = time.monotonic()
        with self._journal.time_limit(self._step.handling.other_seconds if self._step.handling else None):
            value = method()
        if self._step.handling or self._step.model:
            worker.check_growth(time.monotonic() - began)
        return value

    def run(self, inputs: IO[bytes], deaths: dict[int, BaseException]) -> bool:
        step, runner, complete = self._step, self.runner, True
        chunks = map(_chunks.elements_in, _chunks.records_in(inputs))
        elements = (element for chunk in chunks for _, element in chunk)
        self.call(runner.start)
        if not step.dofn._process_defined:
            self.call(functools.partial(self._process_batches, elements))
        elif step.handling or step.model:
            complete = self._process_and_note(elements, deaths)
        else:
            for element in elements:
                runner.process(element)
        self.call(runner.finish)
        return complete

    def _process_batches(self, elements: Iterator[Any]) -> None:
        produce = self._step.dofn.input_batch_converter.produce_batch
        while some := list(itertools.islice(elements, _BATCH_SIZE)):
            for batch in WindowedBatch.from_windowed_values(some, produce_fn=produce):
                self.runner.process_batch(batch)

    def _process_and_note(self, elements: Iterator[Any], deaths: dict[int, BaseException]) -> bool:
        step, journal = self._step, self._journal
        for at, element in itertools.islice(enumerate(elements), journal.read().done, None):
            if step.model and self._views:
                metadata = self._views[0][element.windows[0]]
                if not self.call(functools.partial(step.model.load_for, metadata)):
                    return False
            if step.handling and at in deaths:
                self._emit_dead_letter(step.handling, element, deaths[at])
            else:
                journal.change(at=at, began=(began := time.monotonic()))
                with journal.time_limit(step.handling.element_seconds if step.handling else None):
                    self.runner.process(element)
                if oom_detection.was_noted():
                    raise ReportedError("no_room", "ran out of GPU memory")
                worker.check_growth(time.monotonic() - began, lambda: journal.change(began=0.0))
            if step.model:
                step.model.end_batch(failed=at in deaths)
            if step.holds_back:
                journal.change(at=IDLE)
            else:
                self.save(done=at + 1, at=IDLE, rows=0)
        return True

    def _emit_dead_letter(self, handling: Handling, element: Any, error: BaseException) -> None:
        if handling.callback:
            try:
                handling.callback(error, element.value)
            except Exception:
                log.warning("vacate: on_failure_callback has failed", exc_info=True)
        self._receivers[handling.tag].receive(element.with_value(dead_letter(element.value, error)))

    def save(self, **progress: int) -> None:
        self._receivers.chunker.flush()
        self._metrics.flush()
        self._outputs.flush()
        if progress:
            self._journal.change(written=self._outputs.tell(), **progress)
