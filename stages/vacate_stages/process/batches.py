"""Call a function with a batch of rows, in smaller parts if the whole runs out of memory."""

import gc
import logging
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

from .. import frameworks
from ..limits import oom_detection
from ..transport.pickle_errors import TransportError


def in_parts(run: Callable[[slice], Sequence[Any]], length: int, rows: int) -> tuple[list[Any], int]:
    """The results for all `length` rows, and how many fitted at once. It starts with `rows`, and halves that."""
    results: list[Any] = []
    done = 0
    while done < length:
        part = slice(done, min(length, done + rows))
        try:
            results += run(part)
            done = part.stop
            continue
        except Exception as error:
            # A learned budget that is too small is raised instead.
            if part.stop - done == 1 or oom_detection.can_get_more() or not oom_detection.is_out_of_memory(error):
                raise
        rows = (part.stop - done + 1) // 2
        gc.collect()  # out here, the failed frames no longer hold their tensors
        for framework in frameworks.in_use():
            framework.release_cache()
    return results, rows


def warn_of(rows: int) -> None:
    logging.getLogger("vacate").warning(
        "vacate: a batch ran out of memory, so the model now gets at most %d rows at once", rows
    )


class Batches:
    """For a map's worker. It remembers how many rows have fitted."""

    def __init__(self) -> None:
        self._most: int | None = None

    def run(self, call: Callable[..., Any], columns: Sequence[list[Any]]) -> list[Any]:
        """`columns` has a list for each of the function's arguments."""
        length = len(columns[0])
        first = min(length, self._most or length)
        values, fitted = in_parts(
            lambda part: _rows_of(call(*(one[part] for one in columns)), part.stop - part.start), length, first
        )
        if fitted < first:
            warn_of(fitted)
            self._most = fitted
        return values


def _rows_of(value: Any, count: int) -> list[Any]:
    for framework in frameworks.in_use():  # one copy from the GPU is much quicker than one for each row
        value = value if (on_host := framework.to_host(value)) is NotImplemented else on_host
    is_a_list = isinstance(value, Sized) and not isinstance(value, str | bytes | Mapping | set)
    if not is_a_list or hasattr(type(value), "columns") or getattr(value, "ndim", 1) == 0:
        raise TransportError(
            f"returned a {type(value).__name__} for a batch. With batch_size, return a list or an array that has "
            "one value for each item"
        )
    if len(value) != count:
        raise TransportError(
            f"returned {len(value)} values for a batch of {count}. With batch_size, return one value for each item, "
            "in order, and None for one that you skip"
        )
    rows = list(value)
    for framework in frameworks.in_use():
        rows = list(map(framework.by_itself, rows))
    return rows
