"""Make sure that every row of a file fits a column's type, before Beam starts."""

from .cells import TextProfile
from .columns import Column
from .inputs import InputError
from .numbers import Findings
from .spool import ArrowProfile, Spooled


def check(file: Spooled, column: Column, *, is_declared: bool) -> dict[str, str]:
    """For a column of CSV, gives the style of its numbers under its name."""
    profile = file.profiles.get(column.name)
    if isinstance(profile, TextProfile):
        return {column.name: _check_text(profile, column, file, is_declared)}
    if profile:
        _check_typed(profile, column)
    elif (column.default is None or column.is_filled) and not (file.sparse and (column.filler or not column.length)):
        raise InputError(
            f"{file.path} has no column {column.name!r}; it has {', '.join(map(repr, file.names))}. "
            "Add the column, or give a feature_spec without it or with a default_value for it."
        )
    return {}


def check_numbers(findings: Findings, column: Column) -> None:
    if findings.not_int64:
        raise InputError(
            f"{findings.not_int64} is not an integer that int64 can hold. Make it a float32 or a string, as with "
            f"types={{{column.name!r}: 'string'}}."
        )
    if findings.nan and column.kind == "int64" and column.default is None:
        raise _no_nan(findings.nan, column)


def first_gap(file: Spooled, column: Column, text_gaps: tuple[str, ...]) -> str | None:
    profile = file.profiles.get(column.name)
    if isinstance(profile, TextProfile):
        place = profile.first_gap if column.kind != "string" or len(text_gaps) > 1 else profile.first_empty
    else:
        place = profile.lengths.get(0) if profile else f"{file.path}, row 1"
    place = (place if column.length else None) or file.nans.get(column.name)  # an empty list is no gap
    return place and place.partition(f", column {column.name!r}")[0]


def _check_text(profile: TextProfile, column: Column, file: Spooled, is_declared: bool) -> str:
    if column.length not in (1, None):
        raise InputError(
            f"{file.path}: column {column.name!r} should have {column.length} values in each row, and CSV has one."
        )
    if column.kind == "string":
        return ""
    if (style := profile.style(file.sure_styles(), column.kind if is_declared else None)) is None:
        raise InputError(
            f"{profile.first_text} is not a plain number, and the column is read as numbers. Write it like 1234.5, "
            f"leave it empty for a gap, or read the column as text with types={{{column.name!r}: 'string'}}."
        )
    if column.kind == "int64" and profile.too_long:
        raise InputError(f"{profile.too_long} is too long for int64. Make it a string.")
    if profile.first_gap:
        _check_gap(profile.first_gap, column)
    return style


def _check_typed(profile: ArrowProfile, column: Column) -> None:
    if profile.unsupported:
        raise InputError(f"{profile.unsupported}, or leave the column unused.")
    anywhere = next(iter(profile.lengths.values()))
    if "string" in profile.kinds and column.kind != "string":
        raise InputError(f"{anywhere}: this column holds text, and the feature is {column.kind}. Make it a string.")
    for length, place in profile.lengths.items():
        if not length:
            _check_gap(place, column)
        elif column.length not in (None, length):
            raise InputError(f"{place}: the row has {length} values, not {column.length}. Use a tf.io.VarLenFeature.")


def _check_gap(place: str, column: Column) -> None:
    if column.length and column.filler is None:
        raise _no_nan(place, column)


def _no_nan(place: str, column: Column) -> InputError:
    return InputError(
        f"{place} is missing, and an int64 feature has no NaN. Give fill={{{column.name!r}: -1}}, or make it float32."
    )
