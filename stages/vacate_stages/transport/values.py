"""Store a value as a pickle, with its large buffers in a file that readers map.

A value at PATH is these files:

    PATH      the pickle (protocol 5), then a JSON table of its buffers, then the table's length in 8 bytes
    PATH.0    the buffers that this value wrote, if any
    PATH.1..  links to files of other values, for buffers that came from there and are unchanged
"""

import contextlib
import errno
import inspect
import io
import itertools
import json
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from ..preload import libraries
from . import blame, classes, mappings, pickling
from .blame import Outside, TransportError

FORMAT = 1
LARGE = 64 << 10  # smaller buffers stay inside the pickle
# Stored values and resume keys may name a public function by the module that it had in an earlier release.
MOVED_MODULES = {
    "vacate._pipeline.coordinator": "vacate._graph.coordinator",
    "vacate._leases.reservation": "vacate._core.reservation",
}
_ALIGNMENT = 64
_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS)


class _BufferStore:
    def __init__(self, path: Path, borrow: bool) -> None:
        self.table: list[tuple[int, int, int]] = []  # file, offset, length
        self._path, self._borrow = path, borrow
        self._file: IO[bytes] | None = None
        self._links: dict[mappings.Mapping, int] = {}

    def add(self, buffer: pickle.PickleBuffer) -> bool:
        """Store a buffer, or return True to leave it in the pickle."""
        data = buffer.raw()
        if data.nbytes < LARGE:
            return True
        self.table.append((*(self._link(data) or self._write(data)), data.nbytes))
        return False

    def _link(self, data: memoryview) -> tuple[int, int] | None:
        if (found := mappings.find(data)) is None:
            return None
        mapping, offset = found
        if mapping not in self._links:
            if not mapping.link(_part(self._path, len(self._links) + 1), self._borrow):
                return None
            self._links[mapping] = len(self._links) + 1
        return self._links[mapping], offset

    def _write(self, data: memoryview) -> tuple[int, int]:
        if self._file is None:
            self._file = _part(self._path, 0).open("xb")
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset = self._file.tell()
        with contextlib.suppress(OSError):  # only for speed; a full disk shows in the write
            os.posix_fallocate(self._file.fileno(), offset, data.nbytes)
        self._file.write(data)
        return 0, offset

    def close(self) -> None:
        if self._file:
            self._file.close()


def _part(path: Path, number: int) -> Path:
    return path.with_name(f"{path.name}.{number}")


def files_of(path: Path) -> list[Path]:
    links = itertools.takewhile(os.path.lexists, (_part(path, number) for number in itertools.count(1)))
    return [*filter(os.path.lexists, (path, _part(path, 0))), *links]


def remove(path: Path) -> None:
    for one in files_of(path):
        one.unlink(missing_ok=True)


def _dump(value: Any, path: Path, kind: type, borrow: bool, outside: Outside | None) -> pickling.Pickler:
    if outside:
        kind = type(kind.__name__, (kind,), {"persistent_id": staticmethod(outside)})
    buffers = _BufferStore(path, borrow)
    try:
        with contextlib.closing(buffers), path.open("xb") as file:
            pickler: pickling.Pickler = kind(file, buffers.add)
            pickler.dump(value)
            pickler.dump(list(pickler.by_value))
            table = json.dumps({"format": FORMAT, "buffers": buffers.table}).encode()
            file.write(table + len(table).to_bytes(8, "little"))
    except BaseException:
        remove(path)
        raise
    return pickler


@contextlib.contextmanager
def _explaining(what: str, path: Path, explain: Callable[[Exception], str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and (error.errno in _DISK or str(error.filename).startswith(str(path))):
            remedy = "Free some space there, or choose another place with TMPDIR or `workspace`"
            raise TransportError(f"could not write its {what} to {path.parent}: {error.strerror}. {remedy}") from error
        raise TransportError(f"cannot hand over its {what}: {explain(error)}") from error


def dump_request(
    call: tuple[Any, Sequence[Any], Mapping[str, Any]], path: Path, *, borrow: bool, outside: Outside | None = None
) -> frozenset[str] | None:
    """Store a function with its arguments. Returns what `libraries.needed_by` finds in them."""
    with _explaining("input", path, lambda error: blame.explain(error, _named(*call), pickling.Pickler, outside)):
        pickler = _dump(call, path, pickling.Pickler, borrow, outside)
    return libraries.needed_by([call[0], *pickler.definitions], pickler.by_name)


def dump_constant(value: Any, path: Path) -> frozenset[str] | None:
    """Store a value that several requests refer to. Returns the same as `dump_request`."""
    pickler = _dump(value, path, pickling.Pickler, False, None)
    return libraries.needed_by(pickler.definitions, pickler.by_name)


def dump_result(value: Any, path: Path, *, borrow: bool) -> None:
    kind = pickling.ResultPickler
    with _explaining("result", path, lambda error: blame.explain(error, [("result", value)], kind, None)):
        _dump(value, path, kind, borrow, None)


def touch_pages() -> None:
    """Run the code that loads a request and stores a result, on nothing, so that its pages are at hand."""
    pickling.ResultPickler(file := io.BytesIO()).dump((_part, [None], {"": 0}))
    pickle.Unpickler(io.BytesIO(file.getvalue())).load()
    json.loads(json.dumps({"": [_part(Path(os.devnull, ""), 0).name]}).encode())
    Path(os.devnull).open("rb").close()


def _named(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    try:
        arguments = dict(inspect.signature(function).bind_partial(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        arguments = {"args": args, **kwargs}
    return [*((f"argument {name}", value) for name, value in arguments.items()), ("the function", function)]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], buffers: Sequence[memoryview], refer: Callable[[Any], Any] | None) -> None:
        self._refer = refer
        super().__init__(file, buffers=buffers)

    def persistent_load(self, reference: Any) -> Any:
        assert self._refer
        return self._refer(reference)

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(MOVED_MODULES.get(module, module), name)


def _load(path: Path, keep_open: bool, refer: Callable[[Any], Any] | None = None) -> tuple[Any, list[Any]]:
    with path.open("rb") as file:
        file.seek(-8, os.SEEK_END)
        length = int.from_bytes(file.read(), "little")
        file.seek(-8 - length, os.SEEK_END)
        table = json.loads(file.read(length))
        if table["format"] != FORMAT:
            raise ValueError(f"{path} has format {table['format']}, and this vacate reads {FORMAT}; upgrade vacate")
        numbers = {number for number, _, _ in table["buffers"]}
        views = {number: mappings.map_file(_part(path, number), keep_open) for number in numbers}
        if any(offset + size > len(views[number]) for number, offset, size in table["buffers"]):
            raise ValueError(f"a buffer of {path} is truncated")
        file.seek(0)
        buffers = [views[number][offset : offset + size] for number, offset, size in table["buffers"]]
        unpickler = _Unpickler(file, buffers, refer)
        return unpickler.load(), unpickler.load()


def load_result(path: Path, *, temporary: bool = False) -> Any:
    """Open a stage's value. A `temporary` one stays usable, and passable, after its files are removed."""
    if temporary:
        return _load(path, keep_open=True)[0]
    with classes.matching_by_name():
        return _load(path, keep_open=False)[0]


def load_request(path: Path) -> tuple[Any, list[dict[str, Any]]]:
    """The call, and the globals of the functions in it that came by value."""
    loaded: dict[str, Any] = {}
    definitions: list[Any] = []

    def refer(reference: tuple[str, str]) -> Any:
        kind, place = reference
        if place not in loaded and kind == "result":
            loaded[place] = load_result(Path(place))
        elif place not in loaded:
            loaded[place], more = _load(Path(place), keep_open=False)
            definitions.extend(more)
        return loaded[place]

    try:
        call, own = _load(path, False, refer)
    except Exception as error:
        raise TransportError(f"could not be loaded in its worker: {type(error).__name__}: {error}") from error
    return call, pickling.settle_in_main(own + definitions)
