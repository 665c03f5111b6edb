"""Side inputs on their way to a worker. One that stays keeps each value for as long as bundles use it."""

import collections
import hashlib
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any, NamedTuple

from vacate_stages.transport import pickling


class Place(NamedTuple):
    offset: int
    digest: bytes


Table = dict[Any, list[Place]]  # for each window, or for None if the side inputs have no windows


class Writer:
    """Constant values are at the file's start, and stay. The others follow, for one bundle at a time."""

    def __init__(self, file: IO[bytes], constant: Sequence[bool]) -> None:
        self._file, self._constant = file, constant
        self._kept: dict[int, Place] = {}
        self._end = 0
        self._hash = hashlib.sha256()

    def table(self, sides: Mapping[Any, Sequence[Any]]) -> Table:
        self._file.seek(self._end)
        self._file.truncate()
        for at, value in enumerate(next(iter(sides.values()), ())):
            if self._constant[at] and at not in self._kept:
                self._kept[at], self._end = self._add(value), self._file.tell()
        table = {
            window: [self._kept.get(at) or self._add(value) for at, value in enumerate(values)]
            for window, values in sides.items()
        }
        self._file.flush()
        return table

    def _add(self, value: Any) -> Place:
        offset, self._hash = self._file.tell(), hashlib.sha256()
        sink: Any = self
        pickling.Pickler(sink).dump(value)
        return Place(offset, self._hash.digest())

    def write(self, data: Any) -> None:
        data = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self._hash.update(data)
        self._file.write(data)


class View:
    """One side input, as Beam's DoFnRunner reads it."""

    def __init__(self, values: Mapping[Any, Any], windowed: bool) -> None:
        self._values, self._windowed = values, windowed

    def __getitem__(self, window: Any) -> Any:
        return self._values[window if self._windowed else None]

    def is_globally_windowed(self) -> bool:
        return not self._windowed


class Reader:
    def __init__(self, multimaps: Sequence[bool], windowed: bool) -> None:
        self._multimaps, self._windowed = multimaps, windowed
        self._values: dict[tuple[int, bytes], Any] = {}

    def views(self, file: IO[bytes], table: Table) -> list[View]:
        wanted = {(at, place.digest): place.offset for places in table.values() for at, place in enumerate(places)}
        if wanted:  # an empty bundle has none
            self._values = {key: value for key, value in self._values.items() if key in wanted}
        for at, digest in wanted.keys() - self._values.keys():
            file.seek(wanted[at, digest])
            value = pickle.load(file)
            self._values[at, digest] = _multimap(value) if self._multimaps[at] else value
        return [
            View({window: self._values[at, places[at].digest] for window, places in table.items()}, self._windowed)
            for at in range(len(self._multimaps))
        ]


def _multimap(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    found = collections.defaultdict(list)
    for key, value in pairs:
        found[key].append(value)
    return found
