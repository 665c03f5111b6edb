"""A Transform job's arguments, with the checks that need no TensorFlow."""

import glob
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ._transformed import Transformed

DEFAULT_BATCH_SIZE = 4096


@dataclass(frozen=True)
class Request:
    preprocessing_fn: Callable[..., Any] | None
    existing: str | None  # the folder of a transform to apply, in place of analysing
    splits: dict[str, list[str]]
    feature_spec: Any
    columns: list[str] | None
    separator: str | None
    batch_size: int
    workers: int
    beam_args: list[str]


def checked(
    what: Any, inputs: Any, spec: Any, columns: Any, separator: Any, batch_size: Any, workers: Any, beam_args: Any
) -> Request:
    for name, number in (("batch_size", 1 if batch_size is None else batch_size), ("workers", workers)):
        if type(number) is not int or number < 1:
            raise ValueError(f"{name} must be a whole number from 1 up, not {number!r}")
    for name, texts in (("columns", () if columns is None else columns), ("beam_args", beam_args)):
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise TypeError(f"{name} must be a list of strings, not {texts!r}")
    if separator is not None and (not isinstance(separator, str) or len(separator) != 1):
        raise ValueError(f"separator must be one character, not {separator!r}")
    splits = dict(inputs) if isinstance(inputs, Mapping) else {"train": inputs}
    if not splits or not all(isinstance(name, str) for name in splits):
        raise ValueError("inputs must be a path, a glob, or a dict of them such as {'train': ..., 'eval': ...}")
    return Request(
        preprocessing_fn=what if callable(what) else None,
        existing=None if callable(what) else _existing(what),
        splits={name: _expand(name, files) for name, files in splits.items()},
        feature_spec=spec,
        columns=None if columns is None else list(columns),
        separator=separator,
        batch_size=batch_size or DEFAULT_BATCH_SIZE,
        workers=workers,
        beam_args=list(beam_args),
    )


def _existing(given: object) -> str:
    folder = given.transform_dir if isinstance(given, Transformed) else given
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"the first argument must be a preprocessing_fn, or a transform to apply, not {given!r}")
    if not os.path.isdir(os.path.join(folder, "transform_fn")):
        raise ValueError(f"{folder} holds no transform_fn; give a preprocessing_fn, or an earlier job's transform_dir")
    return os.path.abspath(folder)


def _expand(split: str, files: Any) -> list[str]:
    found: list[str] = []
    for pattern in files if isinstance(files, list | tuple) else [files]:
        if not isinstance(pattern, str | os.PathLike):
            raise TypeError(
                f"split {split!r} must be paths or globs, not a {type(pattern).__name__}; save it as a file"
            )
        text = os.path.expanduser(pattern)
        if "://" in text:
            raise ValueError(f"split {split!r} is at {text}, and only mounted files can be read; copy or mount it")
        if os.path.isdir(text):  # names such as _SUCCESS and .crc files are a writer's bookkeeping
            matches = glob.glob(os.path.join(glob.escape(text), "[!_]*"))
        else:
            matches = [text] if os.path.exists(text) else glob.glob(text, recursive=True)
            matches = [path for path in matches if not os.path.isdir(path)]
        if nested := [path for path in matches if os.path.isdir(path)]:
            raise ValueError(f"{text} holds the folder {nested[0]}; name the files with a glob such as '**/*.csv'")
        if not matches:
            raise FileNotFoundError(f"no file matches {text!r}, for split {split!r} (looking from {os.getcwd()})")
        found += sorted(matches)
    if not found:
        raise ValueError(f"split {split!r} names no files")
    return found
