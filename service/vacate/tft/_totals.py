"""Tell a spreadsheet's closing row of totals from a last row of data."""

import math
import re
from collections.abc import Iterable

_LABEL = re.compile(
    r"\s*((grand|sub)\s?)?(totals?|totale|totaal|sum|summe|gesamt(summe)?)( général| general)?\s*:?\s*", re.I
)
_NOT_OF_A_NUMBER = re.compile(r"[\s'$€£%]")


def is_labelled(cells: list[str]) -> bool:
    return len(cells) > 1 and bool(_LABEL.fullmatch(next(filter(str.strip, cells), "")))


def sums_up(last: list[str], rows: Iterable[list[str]]) -> bool:
    """Whether its label stands below numbers, or one of its cells is the sum of those above. Total is a company too."""
    label = next(at for at, cell in enumerate(last) if cell.strip())
    sums = {(at, mark): 0.0 for at in range(len(last)) for mark in ".," if _number(last[at], mark)}
    below_numbers, count = True, 0
    for count, cells in enumerate(rows, 1):  # noqa: B007
        below_numbers = below_numbers and _number(cells[label], ".") is not None
        for at, mark in sums:
            sums[at, mark] += _number(cells[at], mark) or 0
    near = (math.isclose(_number(last[at], mark) or 0, sums[at, mark], rel_tol=1e-4) for at, mark in sums)
    return count > 0 and (below_numbers or any(near))


def _number(cell: str, decimal_mark: str) -> float | None:
    grouping = "," if decimal_mark == "." else "."
    try:
        return float(_NOT_OF_A_NUMBER.sub("", cell).replace(grouping, "").replace(",", "."))
    except ValueError:
        return None
