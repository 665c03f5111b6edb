"""Settle each column's type: from what the user declared, or else from all that the files showed."""

import contextlib
import dataclasses
import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2
from tensorflow_transform.tf_metadata import schema_utils

from .cells import GAPS, WHOLE_STYLES, TextProfile
from .columns import Column
from .inputs import InputError
from .recipe import Recipe, as_given
from .request import Kind
from .spool import Spooled

_KINDS: dict[int, Kind] = {schema_pb2.INT: "int64", schema_pb2.FLOAT: "float32", schema_pb2.BYTES: "string"}
_KINDS_OF_VALUES: dict[type, Kind] = {int: "int64", float: "float32", str: "string"}


@dataclass(frozen=True)
class Layout:
    schema: schema_pb2.Schema
    columns: list[Column]


def declared(given: Any) -> Layout:
    """The columns that a feature spec, a Schema, or Transform's DatasetMetadata declares."""
    defaults = {}
    schema = getattr(given, "schema", given)
    if isinstance(given, Mapping):
        spec = dict(given)
        for name, feature in given.items():
            if isinstance(feature, tf.io.FixedLenFeature) and feature.default_value is not None:
                defaults[name] = np.broadcast_to(feature.default_value, feature.shape).ravel().tolist()
                spec[name] = feature._replace(default_value=None)  # a schema has no place for it
        schema = schema_utils.schema_from_feature_spec(spec)
    if not isinstance(schema, schema_pb2.Schema):
        raise TypeError(f"feature_spec must be a dict of tf.io features or a Schema, not a {type(given).__name__}")
    if unsupported := [feature.name for feature in schema.feature if feature.type not in _KINDS]:
        raise ValueError(f"feature {unsupported[0]!r} is not an int, a float or bytes; leave it out of the schema")
    columns = [
        Column(
            feature.name,
            _KINDS[feature.type],
            math.prod(dim.size for dim in feature.shape.dim) if feature.HasField("shape") else None,
            defaults.get(feature.name),
        )
        for feature in schema.feature
        if not feature.deprecated
    ]
    return Layout(schema, columns)


def inferred(files: Sequence[Spooled], types: Mapping[str, Kind], fill: Mapping[str, Any]) -> Layout:
    spec, gappy = {}, set()
    names = dict.fromkeys(name for file in files for name in file.profiles)
    for name in names:
        kinds, lengths, listed, gaps_in_lists = set(), set(), False, False
        texts = [one for file in files if isinstance(one := file.profiles.get(name), TextProfile)]
        mostly_numbers = sum(one.numbers for one in texts) >= max(1, sum(one.words for one in texts))
        for file in files:
            profile = file.profiles.get(name)
            if isinstance(profile, TextProfile):
                kinds |= set() if name in types else _kinds_of_text(profile, file, mostly_numbers)
                lengths |= {0, 1} if profile.first_gap else {1}
            elif profile:
                kinds |= profile.kinds
                lengths |= profile.lengths.keys()
                listed |= profile.is_list and not file.all_lists
                gaps_in_lists |= profile.gaps_in_lists
            elif file.rows:
                lengths.add(0)
        if lengths == {0} and any(other.startswith(f"{name}.") for other in names):
            continue  # a struct, in rows that have none
        if name in fill:
            lengths, gaps_in_lists = lengths - {0}, False
            if not kinds or isinstance(fill[name], float):
                kinds.add(_KINDS_OF_VALUES[type(fill[name])])
        filled = lengths - {0} or {1}
        varies = len(filled) > 1 or (0 in lengths and (listed or filled != {1}))
        whole = kinds == {"int64"} and (varies or 0 not in lengths) and not gaps_in_lists
        dtype = tf.as_dtype(
            types.get(name) or ("string" if "string" in kinds or not kinds else "int64" if whole else "float32")
        )
        shape = [*filled] if listed or filled != {1} else []
        spec[name] = tf.io.VarLenFeature(dtype) if varies else tf.io.FixedLenFeature(shape, dtype)
        gappy |= {name} if 0 in lengths else set()
    layout = declared(spec)
    return Layout(layout.schema, [dataclasses.replace(one, has_gaps=one.name in gappy) for one in layout.columns])


def _kinds_of_text(profile: TextProfile, file: Spooled, mostly_numbers: bool) -> set[Kind]:
    """A word among numbers does not make them text. It is refused when the file is checked."""
    if profile.identifier or not (profile.styles or mostly_numbers):
        return {"string"}
    if not profile.styles:
        return {"float32"}
    if not profile.numbers:
        return {"float32"} if profile.spelled_gap else set()
    with contextlib.suppress(InputError):  # that the style is in doubt comes up when the file is checked
        return {"int64"} if profile.style(file.sure_styles()) in WHOLE_STYLES else {"float32"}
    return {"float32"}


def with_settings(layout: Layout, types: Mapping[str, Kind], recipe: Recipe) -> Layout:
    """The layout with what the user has said of single columns, now or when the data was analysed."""
    columns = {one.name: one for one in layout.columns}
    for argument, names in (("types", types), ("fill", recipe.fill)):
        for name in (one for one in names if one not in columns):
            close = difflib.get_close_matches(name, columns, 1)
            remedy = f"did you mean {close[0]!r}?" if close else f"the columns are {', '.join(map(repr, columns))}"
            raise InputError(f"{argument} names the column {name!r}, and there is none; {remedy}")
    for name in (one for one in types if types[one] != columns[one].kind):
        raise InputError(
            f"the transform was analysed with {name!r} as {columns[name].kind}; analyse again to change that"
        )
    return Layout(layout.schema, [_with_default(one, recipe) for one in layout.columns])


def _with_default(column: Column, recipe: Recipe) -> Column:
    name = column.name
    if name not in recipe.fill:
        default = as_given(recipe.defaults[name]) if name in recipe.defaults else None
        return dataclasses.replace(column, default=default, blank=name in recipe.blank)
    value = recipe.fill[name]
    fits = isinstance(value, str) == (column.kind == "string") and (column.kind != "int64" or float(value).is_integer())
    if not fits:
        raise InputError(
            f"fill gives column {name!r} {value!r}, and the column is {column.kind}; change that, or its entry in types"
        )
    values = as_given([{"int64": int, "float32": float, "string": str}[column.kind](value)])
    return dataclasses.replace(
        column, default=values * (column.length or 1), is_filled=True, blank=name in recipe.blank
    )


def text_gaps(files: Sequence[Spooled]) -> tuple[str, ...]:
    """ "NA" in a text column may be Namibia. It is a gap only where the numeric columns spell gaps out too."""
    profiles = [profile for file in files for profile in file.profiles.values() if isinstance(profile, TextProfile)]
    spelled = any(profile.styles and profile.numbers and profile.spelled_gap for profile in profiles)
    return tuple(sorted(GAPS)) if spelled else ("",)
