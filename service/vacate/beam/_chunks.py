"""Windowed values in pickled chunks, so that a bundle of any size passes through bounded memory.

A value that can change is pickled as it comes, since a DoFn may fill the same buffer again for its next one.
"""

import io
import pickle
from collections.abc import Callable, Iterator
from typing import IO, Any

from vacate_stages.transport import pickle_errors, pickling

from .._errors import StageError

_CHUNK_BYTES = 1 << 20
_BYTES_EACH = 256  # on top of its content, for a value and what may come with it
_NUMBERS = frozenset({int, float, bool, type(None)})

# Neighbours that share a tag, timestamp, windows and pane: the tag, the rest as a valueless element, and the values.
Run = tuple[str | None, Any, list[Any]]


class Chunker:
    """Collects elements, and gives each full chunk to `write` with the runs that are in it."""

    def __init__(self, write: Callable[[bytes, list[Run]], None], pickler: type[pickling.Pickler], what: str) -> None:
        self._write, self._kind, self._what = write, pickler, what
        self._classes: dict[type, int] = {}  # one that travels by value would be long to repeat in each pickle

        def persistent_id(_: object, one: object, classes: dict[type, int] = self._classes) -> int | None:
            return classes.setdefault(one, len(classes)) if isinstance(one, type) else None

        self._file = io.BytesIO()
        self._value_kind = type("Pickler", (pickler,), {"persistent_id": persistent_id})
        self._start()

    def _start(self) -> None:
        self._runs: list[Run] = []
        self._last: tuple[Any, ...] = ()
        self._values: list[Any] = []
        self._size = 0
        self._classes.clear()
        self._pickler = self._value_kind(self._file)

    def add(self, element: Any, tag: str | None = None) -> None:
        if (place := (tag, element.timestamp_micros, element.windows, element.pane_info)) != self._last:
            self._last, self._values = place, []
            self._runs.append((tag, element.with_value(None), self._values))
        if (kind := type(value := element.value)) not in _NUMBERS:
            value = value if kind is str or kind is bytes else self._pickled(value)
            self._size += len(value)
        self._values.append(value)
        self._size += _BYTES_EACH
        if self._size >= _CHUNK_BYTES:
            self.flush()

    def _pickled(self, value: object) -> bytearray:
        self._file.seek(0)
        self._file.truncate()
        try:
            self._pickler.dump(value)
        except Exception as error:
            raise StageError(f"{pickle_errors.explain(error, [(self._what, value)], self._kind, None)}.") from error
        finally:
            self._pickler.clear_memo()
        return bytearray(self._file.getbuffer())

    def flush(self) -> None:
        if self._runs:
            self._kind(file := io.BytesIO()).dump((self._runs, list(self._classes)))
            self._write(file.getvalue(), self._runs)
            self._start()


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytearray, classes: list[type]) -> None:
        self._classes = classes
        super().__init__(io.BytesIO(pickled))

    def persistent_load(self, number: int) -> type:
        return self._classes[number]


def elements_in(chunk: tuple[list[Run], list[type]]) -> Iterator[tuple[str | None, Any]]:
    """Each element of an unpickled chunk, with its tag."""
    runs, classes = chunk
    for tag, place, values in runs:
        for value in values:
            yield tag, place.with_value(_Unpickler(value, classes).load() if type(value) is bytearray else value)


def records_in(file: IO[bytes]) -> Iterator[Any]:
    """The pickles in a file, one after another."""
    file.seek(0)
    while True:
        try:
            yield pickle.load(file)
        except EOFError:
            return
