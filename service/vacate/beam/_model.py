"""Beam's inference DoFn, as a worker runs it: one model for the worker's life, and batches that shrink to fit."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import apache_beam as beam
from apache_beam.ml.inference import base

from vacate_stages.limits import oom_detection
from vacate_stages.process import batches

from ._journal import Journal
from ._step import dead_letter


def input_tag(number: int) -> str:
    return f"before_postprocess_{number}"


def failure_tag(number: int) -> str:
    return f"failed_postprocess_{number}"


class _ModelChanged(Exception):
    pass


class Infer(base._RunInferenceDoFn):  # type: ignore[misc]
    """It postprocesses too, since tensors are still tensors here. `tapped` are the functions whose inputs it emits."""

    journal: Journal  # the worker sets it for each bundle

    def __init__(self, *args: Any, exc_class: Any, tapped: Collection[int], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._exc_class, self._tapped = exc_class, tapped
        self._load_error: Exception | None = None
        self._rows_that_fitted = 0

    def setup(self) -> None:
        handler = self._model_handler
        self._postprocess_fns = list(handler.get_postprocess_fns())
        # Beam would serve a large model from whichever process asked first, outside this worker's tree and budget.
        handler.__dict__["share_model_across_processes"] = lambda: False
        handler.__dict__["run_inference"] = functools.partial(self._in_parts, handler.run_inference)
        super().setup()

    def load_for(self, metadata: Any) -> bool:
        """Load the model that the side input names. False if this worker has another."""
        self._load_error = None
        try:
            super().process(None, None, metadata)
        except _ModelChanged:
            return False
        except Exception as error:  # Beam fails the batch that asked for it
            self._load_error = error
        return True

    def update_model(self, side_input_model_path: Any = None) -> None:
        if self._model is not None:
            raise _ModelChanged
        super().update_model(side_input_model_path)

    def _run_inference(self, batch: Any, inference_args: Any) -> Any:
        return [] if batch is None else super()._run_inference(batch, inference_args)

    def process(self, batch: Any, inference_args: Any, metadata: Any) -> Iterator[Any]:
        if self._load_error:
            raise self._load_error
        for prediction in super().process(batch, inference_args, metadata):
            yield from self._postprocess(prediction)

    def _postprocess(self, value: Any) -> Iterator[Any]:
        for number, function in enumerate(self._postprocess_fns):
            if number in self._tapped:
                yield beam.TaggedOutput(input_tag(number), value)
            try:
                value = function(value)
            except self._exc_class as error:
                oom_detection.note_if_behind(error)
                yield beam.TaggedOutput(failure_tag(number), dead_letter(value, error))
                return
        yield value

    def _in_parts(self, run: Callable[..., Any], batch: Any, model: Any, inference_args: Any = None) -> list[Any]:
        """If the watchdog ends the worker, the journal says how many rows were too many."""
        if isinstance(batch, Mapping) or not hasattr(batch, "__getitem__") or len(batch) < 2:
            return list(run(batch, model, inference_args))

        def run_part(part: slice) -> list[Any]:
            self.journal.change(rows=(count := part.stop - part.start))
            return list(run(batch if count == len(batch) else batch[part], model, inference_args))

        entry = self.journal.read()
        first = entry.rows or min(len(batch), entry.most_rows or len(batch))
        predictions, rows = batches.in_parts(run_part, len(batch), first)
        self._rows_that_fitted = rows if rows < len(batch) else 0
        return predictions

    def end_batch(self, *, failed: bool) -> None:
        """Note that a batch is over: the watchdog has let it pass, or it has `failed` by ending an earlier worker."""
        rows, self._rows_that_fitted = self._rows_that_fitted, 0
        if rows and rows != self.journal.read().most_rows:
            batches.warn_of(rows)
            self.journal.change(most_rows=rows)
        if collector := self._metrics_collector:
            collector.update_metrics_with_cache()
            if failed:
                collector.failed_batches_counter.inc()
