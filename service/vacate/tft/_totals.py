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
    addends = dict.fromkeys(sums, 0)
    below_numbers, count = True, 0
    for count, cells in enumerate(rows, 1):  # noqa: B007
        below_numbers = below_numbers and _number(cells[label], ".") is not None
        for place in sums:
            number = _number(cells[place[0]], place[1]) or 0
            sums[place], addends[place] = sums[place] + number, addends[place] + bool(number)
    near = [place for place in sums if math.isclose(_number(last[place[0]], place[1]) or 0, sums[place], rel_tol=1e-4)]
    all_near = bool(near) and {at for at, _ in near} == {at for at, _ in sums}
    return count > 0 and (below_numbers or all_near or any(addends[place] > 1 for place in near))


def _number(cell: str, decimal_mark: str) -> float | None:
    grouping = "," if decimal_mark == "." else "."
    try:
        return float(_NOT_OF_A_NUMBER.sub("", cell).replace(grouping, "").replace(",", "."))
    except ValueError:
        return None
