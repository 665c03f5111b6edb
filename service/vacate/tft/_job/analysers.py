"""Watch Transform's analysers: keep a gap's NaN out of them, and note what they learn.

Transform has no public way to list its analysers, so this reads its graph's collection and finds two of its Beam steps.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import apache_beam as beam
import numpy as np
import tensorflow as tf
from tensorflow_transform import analyzer_nodes, analyzers, graph_tools
from tensorflow_transform.beam import impl

from vacate_stages import reach

from ..._store.summaries import Learned, Vocabulary
from .._reading.inputs import InputError
from .._result.vocabularies import tokens_of

_MOST_SHOWN = 20


class Analysers:
    """Stands in for the preprocessing function while the pipeline is built."""

    def __init__(self, function: Callable[..., Any], nans: Mapping[str, str], folder: Path) -> None:
        """`nans` has the first place of one in each column. The analysers' results go to `folder`."""
        self._function, self._nans, self._folder = function, nans, folder
        self._results: dict[str, tuple[Any, list[str]]] | None = None  # by tensor: Transform's node, and its columns
        self._guarded: dict[str, str] = {}  # the complaint for each tensor that goes into an analyser

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self._function,)

    def __call__(self, inputs: dict[str, Any]) -> Any:
        given = dict(inputs)
        outputs = self._function(inputs)
        if self._results is None:
            self._results = {}
            self._find_analysers({name: _sources(one) for name, one in given.items()}, self._results)
        return outputs

    def _find_analysers(self, sources: dict[str, set[str]], results: dict[str, tuple[Any, list[str]]]) -> None:
        for sink in tf.compat.v1.get_collection(analyzer_nodes.TENSOR_REPLACEMENTS):
            steps = list(_upstream(sink.future))
            tensors = [one for step in steps if isinstance(step, analyzer_nodes.TensorSource) for one in step.tensors]
            used = _sources(tensors)
            columns = [name for name in sources if sources[name] & used]
            results[sink.tensor.name] = sink.future, columns
            if (gappy := [name for name in columns if name in self._nans]) and _statistic(sink.future) != "boundaries":
                places = "; ".join(f"column {name!r} has gaps, first at {self._nans[name]}" for name in gappy)
                complaint = (
                    f"{places}. They are read as NaN, which would spoil what {_step(sink.tensor.name)} learns. Give "
                    f"them a value with fill={dict.fromkeys(gappy, 0)!r}, or replace NaN in the function."
                )
                if _nan_is_cast(tensors, set().union(*map(sources.__getitem__, gappy))):
                    raise InputError(complaint)
                self._guarded |= {one.name.removesuffix(":0"): complaint for one in tensors if one.dtype.is_floating}

    def attach(self, pipeline: Any) -> None:
        """Call it once the analysis is in the pipeline."""
        self._folder.mkdir(exist_ok=True)
        for number, batches in enumerate(_outputs_of(pipeline, impl._ApplySavedModelImpl) if self._guarded else ()):
            batches | f"RefuseNaN{number}" >> beam.Map(_refuse_nan, self._guarded)
        if results := _outputs_of(pipeline, impl._CreateTensorBindingsImpl):
            results | "Results" >> beam.Flatten() | "KeepResult" >> beam.Map(_keep, str(self._folder))

    def learned(self, transform_dir: Path) -> tuple[list[Learned], dict[str, Vocabulary]]:
        learned, vocabularies = [], dict[str, Vocabulary]()
        for tensor, (node, columns) in (self._results or {}).items():
            step, kept = node.parent_operation.operation_def, _place(str(self._folder), tensor)
            if isinstance(step, analyzer_nodes.VocabularyOrderAndWrite):
                vocabulary = Vocabulary(step.vocab_filename, step.store_frequency, step.input_dtype != "string")
                try:
                    size = len(tokens_of(vocabulary, transform_dir))
                except FileNotFoundError:  # Transform keeps only those that the outputs need or the user has named
                    continue
                is_unnamed = step.vocab_filename.endswith(tensor.partition("/temporary")[0].replace("/", "_"))
                is_free = len(columns) == 1 and self._names_of_vocabularies().count(columns[0]) == 1
                vocabularies[columns[0] if is_unnamed and is_free else step.vocab_filename] = vocabulary
                learned.append(Learned(_step(tensor), columns, "vocabulary size", f"{size:,}", [size]))
            elif (what := _statistic(node)) and kept.exists():
                values = 0 - np.load(kept) if what == "minimum" else np.load(kept)
                learned.append(Learned(_step(tensor), columns, what, _shown(values), values.ravel().tolist()))
        return learned, vocabularies

    def _names_of_vocabularies(self) -> list[str]:
        """Each one's file, and its columns."""
        steps = ((node.parent_operation.operation_def, columns) for node, columns in (self._results or {}).values())
        return [
            name for step, some in steps if hasattr(step, "vocab_filename") for name in (step.vocab_filename, *some)
        ]


def _same(function: Any) -> Any:
    return function


def _step(tensor: str) -> str:
    return tensor.partition("/")[0]


def _sources(value: Any) -> set[str]:
    return {one.name for one in graph_tools.retrieve_sources([one.op for one in tf.nest.flatten(value, True)])}


def _nan_is_cast(tensors: list[Any], gappy: set[str]) -> bool:
    """Whether they come from a cast of such a column to integers, which hides NaN as a huge negative number."""

    def floats_in(op: Any) -> list[Any]:
        return [] if op.type.startswith("Select") else [one.op for one in op.inputs if one.dtype.is_floating]

    ops = reach.walk([one.op for one in tensors], lambda op: [one.op for one in op.inputs])
    casts = [op for op in ops if op.type == "Cast" and op.outputs[0].dtype.is_integer]
    return any(one.name in gappy for op in reach.walk(casts, floats_in) for one in op.outputs)


def _upstream(node: Any) -> Iterator[Any]:
    yield node.parent_operation.operation_def
    yield from itertools.chain.from_iterable(map(_upstream, node.parent_operation.inputs))


def _statistic(node: Any) -> str | None:
    """Its name, if it is one of the plain ones. Transform learns the negative of a minimum."""
    merges = (one for one in _upstream(node) if type(one) is analyzer_nodes.CacheableCombineMerge)
    combiner, names = next((one.combiner for one in merges), None), list[str]()
    if isinstance(combiner, analyzers.WeightedMeanAndVarCombiner):
        names = ["mean", "variance"]
    elif isinstance(combiner, analyzers.QuantilesCombiner):
        names = ["boundaries"]
    elif isinstance(combiner, analyzers.NumPyCombiner):
        names = ["sum"] if combiner._fn is np.sum else ["minimum", "maximum"]
    return dict(enumerate(names)).get(node.value_index)


def _shown(values: Any) -> str:
    shown = [f"{one:.6g}" if isinstance(one, float) else str(one) for one in values.ravel()[:_MOST_SHOWN].tolist()]
    return ", ".join([*shown, f"and {values.size - len(shown):,} more"] if values.size > len(shown) else shown)


def _outputs_of(pipeline: Any, kind: type) -> list[Any]:
    found = []

    class Visitor(beam.pipeline.PipelineVisitor):  # type: ignore[misc]
        def enter_composite_transform(self, applied: Any) -> None:
            if isinstance(applied.transform, kind):
                found.extend(applied.outputs.values())

    pipeline.visit(Visitor())
    return found


def _refuse_nan(tensors: dict[str, Any], guarded: dict[str, str]) -> None:
    for name in (one for one in tensors if one in guarded and np.isnan(tensors[one]).any()):
        raise InputError(guarded[name])


def _place(folder: str, tensor: str) -> Path:
    return Path(folder, f"{hashlib.sha256(tensor.encode()).hexdigest()}.npy")


def _keep(binding: Any, folder: str) -> None:
    if (values := np.asarray(binding.value)).dtype.kind in "iuf":
        np.save(_place(folder, binding.tensor_name), values)
