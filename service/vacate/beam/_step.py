"""What the runner's process tells a worker: the step, once, and then each bundle."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from vacate_stages.limits import oom_detection

from ._sides import Table


@dataclass(frozen=True)
class Handling:
    """The arguments of `with_exception_handling` that matter when an element ends its worker."""

    tag: str
    exc_class: Any
    callback: Callable[[BaseException, Any], None] | None
    element_seconds: float | None
    other_seconds: float | None  # for setup and the other methods


@dataclass(frozen=True)
class Step:
    label: str
    dofn: Any
    args: list[Any]  # with placeholders where side inputs go
    kwargs: dict[str, Any]
    windowing: Any
    multimaps: list[bool]  # for each side input
    constant_sides: list[bool]  # for each, whether every bundle is sure to see the same value
    windowed_sides: bool
    acts_on_empty_bundles: bool
    holds_back: bool  # finish_bundle may emit for earlier elements, so a fresh worker must start the bundle again
    handling: Handling | None
    model: Any  # the DoFn of an IsolatedRunInference, without the wrappers that `dofn` has
    code: tuple[Any, ...] = ()  # under which a learned budget is kept


class Files(NamedTuple):
    """Descriptors in the runner's process."""

    inputs: int
    outputs: int
    sides: int
    journal: int
    deaths: int


class Bundle(NamedTuple):
    pid: int  # of the runner's process
    files: Files
    sides: Table
    last: bool  # the worker gets no other


def unless_short_of_memory(callback: Any, error: BaseException, element: Any) -> None:
    """Beam's `on_failure_callback`. An element that has passed a learned budget is tried again, and has not failed."""
    if not oom_detection.note_if_behind(error) and callback:
        callback(error, element)


def dead_letter(element: Any, error: BaseException) -> tuple[Any, tuple[type, str, list[str]]]:
    """Beam's record of a failed element."""
    return element, (type(error), repr(error), traceback.format_exception(error))
