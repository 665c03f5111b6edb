"""What a column is for Transform, and how any file's cells become that."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .cells import to_numbers
from .request import Kind

ARROW_TYPES = {"int64": pa.int64(), "float32": pa.float32(), "string": pa.large_binary()}


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    length: int | None = 1  # values in each row; None if that varies
    default: list[Any] | None = None  # a list of `length` values, for a row that has none
    is_filled: bool = False  # the default comes from `fill`, and so stands in for NaN too
    has_gaps: bool = False  # as far as is known
    blank: bool = False  # it is not read, and every row gets a stand-in

    @property
    def filler(self) -> list[Any] | None:
        if self.blank and self.kind == "int64" and self.length:
            return [0] * self.length
        if self.default is not None or self.length is None:
            return self.default
        return None if self.kind == "int64" else [b"" if self.kind == "string" else float("nan")] * self.length


@dataclass(frozen=True)
class ParseOptions:
    """How one file's cells are read."""

    styles: dict[str, str] = dataclasses.field(default_factory=dict)  # of a CSV file's columns; "" for text
    text_gaps: tuple[str, ...] = ("",)
    short_times: bool = True  # with no zeros at the end of the seconds, whatever their unit


def kind_of(kind: pa.DataType) -> Kind | None:
    """The feature type for Arrow values of this type; None if there is none."""
    types = pa.types
    if types.is_dictionary(kind):
        return kind_of(kind.value_type)
    if types.is_integer(kind) or types.is_boolean(kind):
        return "int64"
    if types.is_floating(kind) or types.is_decimal(kind):
        return "float32"
    textual = (
        types.is_string,
        types.is_large_string,
        types.is_binary,
        types.is_large_binary,
        types.is_fixed_size_binary,
    )
    dated = (types.is_timestamp, types.is_date, types.is_time)
    return "string" if any(test(kind) for test in (*textual, *dated)) or str(kind).endswith("_view") else None


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def split(cells: pa.Array) -> tuple[pa.Array, np.ndarray[Any, Any]]:
    """The values that are there, and how many of them each row has."""
    cells = _plain(cells)
    if is_list(cells.type):
        return _plain(cells.flatten()), pc.list_value_length(cells).fill_null(0).to_numpy().astype(np.int64)
    if pa.types.is_null(cells.type):
        return cells[:0], np.zeros(len(cells), np.int64)
    return cells.drop_null(), cells.is_valid().to_numpy(zero_copy_only=False).astype(np.int64)


def _plain(cells: pa.Array) -> pa.Array:
    """The same values, in a type that Arrow's functions all take."""
    if pa.types.is_dictionary(cells.type):
        return _plain(cells.dictionary).take(cells.indices)
    wider = {"string_view": pa.large_string(), "binary_view": pa.large_binary(), "halffloat": pa.float32()}
    return cells.cast(wider[str(cells.type)]) if str(cells.type) in wider else cells


def flattened(name: str, cells: pa.Array) -> list[tuple[str, pa.Array]]:
    """A struct's fields as parent.child, also inside a list. Any other column stays as it is."""
    if pa.types.is_struct(cells.type):
        fields = zip(cells.type, cells.flatten(), strict=True)
        return [pair for field, values in fields for pair in flattened(f"{name}.{field.name}", values)]
    if is_list(cells.type) and pa.types.is_struct(cells.type.value_type):
        values, lengths = split(cells)
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        return [(child, pa.LargeListArray.from_arrays(offsets, some)) for child, some in flattened(name, values)]
    return [(name, cells)]


def numbers_of(cells: pa.Array, column: Column, spelling: ParseOptions) -> tuple[pa.Array, np.ndarray[Any, Any]]:
    """As `split`, with the values as numbers of the type that the file has."""
    if column.name in spelling.styles:
        cells = to_numbers(cells, spelling.styles[column.name], whole=column.kind == "int64")
    return split(cells)


def _texts_of(cells: pa.Array, column: Column, spelling: ParseOptions) -> tuple[pa.Array, np.ndarray[Any, Any]]:
    if column.name in spelling.styles:
        cells = pc.if_else(pc.is_in(cells, pa.array(spelling.text_gaps, cells.type)), None, cells)
    values, lengths = split(cells)
    if "binary" in str(values.type):
        return values, lengths
    texts = values.cast(pa.large_string())
    if spelling.short_times and (pa.types.is_timestamp(values.type) or pa.types.is_time(values.type)):
        texts = pc.replace_substring_regex(texts, r"(?:\.0+|(\.\d*[1-9])0*)(Z|[-+]\d+)?$", r"\1\2")
    return texts, lengths


def count_gaps(cells: pa.Array, column: Column, spelling: ParseOptions) -> int:
    values, lengths = (_texts_of if column.kind == "string" else numbers_of)(cells, column, spelling)
    inside = pc.sum(pc.is_null(values, nan_is_null=True), min_count=0).as_py() if len(values) else 0
    return int(inside + (np.count_nonzero(lengths == 0) if column.length else 0))


def conform(cells: pa.Array, column: Column, spelling: ParseOptions) -> pa.Array:
    """The column as Transform takes it: for each row, a list of values of the feature's type."""
    values, lengths = (_texts_of if column.kind == "string" else numbers_of)(cells, column, spelling)
    if pa.types.is_floating(values.type) and (column.is_filled or column.kind == "int64"):
        values = pc.if_else(pc.is_nan(values), None, values)
    values = values.cast(ARROW_TYPES[column.kind], safe=False)
    if values.null_count and (column.kind != "int64" or column.default):
        inside = column.default[0] if column.default and (column.is_filled or column.kind == "int64") else None
        values = values.fill_null(inside if inside is not None else b"" if column.kind == "string" else float("nan"))
    lists = pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), values)
    if column.filler is None or lengths.all():
        return lists
    return pc.if_else(pa.array(lengths == 0), pa.scalar(column.filler, lists.type), lists)
