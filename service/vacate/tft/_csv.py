"""Read delimited text as columns of strings, with the line that each row came from.

Python's csv module does the parsing. Unlike pyarrow's reader it counts lines, takes quotes after
a space, and refuses an unclosed quote where pyarrow would swallow the rows that follow.
"""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from . import _totals
from ._cells import GAPS
from ._inputs import InputError
from ._text import Text

SEPARATORS = ",;\t|"
LONGEST_CELL = 1 << 27
_SAMPLE_ROWS = 200
_CELLS_PER_BATCH = 200_000
_NUMBER = re.compile(r"\s*[-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?\s*")

Row = tuple[int, list[str]]  # the line on which it starts, and its cells


@dataclass(frozen=True)
class _Layout:
    separator: str
    spaced: bool  # a space follows every separator
    width: int
    top: int  # the position in `sample` of the first row that belongs to the table
    sample: list[Row]

    @property
    def merit(self) -> tuple[bool, float, int]:
        fitting = sum(len(cells) == self.width for _, cells in self.sample[self.top :])
        return self.width > 1, round(fitting / len(self.sample[self.top :]), 1), -self.top


class CsvFile:
    def __init__(
        self, text: Text, columns: list[str] | None, separator: str | None, tell: Callable[[str], None]
    ) -> None:
        csv.field_size_limit(LONGEST_CELL)
        self._text, self._path, self._tell = text, text.name, tell
        self._layout = layout = self._sniff(separator, columns)
        self.separator = layout.separator
        self._first_line, first = layout.sample[layout.top]
        for line, cells in layout.sample[: layout.top]:
            tell(f"{text.name}, line {line}: skipped as a title: {self.separator.join(cells)[:60]!r}")
        self._header = first if columns is None or first[: len(columns)] == columns else None
        self.names = self._names(columns)
        self._check_first_rows(columns is None)

    def batches(self) -> Iterator[tuple[pa.RecordBatch, pa.Array]]:
        """Batches of text, each with its rows' line numbers."""
        rows = self._without_totals(self._data_rows(self._tell))
        while batch := list(itertools.islice(rows, max(1, _CELLS_PER_BATCH // len(self.names)))):
            lines, cells = zip(*batch, strict=True)
            arrays = [pa.array(column, pa.large_string()) for column in zip(*cells, strict=True)]
            yield pa.record_batch(arrays, names=self.names), pa.array(lines, pa.int64())

    def _without_totals(self, rows: Iterator[Row]) -> Iterator[Row]:
        if (last := next(rows, None)) is None:
            return
        for row in rows:
            yield last
            last = row
        if _totals.is_labelled(last[1]):
            above = (cells for line, cells in self._data_rows(lambda _: None) if line < last[0])
            place = f"{self._path}, line {last[0]}: {self.separator.join(last[1])[:60]!r}"
            if _totals.sums_up(last[1], above):
                return self._tell(f"{place} is skipped as a row of totals")
            self._tell(f"{place} looks like a row of totals, but no cell is its column's sum, so it is read as data")
        yield last

    def _data_rows(self, tell: Callable[[str], None]) -> Iterator[Row]:
        width, empty = len(self.names), 0
        for line, cells in self._rows(self.separator, self._layout.spaced):
            if line < self._first_line:
                continue
            if not any(cells) or (len(cells) == 1 and cells[0].isspace()):
                empty += len(cells) > 1 or width == 1
            elif cells == self._header and (line == self._first_line or width > 1):
                if line > self._first_line:
                    tell(f"{self._path}, line {line}: skipped, since it repeats the header")
            elif len(cells) == width:
                yield line, cells
            elif len(cells) > width and not "".join(cells[width:]).strip():
                yield line, cells[:width]
            else:
                where = (
                    f"column {self.names[len(cells)]!r} is missing"
                    if len(cells) < width
                    else f"column {width + 1} is extra"
                )
                raise InputError(
                    f"{self._path}, line {line}: {where}; the row has {len(cells)} cells, and the table {width}. "
                    f"Mend or remove the row, and put quotes around cells that contain {self.separator!r}."
                )
        if empty:
            tell(f"{self._path}: skipped {empty} rows in which every cell is empty")

    def _rows(self, separator: str, spaced: bool, strict: bool = True) -> Iterator[Row]:
        with contextlib.closing(self._text.lines()) as text:  # type: ignore[type-var]
            reader, line = csv.reader(text, delimiter=separator, skipinitialspace=spaced, strict=strict), 1
            try:
                for cells in reader:
                    yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                raise InputError(
                    f"{self._path}, line {line}: {error}. A quoted cell must end with a quote just before the next "
                    "separator, and a quote inside it must be doubled."
                ) from None

    def _sniff(self, separator: str | None, columns: list[str] | None) -> _Layout:
        layouts = [layout for one in separator or SEPARATORS if (layout := self._try(one, columns))]
        if not layouts:
            raise InputError(f"{self._path} is empty. Remove it from the inputs.")
        layouts = [one for one in layouts if columns and one.width == len(columns)] or layouts
        best, *others = sorted(layouts, key=lambda layout: layout.merit, reverse=True)
        if rivals := [other for other in others if other.merit == best.merit and other.width == best.width > 1]:
            raise InputError(
                f"{self._path}, line {best.sample[best.top][0]}: both {best.separator!r} and {rivals[0].separator!r} "
                "could be the separator. Say which with separator=."
            )
        return max((one for one in layouts if one.merit == best.merit), key=lambda layout: layout.width)

    def _try(self, separator: str, columns: list[str] | None) -> _Layout | None:
        def sample(spaced: bool) -> list[Row]:
            with contextlib.closing(self._rows(separator, spaced, strict=False)) as rows:  # type: ignore[type-var]
                return list(itertools.islice((row for row in rows if "".join(row[1]).strip()), _SAMPLE_ROWS))

        rows, trimmed = sample(False), sample(True)
        later = [cell for _, cells in rows[1:] or rows for cell in cells[1:] if cell]
        # Most, not all: read without the spaces' help, a quoted cell falls apart at its own separators.
        spaced = sum(cell.startswith(" ") for cell in later) > 0.7 * len(later)
        if not (rows := trimmed if spaced else rows):
            return None
        widths = collections.Counter(len(cells) for _, cells in rows)
        width = max(widths, key=lambda one: (widths[one], one))
        top = 0
        while top < len(rows) - 1 and width > 1 and _is_title(rows[top][1], width):
            top += 1
        if columns and not any(cells[: len(columns)] == columns for _, cells in rows[: top + 1]):
            # With no header below it, a row that is wide enough is data with gaps, not a title.
            top = next((at for at in range(top) if len(rows[at][1]) >= width), top)
        return _Layout(separator, spaced, width, top, rows)

    def _names(self, columns: list[str] | None) -> list[str]:
        layout, place = self._layout, f"{self._path}, line {self._first_line}"
        names = list(columns or self._header or ())
        body = [cells for _, cells in layout.sample[layout.top + 1 :]]
        while names and not names[-1].strip() and not any("".join(cells[len(names) - 1 :]).strip() for cells in body):
            names.pop()  # a separator at the end of each line
        if columns and len(columns) > layout.width:
            raise InputError(f"{place}: columns= has {len(columns)} names, and the file {layout.width} columns.")
        names = [name if name.strip() else f"column_{at}" for at, name in enumerate(names, 1)]
        if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
            raise InputError(f"{place}: column {twice[0]!r} appears twice. Rename one; with no header, give columns=.")
        return names

    def _check_first_rows(self, header_is_a_guess: bool) -> None:
        """A wrong idea of where the data starts would lose a row, or turn numbers into text."""
        rows = self._layout.sample[self._layout.top :]
        data = [
            row for row in rows[self._header is not None :] if len(row[1]) >= len(self.names) and row[1] != self._header
        ]

        def numeric(rows: list[Row]) -> list[int]:
            filled = {
                at: [cells[at] for _, cells in rows if cells[at].strip() not in GAPS] for at in range(len(self.names))
            }
            return [at for at, cells in filled.items() if cells and all(map(_NUMBER.fullmatch, cells))]

        if (
            header_is_a_guess
            and (at := next((at for at in numeric(data) if _NUMBER.fullmatch(self.names[at])), -1)) >= 0
        ):
            raise InputError(
                f"{self._path}, line {self._first_line}, column {at + 1}: the name {self.names[at]!r} looks like data. "
                "Give the names with columns=[...], also if this line really is the header."
            )
        if len(data) > 2 and not any(map(_NUMBER.fullmatch, data[0][1])):
            line, cells = data[0]
            for at in (at for at in numeric(data[1:]) if cells[at].strip() not in GAPS):
                raise InputError(
                    f"{self._path}, line {line}, column {self.names[at]!r}: {cells[at]!r} stands above numbers, in a "
                    "row that looks like a header or units. Leave one header line, equal to columns= if you give that."
                )


def _is_title(cells: list[str], width: int) -> bool:
    filled = sum(bool(cell.strip()) for cell in cells)
    if any(map(_NUMBER.fullmatch, cells[:1])):
        return False
    return (filled == 1 and bool(cells[0].strip())) or (len(cells) < width and filled <= width // 2)
