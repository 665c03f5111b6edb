"""The Beam steps around Transform: chunks in as RecordBatches, and TFRecords out."""

import os
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import tensorflow as tf
from tfx_bsl.coders import example_coder

from ._columns import ARROW_TYPES, Column, ParseOptions, conform
from ._spool import read_chunk, write_chunk

POSITION = "__vacate_position__"  # rides past preprocessing_fn, so that output files keep the rows' order
_CHUNK_STRIDE = 1 << 32


@dataclass(frozen=True)
class Chunk:
    number: int
    path: str
    spelling: ParseOptions


def arrow_schema(columns: Sequence[Column]) -> pa.Schema:
    fields = [(column.name, pa.large_list(ARROW_TYPES[column.kind])) for column in columns]
    return pa.schema([*fields, (POSITION, pa.large_list(pa.int64()))])


class ReadChunk(beam.DoFn):  # type: ignore[misc]
    def __init__(self, columns: Sequence[Column], batch_size: int, tally: str) -> None:
        self._columns, self._batch_size, self._tally = columns, batch_size, tally

    def process(self, chunk: Chunk) -> Iterator[pa.RecordBatch]:
        table = read_chunk(chunk.path)
        for number, start in enumerate(range(0, table.num_rows, self._batch_size)):
            rows = table.slice(start, self._batch_size)
            arrays = [
                conform(rows[column.name].combine_chunks(), column, chunk.spelling)
                if column.name in rows.column_names and not column.blank
                else conform(pa.nulls(rows.num_rows), column, ParseOptions())
                for column in self._columns
            ]
            position = np.full(rows.num_rows, chunk.number * _CHUNK_STRIDE + number)
            arrays.append(pa.LargeListArray.from_arrays(np.arange(rows.num_rows + 1), position))
            yield pa.record_batch(arrays, schema=arrow_schema(self._columns))
            with open(self._tally, "a") as tally:
                tally.write(f"{rows.num_rows}\n")


class WriteRecords(beam.DoFn):  # type: ignore[misc]
    """Writes each run of consecutive batches to a file, and emits (first position, path, rows).

    Only files whose bundle the runner commits are emitted, so a retried bundle adds no rows.
    """

    def __init__(self, schema: Any, folder: str) -> None:
        self._schema, self._folder = schema, folder

    def start_bundle(self) -> None:
        self._encoder = example_coder.RecordBatchToExamplesEncoder(self._schema)
        self._files: list[list[Any]] = []
        self._writer: Any = None
        self._next = -1

    def process(self, element: tuple[pa.RecordBatch, dict[str, pa.Array]]) -> None:
        batch, unary = element
        if not batch.num_rows:
            return
        position = (unary[POSITION] if POSITION in unary else batch[POSITION])[0].as_py()[0]
        if position != self._next:
            self._close()
            self._files.append([position, os.path.join(self._folder, uuid.uuid4().hex), 0])
            self._writer = tf.io.TFRecordWriter(self._files[-1][1])
        for record in self._encoder.encode(batch.select([name for name in batch.schema.names if name != POSITION])):
            self._writer.write(record)
        self._files[-1][2] += batch.num_rows
        self._next = position + 1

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
