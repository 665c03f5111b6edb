"""The twins of ParDo, Map and FlatMap. They check and type the DoFn as the plain transform would."""

import copy
import dataclasses
import functools
import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any, Self, Unpack

import apache_beam as beam
from apache_beam.options.pipeline_options import StandardOptions, TypeOptions
from apache_beam.runners.common import DoFnSignature
from apache_beam.runners.direct.direct_runner import BundleBasedDirectRunner
from apache_beam.transforms import core, trigger
from apache_beam.typehints import TypeCheckError, typecheck, typehints

from .._options import Options, StageOptions
from ._bundles import Emit, RunBundle, end_worker
from ._step import Handling, Step, unless_short_of_memory

_REFUSED = {
    "is_stateful_dofn": "uses state or timers, which live in the runner and are out of a worker's reach",
    "is_splittable_dofn": "is splittable, and the runner cannot split work that waits for the bundle's end",
    "has_bundle_finalization": "asks for bundle finalization, whose callback would come after its worker is dead",
}


class IsolatedParDo(beam.PTransform):  # type: ignore[misc]
    """`beam.ParDo`, with each bundle run in a worker. It takes the same arguments."""

    _runs_a_model = False

    def __init__(self, dofn: Any, /, *args: Any, **kwargs: Any) -> None:
        self._adopt(beam.ParDo(dofn, *args, **kwargs))

    def _adopt(self, plain: Any) -> None:
        signature = DoFnSignature(plain.fn)
        for test, reason in _REFUSED.items():
            if getattr(signature, test)():
                raise ValueError(
                    f"{plain.fn.default_label()} cannot be isolated: it {reason}. "
                    "Keep it in a plain ParDo, and move its GPU work into an isolated step of its own."
                )
        super().__init__(f"Isolated{plain.label}")
        self._plain, self._options = plain, Options()
        self._tags: tuple[str, ...] | None = None
        self._main_tag: str | None = None
        self._allow_unknown_tags: bool | None = None
        self._exception_handling: dict[str, Any] | None = None

    def _changed(self, **attributes: Any) -> Self:
        changed = copy.copy(self)
        changed.__dict__.update(attributes)
        return changed

    def options(self, **options: Unpack[StageOptions]) -> Self:
        """A copy with these stage options, which apply to each bundle."""
        return self._changed(_options=for_a_step(self._options, options))

    def with_outputs(self, *tags: str, main: str | None = None, allow_unknown_tags: bool | None = None) -> Self:
        """As `beam.ParDo.with_outputs`."""
        self._plain.with_outputs(*tags, main=main)  # for its checks
        return self._changed(_tags=tags, _main_tag=main or self._main_tag, _allow_unknown_tags=allow_unknown_tags)

    def with_exception_handling(self, main_tag: str | None = None, dead_letter_tag: str = "bad", **how: Any) -> Self:
        """As `beam.ParDo.with_exception_handling`. A crash, a timeout and a passed budget make dead letters too."""
        main_tag, how = main_tag or self._main_tag or "good", {"dead_letter_tag": dead_letter_tag, **how}
        self._plain.with_exception_handling(main_tag, **how)  # for its checks
        Options().changed({"timeout": how.get("timeout") or None})
        return self._changed(_main_tag=main_tag, _exception_handling=how)

    def with_error_handler(self, error_handler: Any, **how: Any) -> Self:
        """As `beam.ParDo.with_error_handler`."""
        return self if error_handler is None else self.with_exception_handling(error_handler=error_handler, **how)

    def with_input_types(self, *args: Any, **kwargs: Any) -> Self:
        self._plain.with_input_types(*args, **kwargs)
        return self

    def with_output_types(self, *args: Any, **kwargs: Any) -> Self:
        self._plain.with_output_types(*args, **kwargs)
        return self

    def default_type_hints(self) -> Any:
        return self._plain.default_type_hints()

    def get_type_hints(self) -> Any:
        return self._plain.get_type_hints()

    def infer_output_type(self, given: Any) -> Any:
        return self._plain.infer_output_type(given)

    def type_check_inputs(self, pvalueish: Any) -> None:
        labelled = copy.copy(self._plain)
        labelled.label = self.label
        labelled.type_check_inputs(pvalueish)

    def type_check_outputs(self, pvalueish: Any) -> None:
        """The output's type comes from the hints themselves."""

    def display_data(self) -> dict[str, Any]:
        return dict(self._plain.display_data())

    def expand(self, pcoll: Any) -> Any:
        label = pcoll.pipeline._current_transform().full_label
        if isinstance(pcoll, beam.pvalue.PBegin):
            raise TypeCheckError(f"Transform '{label}' expects a PCollection as input. Got a PBegin/Pipeline instead.")
        self._plain.infer_batch_converters(pcoll.element_type)
        main_type, tagged = output_type(self._plain, pcoll.element_type), self.get_type_hints().tagged_output_types()
        # Beam never flushes what finish_bundle emits to a batched DoFn. From a second step's process, it does.
        emit = beam.ParDo(Emit())
        if (how := self._exception_handling) is None:
            emit = emit.with_output_types(main_type, **tagged)
            if self._tags is not None:
                emit = emit.with_outputs(*self._tags, main=self._main_tag, allow_unknown_tags=self._allow_unknown_tags)
            return self._run(pcoll, label, self._plain, None) | "Emit" >> emit
        # The worker is the subprocess, and keeps the time itself. The rest is Beam's own wrapper's to do.
        beams_part = {**how, "use_subprocess": False, "timeout": None}
        if self._options.learns_budget:
            beams_part["on_failure_callback"] = functools.partial(
                unless_short_of_memory, how.get("on_failure_callback")
            )
        wrapper = self._plain.with_exception_handling(self._main_tag, **beams_part).transform
        wrapper._extra_tags, tag, timeout = self._tags, how["dead_letter_tag"], self._options.timeout
        exc_class, callback = how.get("exc_class", Exception), how.get("on_failure_callback")
        handling = Handling(tag, exc_class, callback, how.get("timeout") or timeout, timeout)
        emit = emit.with_output_types(main_type, **{**tagged, tag: core.DeadLetter[pcoll.element_type]})
        emit = emit.with_outputs(
            *dict.fromkeys([tag, *(self._tags or ())]), main=self._main_tag, allow_unknown_tags=True
        )
        outputs = self._run(pcoll, label, wrapper._build_pardo(pcoll), handling) | "Emit" >> emit
        return wrapper._post_process_result(pcoll, outputs)

    def _run(self, pcoll: Any, label: str, pardo: Any, handling: Handling | None) -> Any:
        """The chunks that `pardo` gives."""
        pipeline, own, dofn = pcoll.pipeline, self._plain.fn, pardo.fn
        if pipeline.options.view_as(TypeOptions).runtime_type_check:
            checked = typecheck.TypeCheckWrapperDoFn(dofn, pardo.get_type_hints(), label)
            dofn = typecheck.OutputCheckWrapperDoFn(checked, label)
        # A multimap is read key by key from the runner, so it travels as its pairs.
        multimaps = [isinstance(side, beam.pvalue.AsMultiMap) for side in pardo.side_inputs]
        sides = [
            beam.pvalue.AsList(side.pvalue) if multimap else side
            for side, multimap in zip(pardo.side_inputs, multimaps, strict=True)
        ]
        windowed = [side.pvalue.windowing.windowfn != beam.window.GlobalWindows() for side in sides]
        in_batch = not pipeline.options.view_as(StandardOptions).streaming
        finishes = _overrides(own, "finish_bundle") and not self._runs_a_model
        step = Step(
            label=label,
            dofn=dofn,
            args=pardo.args,
            kwargs=pardo.kwargs,
            windowing=pcoll.windowing,
            multimaps=multimaps,
            constant_sides=[
                in_batch and side.pvalue.is_bounded and side.pvalue.windowing.is_default() for side in sides
            ],
            windowed_sides=any(windowed),
            acts_on_empty_bundles=finishes or _overrides(own, "start_bundle"),
            holds_back=finishes,
            handling=handling,
            model=own if self._runs_a_model else None,
            code=_code_of(label, own),
        )
        options = dataclasses.replace(self._options, timeout=None) if handling else self._options
        # That runner tears a DoFn down after every bundle, so there a last step ends the worker.
        ends_apart, step_id = isinstance(pipeline.runner, BundleBasedDirectRunner), uuid.uuid4().hex
        run = RunBundle(step, options.name or self._plain.label, options, step_id, ends_worker=not ends_apart)
        chunks = pcoll | "Run" >> beam.ParDo(run, *sides).with_output_types(bytes)
        if ends_apart and options.keep_warm:
            at_the_end = beam.WindowInto(beam.window.GlobalWindows(), trigger.DefaultTrigger())
            nothing = chunks | "Drop" >> beam.FlatMap(lambda _: ()) | "Wait" >> at_the_end
            (
                pipeline
                | "Once" >> beam.Create([None])
                | "End" >> beam.Map(end_worker, step_id, beam.pvalue.AsList(nothing))
            )
        return chunks


def for_a_step(options: Options, given: Mapping[str, Any]) -> Options:
    if given.get("publish_to"):
        raise ValueError("publish_to would be replaced by every bundle; write the step's outputs with a Beam sink")
    return options.changed(given)


def _code_of(label: str, dofn: Any) -> tuple[Any, ...]:
    """The label tells apart two models of one kind. A lambda's label has its line, which is left out."""
    handler = type(getattr(dofn, "_model_handler", None))
    return re.sub(r":\d+>", ">", label), type(dofn), getattr(dofn, "_fn", None), handler


def _overrides(dofn: Any, method: str) -> bool:
    return getattr(getattr(dofn, method), "__func__", None) is not getattr(beam.DoFn, method)


def output_type(plain: Any, given: Any) -> Any:
    """The type that Beam would give the main output of the `plain` transform."""
    hints = plain.get_type_hints()
    if not (declared := hints.simple_output_type(plain.label)):
        return plain.infer_output_type(given) or typehints.Any
    if hints.input_types and hints.input_types[0]:
        return typehints.bind_type_variables(declared, typehints.match_type_variables(hints.input_types[0][0], given))
    return declared


class IsolatedMap(IsolatedParDo):
    """`beam.Map`, with each bundle run in a worker."""

    def __init__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._adopt(beam.Map(fn, *args, **kwargs))


class IsolatedFlatMap(IsolatedParDo):
    """`beam.FlatMap`, with each bundle run in a worker."""

    def __init__(self, fn: Callable[..., Any] = core.identity, /, *args: Any, **kwargs: Any) -> None:
        self._adopt(beam.FlatMap(fn, *args, **kwargs))
