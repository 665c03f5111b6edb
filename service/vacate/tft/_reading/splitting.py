"""Give each row its split, by a hash of its own cells, so that no other row or file can change it.

Users rely on a row's split staying the same from release to release. The hash covers each cell's text and
its column's name. It leaves out gaps, the order of the columns, zeros at the end of a fraction, partition folders, and
a first column of row numbers with no name. The same number in another spelling, such as 1e-05, is another text.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from .cells import GAPS
from .columns import kind_of, split
from .inputs import InputError

_BUCKETS = 1 << 53
_ROW_NUMBERS = re.compile(r"__index_level_\d+__|Unnamed: 0")  # as pandas writes them
_BYTES = pa.large_binary()
_TRUTHS = pa.array([b"True", b"TRUE", b"False", b"FALSE"], _BYTES)


class Splitter:
    def __init__(self, shares: Mapping[str, float], by: Sequence[str]) -> None:
        self._limits, self._by = np.cumsum(list(shares.values()))[:-1] * _BUCKETS, by

    def numbers(
        self, columns: Mapping[str, pa.Array], places: Collection[str | None], rows: int, file: str
    ) -> np.ndarray[Any, Any]:
        """The position among the shares of each row's split. The columns in `places` say only where a row lies."""
        parts = [pa.repeat(pa.scalar(b"", _BYTES), rows)]
        for name in sorted(columns):
            if name in self._by if self._by else not (name in places or _ROW_NUMBERS.fullmatch(name)):
                if (cells := _as_bytes(columns[name])) is None and self._by:
                    raise InputError(f"{file}: split_by cannot use column {name!r}, of {columns[name].type}.")
                parts += (
                    [] if cells is None else [_joined([pa.scalar(name.encode(), _BYTES), cells], b"=", "emit_null")]
                )
        with tf.device("/CPU:0"):
            keys = _joined(parts, b"\n", "skip").to_numpy(zero_copy_only=False)
            hashes = tf.strings.to_hash_bucket_fast(tf.constant(keys, tf.string), _BUCKETS).numpy()
        return np.asarray(np.searchsorted(self._limits, hashes, side="right"), np.int32)


def _joined(parts: list[Any], separator: bytes, nulls: str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, pa.scalar(separator, _BYTES), null_handling=nulls)


def _as_bytes(cells: pa.Array) -> pa.Array | None:
    """Null for a gap. 7 and 7.0 are the same, since one gap in new data makes pandas write the second."""
    values, lengths = split(cells)
    if not (kind_of(values.type) or pa.types.is_null(values.type)):
        return None
    texts = (values if "binary" in str(values.type) else values.cast(pa.large_string())).cast(_BYTES)
    texts = pc.replace_substring_regex(texts, r"^\s*(-?\d+)(?:\.0*|(\.\d*[1-9])0*)?\s*$", r"\1\2")
    texts = pc.if_else(pc.is_in(texts, _TRUTHS), pc.ascii_lower(texts.view(pa.large_string())).view(_BYTES), texts)
    lists = pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), texts.fill_null(b""))
    joined = pc.binary_join(lists, pa.scalar(b",", _BYTES))
    gaps = pa.array([one.encode() for one in (*GAPS, "nan", "NaN")], _BYTES)
    return pc.if_else(pc.is_in(joined, gaps), None, joined)
