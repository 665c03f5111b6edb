"""Read JSON Lines with Arrow, a block at a time, so that a key or a type may first appear on any line."""

import contextlib
import json
import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from .columns import flattened, split
from .inputs import InputError
from .text import Text

_BLOCK_CHARACTERS = 1 << 20
_LONG_INTEGER = re.compile(r"[:\[,]\s*-?\d{16,}\s*[,\]}]")


def batches(text: Text, unreadable: dict[str, str]) -> Iterator[tuple[pa.RecordBatch, pa.Array]]:
    """Columns whose numbers Arrow has rounded are added to `unreadable`, with the reason."""
    block: dict[int, str] = {}
    size = 0
    for number, line in enumerate(text.lines(), 1):
        if line.strip():
            block[number], size = line, size + len(line)
        if size >= _BLOCK_CHARACTERS:
            yield _parsed(block, text.name, unreadable)
            block, size = {}, 0
    if block:
        yield _parsed(block, text.name, unreadable)


def _parsed(block: dict[int, str], name: str, unreadable: dict[str, str]) -> tuple[pa.RecordBatch, pa.Array]:
    data = pa.py_buffer("".join(block.values()).encode())
    whole = pa.json.ReadOptions(use_threads=False, block_size=data.size + 1)
    try:
        table = pa.json.read_json(data, whole)
        if (as_text := pa.schema(_dates_as_text(pa.struct(table.schema)))) != table.schema:
            table = pa.json.read_json(data, whole, pa.json.ParseOptions(explicit_schema=as_text))
    except pa.ArrowInvalid as error:
        raise _refusal(block, name, str(error)) from None
    if table.num_rows != len(block):
        raise _refusal(block, name, "there is not one object on each line")
    batch, lines = table.combine_chunks().to_batches()[0], list(block)
    for column, cells in (pair for one in batch.schema.names for pair in flattened(one, batch[one])):
        if (row := _first_beyond_float64(cells)) is not None and _LONG_INTEGER.search(block[lines[row]]):
            unreadable.setdefault(
                column,
                f"{name}, line {lines[row]}, column {column!r}: a whole number this long is rounded if it is beyond "
                "int64, or stands among fractions. Write it in quotes",
            )
    return batch, pa.array(lines, pa.int64())


def _first_beyond_float64(cells: pa.Array) -> int | None:
    values, lengths = split(cells)
    at = pc.index(pc.greater_equal(pc.abs(values), 2.0**53), True).as_py() if values.type == pa.float64() else -1
    return int(lengths.cumsum().searchsorted(at, side="right")) if at >= 0 else None


def _dates_as_text(kind: pa.DataType) -> pa.DataType:
    """Arrow takes some strings for timestamps, which would then be spelt another way."""
    if pa.types.is_struct(kind):
        return pa.struct([(one.name, _dates_as_text(one.type)) for one in kind])
    if pa.types.is_list(kind):
        return pa.list_(_dates_as_text(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _refusal(block: dict[int, str], name: str, problem: str) -> InputError:
    for number, line in block.items():
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(json.loads(line), dict):
                continue
        return InputError(
            f"{name}, line {number}: {line.strip()[:60]!r} is not a whole JSON object. JSON Lines has one on each "
            "line, as pandas writes with to_json(orient='records', lines=True)."
        )
    row = re.search(r" in row (\d+)", problem)
    number = list(block)[min(int(row[1]), len(block) - 1) if row else 0]
    return InputError(f"{name}, line {number}: {problem.partition(' in row ')[0]}. Give each key one type throughout.")
