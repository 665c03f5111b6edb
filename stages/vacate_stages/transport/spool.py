"""Store many values one after another, and read them back one at a time.

A spool is a header and then records. A record is its value's large buffers, its pickle, a table of the
buffers' offsets and sizes, and their count. An index is the same header and then, for each value, the
number of its spool and the offset and length of its record from the pickle on. All numbers are 8 bytes.
"""

import contextlib
import io
import mmap
import operator
import os
import pickle
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, SupportsIndex, overload

from . import classes, mappings, pickling, values

HEADER = b"vacate spool, format 1\n".ljust(values.ALIGNMENT)
ENTRY = struct.Struct("<3q")
INDEX_PART, FIRST_SPOOL_PART = 1, 2  # of the value that they make up

POLL_SECONDS = 0.003

Location = tuple[int, int]  # a record's offset and length


def create(path: Path) -> Path:
    with path.open("xb") as file:
        file.write(HEADER)
    return path


class Writer:
    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("ab")
        self._table: list[int] = []

    def add(self, value: Any, what: str = "result") -> Location:
        """The record is in the file on return, so that it survives this process."""
        self._table, pickled = [], io.BytesIO()
        try:
            pickling.ResultPickler(pickled, self._add_buffer).dump(value)
            pickled.write(struct.pack(f"<{len(self._table) + 1}q", *self._table, len(self._table) // 2))
            offset = self._file.tell()
            self._file.write(pickled.getbuffer())
            self._file.flush()
        except Exception as error:
            raise values.unwritable_result(error, what, value, self._path) from error
        return offset, pickled.tell()

    def _add_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        if (data := buffer.raw()).nbytes < values.LARGE:
            return True
        self._file.write(bytes(-self._file.tell() % values.ALIGNMENT))
        self._table += self._file.tell(), data.nbytes
        self._file.write(data)
        return False

    def close(self) -> None:
        self._file.close()


def dump_all(produced: Iterable[Any], path: Path, pace: "Pace | None" = None) -> None:
    """Store what a generator yields, as it comes, as a value at `path` that opens as `Items`."""
    values.remove(path)  # what a worker that crashed has left
    try:
        with create(values.part(path, INDEX_PART)).open("ab") as index:
            writer = Writer(create(values.part(path, FIRST_SPOOL_PART)))
            entries = bytearray()
            for number, value in enumerate(produced):
                entries += ENTRY.pack(0, *writer.add(value, f"yielded value {number}"))
                if pace is None or pace.may_show():
                    index.write(entries)
                    entries.clear()
                    if pace:
                        index.flush()
                        pace.wait(number + 1)
            index.write(entries)
        writer.close()
        values.dump_of_parts(Items, path, FIRST_SPOOL_PART)
    except BaseException:
        values.remove(path)
        raise


class Pace(NamedTuple):
    """For values that are read while more are being made."""

    limit_file: str  # holds the number of values that may be made before the readers have caught up
    may_show: Callable[[], bool]  # whether the values so far are complete

    def wait(self, made: int) -> None:
        with contextlib.suppress(FileNotFoundError), open(self.limit_file, "rb", buffering=0) as file:
            while made >= int.from_bytes(os.pread(file.fileno(), 8, 0), "little"):
                time.sleep(POLL_SECONDS)


def location_in(index: Path, number: int) -> tuple[int, int, int] | None:
    """An entry of an index that is still being written; None if it is not there yet."""
    with contextlib.suppress(FileNotFoundError), index.open("rb", buffering=0) as file:
        # A write need not appear all at once, and the length comes last.
        first, again = (os.pread(file.fileno(), ENTRY.size, len(HEADER) + number * ENTRY.size) for _ in range(2))
        if len(first) == ENTRY.size and first == again and ENTRY.unpack(first)[2]:
            return ENTRY.unpack(first)
    return None


def load_one(path: Path, offset: int, length: int) -> Any:
    """A copy of one value, from a spool that may still grow."""
    with path.open("rb") as file, classes.matching_by_name():
        mapped = mmap.mmap(file.fileno(), offset + length, prot=mmap.PROT_READ)
        return pickle.loads(mapped[offset:], buffers=map(bytearray, _buffers(memoryview(mapped), offset + length)[1]))


def as_list(index: memoryview, *spools: memoryview, keep_errors: bool = False) -> Sequence[Any]:
    """All the values. Their large buffers stay in the mapped files."""
    if values.opens_lazily.get():
        return Items(index, *spools)
    _check((index, *spools))
    found: list[Any] = []
    # An iterator over the view would hold on to it, and Python crashes when it collects such a pair from a traceback.
    for at in range(len(HEADER), len(index), ENTRY.size):
        number, offset, length = ENTRY.unpack_from(index, at)
        try:
            found.append(_load(spools[number], offset, length, copy=False))
        except MemoryError:
            found.clear()
            raise
        except Exception as cause:
            error = pickle.UnpicklingError(f"the value of item {len(found)} gave {type(cause).__name__}: {cause}")
            if not keep_errors:
                raise error from cause
            found.append(error)
    return found


def as_list_with_errors(index: memoryview, *spools: memoryview) -> Sequence[Any]:
    """The same, with an exception in the place of a value that cannot be read."""
    return as_list(index, *spools, keep_errors=True)


class Items(Sequence[Any]):
    """The values of a generator stage or a lazy map. Each is read from disk when it is asked for, as a new copy."""

    def __init__(self, index: Any, *spools: Any) -> None:
        self._index, *self._spools = (memoryview(part).toreadonly() for part in (index, *spools))
        _check((self._index, *self._spools))
        for part in (self._index, *self._spools):
            mappings.note_never_written(part)

    def __len__(self) -> int:
        return (len(self._index) - len(HEADER)) // ENTRY.size

    @overload
    def __getitem__(self, at: int) -> Any: ...
    @overload
    def __getitem__(self, at: slice) -> list[Any]: ...
    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self[one] for one in range(len(self))[at]]
        if not -len(self) <= (at := operator.index(at)) < len(self):
            raise IndexError(f"there is no item {at} among {len(self)}")
        number, offset, length = ENTRY.unpack_from(self._index, len(HEADER) + at % len(self) * ENTRY.size)
        with classes.matching_by_name():
            return _load(self._spools[number], offset, length, copy=True)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Items | list) and len(self) == len(other) and all(map(operator.eq, self, other))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        wrap = pickle.PickleBuffer if int(protocol) >= 5 else bytes
        return Items, tuple(map(wrap, (self._index, *self._spools)))

    def __deepcopy__(self, _: object) -> "Items":
        return self

    def __repr__(self) -> str:
        return f"<{len(self):,} items, each read on demand>"


def _check(parts: Iterable[memoryview]) -> None:
    if any(part[: len(HEADER)] != HEADER for part in parts):
        raise ValueError("its items are damaged, or are in a newer format; upgrade vacate")


def _load(spool: memoryview, offset: int, length: int, *, copy: bool) -> Any:
    table, buffers = _buffers(spool, end := offset + length)
    if not copy:
        return pickle.loads(spool[offset:end], buffers=buffers)
    value = pickle.loads(spool[offset:end], buffers=map(bytearray, buffers))
    mappings.drop_pages(spool, table[0] if table else offset, end)
    return value


def _buffers(spool: memoryview, end: int) -> tuple[tuple[int, ...], list[Any]]:
    """The table of the record that ends there, and its buffers."""
    (count,) = struct.unpack_from("<q", spool, end - 8)
    table = struct.unpack_from(f"<{2 * count}q", spool, end - 8 - 16 * count) if count else ()
    return table, [spool[at : at + size] for at, size in zip(table[::2], table[1::2], strict=True)]
