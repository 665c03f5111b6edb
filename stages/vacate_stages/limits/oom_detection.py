"""Notice that a stage failed for want of GPU memory.

With gpu_memory="auto" that goes for a wrapped failure too, and any process of the stage can leave word of one in a
file, which the caller reads once the tree is dead.
"""

import contextlib
import os
import re
import sys
from typing import Any, Literal

from .. import frameworks

NOTE_FILE = "VACATE_BUDGET_NOTE"  # set only for a stage with gpu_memory="auto"
LEARNED = "VACATE_BUDGET_LEARNED"  # set while it has a learned budget, and so can be run again with more

Note = Literal["out of memory", "failed"]

_MOST_CAUSES = 100
_OUT_OF_MEMORY = re.compile(
    r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|_STATUS_ALLOC_FAILED|OOM when allocating"
    r"|(?i:\b(cuda|gpu|resource_exhausted)\b.{0,40}out of memory)"
)


def can_get_more() -> bool:
    return LEARNED in os.environ


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a framework or the driver says so in this very error."""
    quotes_data = isinstance(error, ValueError | LookupError | AssertionError)
    return bool(frameworks.out_of_memory_in(error) or (_OUT_OF_MEMORY.search(str(error)) and not quotes_data))


def explains(error: BaseException) -> bool:
    """Whether a want of GPU memory is behind this error."""
    for _ in range(_MOST_CAUSES):
        if is_out_of_memory(error):
            return True
        if not can_get_more():  # with no further try to gain, the stage's own exception keeps its type
            return False
        if isinstance(members := getattr(error, "exceptions", None), tuple) and any(map(explains, members)):
            return True
        if (cause := error.__cause__ or error.__context__) is None:
            break
        error = cause
    return was_noted()


def note(what: Note = "out of memory") -> None:
    if path := os.environ.get(NOTE_FILE) if what == "failed" or can_get_more() else None:
        with contextlib.suppress(OSError), open(path, "a") as file:
            print(what, file=file)


def note_if_behind(error: BaseException) -> bool:
    """True if the stage should end, to be run again with more."""
    if short := can_get_more() and explains(error):
        note()
    return short


def notes_in(path: str) -> list[str]:
    with contextlib.suppress(OSError), open(path) as file:
        return file.read().splitlines()
    return []


def was_noted() -> bool:
    return can_get_more() and "out of memory" in notes_in(os.environ[NOTE_FILE])


def install() -> None:
    """Note a want of GPU memory in a child too, since its parent gets only an exit code."""
    usual = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: Any) -> None:
        with contextlib.suppress(Exception):
            note_if_behind(error)
        usual(kind, error, frames)

    sys.excepthook = hook
