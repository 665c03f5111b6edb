"""Transformed rows as Arrow tables, with no TensorFlow.

A tf.Example has only flat lists. A table has a plain column for a scalar, and nested lists for anything else.
"""

import itertools
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

_ROWS_PER_BATCH = 4096
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")  # a record's length and checksums


class Feature(NamedTuple):
    name: str
    key: str  # of its values in a tf.Example
    values: pa.DataType
    levels: tuple[int | str, ...]  # from the outside in: a fixed size, or the key of the lengths
    is_dense: bool = False
    is_ragged: bool = False


def features_of(schema: Any) -> list[Feature]:
    from tensorflow_metadata.proto.v0 import schema_pb2

    types = {schema_pb2.INT: pa.int64(), schema_pb2.FLOAT: pa.float32(), schema_pb2.BYTES: pa.large_binary()}
    found = {
        one.name: Feature(
            one.name, one.name, types[one.type], tuple(dim.size for dim in one.shape.dim), one.HasField("shape")
        )
        for one in schema.feature
    }
    group = schema.tensor_representation_group.get("")
    for name, tensor in group.tensor_representation.items() if group else ():
        if tensor.HasField("ragged_tensor"):
            values = found.pop(tensor.ragged_tensor.feature_path.step[0])
            levels = tuple(one.row_length or one.uniform_row_length for one in tensor.ragged_tensor.partition)
            found = {key: one for key, one in found.items() if key not in levels}
            found[name] = values._replace(name=name, levels=levels, is_ragged=True)
    return [found[name] for name in sorted(found)]


def stored_features(transform_dir: str) -> list[Feature]:
    from google.protobuf import text_format
    from tensorflow_metadata.proto.v0 import schema_pb2

    text = Path(transform_dir, "transformed_metadata", "schema.pbtxt").read_bytes()
    return features_of(text_format.Parse(text, schema_pb2.Schema()))


def nested(flat: Mapping[str, pa.Array], rows: int, features: Sequence[Feature]) -> pa.Table:
    def parts(key: str, kind: pa.DataType) -> tuple[pa.Array, Any]:
        if key not in flat or pa.types.is_null(flat[key].type):
            return pa.array([], kind), np.zeros(rows, np.int64)
        return flat[key].flatten().cast(kind), pc.list_value_length(flat[key]).fill_null(0).to_numpy()

    columns = {}
    for feature in features:
        cells, counts = parts(feature.key, feature.values)
        for level in reversed(feature.levels):
            if isinstance(level, int):
                cells, counts = pa.FixedSizeListArray.from_arrays(cells, level), counts // level
            else:
                lengths, counts = parts(level, pa.int64())
                cells = _lists(cells, lengths.to_numpy())
        columns[feature.name] = cells if feature.is_dense else _lists(cells, counts)
    return pa.table(columns)


def flat(batch: pa.RecordBatch, features: Sequence[Feature]) -> pa.RecordBatch:
    """The reverse of `nested`."""
    columns = {}
    for feature in features:
        cells = batch[feature.name]
        counts = np.ones(len(cells), np.int64)
        for level in feature.levels if feature.is_dense else (0, *feature.levels):
            lengths = pc.list_value_length(cells).cast(pa.int64())
            if isinstance(level, str):
                columns[level] = _lists(lengths, counts)
            counts, cells = np.diff(_offsets(lengths.to_numpy())[_offsets(counts)]), cells.flatten()
        columns[feature.key] = _lists(cells.cast(feature.values), counts)
    return pa.record_batch(columns)


def _offsets(counts: Any) -> Any:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def _lists(cells: pa.Array, counts: Any) -> pa.Array:
    return pa.LargeListArray.from_arrays(_offsets(counts), cells)


def with_text(tables: Iterator[pa.Table], schema: pa.Schema) -> pa.Schema:
    """`schema`, with strings for the columns of bytes that are UTF-8 in all these tables."""
    texts = {one.name: kind for one in schema if (kind := _as_text(one.type)) != one.type}
    for table in tables if texts else ():
        for name in list(texts):
            try:
                table[name].cast(texts[name])
            except pa.ArrowInvalid:
                del texts[name]
    return pa.schema([(one.name, texts.get(one.name, one.type)) for one in schema])


def _as_text(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(_as_text(kind.value_type), kind.list_size)
    if pa.types.is_large_list(kind):
        return pa.large_list(_as_text(kind.value_type))
    return pa.large_string() if kind == pa.large_binary() else kind


def row_groups(paths: Sequence[str]) -> Iterator[pa.Table]:
    for path in paths:
        with pa.parquet.ParquetFile(path) as file:
            yield from map(file.read_row_group, range(file.num_row_groups))


def finish_parquet(paths: Sequence[str], features: Sequence[Feature]) -> None:
    """Give all files one schema, in which text is text. Those that are missing are made, with no rows."""
    written, as_written = list(filter(os.path.exists, paths)), nested({}, 0, features).schema
    schema = with_text(row_groups(written), as_written)
    for path in (one for one in paths if schema != as_written or one not in written):
        with pa.parquet.ParquetWriter(f"{path}.new", schema) as writer:
            for table in row_groups([path] * (path in written)):
                writer.write_table(table.cast(schema))
        os.replace(f"{path}.new", path)


def read_parquet(paths: Sequence[str]) -> pa.Table:
    return pa.concat_tables(pa.parquet.read_table(path, partitioning=None) for path in paths)


def read_records(paths: Sequence[str], features: Sequence[Feature]) -> pa.Table:
    from tfx_bsl.coders import example_coder

    decoder, tables = example_coder.ExamplesToRecordBatchDecoder(), [nested({}, 0, features)]
    for path in paths:
        with open(path, "rb") as file:
            records = records_in(file)
            while some := list(itertools.islice(records, _ROWS_PER_BATCH)):
                batch = decoder.DecodeBatch(some)
                tables.append(nested(dict(zip(batch.schema.names, batch.columns, strict=True)), len(some), features))
    return pa.concat_tables(tables).cast(with_text(iter(tables), tables[0].schema))


def records_in(file: IO[bytes]) -> Iterator[bytes]:
    try:
        while header := file.read(_HEADER.size):
            record = file.read(_HEADER.unpack(header)[0])
            _FOOTER.unpack(file.read(_FOOTER.size))
            yield record
    except struct.error:
        raise ValueError(f"{file.name} is truncated; run the transform again") from None
