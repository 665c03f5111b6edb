"""What a Transform job read and learned. It is kept with the transform, for notebooks and `vacate report`."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

from .._text import html_table, shortened
from .files import from_json, write_json

FOLDER = "transform"  # within the stage's output folder
_FILE = "vacate-summary.json"


class Learned(msgspec.Struct):
    step: str  # Transform's name for the call in the function, such as scale_to_z_score_1
    columns: list[str]  # the input columns that its values come from
    what: str
    value: str  # as it is shown
    numbers: list[int | float] | None = None  # 0.2.0 kept only the text

    def as_data(self) -> Any:
        """None if only the start of a long list was kept."""
        numbers = self.numbers
        if numbers is None and not self.value.endswith(" more"):
            words = (word.replace(",", "") for word in self.value.split(", ") if word)
            numbers = [int(word) if word.lstrip("-").isdecimal() else float(word) for word in words]
        return numbers[0] if numbers and len(numbers) == 1 and self.what != "boundaries" else numbers


class Vocabulary(msgspec.Struct):
    file: str
    has_counts: bool = False
    of_integers: bool = False


class Summary(msgspec.Struct):
    format: Literal[1] = 1
    rows: dict[str, int] = {}
    gaps: dict[str, dict[str, int]] = {}  # by column, then by split
    learned: list[Learned] = []
    vocabularies: dict[str, Vocabulary] | None = None  # None if an earlier release analysed the data

    def store(self, transform_dir: Path) -> None:
        write_json(transform_dir / _FILE, self)

    def by_column(self) -> dict[str, dict[str, Any]]:
        """What comes from several columns, or would replace a figure of its column, goes under its step's name."""
        found: dict[str, dict[str, Any]] = {}
        for one in self.learned:
            numbered = (f"{one.step} ({number})" for number in itertools.count(2))
            names = itertools.chain(one.columns if len(one.columns) == 1 else (), [one.step], numbered)
            name = next(name for name in names if one.what not in found.get(name, ()))
            found.setdefault(name, {})[one.what] = one.as_data()
        return found

    def tables(self) -> Iterator[tuple[list[str], list[list[str]]]]:
        """The summary as tables, each with its headings."""
        rows = [["rows", *(f"{count:,}" for count in self.rows.values())]]
        rows += [[f"gaps in {name}", *(f"{one[split]:,}" for split in self.rows)] for name, one in self.gaps.items()]
        yield ["", *self.rows], rows
        if self.learned:
            cells = [[shortened(", ".join(one.columns), 80), one.step, one.what, one.value] for one in self.learned]
            yield ["from columns", "step", "learned", "value"], cells

    def html(self) -> str:
        return "<br>".join(html_table(*table) for table in self.tables())


def stored_in(transform_dir: str | Path) -> Summary | None:
    try:
        return from_json(Path(transform_dir, _FILE).read_bytes(), Summary)
    except OSError:
        return None
