"""The two DoFns in the runner's process: one has a worker process each bundle, the other hands on its outputs.

Between elements, and while outputs move on, no lease is held but that of an idle warm worker, which gives way.
So fused steps cannot wait for each other.
"""

import contextlib
import dataclasses
import functools
import os
import pickle
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import apache_beam as beam
from apache_beam.metrics.execution import MetricUpdater

from vacate_stages.transport import pickling

from .._core import direct, warm
from .._core.context import RunContext
from .._core.gate import Outcome
from .._core.spec import StageSpec
from .._options import Options
from . import _chunks, _deaths, _sides
from ._settings import Settings
from ._shared import copies
from ._step import Bundle, Files, Step
from ._worker import Host


class RunBundle(beam.DoFn):  # type: ignore[misc]
    def __init__(self, step: Step, name: str, options: Options, step_id: str, *, ends_worker: bool) -> None:
        self._step, self._name, self._options = step, name, options
        self._id, self._ends_worker = step_id, ends_worker

    def setup(self) -> None:
        self._lasting, self._files = contextlib.ExitStack(), contextlib.ExitStack()
        if self._options.keep_warm:
            copies.join(self._id)
            if self._ends_worker:
                self._lasting.callback(copies.leave, self._id)
        self._lasting.callback(self._files.close)
        self._journal, self._side_file = _spool(self._lasting), _spool(self._lasting)
        self._side_writer = _sides.Writer(self._side_file, self._step.constant_sides)
        self._host = Host(self._step, Settings.here())

    def start_bundle(self) -> None:
        self._files.close()  # a bundle that failed upstream never finished
        self._inputs, self._outputs, self._deaths = (_spool(self._files) for _ in range(3))
        self._chunker = _chunks.Chunker(self._write, pickling.Pickler, "an input element")
        self._sides: dict[Any, tuple[Any, ...]] = {}

    def _write(self, chunk: bytes, _: object) -> None:
        self._inputs.write(chunk)

    def process(self, _: Any, element: Any = beam.DoFn.WindowedValueParam, *sides: Any) -> None:
        if sides:
            self._sides[element.windows[0] if self._step.windowed_sides else None] = sides
        self._chunker.add(element)

    def finish_bundle(self) -> Iterator[Any]:
        with self._files:
            self._chunker.flush()
            self._inputs.flush()
            if not self._inputs.tell() and not self._step.acts_on_empty_bundles:
                return
            spools = self._inputs, self._outputs, self._side_file, self._journal, self._deaths
            files = Files(*(file.fileno() for file in spools))
            bundle = Bundle(os.getpid(), files, self._side_writer.table(self._sides), last=not self._options.keep_warm)
            self._sides = {}
            try:
                _deaths.run(self._step, self._options, bundle, functools.partial(self._call, bundle))
            except Exception as error:
                _name_the_step(error, self._step.label)
                raise
            for record in _chunks.records_in(self._outputs):
                if isinstance(record, list):
                    for metric, value in record:
                        MetricUpdater(metric.cell_type, metric.metric_name)(value)
                else:
                    yield record

    def _call(self, bundle: Bundle, context: RunContext) -> Outcome:
        spec = StageSpec(self._host.run, self._name, self._options, code=self._step.code)
        if self._options.keep_warm:
            return warm.call(spec, [bundle], {}, context, name=self._id)
        return direct.call(
            dataclasses.replace(spec, descriptors=tuple(bundle.files)), [bundle], {}, direct.DropWithheld(), context
        )

    def teardown(self) -> None:
        if hasattr(self, "_lasting"):
            self._lasting.close()


def _spool(stack: contextlib.ExitStack) -> IO[bytes]:
    return stack.enter_context(tempfile.TemporaryFile())  # it has no name, so no failure leaves it behind


def _name_the_step(error: Any, label: str) -> None:
    """Beam would name our inner step, and make a copy of the error that lacks its report."""
    if error.args and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} [while running '{label}']", *error.args[1:])
        error._tagged_with_step = True


def end_worker(_: object, step_id: str, outputs: object) -> None:
    copies.leave(step_id, for_good=True)


class Emit(beam.DoFn):  # type: ignore[misc]
    def process(self, chunk: bytes) -> Iterator[Any]:
        for tag, element in _chunks.elements_in(pickle.loads(chunk)):
            yield element if tag is None else beam.TaggedOutput(tag, element)
