"""Which global generators an attempt has drawn from. A run that reuses it must leave the caller's as that run did."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

_PREFIX = "drew-from-"  # of an empty file for each library


def note(attempt: Path, libraries: Iterable[str]) -> None:
    for name in libraries:
        with contextlib.suppress(FileExistsError):
            (attempt / f"{_PREFIX}{name}").touch(exist_ok=False)


def of(attempt: Path) -> list[str]:
    return [path.name.removeprefix(_PREFIX) for path in attempt.glob(f"{_PREFIX}*")]
