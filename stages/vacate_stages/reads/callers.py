"""Who has asked for a file or a variable: the user's code itself, a library on its behalf, or neither."""

import dis
import itertools
import re
import sys
import zlib
from collections.abc import Collection
from types import FrameType
from typing import NamedTuple

from . import ignored

_LOADS_CODE = ("importlib", "_frozen_importlib", "zipimport", "linecache", "tokenize", "pkgutil", "coverage", "inspect")
_READS = re.compile(r"(?<![a-z])(read|load|scan)")
_MOST_KNOWN = 10_000


class Caller(NamedTuple):
    site: int  # stands for the lines of the user's code that led here
    is_housekeeping: bool  # Python is loading code, or vacate is running a nested stage
    is_user: bool  # with nothing but Python's own library in between
    library: str  # the nearest package that is not Python's own, unless `is_user`
    is_reading: bool  # by the name of the function that the user's code has called
    helpers: frozenset[str]  # the functions of Python's own library that it has come through


_known: dict[tuple[int, ...], tuple[Caller, list[object]]] = {}


def of(frame: FrameType | None) -> Caller:
    """A loop that opens many files has the same stack each time, so each stack is judged once."""
    key, at = list[int](), frame
    while at:
        key += id(at.f_code), at.f_lasti
        at = at.f_back
    if (found := _known.get(whole := tuple(key))) is None:
        if len(_known) > _MOST_KNOWN:
            _known.clear()
        frames = _stack(frame)
        found = _known[whole] = _judge(frames), [one.f_code for one in frames]  # so that their ids are not reused
    return found[0]


def _judge(frames: list[FrameType]) -> Caller:
    frames = [one for one in frames if not _is_our_hook(one)]
    libraries = list(itertools.takewhile(lambda one: not _is_users(one), frames))
    has_user, packages = len(libraries) < len(frames), [_module_of(one).partition(".")[0] for one in libraries]
    library = next((name for name in packages if name not in sys.stdlib_module_names), "")
    is_nested = has_user and ("vacate" in packages or "vacate_monitors" in packages)
    is_ours = is_nested or (libraries and _module_of(libraries[0]).startswith("vacate_stages.reads"))
    helpers = libraries[: packages.index(library)] if library else libraries
    return Caller(
        site=zlib.crc32(ascii([(one.f_code.co_name, one.f_lineno) for one in frames if _is_users(one)]).encode()),
        is_housekeeping=any(map(_is_loading_code, libraries)) or bool(is_ours),
        is_user=has_user and not library,
        library=library,
        is_reading=bool(
            has_user and libraries and _READS.search(" ".join(one.f_code.co_name for one in libraries[-3:]))
        ),
        helpers=frozenset(one.f_code.co_name for one in helpers),
    )


def is_a_computed_import(frame: FrameType | None, beyond_the_key: Collection[str]) -> bool:
    """Whether a module is being run for the stage, and not for an import statement, whose code is in the key.

    The statements in the files that are `beyond_the_key` count too.
    """
    frames = [one for one in _stack(frame) if not _is_our_hook(one)]
    frames = list(itertools.takewhile(lambda one: not _module_of(one).startswith("vacate"), frames))
    loading = [at for at, one in enumerate(frames) if _module_of(one).startswith(("importlib", "_frozen", "runpy"))]
    for at in (at + 1 for at in loading if at + 1 not in loading and any(map(_is_users, frames[at + 1 :]))):
        asking = frames[at]
        is_statement = dis.opname[asking.f_code.co_code[asking.f_lasti]] == "IMPORT_NAME"
        if asking.f_code.co_filename in beyond_the_key or not is_statement:
            return True
    return False


def _stack(frame: FrameType | None) -> list[FrameType]:
    found = []
    while frame:
        found.append(frame)
        frame = frame.f_back
    return found


def _is_our_hook(frame: FrameType) -> bool:
    return _module_of(frame) == "vacate_stages.reads.hooks"


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_users(frame: FrameType) -> bool:
    return ignored.is_users_code(frame.f_globals, frame.f_code.co_filename)


def _is_loading_code(frame: FrameType) -> bool:
    return _module_of(frame).startswith(_LOADS_CODE) and not _module_of(frame).startswith("importlib.resources")
