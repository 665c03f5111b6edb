"""What a front end hands to the core: what to run, and how its worker serves the caller."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from vacate_stages.reach import vars_of

from .._leases.records import GivesWay
from .._options import Options
from .._report import Kind, title_of


class Service(NamedTuple):
    """How a worker serves its caller. The core goes by these properties, and only shows the `kind` to people."""

    kind: Kind
    has_one_job: bool = False
    has_items: bool = False  # its jobs are numbered parts of one piece of work
    has_separate_calls: bool = False  # each job is a call of its own, with its own folders
    keeps_state: bool = False  # the caller relies on what earlier jobs left in it, so no other worker can take over
    gives_way: GivesWay = "never"


CALL = Service("call", has_one_job=True)
MAP = Service("map", has_items=True, gives_way="between_items")
SESSION = Service("session", keeps_state=True)
WARM = Service("warm", has_separate_calls=True, gives_way="when_idle")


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
    service: Service = CALL
    item: int | None = None  # the index of a map's item, for messages about that item
    code: tuple[Any, ...] = ()  # texts and functions that say what runs, where `function` is only their vehicle
    outgrown: tuple[Outgrown, ...] = ()  # by earlier tries of this work
    uses_up_input: bool = False  # as a command that reads a pipe does
    one_to_a_gpu: bool = False  # for a map: on a cluster, no two of its workers are to share a device
    bounds_its_own_end: bool = False  # as a server's worker does, so `timeout` does not apply to that
    label: str | None = None  # in a graph, tells apart the nodes of one stage

    @property
    def who(self) -> str:
        stage = title_of(self.service.kind, self.label or self.name)
        return stage if self.item is None else f"item {self.item} of {stage}"

    @property
    def is_program(self) -> bool:
        """Whether its worker only starts a program, and waits for that."""
        return "_is_program" in vars_of(self.function)

    @property
    def is_repeatable(self) -> bool:
        """Whether running it again, with more memory, can cure a passed budget."""
        return not (self.uses_up_input or self.service.keeps_state)

    def with_options(self, **changes: Any) -> "StageSpec":
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))
