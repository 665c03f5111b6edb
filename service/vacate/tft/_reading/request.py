"""A Transform job's arguments, with the checks that need no TensorFlow."""

import codecs
import math
import numbers
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..._options import positive_count
from .inputs import Input, Storage

DEFAULT_BATCH_SIZE = 4096

Kind = Literal["int64", "float32", "string"]
_KINDS: dict[str, Kind] = {"int64": "int64", "float32": "float32", "string": "string"}
_KINDS |= {"int": "int64", "float": "float32", "str": "string"}


@dataclass(frozen=True)
class JobArguments:
    preprocessing_fn: Callable[..., Any] | None
    existing: str | None  # the folder of a transform to apply, in place of analysing
    splits: dict[str, list[Input]]
    feature_spec: Any
    columns: list[str] | None
    separator: str | None
    batch_size: int
    workers: int
    beam_args: list[str]
    fill: dict[str, int | float | str]
    types: dict[str, Kind]
    encoding: str | None
    storage: Storage
    skip_rows: int | None  # None: a title is skipped where it surely is one
    skip_footer: int | None
    shares: dict[str, float]  # of the splits into which the one input is divided, if it is
    split_by: list[str]
    output: str

    @property
    def split_names(self) -> list[str]:
        """The names of the splits. The first is the one that is analysed."""
        return list(self.shares or self.splits)


def checked(
    preprocessing_fn: Any,
    inputs: Any,
    *,
    feature_spec: Any = None,
    columns: Any = None,
    separator: Any = None,
    batch_size: Any = None,
    workers: Any = 1,
    beam_args: Any = (),
    fill: Any = None,
    types: Any = None,
    encoding: Any = None,
    storage_options: Any = None,
    skip_rows: Any = None,
    skip_footer: Any = None,
    split: Any = None,
    split_by: Any = None,
    output: Any = "tfrecord",
) -> JobArguments:
    if (output := str(output).lower()) not in ("tfrecord", "parquet"):
        raise ValueError(f"output must be 'tfrecord' or 'parquet', not {output!r}")
    for name, count in (("skip_rows", skip_rows), ("skip_footer", skip_footer)):
        if count is not None and (not isinstance(count, numbers.Integral) or count < 0):
            raise ValueError(f"{name} must be a number of lines, 0 or more, not {count!r}")
    split_by = [split_by] if isinstance(split_by, str) else split_by or []
    batch_size = positive_count("batch_size", DEFAULT_BATCH_SIZE if batch_size is None else batch_size)
    workers = positive_count("workers", workers)
    for name, texts in (
        ("columns", () if columns is None else columns),
        ("beam_args", beam_args),
        ("split_by", split_by),
    ):
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise TypeError(f"{name} must be a list of strings, not {texts!r}")
    if separator is not None and (not isinstance(separator, str) or len(separator) != 1):
        raise ValueError(f"separator must be one character, not {separator!r}")
    try:
        encoding = None if encoding is None else codecs.lookup(encoding).name
    except (LookupError, TypeError):
        raise ValueError(
            f"encoding={encoding!r} is not known; write it like 'utf-8', 'cp1252' or 'shift_jis'"
        ) from None
    if types and feature_spec is not None:
        raise ValueError("feature_spec settles every column's type; drop types, or feature_spec")
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict for fsspec, not a {type(storage_options).__name__}")
    storage = Storage(storage_options)
    splits = dict(inputs) if isinstance(inputs, Mapping) else {"train": inputs}
    if not splits or not all(isinstance(name, str) for name in splits):
        raise ValueError("inputs must be a path, a glob, or a dict of them such as {'train': ..., 'eval': ...}")
    return JobArguments(
        preprocessing_fn=preprocessing_fn if callable(preprocessing_fn) else None,
        existing=None if callable(preprocessing_fn) else _existing(preprocessing_fn),
        splits={name: storage.find(name, files) for name, files in splits.items()},
        feature_spec=feature_spec,
        columns=None if columns is None else list(columns),
        separator=separator,
        batch_size=batch_size,
        workers=workers,
        beam_args=list(beam_args),
        fill={column: _filler(column, value) for column, value in _by_column("fill", fill).items()},
        types={column: _kind(column, kind) for column, kind in _by_column("types", types).items()},
        encoding=encoding,
        storage=storage,
        skip_rows=skip_rows,
        skip_footer=skip_footer,
        shares=_shares(split, split_by, inputs),
        split_by=list(split_by),
        output=output,
    )


def _shares(split: Any, split_by: Any, inputs: Any) -> dict[str, float]:
    example = "such as split={'train': 0.9, 'eval': 0.1}"
    if split is None:
        if split_by:
            raise ValueError(f"split_by needs the splits' shares too, {example}")
        return {}
    if isinstance(inputs, Mapping):
        raise ValueError("split divides one input, and inputs is a dict of splits already; give one or the other")
    shares = dict(split) if isinstance(split, Mapping) else {}
    are_sound = all(isinstance(name, str) and isinstance(one, int | float) and one > 0 for name, one in shares.items())
    if not (are_sound and math.isclose(sum(shares.values()), 1)):
        raise ValueError(f"split must give shares above 0 that add up to 1, {example}, not {split!r}")
    return shares


def _existing(given: object) -> str:
    folder = getattr(given, "transform_dir", given)  # a Transformed stands for its folder
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"the first argument must be a preprocessing_fn, or a transform to apply, not {given!r}")
    if not os.path.isdir(os.path.join(folder, "transform_fn")):
        raise ValueError(f"{folder} holds no transform_fn; give a preprocessing_fn, or an earlier job's transform_dir")
    return os.path.abspath(folder)


def _by_column(name: str, given: Any) -> dict[str, Any]:
    if given is not None and not (isinstance(given, Mapping) and all(isinstance(column, str) for column in given)):
        raise TypeError(f"{name} must be a dict with an entry for each column's name, not {given!r}")
    return dict(given or {})


def _filler(column: str, value: Any) -> int | float | str:
    value = value.item() if hasattr(value, "item") else value
    value = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
    if not isinstance(value, int | float | str) or (isinstance(value, int) and abs(value) >= 2**63):
        raise TypeError(f"fill gives column {column!r} {value!r}, and needs a number or a string")
    return int(value) if isinstance(value, bool) else value


def _kind(column: str, given: Any) -> Kind:
    name = str(getattr(given, "__name__", None) or getattr(given, "name", given)).lower()
    if name not in _KINDS:
        raise ValueError(f"types gives column {column!r} {given!r}; Transform has 'int64', 'float32' and 'string'")
    return _KINDS[name]
