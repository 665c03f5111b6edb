"""The Beam steps around Transform: chunks in as RecordBatches, and TFRecords or Parquet out."""

import os
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import tensorflow as tf
from tfx_bsl.coders import example_coder

from .._reading.columns import ARROW_TYPES, Column, ParseOptions, conform
from .._reading.spool import Chunk, write_chunk
from .._result import tables

# Each row's position rides past preprocessing_fn, so that output files keep the rows' order. Since no two are equal,
# Transform also refuses a batch that comes out with another number of rows.
POSITION = "__vacate_position__"
_CHUNK_STRIDE = 1 << 32
_ROW_GROUP_BYTES = 16 << 20


def arrow_schema(columns: Sequence[Column]) -> pa.Schema:
    fields = [(column.name, pa.large_list(ARROW_TYPES[column.kind])) for column in columns]
    return pa.schema([*fields, (POSITION, pa.large_list(pa.int64()))])


class ReadChunk(beam.DoFn):  # type: ignore[misc]
    def __init__(self, columns: Sequence[Column], batch_size: int, tally: str) -> None:
        self._columns, self._batch_size, self._tally = columns, batch_size, tally

    def process(self, chunk: Chunk) -> Iterator[pa.RecordBatch]:
        table = chunk.read()
        for start in range(0, table.num_rows, self._batch_size):
            rows = table.slice(start, self._batch_size)
            arrays = [
                conform(rows[column.name].combine_chunks(), column, chunk.spelling)
                if column.name in rows.column_names and not column.blank
                else conform(pa.nulls(rows.num_rows), column, ParseOptions())
                for column in self._columns
            ]
            position = np.arange(rows.num_rows) + chunk.number * _CHUNK_STRIDE + start
            arrays.append(pa.LargeListArray.from_arrays(np.arange(rows.num_rows + 1), position))
            yield pa.record_batch(arrays, schema=arrow_schema(self._columns))
            with open(self._tally, "a") as tally:
                tally.write(f"{rows.num_rows}\n")


class _RecordFile:
    def __init__(self, path: str, schema: Any) -> None:
        self._encoder, self._writer = example_coder.RecordBatchToExamplesEncoder(schema), tf.io.TFRecordWriter(path)

    def write(self, batch: pa.RecordBatch) -> None:
        for record in self._encoder.encode(batch):
            self._writer.write(record)

    def close(self) -> None:
        self._writer.close()


class _ParquetFile:
    """Strings are bytes here. Whether a column is text is known only once all files are written."""

    def __init__(self, path: str, schema: Any) -> None:
        self._schema, self._features = schema, tables.features_of(schema)
        self._writer = pa.parquet.ParquetWriter(path, tables.nested({}, 0, self._features).schema)
        self._pending: list[pa.Table] = []

    def write(self, batch: pa.RecordBatch) -> None:
        if any(one.is_ragged for one in self._features):  # Transform names and nests these in a way of its own
            records = example_coder.RecordBatchToExamplesEncoder(self._schema).encode(batch)
            batch = example_coder.ExamplesToRecordBatchDecoder().DecodeBatch(records)
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        self._pending.append(tables.nested(columns, batch.num_rows, self._features))
        if sum(one.nbytes for one in self._pending) >= _ROW_GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            self._writer.write_table(pa.concat_tables(self._pending))
        self._pending = []

    def close(self) -> None:
        self._flush()
        self._writer.close()


class WriteFiles(beam.DoFn):  # type: ignore[misc]
    """Writes each run of consecutive batches to a file, and emits (first position, path, rows).

    Only files whose bundle the runner commits are emitted, so a retried bundle adds no rows.
    """

    def __init__(self, schema: Any, folder: str, output: str) -> None:
        self._schema, self._folder = schema, folder
        self._kind = _ParquetFile if output == "parquet" else _RecordFile

    def start_bundle(self) -> None:
        self._files: list[list[Any]] = []
        self._writer: Any = None
        self._next = -1

    def process(self, element: tuple[pa.RecordBatch, dict[str, pa.Array]]) -> None:
        batch, unary = element
        if unary:  # the one case that Transform lets through, here in its words for the others
            raise ValueError(f"input and output batch sizes are different (1 vs. {batch.num_rows})")
        position = batch[POSITION][0].as_py()[0]
        if position != self._next:
            self._close()
            self._files.append([position, os.path.join(self._folder, uuid.uuid4().hex), 0])
            self._writer = self._kind(self._files[-1][1], self._schema)
        self._writer.write(batch.select([name for name in batch.schema.names if name != POSITION]))
        self._files[-1][2] += batch.num_rows
        self._next = position + batch.num_rows

    def finish_bundle(self) -> Iterator[Any]:
        self._close()
        return (beam.transforms.window.GlobalWindows.windowed_value(file) for file in self._files)

    def _close(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None


def keep_batches_on_disk(folder: str) -> None:
    """Where one analyser needs another's result, the embedded runner would hold every batch in RAM between them."""

    class Coder(_DiskCoder):
        def __init__(self) -> None:
            self.folder = folder

    os.makedirs(folder, exist_ok=True)
    beam.coders.registry.register_coder(pa.RecordBatch, Coder)


class _DiskCoder(beam.coders.Coder):  # type: ignore[misc]
    folder: str

    def encode(self, batch: pa.RecordBatch) -> bytes:
        write_chunk(path := os.path.join(self.folder, uuid.uuid4().hex), [batch])
        return os.fsencode(path)

    def decode(self, path: bytes) -> pa.RecordBatch:
        with pa.OSFile(os.fsdecode(path)) as file:
            return pa.ipc.open_stream(file).read_next_batch()

    def estimate_size(self, batch: pa.RecordBatch) -> int:
        return int(batch.nbytes)

    def to_type_hint(self) -> type:
        return pa.RecordBatch  # type: ignore[no-any-return]
