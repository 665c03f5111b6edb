"""A Transform job's arguments, with the checks that need no TensorFlow."""

import codecs
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from .._options import positive_count
from ._inputs import Input, Storage
from ._transformed import Transformed

DEFAULT_BATCH_SIZE = 4096

Kind = Literal["int64", "float32", "string"]
_KINDS: dict[str, Kind] = {"int64": "int64", "float32": "float32", "string": "string"}
_KINDS |= {"int": "int64", "float": "float32", "str": "string"}


@dataclass(frozen=True)
class Request:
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


def checked(
    what: Any,
    inputs: Any,
    spec: Any,
    columns: Any,
    separator: Any,
    batch_size: Any,
    workers: Any,
    beam_args: Any,
    fill: Any,
    types: Any,
    encoding: Any,
    storage_options: Any,
) -> Request:
    batch_size = positive_count("batch_size", DEFAULT_BATCH_SIZE if batch_size is None else batch_size)
    workers = positive_count("workers", workers)
    for name, texts in (("columns", () if columns is None else columns), ("beam_args", beam_args)):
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
    if types and spec is not None:
        raise ValueError("feature_spec settles every column's type; drop types, or feature_spec")
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict for fsspec, not a {type(storage_options).__name__}")
    storage = Storage(storage_options)
    splits = dict(inputs) if isinstance(inputs, Mapping) else {"train": inputs}
    if not splits or not all(isinstance(name, str) for name in splits):
        raise ValueError("inputs must be a path, a glob, or a dict of them such as {'train': ..., 'eval': ...}")
    return Request(
        preprocessing_fn=what if callable(what) else None,
        existing=None if callable(what) else _existing(what),
        splits={name: storage.find(name, files) for name, files in splits.items()},
        feature_spec=spec,
        columns=None if columns is None else list(columns),
        separator=separator,
        batch_size=batch_size,
        workers=workers,
        beam_args=list(beam_args),
        fill={column: _filler(column, value) for column, value in _by_column("fill", fill).items()},
        types={column: _kind(column, kind) for column, kind in _by_column("types", types).items()},
        encoding=encoding,
        storage=storage,
    )


def _existing(given: object) -> str:
    folder = given.transform_dir if isinstance(given, Transformed) else given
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
