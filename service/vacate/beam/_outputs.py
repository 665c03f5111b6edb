"""What a DoFn gives out, written as pickles: each is a windowed chunk of elements, or a list of metric updates."""

import collections
import pickle
from typing import IO, Any

from apache_beam.metrics.cells import CounterCell
from apache_beam.runners import common
from apache_beam.runners.worker import statesampler
from apache_beam.utils.counters import CounterFactory
from apache_beam.utils.windowed_value import WindowedValue

from vacate_stages.transport import pickling

from .._errors import MemoryNotReleasedError
from . import _chunks
from ._step import Step

_UPDATES_PER_RECORD = 4096


class Receivers(dict[str | None, Any]):
    def __init__(self, step: Step, outputs: IO[bytes]) -> None:
        self.chunker = _chunks.Chunker(self._write, pickling.ResultPickler, "an output element")
        self._step, self._outputs = step, outputs

    def __missing__(self, tag: str | None) -> Any:
        return self.setdefault(tag, _Receiver(self.chunker, tag, self._step))

    def _write(self, chunk: bytes, runs: list[_chunks.Run]) -> None:
        # The earliest timestamp holds the watermark back, should the runner put a break before the next step.
        first = min(
            (place for _, place, _ in runs if place.windows), key=lambda one: one.timestamp_micros, default=None
        )
        if first is not None:
            pickling.Pickler(self._outputs).dump(WindowedValue(chunk, first.timestamp, tuple(first.windows[:1])))


class _Receiver(common.Receiver):  # type: ignore[misc]
    def __init__(self, chunker: _chunks.Chunker, tag: str | None, step: Step) -> None:
        self._chunker, self._tag, self._converter = chunker, tag, step.dofn.output_batch_converter
        self._has_dead_letters = step.handling is not None and tag == step.handling.tag

    def receive(self, element: Any) -> None:
        if self._has_dead_letters:
            match element.value:
                case _, (type() as kind, text, _) if issubclass(kind, MemoryNotReleasedError):
                    raise MemoryNotReleasedError(f"a stage inside the step did not give its memory back: {text}")
        self._chunker.add(element, self._tag)

    def receive_batch(self, batch: Any) -> None:
        for element in batch.as_windowed_values(self._converter.explode_batch):
            self._chunker.add(element, self._tag)


class MetricRecorder(statesampler.StateSampler):  # type: ignore[misc]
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
        if updates := [*self._counts.items(), *self._updates]:
            pickle.dump(updates, self._outputs)
        self._counts.clear()
        self._updates.clear()
