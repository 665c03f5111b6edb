"""One bundle, inside its worker. Beam's own DoFnRunner calls the DoFn, so it behaves as in a ParDo."""

import collections
import itertools
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Any

import apache_beam as beam
from apache_beam.metrics.cells import CounterCell
from apache_beam.options.value_provider import RuntimeValueProvider
from apache_beam.runners import common
from apache_beam.runners.worker import statesampler
from apache_beam.utils.counters import CounterFactory
from apache_beam.utils.windowed_value import WindowedBatch, WindowedValue

from vacate_stages.process import worker
from vacate_stages.transport import pickling

from . import _chunks

_BATCH_SIZE = 4096  # as Beam's own, for process_batch
_UPDATES_PER_RECORD = 4096

Sides = dict[Any, tuple[Any, ...]]  # the side inputs' values for each window, or for None if they have no windows


@dataclass(frozen=True)
class Step:
    dofn: Any
    args: list[Any]  # with placeholders where side inputs go
    kwargs: dict[str, Any]
    windowing: Any
    multimaps: list[bool]  # for each side input
    windowed_sides: bool

    @property
    def acts_on_empty_bundles(self) -> bool:
        names = "start_bundle", "finish_bundle"
        return any(getattr(type(self.dofn), name) is not getattr(beam.DoFn, name) for name in names)


def run_bundle(step: Step, sides: Sides, runtime_options: Any, inputs_fd: int, outputs_fd: int) -> None:
    """Writes pickles to the outputs: a windowed chunk of elements, or a list of metric updates."""
    passed = worker.passed_descriptors()
    if runtime_options is not None:
        RuntimeValueProvider.set_runtime_options(runtime_options)
    with open(passed[inputs_fd], "rb") as inputs, open(passed[outputs_fd], "wb") as outputs:
        outputs.seek(0)
        outputs.truncate()  # of what an attempt that crashed has left
        receivers, metrics = _Receivers(step, outputs), _MetricRecorder(outputs)
        statesampler.set_current_tracker(metrics)
        views = [_SideInput(step, sides, position) for position in range(len(step.multimaps))]
        runner = common.DoFnRunner(step.dofn, step.args, step.kwargs, views, step.windowing, receivers)
        runner.setup()
        try:
            runner.start()
            chunks = map(_chunks.elements_in, _chunks.records_in(inputs))
            _process(step.dofn, runner, (element for chunk in chunks for _, element in chunk))
            runner.finish()
            receivers.chunker.flush()
        finally:
            runner.teardown()
        metrics.flush()


def _process(dofn: Any, runner: Any, elements: Iterable[Any]) -> None:
    if dofn._process_defined:
        for element in elements:
            runner.process(element)
        return
    while some := list(itertools.islice(elements, _BATCH_SIZE)):
        for batch in WindowedBatch.from_windowed_values(some, produce_fn=dofn.input_batch_converter.produce_batch):
            runner.process_batch(batch)


class _SideInput:
    def __init__(self, step: Step, sides: Sides, position: int) -> None:
        self._windowed = step.windowed_sides
        view = _multimap if step.multimaps[position] else lambda value: value
        self._values = {window: view(values[position]) for window, values in sides.items()}

    def __getitem__(self, window: Any) -> Any:
        return self._values[window if self._windowed else None]

    def is_globally_windowed(self) -> bool:
        return not self._windowed


def _multimap(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    found = collections.defaultdict(list)
    for key, value in pairs:
        found[key].append(value)
    return found


class _Receivers(dict[str | None, Any]):
    def __init__(self, step: Step, outputs: IO[bytes]) -> None:
        self.chunker = _chunks.Chunker(self._write, pickling.ResultPickler, "an output element")
        self._step, self._outputs = step, outputs

    def __missing__(self, tag: str | None) -> Any:
        return self.setdefault(tag, _Receiver(self.chunker, tag, self._step.dofn.output_batch_converter))

    def _write(self, chunk: bytes, runs: list[_chunks.Run]) -> None:
        # The earliest timestamp holds the watermark back, should the runner put a break before the next step.
        first = min(
            (place for _, place, _ in runs if place.windows), key=lambda one: one.timestamp_micros, default=None
        )
        if first is not None:
            pickling.Pickler(self._outputs).dump(WindowedValue(chunk, first.timestamp, tuple(first.windows[:1])))


class _Receiver(common.Receiver):  # type: ignore[misc]
    def __init__(self, chunker: _chunks.Chunker, tag: str | None, converter: Any) -> None:
        self._chunker, self._tag, self._converter = chunker, tag, converter

    def receive(self, element: Any) -> None:
        self._chunker.add(element, self._tag)

    def receive_batch(self, batch: Any) -> None:
        for element in batch.as_windowed_values(self._converter.explode_batch):
            self._chunker.add(element, self._tag)


class _MetricRecorder(statesampler.StateSampler):  # type: ignore[misc]
    """Keeps the DoFn's metric updates, to be made again in the runner's process if the bundle is published."""

    def __init__(self, outputs: IO[bytes]) -> None:
        super().__init__("isolated", CounterFactory())
        self._outputs = outputs
        self._counts: collections.Counter[Any] = collections.Counter()
        self._updates: list[tuple[Any, Any]] = []

    def update_metric(self, metric: Any, value: Any) -> None:
        if metric.cell_type is CounterCell:
            self._counts[metric] += value
            return
        self._updates.append((metric, value))
        if len(self._updates) >= _UPDATES_PER_RECORD:
            self.flush()

    def flush(self) -> None:
        pickle.dump([*self._counts.items(), *self._updates], self._outputs)
        self._counts.clear()
        self._updates.clear()
