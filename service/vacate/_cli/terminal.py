"""What the commands share: exit codes, messages and tables."""

import logging
import sys
from collections.abc import Iterable, Sequence
from typing import NoReturn

from .._errors import MemoryNotReleasedError
from .._events import log
from .._text import ALARMING, plain

FAILED, BAD_USAGE, WITHHELD, INTERRUPTED = 1, 2, 3, 130


def say(text: str) -> None:
    print(plain(text, one_line=False), file=sys.stderr, flush=True)


def say_notes(error: BaseException) -> None:
    for note in getattr(error, "__notes__", ()):
        say(note)


def stop(text: str, code: int = BAD_USAGE) -> NoReturn:
    say(f"vacate: {text}")
    raise SystemExit(code)


def exit_code(error: BaseException) -> int:
    return WITHHELD if isinstance(error, MemoryNotReleasedError) else FAILED


def show_events_not_logs() -> None:
    """Where a command prints events itself, the log would say the same things again."""
    log.addFilter(lambda record: not getattr(record, "also_an_event", False))
    log.setLevel(logging.WARNING)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        table.add_column(Text(plain(heading)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell), style=_STYLES.get(cell, "")) for cell in row))
    Console(width=None if sys.stdout.isatty() else 500, highlight=False).print(table)


_STYLES = dict.fromkeys(ALARMING, "bold red") | {"released": "green"}
