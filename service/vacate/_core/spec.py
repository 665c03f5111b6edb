"""What a front end hands to the core: what to run, and who is asking."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from vacate_monitors import drivers
from vacate_monitors.watch import Recorder
from vacate_stages.messages import Inherited
from vacate_stages.process.tree import ProcessTree
from vacate_stages.transport.output import Listener

from .._events import Emit
from .._leases.records import MapProgress
from .._options import Options
from .._report import Kind, title_of
from .cancel import Cancel
from .running.executors import Executor

if TYPE_CHECKING:
    from .worker_exit import WorkerExit


class Outgrown(NamedTuple):
    """A learned budget that was too small, and the most that the stage was seen to hold under it."""

    budget: int
    peak: int | None


@dataclass(frozen=True)
class StageSpec:
    """What to run, and how. A command, a Beam bundle and a TFX component are each a function here."""

    function: Callable[..., Any]
    name: str
    options: Options
    descriptors: tuple[int, ...] = ()  # the worker gets copies of these
    uses_terminal: bool = False  # its processes stay in the session of the caller's terminal
    caps_frameworks: bool = True  # False leaves a budget to the watchdog alone, so frameworks behave as without one
    kind: Kind = "call"
    item: int | None = None  # the index of a map's item, for messages about that item
    code: tuple[Any, ...] = ()  # texts and functions that say what runs, where `function` is only their vehicle
    outgrown: tuple[Outgrown, ...] = ()  # by earlier tries of this work
    repeatable: bool = True  # False if it uses up its input, so that running it again cures no passed budget
    one_to_a_gpu: bool = False  # for a map: on a cluster, no two of its workers are to share a device
    label: str | None = None  # in a graph, tells apart the nodes of one stage

    @property
    def who(self) -> str:
        stage = title_of(self.kind, self.label or self.name)
        return stage if self.item is None else f"item {self.item} of {stage}"

    def with_options(self, **changes: Any) -> "StageSpec":
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))


@dataclass(frozen=True)
class RunContext:
    """What a worker's run needs from the front end that starts it."""

    driver: drivers.Driver = field(default_factory=drivers.system)
    cancel: Cancel = field(default_factory=Cancel)
    emit: Emit = lambda kind, message, done=None, total=None: None
    on_queued: Callable[[], None] = lambda: None  # called again and again while the stage waits for a device
    on_start: Callable[[ProcessTree], None] = lambda tree: None
    optional: Callable[[], bool] = lambda: False  # while it is, the request lets every other pass
    # For work that can resume: after a verified exit that calls for no retry, says whether another worker goes on.
    goes_on: "Callable[[WorkerExit], bool] | None" = None
    recorder: Recorder | None = None
    inherited: Inherited | None = None  # from the user's thread, if the call is made in another
    progress: Callable[[], MapProgress | None] = lambda: None  # for `vacate status`
    listener: Callable[[], Listener | None] = lambda: None  # makes one for each worker's output
    executor: Executor | None = None  # None: its workers are on this machine
