"""How the analysed data was read. It is kept with the transform, so that new rows are read the same way."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from ..._store.files import from_json, write_json

_FILE = "vacate.json"


class Recipe(msgspec.Struct):
    format: Literal[1] = 1
    text_gaps: tuple[str, ...] = ()
    defaults: dict[str, list[Any]] = {}  # from a feature_spec; bytes are stored as text
    fill: dict[str, int | float | str] = {}
    blank: list[str] = []  # columns that could not be read, and that the function does not use
    rounded: list[str] = []  # columns that the user has made float32
    short_times: bool = False  # the first release wrote as many decimals as a timestamp's unit has

    def store(self, transform_dir: Path) -> None:
        write_json(transform_dir / _FILE, self)


def stored_in(transform_dir: str) -> Recipe:
    if not (path := Path(transform_dir, _FILE)).exists():
        return Recipe()
    if (stored := from_json(path.read_bytes(), Recipe)) is None:
        raise ValueError(f"{path} is damaged, or is not in format 1; upgrade vacate, or analyse the data again")
    return stored


def as_stored(values: Sequence[Any]) -> list[Any]:
    return [one.decode(errors="surrogateescape") if isinstance(one, bytes) else one for one in values]


def as_given(values: Sequence[Any]) -> list[Any]:
    return [one.encode(errors="surrogateescape") if isinstance(one, str) else one for one in values]
