"""Save a model with its transform in front, so that serving takes the rows that training read."""

import contextlib
import inspect
import keyword
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import tensorflow as tf

from .._reading.recipe import Recipe, stored_in
from . import python_calls


@contextlib.contextmanager
def _same_keras() -> Iterator[None]:
    """Importing Transform would switch tf.keras to Keras 2, here and in every child."""
    getattr(tf.keras, "version", None)
    before = dict(os.environ)
    yield
    if "TF_USE_LEGACY_KERAS" not in before:
        os.environ.pop("TF_USE_LEGACY_KERAS", None)


with _same_keras():
    import tensorflow_transform as tft
    from tensorflow_transform import graph_tools
    from tensorflow_transform.saved import saved_transform_io_v2

    from .._reading import schema


def export(transform_dir: str, model: Any, path: str, labels: Collection[str]) -> None:
    output, recipe = tft.TFTransformOutput(transform_dir), stored_in(transform_dir)
    transform = saved_transform_io_v2.SavedModelLoader(output.transform_savedmodel_dir)
    python_calls.refuse_in_transform(transform, "exported")
    columns = {one.name: one for one in schema.with_settings(schema.declared(output.raw_metadata), {}, recipe).columns}
    offered = {name: _spec_of(one) for name, one in transform.structured_outputs.items() if name not in labels}
    features = {name: offered[name] for name in _inputs_of(model, offered)}
    used, raw_specs = _used_features(model, features), transform._structured_inputs
    needed = [name for name in raw_specs if not used <= {*transform._get_fetches_keys(transform._get_feeds([name]))}]
    parsing = {name: one for name, one in output.raw_feature_spec().items() if name in needed}

    def serve(raw: Mapping[str, Any]) -> dict[str, Any]:
        found = transform.apply_transform_model(
            {name: _filled(raw[name], columns.get(name), recipe) for name in needed}
        )
        rows = tf.shape(found[min(used)], tf.int64)[0]
        given = {name: found[name] if name in used else _nothing(spec, rows) for name, spec in features.items()}
        return _named(_call(model, given))

    def serve_examples(examples: Any) -> dict[str, Any]:
        return serve(
            tf.io.parse_example(
                examples, {name: _with_default(one, columns.get(name)) for name, one in parsing.items()}
            )
        )

    module, as_written = tf.Module(), {"autograph": False}
    module.serve = tf.function(
        serve,
        input_signature=[{name: _spec_of(raw_specs[name]) for name in needed}],
        **as_written,
    )
    module.serve_examples = tf.function(
        serve_examples, input_signature=[tf.TensorSpec([None], tf.string, "examples")], **as_written
    )
    flat = _flat_inputs({name: raw_specs[name] for name in needed})

    def serve_flat(parts: list[Any]) -> dict[str, Any]:
        return serve(
            tf.nest.pack_sequence_as({name: raw_specs[name] for name in needed}, parts, expand_composites=True)
        )

    signatures = {
        "serving_default": tf.function(serve_flat, input_signature=[flat], **as_written),
        "serving_examples": module.serve_examples,
    }
    module.transform, module.weights = transform._imported, list(module.serve.get_concrete_function().variables)
    used_by_it = inspect.getclosurevars(model) if inspect.isfunction(model) else None
    parts = [*used_by_it.nonlocals.values(), *used_by_it.globals.values()] if used_by_it else [model]
    module.models = [one for one in parts if isinstance(one, tf.__internal__.tracking.Trackable)]
    tf.saved_model.save(module, path, {name: one.get_concrete_function() for name, one in signatures.items()})


def _flat_inputs(raw: dict[str, Any]) -> list[Any]:
    """A signature takes only dense tensors, so a sparse or ragged column is several."""
    parts = {}
    for column, value in sorted(raw.items()):
        tensors = tf.nest.flatten(value, expand_composites=True)
        suffixes = ["_indices", "_values", "_dense_shape"] if isinstance(value, tf.SparseTensor) else [""]
        if isinstance(value, tf.RaggedTensor):
            suffixes = ["_values", *(f"_row_splits_{at}" for at in range(1, len(tensors)))]
        parts.update({column + suffix: one for suffix, one in zip(suffixes, tensors, strict=True)})
    return [
        tf.TensorSpec(parts[part].shape, parts[part].dtype, name) for part, name in _argument_names([*parts]).items()
    ]


def _argument_names(columns: list[str]) -> dict[str, str]:
    """A signature's inputs must be Python names in ASCII. Columns that are such keep theirs."""
    names = {column: re.sub(r"\W", "_", column, flags=re.ASCII) for column in columns}
    for column, name in names.items():
        name = name if name[:1].isalpha() and not keyword.iskeyword(name) else f"arg_{name}"
        while name != column and name in {names[other] for other in names if other != column}:
            name += "_"
        names[column] = name
    return names


def _inputs_of(model: Any, offered: Mapping[str, Any]) -> list[str]:
    """A Keras model names its inputs. Any other gets every feature but the label."""
    inputs = getattr(model, "input", getattr(model, "inputs", None))
    if inputs is None:
        return list(offered)
    names = list(inputs) if isinstance(inputs, Mapping) else [one.name for one in tf.nest.flatten(inputs)]
    if missing := [name for name in names if name not in offered]:
        raise ValueError(
            f"the model has the input {missing[0]!r}, and the transform's features are {', '.join(sorted(offered))}. "
            "Name the inputs after them, or export a function that takes the dict of features and calls the model."
        )
    return names


def _call(model: Any, features: dict[str, Any]) -> Any:
    return model(features, training=False) if hasattr(model, "predict_step") else model(features)


def _used_features(model: Any, specs: dict[str, Any]) -> set[str]:
    traced = tf.function(lambda features: _named(_call(model, features)), autograph=False).get_concrete_function(specs)
    python_calls.refuse(traced.graph.structured_outputs, "nothing was exported, since the model")
    inputs = tf.nest.pack_sequence_as(specs, traced.inputs[: len(tf.nest.flatten(specs, True))], True)
    sources = {one.ref() for one in graph_tools.retrieve_sources([one.op for one in traced.outputs])}
    used = {name for name in specs if any(one.ref() in sources for one in tf.nest.flatten(inputs[name], True))}
    if not used:
        raise ValueError("the model's output depends on none of the features; give export the trained model itself")
    return used


def _named(outputs: Any) -> dict[str, Any]:
    if isinstance(outputs, Mapping):
        return dict(outputs)
    return {f"output_{at}": one for at, one in enumerate(tf.nest.flatten(outputs))}


def _spec_of(value: Any) -> Any:
    spec = value if isinstance(value, tf.TypeSpec) else tf.type_spec_from_value(value)
    return tf.TensorSpec(spec.shape, spec.dtype) if isinstance(spec, tf.TensorSpec) else spec


def _nothing(spec: Any, rows: Any) -> Any:
    """A stand-in for a feature that the model takes and does not use."""
    dense = tf.zeros([rows, *(size or 1 for size in spec.shape[1:])], spec.dtype)
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensor.from_tensor(dense, ragged_rank=spec.ragged_rank)
    return tf.sparse.from_dense(dense) if isinstance(spec, tf.SparseTensorSpec) else dense


def _with_default(feature: Any, column: Any) -> Any:
    if not isinstance(feature, tf.io.FixedLenFeature) or column is None or column.filler is None:
        return feature
    return feature._replace(default_value=tf.reshape(tf.constant(column.filler, feature.dtype), feature.shape))


def _filled(values: Any, column: Any, recipe: Recipe) -> Any:
    """A gap, given as NaN or as empty text, gets what it got in training."""
    if column is None or not isinstance(values, tf.Tensor) or column.kind == "int64":
        return values
    if column.kind == "float32":
        return tf.where(tf.math.is_nan(values), column.filler[0], values) if column.is_filled else values
    gaps = tf.reduce_any(tf.equal(values[..., None], list(recipe.text_gaps or [""])), -1)
    return tf.where(gaps, column.filler[0], values) if column.length == 1 else values
