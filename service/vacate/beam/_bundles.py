"""The two DoFns in the runner's process: one makes a stage call of each bundle, the other hands on its outputs.

No lease is held between elements, nor while outputs move on, so fused steps cannot wait for each other.
"""

import contextlib
import pickle
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.metrics.execution import MetricUpdater
from apache_beam.options.value_provider import RuntimeValueProvider

from vacate_stages.transport import pickling

from .._core import direct
from .._core.spec import StageSpec
from .._options import Options
from .._report import Report
from . import _chunks, _worker


class RunBundle(beam.DoFn):  # type: ignore[misc]
    def __init__(self, step: _worker.Step, name: str, options: Options) -> None:
        self._step, self._name, self._options = step, name, options

    def start_bundle(self) -> None:
        self.teardown()  # a bundle that failed upstream never finished
        self._files = contextlib.ExitStack()
        self._inputs, self._outputs = self._spool(), self._spool()
        self._chunker = _chunks.Chunker(self._write, pickling.Pickler, "an input element")
        self._sides: dict[Any, tuple[Any, ...]] = {}

    def _spool(self) -> IO[bytes]:
        return self._files.enter_context(tempfile.TemporaryFile())  # it has no name, so no failure leaves it behind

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
            files = self._inputs.fileno(), self._outputs.fileno()
            arguments = self._step, self._sides, RuntimeValueProvider.runtime_options, *files
            spec = StageSpec(_worker.run_bundle, self._name, self._options, descriptors=files)
            result = direct.call(spec, arguments, {}, direct.Returning()).result()
            self._sides = {}
            _measure(result.report)
            for record in _chunks.records_in(self._outputs):
                if isinstance(record, list):
                    for metric, value in record:
                        MetricUpdater(metric.cell_type, metric.metric_name)(value)
                else:
                    yield record

    def teardown(self) -> None:
        if hasattr(self, "_files"):
            self._files.close()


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


class Emit(beam.DoFn):  # type: ignore[misc]
    def process(self, chunk: bytes) -> Iterator[Any]:
        for tag, element in _chunks.elements_in(pickle.loads(chunk)):
            yield element if tag is None else beam.TaggedOutput(tag, element)
