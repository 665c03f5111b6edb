"""Find a CSV file's separator and header from its first rows. Where they allow two readings, say so."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from .cells import GAPS
from .inputs import InputError
from .request import JobArguments
from .text import Text

SEPARATORS = ",;\t|"
LONGEST_CELL = 1 << 27
_SAMPLE_ROWS = 200
_NUMBER = re.compile(r"\s*[-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?\s*")

Row = tuple[int, list[str]]  # the line on which it starts, and its cells


@dataclass(frozen=True)
class _Sample:
    separator: str
    spaced: bool  # a space follows every separator
    width: int
    titles: list[Row]  # the first rows, as far as they are too empty to look like a header
    rows: list[Row]

    @property
    def merit(self) -> tuple[bool, float, int]:
        fitting = sum(len(cells) == self.width for _, cells in self.rows)
        return self.width > 1, round(fitting / len(self.rows), 1), -len(self.titles)


class CsvLayout:
    def __init__(self, text: Text, request: JobArguments) -> None:
        csv.field_size_limit(LONGEST_CELL)
        self._text, self._request, self._path = text, request, text.name
        self._sample = sample = self._best_sample()
        self.separator, self.titles = sample.separator, sample.titles
        self.first_line, first = sample.rows[0]
        columns = request.columns
        self.header = first if columns is None or first[: len(columns)] == columns else None
        self.names = self._names()
        self._data = [row for row in sample.rows if len(row[1]) >= len(self.names) and row[1] != self.header]
        self._check_titles()
        self._check_first_rows()

    def rows(self) -> Iterator[Row]:
        """All that `skip_rows` and `skip_footer` leave."""
        return self._rows(self.separator, self._sample.spaced, strict=True)

    def has_only_numbers(self, column: int, above_line: int) -> bool:
        rows = (cells for line, cells in self.rows() if self.first_line <= line < above_line and cells != self.header)
        filled = (cells[column] for cells in rows if column < len(cells) and cells[column].strip() not in GAPS)
        return {bool(_NUMBER.fullmatch(cell)) for cell in filled} == {True}

    def _rows(self, separator: str, spaced: bool, *, strict: bool) -> Iterator[Row]:
        rows = self._parsed(separator, spaced, strict)
        return _without_last(rows, self._request.skip_footer) if self._request.skip_footer else rows

    def _parsed(self, separator: str, spaced: bool, strict: bool) -> Iterator[Row]:
        skipped = self._request.skip_rows or 0
        with contextlib.closing(self._text.lines()) as text:  # type: ignore[type-var]
            lines, line = itertools.islice(text, skipped, None), skipped + 1
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=strict)
            try:
                for cells in reader:
                    yield line, cells
                    line = skipped + reader.line_num + 1
            except csv.Error as error:
                raise InputError(
                    f"{self._path}, line {line}: {error}. A quoted cell must end with a quote just before the next "
                    "separator, and a quote inside it must be doubled."
                ) from None

    def _best_sample(self) -> _Sample:
        columns = self._request.columns
        samples = [sample for one in self._request.separator or SEPARATORS if (sample := self._sample_with(one))]
        if not samples:
            skipping = " after skip_rows and skip_footer" * bool(self._request.skip_rows or self._request.skip_footer)
            raise InputError(f"{self._path} is empty{skipping}. Remove it from the inputs.")
        samples = [one for one in samples if columns and one.width == len(columns)] or samples
        best, *others = sorted(samples, key=lambda one: (one.merit, one.width), reverse=True)
        if rivals := [other for other in others if other.merit == best.merit and other.width == best.width > 1]:
            raise InputError(
                f"{self._path}, line {best.rows[0][0]}: both {best.separator!r} and {rivals[0].separator!r} "
                "could be the separator. Say which with separator=."
            )
        return best

    def _sample_with(self, separator: str) -> _Sample | None:
        def first_rows(spaced: bool) -> list[Row]:
            rows = self._rows(separator, spaced, strict=False)
            return list(itertools.islice((row for row in rows if "".join(row[1]).strip()), _SAMPLE_ROWS))

        rows, columns = first_rows(False), self._request.columns
        later = [cell for _, cells in rows[1:] or rows for cell in cells[1:] if cell]
        # Most, not all: read without the spaces' help, a quoted cell falls apart at its own separators.
        spaced = sum(cell.startswith(" ") for cell in later) > 0.7 * len(later)
        if not (rows := first_rows(True) if spaced else rows):
            return None
        widths = collections.Counter(len(cells) for _, cells in rows)
        width, top = max(widths, key=lambda one: (widths[one], one)), 0
        while self._request.skip_rows is None and top < len(rows) - 1 and _may_be_a_title(rows[top][1], width):
            top += 1
        if columns and not any(cells[: len(columns)] == columns for _, cells in rows[: top + 1]):
            # With no header below it, a row that is wide enough is data with gaps.
            top = next((at for at in range(top) if len(rows[at][1]) >= width), top)
        return _Sample(separator, spaced, width, rows[:top], rows[top:])

    def _names(self) -> list[str]:
        sample, columns, place = self._sample, self._request.columns, f"{self._path}, line {self.first_line}"
        names = list(columns or self.header or ())
        body = [cells for _, cells in sample.rows[1:]]
        while names and not names[-1].strip() and not any("".join(cells[len(names) - 1 :]).strip() for cells in body):
            names.pop()  # a separator at the end of each line
        if columns and len(columns) > sample.width:
            raise InputError(f"{place}: columns= has {len(columns)} names, and the file {sample.width} columns.")
        return [name if name.strip() else f"column_{at}" for at, name in enumerate(names, 1)]

    def _numeric(self, rows: list[Row]) -> list[int]:
        filled = ([cells[at] for _, cells in rows if cells[at].strip() not in GAPS] for at in range(len(self.names)))
        return [at for at, cells in enumerate(filled) if cells and all(map(_NUMBER.fullmatch, cells))]

    def _check_titles(self) -> None:
        """A line is a title only if the next one is surely the header."""
        above_numbers = [self.names[at] for at in self._numeric(self._data) if self.header and self.header[at].strip()]
        has_words = bool(above_numbers) and not any(one in GAPS or _NUMBER.fullmatch(one) for one in above_numbers)
        if self.header and (self._request.columns or has_words):
            return
        for line, cells in self.titles:
            raise InputError(
                f"{self._path}, line {line}: {self.separator.join(cells)[:60]!r} may be a title, or the table's first "
                f"line. Give skip_rows={self.first_line - 1} to start at line {self.first_line}, or "
                f"skip_rows={line - 1} to start here. For a file of one column, also give a separator= that it lacks."
            )

    def _check_first_rows(self) -> None:
        """A wrong idea of where the data starts would lose a row, or turn numbers into text."""
        place, data = f"{self._path}, line {self.first_line}", self._data
        if twice := [name for name, count in collections.Counter(self.names).items() if count > 1]:
            raise InputError(f"{place}: column {twice[0]!r} appears twice. Rename one; with no header, give columns=.")
        for at in (at for at in self._numeric(data) if not self._request.columns and _NUMBER.fullmatch(self.names[at])):
            raise InputError(
                f"{place}, column {at + 1}: the name {self.names[at]!r} looks like data. "
                "Give the names with columns=[...], also if this line really is the header."
            )
        if len(data) > 2 and self._request.skip_rows is None and not any(map(_NUMBER.fullmatch, data[0][1])):
            line, cells = data[0]
            for at in (at for at in self._numeric(data[1:]) if cells[at].strip() not in GAPS):
                raise InputError(
                    f"{self._path}, line {line}, column {self.names[at]!r}: {cells[at]!r} stands above numbers, in a "
                    f"row that looks like a header or units. Give skip_rows={line - 1} if it is the header, "
                    f"skip_rows={line} with columns=[...] to leave it out, or skip_rows=0 if it is data."
                )


def _may_be_a_title(cells: list[str], width: int) -> bool:
    filled = sum(bool(cell.strip()) for cell in cells)
    if width == 1 or any(map(_NUMBER.fullmatch, cells[:1])):
        return False
    return (filled == 1 and bool(cells[0].strip())) or (len(cells) < width and filled <= width // 2)


def _without_last(rows: Iterator[Row], count: int) -> Iterator[Row]:
    """Empty rows do not count."""
    held, filled = collections.deque[Row](), 0
    for row in rows:
        held.append(row)
        filled += bool("".join(row[1]).strip())
        while filled > count:
            filled -= bool("".join(held[0][1]).strip())
            yield held.popleft()
