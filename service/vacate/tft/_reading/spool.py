"""Read every input once, learn what its columns hold, and keep the rows in chunks for Beam.

A column's type can show on its last line, and a bad row should stop the job before it starts.
Chunks also let Beam share one large file among workers. Memory does not grow with the input.
"""

import collections
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .cells import Place, TextProfile
from .columns import ParseOptions, flattened, is_list, kind_of, split
from .formats import Source
from .inputs import InputError
from .request import Kind
from .splitting import Splitter

LINE = "__vacate_line__"  # the column of a chunk that has its rows' line numbers
SPLIT = "__vacate_split__"  # and the number of each row's split, if the file is divided
_CHUNK_ROWS = 32_768
_CHUNK_BYTES = 32 << 20


@dataclass
class ArrowProfile:
    """What one column of one typed file has shown so far."""

    kinds: set[Kind] = field(default_factory=set)
    unsupported: str | None = None
    lengths: dict[int, str] = field(default_factory=dict)  # a few of the rows' lengths, each with a place
    is_list: bool = False
    only_int64: bool = True  # every value is sure to fit one
    gaps_in_lists: bool = False

    def add(self, cells: pa.Array, place: Place) -> None:
        values, lengths = split(cells)
        self.is_list |= is_list(cells.type)
        for length in np.unique(lengths)[:3].tolist():
            if length not in self.lengths and (len(self.lengths) < 3 or not length):
                self.lengths[length] = place(int(np.argmax(lengths == length)))
        if pa.types.is_null(values.type):
            return
        if (kind := kind_of(values.type)) is None:
            self.unsupported = f"{place(0)}: Transform has no feature type for {cells.type}. Convert the column first"
            return
        self.kinds.add(kind)
        self.gaps_in_lists |= bool(values.null_count)
        self.only_int64 &= kind == "int64" and values.type != pa.uint64() and not values.null_count


@dataclass
class Spooled:
    path: str  # as messages name it
    split: str
    sparse: bool
    all_lists: bool
    names: dict[str, None]  # all its columns, also those that are not kept
    rows: int = 0
    divided: collections.Counter[int] = field(default_factory=collections.Counter)  # its rows, by the split's number
    chunks: list[str] = field(default_factory=list)
    profiles: dict[str, TextProfile | ArrowProfile] = field(default_factory=dict)
    nans: dict[str, str] = field(default_factory=dict)  # the first place of one in each column

    def sure_styles(self) -> set[str]:
        profiles = [profile for profile in self.profiles.values() if isinstance(profile, TextProfile)]
        return {style for profile in profiles if (style := profile.sure_style())}


def spool(
    source: Source,
    split_name: str,
    folder: Path,
    constants: Mapping[str, pa.Scalar],
    keeps: Callable[[str], bool],
    splitter: Splitter | None,
    on_rows: Callable[[int], None],
) -> Spooled:
    """`constants` are further columns. All of a CSV file's are profiled, since one tells how another writes numbers."""
    file = Spooled(source.name, split_name, source.sparse, source.all_lists, dict.fromkeys(source.names))
    if source.separator:
        file.profiles = {name: TextProfile(source.separator) for name in source.names}
    folder.mkdir(parents=True)
    pending: list[pa.RecordBatch] = []
    for read, lines in source.batches:
        pairs = [
            pair for name, cells in zip(read.schema.names, read.columns, strict=True) for pair in flattened(name, cells)
        ]
        if twice := [name for name, count in collections.Counter(name for name, _ in pairs).items() if count > 1]:
            raise InputError(f"{file.path} has two columns of one name, {twice[0]!r}. Rename one.")
        columns = {name: pa.repeat(value, len(read)) for name, value in constants.items()} | dict(pairs)
        file.names |= dict.fromkeys(columns)
        ours = {} if lines is None else {LINE: lines}
        if splitter:
            ours[SPLIT] = splitter.numbers(columns, {*constants, source.row_numbers}, len(read), file.path)
            file.divided.update(dict(enumerate(np.bincount(ours[SPLIT]).tolist())))
        columns = {name: cells for name, cells in columns.items() if keeps(name) or name in file.profiles}
        _profile(file, columns, len(read), lines)
        columns = {name: cells for name, cells in columns.items() if keeps(name)}
        batch = pa.record_batch(columns | ours or {"": pa.nulls(len(read))})
        if pending and (pending[0].schema != batch.schema or _is_full(pending)):
            _write(file, pending, folder)
        pending.append(batch)
        file.rows += batch.num_rows
        on_rows(batch.num_rows)
    _write(file, pending, folder)
    for name, why in source.unreadable.items():
        if isinstance(profile := file.profiles.get(name), ArrowProfile):
            profile.unsupported = why
    return file


def _profile(file: Spooled, columns: dict[str, pa.Array], rows: int, lines: pa.Array | None) -> None:
    for name in dict.fromkeys([*file.profiles, *columns]):

        def place(row: int, name: str = name) -> str:
            where = f"row {file.rows + row + 1}" if lines is None or row < 0 else f"line {lines[row].as_py()}"
            return f"{file.path}, {where}, column {name!r}"

        if name not in file.profiles:
            file.profiles[name] = ArrowProfile(lengths={0: place(-file.rows)} if file.rows else {})
        file.profiles[name].add(columns[name] if name in columns else pa.nulls(rows), place)


def _is_full(batches: list[pa.RecordBatch]) -> bool:
    return sum(map(len, batches)) >= _CHUNK_ROWS or sum(batch.nbytes for batch in batches) >= _CHUNK_BYTES


def _write(file: Spooled, pending: list[pa.RecordBatch], folder: Path) -> None:
    if not pending:
        return
    file.chunks.append(str(folder / f"{len(file.chunks)}.arrows"))
    write_chunk(file.chunks[-1], pending)
    pending.clear()


def write_chunk(path: str, batches: list[pa.RecordBatch]) -> None:
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_stream(path, batches[0].schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)


def read_chunk(path: str) -> pa.Table:
    with pa.OSFile(path) as file:
        return pa.ipc.open_stream(file).read_all()


@dataclass(frozen=True)
class Chunk:
    number: int
    path: str
    spelling: ParseOptions
    split: int | None = None  # the number of the split whose rows are meant, if the file is divided

    def read(self) -> pa.Table:
        table = read_chunk(self.path)
        return table if self.split is None else table.filter(pc.equal(table[SPLIT], self.split))
