"""Read delimited text as columns of strings, with the line that each row came from.

Python's csv module does the parsing. Unlike pyarrow's reader it counts lines, takes quotes after
a space, and refuses an unclosed quote where pyarrow would swallow the rows that follow.
"""

import collections
import itertools
import re
from collections.abc import Callable, Iterator

import pyarrow as pa

from .csv_layout import CsvLayout, Row
from .inputs import InputError
from .request import JobArguments
from .text import Text

_CELLS_PER_BATCH = 200_000
_LAST_ROWS = 5  # among which a row of totals is looked for, since notes may follow it
_TOTAL = re.compile(
    r"\s*((grand|sub)\s?)?(totals?|totale|totaal|sum|summe|gesamt(summe)?|итого|合計|合计)( g[eé]n[eé]ral)?\s*:?\s*",
    re.I,
)


class CsvFile:
    def __init__(self, text: Text, request: JobArguments, tell: Callable[[str], None]) -> None:
        self._path, self._request, self._tell = text.name, request, tell
        self._layout = CsvLayout(text, request)
        self.names, self.separator = self._layout.names, self._layout.separator
        header = self._layout.header
        self.row_numbers = self.names[0] if header and not header[0].strip() else None  # as pandas and R write them
        for row in self._layout.titles:
            tell(f"{self._shown(row)} is skipped as a title")

    def batches(self) -> Iterator[tuple[pa.RecordBatch, pa.Array]]:
        """Batches of text, each with its rows' line numbers."""
        rows = self._data_rows() if self._request.skip_footer is not None else self._without_totals(self._data_rows())
        while batch := list(itertools.islice(rows, max(1, _CELLS_PER_BATCH // len(self.names)))):
            lines, cells = zip(*batch, strict=True)
            arrays = [pa.array(column, pa.large_string()) for column in zip(*cells, strict=True)]
            yield pa.record_batch(arrays, names=self.names), pa.array(lines, pa.int64())

    def _shown(self, row: Row) -> str:
        return f"{self._path}, line {row[0]}: {self.separator.join(row[1])[:60]!r}"

    def _without_totals(self, rows: Iterator[Row]) -> Iterator[Row]:
        last = collections.deque(itertools.islice(rows, _LAST_ROWS))
        for row in rows:
            yield last.popleft()
            last.append(row)
        for at, (line, cells) in enumerate(last):
            label = next((column for column, cell in enumerate(cells) if cell.strip()), 0)
            below = [row for _, row in itertools.islice(last, at + 1, None)]
            only_notes_below = all(sum(map(bool, row)) == 1 for row in below)
            if not (_TOTAL.fullmatch(cells[label]) and any(map(str.isdigit, "".join(cells))) and only_notes_below):
                yield line, cells
            elif not below and self._layout.has_only_numbers(label, line):
                self._tell(
                    f"{self._shown(last[at])} is skipped as a row of totals, since its label stands below numbers"
                )
            else:
                raise InputError(
                    f"{self._shown(last[at])} may be a row of totals, or data. "
                    f"Give skip_footer={len(last) - at} to leave it out, or skip_footer=0 to keep it."
                )

    def _data_rows(self) -> Iterator[Row]:
        width, header, first_line, empty = len(self.names), self._layout.header, self._layout.first_line, 0
        expects_gaps = self._request.fill.keys() >= set(self.names)
        for line, cells in self._layout.rows():
            if line < first_line:
                continue
            if not any(cells) and max(len(cells), 1) == width and (expects_gaps or cells == [""]):
                yield line, [""] * width  # a pair of quotes is how a lone gap is written
            elif not any(cells) or (len(cells) == 1 and cells[0].isspace()):
                empty += len(cells) > 1 or width == 1
            elif cells == header and (line == first_line or width > 1):
                if line > first_line:
                    self._tell(f"{self._path}, line {line}: skipped, since it repeats the header")
            elif len(cells) == width:
                yield line, cells
            elif len(cells) > width and not "".join(cells[width:]).strip():
                yield line, cells[:width]
            else:
                short = len(cells) < width
                where = f"column {self.names[len(cells)]!r} is missing" if short else f"column {width + 1} is extra"
                raise InputError(
                    f"{self._path}, line {line}: {where}; the row has {len(cells)} cells, and the table {width}. "
                    f"Mend the row, and put quotes around cells that contain {self.separator!r}. "
                    "For notes above or below the table, give skip_rows= or skip_footer=."
                )
        if empty:
            self._tell(f"{self._path}: skipped {empty} rows in which every cell is empty")
