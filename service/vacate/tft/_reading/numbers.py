"""Go through the spooled rows of numeric columns, and find what their feature's type would change."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from .columns import Column, ParseOptions, numbers_of
from .spool import LINE, ArrowProfile, Spooled, read_chunk

Array = np.ndarray[Any, Any]

_FLOAT32_EXACT, _LARGEST_WHOLE = 2.0**24, 2.0**64


@dataclass
class Findings:
    """For each kind of number that would be changed, where it first appears and its value there."""

    merged: str | None = None  # float32 would take it for another whole number
    rounded: str | None = None  # float32 would move this fraction by more than its fractional part
    not_int64: str | None = None
    nan: str | None = None
    all_whole: bool = True


def examine(file: Spooled, columns: Sequence[Column], spelling: ParseOptions) -> dict[str, Findings]:
    found = {column.name: Findings() for column in columns if _needs_a_look(file, column, spelling)}
    before = 0
    for table in map(read_chunk, file.chunks if found else ()):
        for column in (one for one in columns if one.name in found and one.name in table.column_names):
            values, lengths = numbers_of(table[column.name].combine_chunks(), column, spelling)
            if pa.types.is_null(values.type):
                continue
            findings = found[column.name]
            for what, wrong in _wrong_values(values, column, findings).items():
                if wrong.any() and not getattr(findings, what):
                    row = int(np.searchsorted(np.cumsum(lengths), at := int(wrong.argmax()), side="right"))
                    where = f"line {table[LINE][row]}" if LINE in table.column_names else f"row {before + row + 1}"
                    setattr(findings, what, f"{file.path}, {where}, column {column.name!r}: {values[at].as_py()}")
        before += table.num_rows
    return found


def _needs_a_look(file: Spooled, column: Column, spelling: ParseOptions) -> bool:
    profile = file.profiles.get(column.name)
    if column.kind == "string" or column.blank or profile is None:
        return False
    plain_integers = (
        profile.only_int64 if isinstance(profile, ArrowProfile) else spelling.styles[column.name] == "integer"
    )
    return column.kind == "float32" or not plain_integers


def _wrong_values(values: pa.Array, column: Column, findings: Findings) -> dict[str, Array]:
    is_float = pa.types.is_floating(values.type) or getattr(values.type, "scale", 0) > 0
    wide = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    with np.errstate(all="ignore"):
        gaps, whole, size = np.isnan(wide), wide == np.trunc(wide), np.abs(wide)
        findings.all_whole &= bool((whole | gaps).all())
        if column.kind == "int64":
            too_large = size > 2.0**63 if pa.types.is_signed_integer(values.type) else size >= 2.0**63
            return {"nan": gaps, "not_int64": ~gaps & (~whole | too_large)}
        narrow = wide.astype(np.float32)
    moved = (size > _FLOAT32_EXACT) & (size < _LARGEST_WHOLE) & (narrow != wide)
    if not is_float:  # beyond 2**53, float64 has already rounded it
        return {"nan": gaps, "merged": moved | (size > 2.0**53)}
    merged = np.zeros_like(moved)
    if moved.any() and not findings.merged:
        # A round figure such as 1.5e10 is not exact either, but float32 keeps its first six digits.
        merged[moved] = whole[moved] & (size[moved] % 10 ** (np.floor(np.log10(size[moved])) - 5) != 0)
        order = np.argsort(wide)
        collide = (np.diff(np.floor(wide[order])) > 0) & (np.diff(narrow[order]) == 0)
        merged[order] |= moved[order] & (np.append(collide, False) | np.append(False, collide))
    return {"nan": gaps, "merged": merged, "rounded": moved & ~whole}
