"""The twin of RunInference. Batching and preprocessing are plain steps, and the model is in a worker."""

import copy
import functools
from typing import Any, Self, Unpack

import apache_beam as beam
from apache_beam.ml.inference import base
from apache_beam.typehints import typehints

from .._options import Options, StageOptions
from ._model import Infer, failure_tag, input_tag
from ._transforms import IsolatedParDo, for_a_step, output_type


class _ModelStep(IsolatedParDo):
    _runs_a_model = True


class IsolatedRunInference(base.RunInference):  # type: ignore[misc]
    """Beam's `RunInference`, for any `ModelHandler`. Its other arguments go by their names."""

    def __init__(self, model_handler: Any, inference_args: dict[str, Any] | None = None, **kwargs: Any) -> None:
        if not isinstance(model_handler, base.ModelHandler):
            raise TypeError(f"IsolatedRunInference takes a Beam ModelHandler, not {model_handler!r}")
        if kwargs.get("use_model_manager"):
            raise ValueError("use_model_manager would load the model outside the worker; use .options(keep_warm=...)")
        if misplaced := sorted(kwargs.keys() & StageOptions.__optional_keys__):
            raise TypeError(f"{misplaced[0]} is a stage option; write .options({misplaced[0]}=...)")
        super().__init__(model_handler, inference_args=inference_args, **kwargs)
        self._options = Options(name=type(model_handler).__name__)

    def options(self, **options: Unpack[StageOptions]) -> Self:
        """A copy with these stage options, which apply to each bundle."""
        changed = copy.copy(self)
        changed._options = for_a_step(self._options, options)
        return changed

    def expand(self, pcoll: Any) -> Any:
        handler, handles = self._model_handler, self._with_exception_handling
        handler.validate_inference_args(self._inference_args)
        rows, failed_before = self._apply_fns(pcoll, handler.get_preprocess_fns(), "BeamML_RunInference_Preprocess")
        batches = (
            rows if handler.should_skip_batching() else rows | beam.BatchElements(**handler.batch_elements_kwargs())
        )
        after = range(len(handler.get_postprocess_fns()))
        counted = after if handles and self._threshold < 1 else ()
        tapped = {*counted, *(after[:1] if self._monitoring_transform else ())}
        step = self._model_step(pcoll.pipeline, tapped)
        step = step.with_outputs(*map(input_tag, tapped), *map(failure_tag, after if handles else ()), main="results")
        if handles:
            step = step.with_exception_handling(
                exc_class=self._exc_class, threshold=self._threshold, timeout=self._timeout
            )
        with pcoll.pipeline.transform_annotations(model_identifier=self._model_tag):
            outputs = batches | "BeamML_RunInference" >> step
        if self._monitoring_transform:
            predictions = outputs[input_tag(0)] if after else outputs.results
            predictions | "BeamML_RunInference_MonitoringOutlet" >> self._monitoring_transform
        if not handles:
            return outputs.results
        failed_after = [outputs[failure_tag(number)] for number in after]
        for number in counted:
            check = _Threshold(failed_after[number], self._threshold)
            outputs[input_tag(number)] | f"BeamML_RunInference_Postprocess-{number}" >> check
        return outputs.results, base.RunInferenceDLQ(outputs.bad, failed_before, failed_after)

    def _model_step(self, pipeline: Any, tapped: set[int]) -> IsolatedParDo:
        handler, updates = self._model_handler, self._model_metadata_pcoll
        if self._watch_model_pattern:
            updates = self._get_model_metadata_pcoll(pipeline)
        infer = Infer(
            handler,
            self._clock,
            self._metrics_namespace,
            load_model_at_runtime=updates is not None,
            model_tag=self._model_tag,
            exc_class=self._exc_class if self._with_exception_handling else (),
            tapped=tapped,
        )
        step = _ModelStep(infer, self._inference_args, None if updates is None else beam.pvalue.AsSingleton(updates))
        step._options = self._options
        maps = map(beam.Map, handler.get_postprocess_fns())
        step.with_output_types(functools.reduce(lambda given, one: output_type(one, given), maps, typehints.Any))
        step.with_resource_hints(**handler.get_resource_hints())
        return step


class _Threshold(beam.PTransform):  # type: ignore[misc]
    """Beam's check that not too many of a step's inputs have failed."""

    def __init__(self, failed: Any, threshold: float) -> None:
        self._failed, self._threshold = failed, threshold

    def expand(self, pcoll: Any) -> Any:
        wrapper = beam.Map(repr).with_exception_handling(threshold=self._threshold).transform
        wrapper._post_process_result(pcoll, {"bad": self._failed})
        return beam.pvalue.PDone(pcoll.pipeline)
