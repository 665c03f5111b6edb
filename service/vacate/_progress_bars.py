"""Choose how a run shows its progress: in a notebook, on a terminal, or not at all."""

import contextlib
import os
from collections.abc import Callable, Iterator

from . import _notebook_bars, _terminal_bar
from ._events import Event


def are_wanted() -> bool:
    return os.environ.get("VACATE_PROGRESS") != "0"


@contextlib.contextmanager
def showing(stages: int = 1) -> Iterator[Callable[[Event], None] | None]:
    """Gives what to call with each event of a run that has so many stages, if anything is shown."""
    if are_wanted() and (bars := _notebook_bars.Bars.if_shown()):
        yield bars.show
    elif are_wanted() and (bar := _terminal_bar.Bar.if_shown(stages)):
        with contextlib.closing(bar):
            yield bar.show
    else:
        yield None
