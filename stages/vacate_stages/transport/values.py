"""Store a value as a pickle, with its large buffers in a file that readers map.

A value at PATH is these files:

    PATH      the pickle (protocol 5), then a JSON table of its buffers, then the table's length in 8 bytes
    PATH.0    the buffers that this value wrote, if any
    PATH.1..  links to files of other values, for buffers that came from there and are unchanged

In format 2, the table may name other values' files by their paths, in place of such links.

A small value that is read at once need not touch the disk. Its pickle then travels *inline*, in a message.
"""

import contextlib
import contextvars
import errno
import functools
import inspect
import io
import itertools
import json
import operator
import os
import pickle
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from .. import reach
from ..inheritance import module_data
from ..inheritance.placing import ModuleData, Where
from ..preload import needs
from . import classes, mappings, pickle_errors, pickling
from .pickle_errors import Outside, TransportError

FORMAT = 1
_FORMAT_WITH_PATHS = 2
LARGE = 64 << 10  # smaller buffers stay inside the pickle
# Stored values and resume keys may name a public function by the module that it had in an earlier release.
MOVED_MODULES = {
    "vacate._pipeline.coordinator": "vacate._graph.coordinator",
    "vacate.tft._inputs": "vacate.tft._reading.inputs",
    "vacate._leases.reservation": "vacate._core.reservation",
}
ALIGNMENT = 64
TOO_LARGE = "does not fit in RAM. If it is a map's, give that map lazy=True, which reads each value on demand"
CANNOT_OPEN = "could not open its input"  # in a message, before that input's path
_NO_SUCH_PART = "vacate: there is no such part as"
_MOST_INLINE = 32 << 10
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
            if not mapping.link(part(self._path, len(self._links) + 1), self._borrow):
                return None
            self._links[mapping] = len(self._links) + 1
        return self._links[mapping], offset

    def _write(self, data: memoryview) -> tuple[int, int]:
        if self._file is None:
            self._file = part(self._path, 0).open("xb")
        self._file.write(bytes(-self._file.tell() % ALIGNMENT))
        offset = self._file.tell()
        with contextlib.suppress(OSError):  # only for speed; a full disk shows in the write
            os.posix_fallocate(self._file.fileno(), offset, data.nbytes)
        self._file.write(data)
        return 0, offset

    def close(self) -> None:
        if self._file:
            self._file.close()


def part(path: Path, number: int) -> Path:
    return path.with_name(f"{path.name}.{number}")


def files_of(path: Path) -> list[Path]:
    links = itertools.takewhile(os.path.lexists, (part(path, number) for number in itertools.count(1)))
    return [*filter(os.path.lexists, (path, part(path, 0))), *links]


def remove(path: Path) -> None:
    for one in files_of(path):
        one.unlink(missing_ok=True)


class _Sink:
    """A file that is made only once it has more than `room` bytes."""

    def __init__(self, path: Path, room: int) -> None:
        self.held = bytearray()
        self.file: IO[bytes] | None = None
        self._path, self._room = path, room

    def write(self, data: Any) -> None:
        if self.file is None and len(self.held) + memoryview(data).nbytes <= self._room:
            self.held += data
        else:
            self.open().write(data)

    def open(self) -> IO[bytes]:
        if self.file is None:
            self.file = self._path.open("xb")
            self.file.write(self.held)
        return self.file

    def close(self) -> None:
        if self.file:
            self.file.close()


def _dump(
    value: Any,
    path: Path,
    kind: type,
    *,
    borrow: bool = False,
    inline: bool = False,
    outside: Outside | None = None,
    then: Callable[[pickling.Pickler], Any] | None = None,
) -> tuple[Any, bytes | None]:
    """Gives its pickler, and the pickle too if that may go `inline` and is small enough.

    `then` makes a second value from what the pickler has met in the first.
    """
    if outside:
        kind = type(kind.__name__, (kind,), {"persistent_id": staticmethod(outside)})
    buffers, sink = _BufferStore(path, borrow), _Sink(path, _MOST_INLINE if inline else 0)
    try:
        with contextlib.closing(buffers), contextlib.closing(sink):
            pickler: pickling.Pickler = kind(sink, buffers.add)
            pickler.dump(value)
            if then:
                pickler.dump(then(pickler))
            pickler.dump(list(pickler.by_value))
            if sink.file is None and not buffers.table:
                return pickler, bytes(sink.held)
            sink.open().write(_ending(buffers.table))
    except BaseException:
        remove(path)
        raise
    return pickler, None


def _ending(table: Sequence[tuple[int, int, int]], paths: Mapping[int, str] = {}) -> bytes:
    more = {"format": _FORMAT_WITH_PATHS, "paths": paths} if paths else {}
    text = json.dumps({"format": FORMAT, "buffers": table} | more).encode()
    return text + len(text).to_bytes(8, "little")


def store_inline(pickled: bytes, path: Path) -> None:
    path.write_bytes(pickled + _ending([]))


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def dump_of_parts(function: Callable[..., Any], path: Path, count: int, elsewhere: Mapping[int, Path] = {}) -> None:
    """Store a value that opens as `function` of the files PATH.1 to PATH.count, or those `elsewhere`, mapped whole."""
    call = _Call(function, tuple(pickle.PickleBuffer(bytearray()) for _ in range(count)))
    table = [(number, 0, elsewhere.get(number, part(path, number)).stat().st_size) for number in range(1, count + 1)]
    paths = {number: os.path.relpath(one, path.parent) for number, one in elsewhere.items()}
    path.write_bytes(pickle.dumps(call, 5, buffer_callback=lambda _: False) + pickle.dumps([]) + _ending(table, paths))


def _unwritable(error: Exception, what: str, path: Path, explain: Callable[[], str]) -> TransportError:
    if isinstance(error, OSError) and (error.errno in _DISK or str(error.filename).startswith(str(path))):
        remedy = "Free some space there, or choose another place with TMPDIR or `workspace`"
        return TransportError(f"could not write its {what} to {path.parent}: {error.strerror}. {remedy}")
    return TransportError(f"cannot hand over its {what}: {explain()}")


def unwritable_result(error: Exception, what: str, value: Any, path: Path) -> TransportError:
    kind = pickling.ResultPickler
    return _unwritable(error, what, path, lambda: pickle_errors.explain(error, [("result", value)], kind, None))


class Written(NamedTuple):
    request: bytes | str  # inline, or its path
    pickler: pickling.RequestPickler
    data: ModuleData

    def libraries(self, function: Any) -> frozenset[str] | None:
        """What `needs.needed_by` finds in the request."""
        return needs.needed_by([function, *self.pickler.definitions], self.pickler.by_name)


def dump_request(
    call: tuple[Any, Sequence[Any], Mapping[str, Any]],
    path: Path,
    *,
    borrow: bool,
    outside: Outside | None = None,
    called: Any = None,
    setup: Callable[[], object] | None = None,
    code: Sequence[Any] = (),
    placed: Collection[Where] = (),
) -> Written:
    """Store a function with its arguments, and the data that their code and any other `code` reach in modules.

    `called` is the function that a message names the arguments by, if it is another. The worker already has `placed`.
    """
    data = module_data.NONE

    def reached_data(pickler: pickling.Pickler) -> ModuleData | None:
        nonlocal data
        if roots := [*code, *pickler.definitions]:
            data = module_data.find(reach.Reached(roots), but=placed)
        return data if data.places else None

    kind = pickling.RequestPickler
    try:
        pickler, inline = _dump(
            (call, setup), path, kind, borrow=borrow, inline=True, outside=outside, then=reached_data
        )
    except Exception as error:
        named = *_named(called or call[0], *call[1:]), ("its setup", setup)
        explain = functools.partial(pickle_errors.explain, error, named, kind, outside)
        raise _unwritable(error, "input", path, explain) from error
    return Written(str(path) if inline is None else inline, pickler, data)


def dump_constant(value: Any, path: Path) -> frozenset[str] | None:
    """Store a value that several requests refer to. Returns what `needs.needed_by` finds in it."""
    pickler, _ = _dump(value, path, pickling.RequestPickler)
    return needs.needed_by(pickler.definitions, pickler.by_name)


def survey(value: Any, outside: Outside | None = None) -> pickling.RequestPickler:
    """What a request would meet in the value, as far as it can be pickled. Nothing is written."""
    kind: Any = pickling.RequestPickler
    if outside:
        kind = type(kind.__name__, (kind,), {"persistent_id": staticmethod(outside)})
    pickler: pickling.RequestPickler = kind(pickle_errors.Nowhere(), lambda _: False)
    with contextlib.suppress(Exception):
        pickler.dump(value)
    return pickler


def dump_result(value: Any, path: Path, *, temporary: bool) -> bytes | None:
    """Gives a small `temporary` value inline, and stores any other."""
    try:
        return _dump(value, path, pickling.ResultPickler, borrow=temporary, inline=temporary)[1]
    except Exception as error:
        raise unwritable_result(error, "result", value, path) from error


def touch_pages() -> None:
    """Run the code that loads a request and stores a result, on nothing, so that its pages are at hand."""
    pickling.ResultPickler(file := io.BytesIO()).dump((part, [None], {"": 0}))
    pickle.Unpickler(io.BytesIO(file.getvalue())).load()
    json.loads(json.dumps({"": [part(Path(os.devnull, ""), 0).name]}).encode())
    Path(os.devnull).open("rb").close()


def named_arguments(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(inspect.signature(function).bind_partial(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        return {"args": args, **kwargs}


def _named(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    arguments = named_arguments(function, args, kwargs)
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


def _load(path: Path | bytes, keep_open: bool, refer: Callable[[Any], Any] | None = None, count: int = 2) -> list[Any]:
    """Its pickles, of which the last lists the code that came by value."""
    if isinstance(path, bytes):
        unpickler = _Unpickler(io.BytesIO(path), (), refer)
        return [unpickler.load() for _ in range(count)]
    with path.open("rb") as file:
        file.seek(-8, os.SEEK_END)
        length = int.from_bytes(file.read(), "little")
        file.seek(-8 - length, os.SEEK_END)
        table = json.loads(file.read(length))
        if table["format"] not in (FORMAT, _FORMAT_WITH_PATHS):
            raise ValueError(f"{path} has format {table['format']}, which this vacate cannot read; upgrade vacate")
        paths = {int(number): path.parent / one for number, one in table.get("paths", {}).items()}
        numbers = {number for number, _, _ in table["buffers"]}
        views = {number: mappings.map_file(paths.get(number, part(path, number)), keep_open) for number in numbers}
        if any(offset + size > len(views[number]) for number, offset, size in table["buffers"]):
            raise ValueError(f"a buffer of {path} is truncated")
        file.seek(0)
        buffers = [views[number][offset : offset + size] for number, offset, size in table["buffers"]]
        unpickler = _Unpickler(file, buffers, refer)
        return [unpickler.load() for _ in range(count)]


# A map's value is stored in one way. Whether it opens as a list is decided only then, so that resume ignores `lazy`.
opens_lazily = contextvars.ContextVar("opens_lazily", default=False)


def load_result(path: Path | bytes, *, temporary: bool = False, lazy: bool = False) -> Any:
    """Open a stage's value. A `temporary` one stays usable, and passable, after its files are removed."""
    before = opens_lazily.set(lazy)
    try:
        with contextlib.nullcontext() if temporary else classes.matching_by_name():
            return _load(path, keep_open=temporary)[0]
    finally:
        opens_lazily.reset(before)


def part_of(value: Any, keys: Sequence[Any], node: str) -> Any:
    try:
        return functools.reduce(operator.getitem, keys, value)
    except (LookupError, TypeError) as error:
        error.add_note(f"{_NO_SUCH_PART} {node}.")
        raise


class Loaded(NamedTuple):
    call: tuple[Any, Sequence[Any], Mapping[str, Any]]
    setup: Callable[[], object] | None
    data: ModuleData | None
    namespaces: list[dict[str, Any]]  # the globals of the functions that came by value


def load_request(request: bytes | str) -> Loaded:
    loaded: dict[str, Any] = {}
    definitions: list[Any] = []

    def refer(reference: tuple[Any, ...]) -> Any:
        kind, place, *path = reference
        if place not in loaded and kind in ("result", "lazy result"):
            try:
                loaded[place] = load_result(Path(place), lazy=kind == "lazy result")
            except MemoryError as error:
                raise TransportError(f"has an input that {TOO_LARGE}") from error
            except Exception as error:
                raise TransportError(f"{CANNOT_OPEN} {place}: {type(error).__name__}: {error}") from error
        elif place not in loaded:
            loaded[place], more = _load(Path(place), keep_open=False)
            definitions.extend(more)
        return part_of(loaded[place], *path) if path else loaded[place]

    try:
        (call, setup), data, own = _load(request if isinstance(request, bytes) else Path(request), False, refer, 3)
    except Exception as error:
        if isinstance(error, TransportError) or any(
            note.startswith(_NO_SUCH_PART) for note in getattr(error, "__notes__", ())
        ):
            raise
        raise TransportError(f"could not be loaded in its worker: {type(error).__name__}: {error}") from error
    return Loaded(call, setup, data, pickling.settle_in_main(own + definitions) if own or definitions else [])
