"""The recent peaks of stages with gpu_memory="auto": a small file for each stage and GPU model, in the user's cache."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from .._events import log
from .files import Versioned, from_json, write_json

FORMAT = 1
MOST_FILES = 1000
_MOST_BYTES = 1 << 16
_PATIENCE = 2.0
_FILES = "[0-9a-f]" * 32 + ".json"

_unstored: dict[Path, list[int]] = {}  # what could not be written serves this process at least


class _Stored(msgspec.Struct):
    format: int
    stage: str  # this and `gpu` are for people who look into the folder
    gpu: str
    peaks: list[Annotated[int, msgspec.Meta(ge=0)]]  # the latest comes last


def folder() -> Path:
    if chosen := os.environ.get("VACATE_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)), "budgets")
    cache = os.environ.get("XDG_CACHE_HOME", "")
    return Path(cache if os.path.isabs(cache) else os.path.expanduser("~/.cache"), "vacate", "budgets")


def read(key: str) -> list[int]:
    """The stored peaks, or none if the file is missing or damaged."""
    path = folder() / f"{key}.json"
    if path in _unstored:
        return _unstored[path]
    stored = from_json(_text_of(path), _Stored)
    return stored.peaks if stored and stored.format == FORMAT else []


def change(key: str, stage: str, gpu: str, changed: Callable[[list[int]], list[int]]) -> None:
    path = folder() / f"{key}.json"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(path.parent):
            found = from_json(text := _text_of(path), Versioned)
            if found and type(found.format) is int and found.format > FORMAT:
                raise OSError(f"{path.name} was written by a later release")
            write_json(path, _Stored(FORMAT, stage[:200], gpu, changed(read(key))))
            _unstored.pop(path, None)
            if not text:
                _remove_oldest(path.parent)
    except OSError as error:
        if not any(one.parent == path.parent for one in _unstored):
            log.warning(
                "vacate: learned budgets cannot be kept in %s (%s), so they last only as long as this process. "
                "Set VACATE_CACHE_DIR to a folder that can be written.",
                path.parent,
                error,
            )
        _unstored[path] = changed(read(key))


def _text_of(path: Path) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(_MOST_BYTES)
    return b""


@contextlib.contextmanager
def _locked(place: Path) -> Iterator[None]:
    """It goes on without the lock if that is not to be had. Files are replaced whole, so at worst a peak is lost."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            lock, deadline = stack.enter_context((place / "lock").open("a")), time.monotonic() + _PATIENCE
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a fork may have a copy of the descriptor
                    break
                time.sleep(0.001)
        yield


def _remove_oldest(place: Path) -> None:
    with contextlib.suppress(OSError):
        if len(files := list(place.glob(_FILES))) > MOST_FILES:
            for path in sorted(files, key=os.path.getmtime)[:-MOST_FILES]:
                path.unlink()
