"""What a front end gives to a worker's run, and what it can expect of that run, on this machine or on a cluster."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from vacate_monitors import drivers
from vacate_monitors.baseline import DeviceBaseline
from vacate_monitors.watch import Recorder
from vacate_stages.messages import Inherited, Job, Sealed
from vacate_stages.process.tree import ProcessTree
from vacate_stages.transport.output import Listener

from .._events import Emit
from .._leases.records import MapProgress
from .cancel import Cancel
from .randomness import Loan
from .request import Request
from .spec import StageSpec
from .worker_exit import WorkerExit


class Worker(Protocol):
    """What a call and a map need of a worker's run. `WorkerRun` says what each part means."""

    lease_id: str
    last_job_seconds: float

    @property
    def has_measured(self) -> bool: ...
    @property
    def must_give_way(self) -> bool: ...
    def submit(self, job: Job, loan: Loan | None = None) -> Sealed | BaseException | None: ...
    def send(self, job: Job, item: int | None = None) -> None: ...
    def collect(self) -> Sealed | BaseException | None: ...
    def is_over(self) -> bool: ...
    def stays(self) -> bool: ...
    def baselines(self) -> list[DeviceBaseline]: ...
    def close(self) -> WorkerExit: ...


class Executor(Protocol):
    def open(self, spec: StageSpec, first: Request, context: "RunContext") -> Worker:
        """As `WorkerRun.open`."""

    def workers_for(self, spec: StageSpec) -> int:
        """How many a map has by default."""

    def slots(self) -> int:
        """How many stages could run at once."""

    def check_shared(self, workspace: Path) -> None:
        """Raises WorkspaceError unless every node sees that folder."""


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
    goes_on: Callable[[WorkerExit], bool] | None = None
    recorder: Recorder | None = None
    inherited: Inherited | None = None  # from the user's thread, if the call is made in another
    loan: Loan | None = None  # the same, so that calls get their random numbers in the order in which they were made
    progress: Callable[[], MapProgress | None] = lambda: None  # for `vacate status`
    listener: Callable[[], Listener | None] = lambda: None  # makes one for each worker's output
    executor: Executor | None = None  # None: its workers are on this machine

    def lending(self) -> contextlib.AbstractContextManager[Loan]:
        return contextlib.nullcontext(self.loan) if self.loan else Loan()
