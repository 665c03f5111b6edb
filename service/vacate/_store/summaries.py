"""What a Transform job read and learned. It is kept with the transform, for notebooks and `vacate report`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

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
