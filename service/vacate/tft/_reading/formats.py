"""Recognise a file by its content, and read it, or a frame, as Arrow batches."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet
import tensorflow as tf
from tensorflow.python.lib.io import _pywrap_record_io
from tfx_bsl.coders import example_coder

from . import json
from .csv import CsvFile
from .inputs import InputError
from .request import JobArguments
from .text import File, Text

_ROWS_PER_BATCH = 4096
_JSON = re.compile(r"\s*(\{\s*(\"|\}|$)|\[\s*([{[]|$))")

Batches = Iterator[tuple[pa.RecordBatch, pa.Array | None]]  # each with its line numbers, if it has lines


@dataclass
class Source:
    name: str
    batches: Batches
    names: list[str] = field(default_factory=list)  # the columns of a CSV file
    separator: str | None = None  # set for CSV, whose cells are all text
    sparse: bool = False  # a column that a row lacks is a gap, not an error
    all_lists: bool = False  # a single value is written as a list too
    unreadable: dict[str, str] = field(default_factory=dict)  # columns, each with the reason
    row_numbers: str | None = None  # a first column with no name


def open_file(file: File, request: JobArguments, tell: Callable[[str], None], *, first_release: bool) -> Source:
    """With `first_release`, dates are read as they were for a transform that it analysed."""
    with open(file.path, "rb") as raw:
        if raw.read(4) == b"PAR1":
            return Source(file.name, _parquet(file, None if first_release else "us"))
    for compression in (one for one in ("", "GZIP") if _has_records(file, one)):
        is_declared = request.feature_spec is not None or request.existing is not None
        return Source(file.name, _examples(file, compression, is_declared), sparse=True, all_lists=True)
    text = Text(file, request.encoding)
    if not (request.encoding or text.encoding.upper().startswith("UTF")):
        tell(f"{file.name} is not UTF-8, and is read as {text.encoding}; for another, give encoding=")
    lines = (line for line in text.lines() if line.strip() and not line.startswith(("#", "//", "```")))
    if _JSON.match(next(lines, "")) and not request.separator:
        unreadable: dict[str, str] = {}
        return Source(file.name, json.batches(text, unreadable), sparse=True, unreadable=unreadable)
    table = CsvFile(text, request, tell)
    return Source(file.name, table.batches(), table.names, table.separator, row_numbers=table.row_numbers)


def open_frame(frame: Any, name: str) -> Source:
    library, unreadable = type(frame).__module__.partition(".")[0], {}
    if hasattr(frame, "iloc") and hasattr(frame, "columns"):
        frame, columns = (
            frame.reset_index(list(filter(None, frame.index.names))) if _has_own_index(frame) else frame,
            [],
        )
        for title, column in frame.items():
            try:
                columns.append(pa.array(column, from_pandas=True))
            except pa.ArrowException as error:
                unreadable[str(title)] = f"{name}, column {title!r}: {error.args[0]}. Give it one type with .astype"
                columns.append(pa.nulls(len(frame)))
        frame = pa.table(columns, names=list(map(str, frame.columns)))
    elif library == "polars":
        frame = frame.lazy().collect().to_arrow()  # its own stream has view types, which Arrow can do little with
    batches = pa.table(frame).to_batches(_ROWS_PER_BATCH)
    return Source(name, ((batch, None) for batch in batches), unreadable=unreadable)


def _has_own_index(frame: Any) -> bool:
    """Whether a frame's index is data, as a named one is. An unnamed one only numbers the rows."""
    return any(frame.index.names) and not any(name in frame.columns for name in frame.index.names)


def _has_records(file: File, compression: str) -> bool:
    """A record has checksums, so nothing else passes for one."""
    try:
        return next(_pywrap_record_io.RecordIterator(file.path, compression), None) is not None or (
            "tfrecord" in file.name.lower()
        )
    except tf.errors.OpError:
        return False


def _parquet(file: File, int96_unit: str | None) -> Batches:
    """Spark's int96 timestamps reach the year 9999, and nanoseconds only 2262."""
    how = {"pre_buffer": False, "buffer_size": 1 << 20, "coerce_int96_timestamp_unit": int96_unit}
    try:
        with pa.OSFile(file.path) as raw, pa.parquet.ParquetFile(raw, **how) as table:
            yield from ((batch, None) for batch in table.iter_batches(_ROWS_PER_BATCH, use_threads=False))
    except (pa.ArrowInvalid, OSError) as error:
        raise InputError(f"{file.name} is truncated or damaged ({error}). Fetch or write it again.") from None


def _examples(file: File, compression: str, is_declared: bool) -> Batches:
    decoder, done = example_coder.ExamplesToRecordBatchDecoder(), 0
    with tf.device("/CPU:0"):
        records = tf.data.TFRecordDataset(file.path, compression, buffer_size=1 << 20)
        batches = records.batch(_ROWS_PER_BATCH // 4).as_numpy_iterator()
    try:
        for batch in (some.tolist() for some in batches):
            decoded = decoder.DecodeBatch(batch)
            # Records in a row parse as one, which has all their feature lists.
            if not is_declared and (
                lists := tf.train.SequenceExample.FromString(b"".join(batch)).feature_lists.feature_list
            ):
                raise InputError(
                    f"{file.name} holds tf.SequenceExample records, whose feature lists "
                    f"({', '.join(map(repr, sorted(lists)[:5]))}) cannot be read. Write them as tf.Example or "
                    "Parquet, or give a feature_spec of the context features alone."
                )
            yield decoded, None
            done += len(batch)
    except (tf.errors.DataLossError, RuntimeError) as error:
        raise InputError(
            f"{file.name}, after row {done}: this is not a sound file of tf.Example records ({error})."
        ) from None
