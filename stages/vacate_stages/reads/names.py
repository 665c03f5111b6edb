"""Find the files that texts name. A library that opens files in C cannot be watched, so resume follows their names."""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from .. import reach, users_code

LONGEST_PATH = 4096
SMALL_FILE = 64 << 10  # bytes; the text of a file up to this size may name others, as a configuration does
TEXT_FILES = (".cfg", ".conf", ".csv", ".env", ".gin", ".ini", ".json", ".sql", ".toml", ".txt", ".yaml", ".yml")
OPENING_UNSEEN = frozenset({"cv2", "duckdb", "tensorflow"})  # libraries whose paths never pass through Python
MAGIC = re.compile(r"[*?[]")
_MOST_PARTS = 1000  # of a value that is looked through
_QUOTED = re.compile(r"""['"]([^'"\n]+)""")
_WORD = re.compile(r"""[^\s'"=:,;(){}\[\]]+""")
_REST_OF_A_LINE = re.compile(r"[:=] *([^\n]+)")
_ENDING = re.compile(r"[\w-]*(?:\.[A-Za-z]\w{0,9})+(?![\w(/])")
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%\d*[sd]")


def quoted_in(text: str) -> list[str]:
    """The paths within a longer text, such as a query. They are in quotes, and have a dot or a slash."""
    return [one for one in _QUOTED.findall(text) if "." in one or "/" in one] if len(text) <= SMALL_FILE else []


def words_in_file(path: str) -> set[str]:
    """All that may be a path or a variable's name in a small text file."""
    with contextlib.suppress(OSError):
        if os.path.getsize(path) <= SMALL_FILE and os.path.isfile(path):
            with open(path, errors="surrogateescape") as file:
                text = file.read()
            if "\0" not in text:
                return {*_WORD.findall(text), *_QUOTED.findall(text), *_REST_OF_A_LINE.findall(text)}
    return set()


def endings_in(texts: Iterable[str], suffixes: Iterable[str]) -> list[str]:
    """How computed file names end, as `.parquet` in f"{name}.parquet". Each of `suffixes` follows a computed part."""
    in_templates = (part for text in texts if "." in text for part in _PLACEHOLDER.split(text)[1:])
    return sorted({found[0] for text in (*suffixes, *in_templates) if (found := _ENDING.match(text))})


def texts_in(value: Any) -> Iterator[str]:
    """The texts and paths among the first parts of a value."""
    for one in itertools.islice(reach.walk([value], _parts), _MOST_PARTS):
        if issubclass(type(one), str | os.PathLike):
            with contextlib.suppress(Exception):
                if 0 < len(text := os.fsdecode(one)) <= LONGEST_PATH and "\0" not in text:
                    yield text


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if kind in reach.ATOMS or callable(value) or issubclass(kind, os.PathLike):
        return []
    if issubclass(kind, list | tuple | set | frozenset):
        return list(itertools.islice(value, _MOST_PARTS))
    return list(
        itertools.islice(dict.values(value) if issubclass(kind, dict) else reach.vars_of(value).values(), _MOST_PARTS)
    )


def sources_of(module: Any) -> list[str]:
    """The files of one of the user's modules, and of the user's other modules that its globals come from."""

    def used_by(one: Any) -> list[Any]:
        values = reach.vars_of(one).values()
        code = (value if issubclass(type(value), FunctionType | type) else type(value) for value in values)
        return [*filter(_has_source, (*values, *(sys.modules.get(str(value.__module__)) for value in code)))]

    return [one.__file__ for one in reach.walk(filter(_has_source, [module]), used_by)]


def _has_source(module: Any) -> bool:
    return users_code.is_users(module) and str(reach.vars_of(module).get("__file__")).endswith(".py")
