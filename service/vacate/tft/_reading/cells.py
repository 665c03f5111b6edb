"""Tell from all of a text column's cells what it holds, and turn the cells into numbers."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from .inputs import InputError

GAPS = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NULL", "null"})

_SPACE = r"[ \x{a0}\x{202f}]"
_SPACED_DIGITS = rf"[-+]?(\d+|[1-9]\d{{0,2}}(({_SPACE}|['’])\d{{3}})+)"  # noqa: RUF001
_EXPONENT = r"([eE][-+]?\d+)?"
# The ways to write a number, as patterns for a whole cell. A column must keep to one.
_STYLES = {
    "integer": r"[-+]?\d+",
    "point": rf"[-+]?((\d+\.?\d*|\.\d+){_EXPONENT}|(?i:inf|infinity|nan))",
    "comma": rf"[-+]?\d+(,\d+)?{_EXPONENT}",
    "grouped": r"[-+]?(\d+|[1-9]\d{0,2}(,\d{3})+)",
    "grouped point": r"[-+]?(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?",
    "grouped comma": r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?",
    "spaced": _SPACED_DIGITS,
    "spaced point": rf"{_SPACED_DIGITS}(\.\d+)?",
    "spaced comma": rf"{_SPACED_DIGITS}(,\d+)?",
}
WHOLE_STYLES = ("integer", "grouped", "spaced")
_CURRENCY = r"([$€£¥₹₩]|(US|R|A|C)\$|USD|EUR|GBP|CHF|JPY)"
_UNIT = rf"{_SPACE}?(%|‰|°[CF]?|{_CURRENCY}|[kcm]?[gml]|lbs?|oz|ms|[KMGT]i?B)|{_SPACE}[\pL°][\pL²³/.]{{0,6}}"
# Numbers as they are shown to people: with a unit, a currency, or brackets for a minus.
_DRESSED = rf"^[-+(]?({_CURRENCY}{_SPACE}?)?[-+]?\d+(([.'’]|{_SPACE})\d{{3}}|,\d{{2,3}})*([.,]\d+)?({_UNIT})?[-)]?$"  # noqa: RUF001
_ANY_NUMBER = f"{_DRESSED}|^({_STYLES['point']})$"
_SPREADSHEET_ERROR = r"^#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!|#+)$"
_LEADING_ZERO = r"^[-+]?0\d[\d.,]*$"

Place = Callable[[int], str]  # names the file, line and column of a row of the batch


@dataclass
class TextProfile:
    """What one column of one CSV file has shown so far."""

    separator: str
    styles: set[str] = field(default_factory=lambda: set(_STYLES))
    numbers: int = 0  # how many different cells of each batch look like one, added up
    words: int = 0  # and how many do not
    first_gap: str | None = None
    spelled_gap: bool = False  # "NA" or the like, as opposed to an empty cell
    first_text: str | None = None  # where it stopped being numeric
    first_empty: str | None = None
    too_long: str | None = None  # for int64
    first_mark: str | None = None  # the first cell with a comma or a point
    first_space: str | None = None  # between groups of digits
    identifier: bool = False  # digits that a number would not keep: leading zeros, or too many

    def add(self, column: pa.Array, place: Place) -> None:
        if self.first_empty is None and (row := pc.index(column, "").as_py()) >= 0:
            self.first_empty = place(row)
        cells = _tidied(pc.unique(column))
        is_gap = pc.is_in(cells, pa.array(GAPS, cells.type))

        def first(mask: pa.Array) -> str:
            row = pc.index(pc.is_in(_tidied(column), cells.filter(mask)), True).as_py()
            return f"{place(row)}: {column[row].as_py()[:60]!r}"

        if pc.any(is_gap).as_py():
            self.first_gap = self.first_gap or first(is_gap)
            self.spelled_gap |= any(cells.filter(is_gap).to_pylist())
        cells = cells.filter(pc.invert(is_gap))
        numbers = pc.sum(pc.match_substring_regex(cells, _ANY_NUMBER), min_count=0).as_py()
        errors = pc.sum(pc.match_substring_regex(cells, _SPREADSHEET_ERROR), min_count=0).as_py()
        self.numbers, self.words = self.numbers + numbers, self.words + len(cells) - numbers - errors
        self.identifier |= bool(pc.any(pc.match_substring_regex(cells, _LEADING_ZERO)).as_py())
        for style in sorted(self.styles, key=lambda style: style == "point"):
            misfits = pc.invert(pc.match_substring_regex(cells, f"^({_STYLES[style]})$"))
            if pc.any(misfits).as_py():
                self.styles.discard(style)
                if not self.styles:
                    words = pc.invert(pc.match_substring_regex(cells, _ANY_NUMBER))
                    self.first_text = first(words if pc.any(words).as_py() else misfits)
        if (
            self.styles
            and self.first_mark is None
            and pc.any(marked := pc.match_substring_regex(cells, "[.,]")).as_py()
        ):
            self.first_mark = first(marked)
        if (
            "spaced" in self.styles
            and not self.first_space
            and pc.any(spaced := pc.match_substring(cells, " ")).as_py()
        ):
            self.first_space = first(spaced)
        if "integer" in self.styles:
            long = cells.filter(pc.greater(pc.utf8_length(cells), 18)).to_pylist()
            if beyond := [cell for cell in long if len(cell) > 21 or not -(2**63) <= int(cell) < 2**63]:
                self.identifier, self.too_long = True, self.too_long or first(pc.equal(cells, beyond[0]))

    def style(self, others: set[str], said: str | None = None) -> str | None:
        """How its numbers are written, or None for text.

        `others` are the styles of the file's columns that leave no doubt, and `said` is the type that the user gave.
        """
        styles, commas_are_decimal = self.styles, any(one.endswith("comma") for one in others)
        if not styles or "integer" in styles:
            return "integer" if styles else None
        if "spaced" in styles and self.first_space and not said:
            raise InputError(f"{self.first_space} could be one number, or several. Say 'int64' or 'string' in types.")
        if {"point", "grouped comma"} <= styles and self.separator == ";" and not others:
            if not said:
                raise InputError(
                    f"{self.first_mark} could be a fraction, or have a point between its thousands. "
                    "In types, say 'float32' for the first and 'int64' for the second."
                )
            return "grouped comma" if said == "int64" else "point"
        if "point" in styles and not ("grouped comma" in styles and commas_are_decimal):
            return "point"
        if (sure := self.sure_style()) or "point" in styles:
            return sure or self._refuse(
                "could be a fraction or a thousands group, since other columns use decimal commas"
            )
        if "grouped" in styles and commas_are_decimal != any(one.endswith(("point", "grouped")) for one in others):
            return "comma" if commas_are_decimal else "grouped"
        return self._refuse("could have a decimal comma, a thousands separator, or be a list")

    def sure_style(self) -> str | None:
        styles = self.styles
        if not styles or "integer" in styles:
            return None
        if "point" in styles:
            return None if "grouped comma" in styles else "point"
        if "comma" in styles:  # "1,5" between commas may as well be a list
            return None if "grouped" in styles or self.separator == "," else "comma"
        return min(styles, key=len)

    def _refuse(self, problem: str) -> str:
        raise InputError(
            f"{self.first_mark} {problem}. Write numbers like 1234.5, or make the column a 'string' in types."
        )


def _tidied(cells: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.utf8_trim_whitespace(cells), "\N{MINUS SIGN}", "-")


def to_numbers(column: pa.Array, style: str, *, whole: bool) -> pa.Array:
    """Gaps become nulls. If they are meant to be `whole`, 123.0 is read without a detour through float64."""
    cells = _tidied(column)
    cells = pc.if_else(pc.is_in(cells, pa.array(GAPS, cells.type)), None, pc.utf8_ltrim(cells, "+"))
    if style.startswith("grouped"):
        cells = pc.replace_substring(cells, "." if style.endswith("comma") else ",", "")
    if style.startswith("spaced"):
        cells = pc.replace_substring_regex(cells, r"[^-\d.,]", "")
    if style.endswith("comma"):
        cells = pc.replace_substring(cells, ",", ".")
    if whole or style in WHOLE_STYLES:
        with contextlib.suppress(pa.ArrowInvalid):
            return (cells if style == "integer" else pc.replace_substring_regex(cells, r"\.0*$", "")).cast(pa.int64())
    return cells.cast(pa.float64())
