"""Where a piece of work gets its workers: on this machine, or on a cluster."""

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from vacate_monitors.baseline import DeviceBaseline
from vacate_stages.messages import Job, Sealed

if TYPE_CHECKING:
    from ..randomness import Loan
    from ..request import Request
    from ..spec import RunContext, StageSpec
    from ..worker_exit import WorkerExit


class Run(Protocol):
    """What a call and a map need of a worker's run. `WorkerRun` says what each part means."""

    lease_id: str
    last_job_seconds: float

    @property
    def has_measured(self) -> bool: ...
    @property
    def must_give_way(self) -> bool: ...
    def submit(self, job: Job, loan: "Loan | None" = None) -> Sealed | BaseException | None: ...
    def send(self, job: Job, item: int | None = None) -> None: ...
    def collect(self) -> Sealed | BaseException | None: ...
    def is_over(self) -> bool: ...
    def stays(self) -> bool: ...
    def baselines(self) -> list[DeviceBaseline]: ...
    def close(self) -> "WorkerExit": ...


class Executor(Protocol):
    def open(self, spec: "StageSpec", first: "Request", context: "RunContext") -> Run:
        """As `WorkerRun.open`."""

    def workers_for(self, spec: "StageSpec") -> int:
        """How many a map has by default."""

    def slots(self) -> int:
        """How many stages could run at once."""

    def check_shared(self, workspace: Path) -> None:
        """Raises WorkspaceError unless every node sees that folder."""


def check_name(name: object) -> None:
    if name not in (None, "local", "ray"):
        raise ValueError(f"executor must be 'local' or 'ray', not {name!r}")


def named(name: str | None) -> Executor | None:
    """None stands for this machine."""
    check_name(name)
    if name != "ray":
        return None
    try:
        from ..cluster.cluster import Cluster
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"executor='ray' needs {error.name}; install vacate with its 'ray' extra") from None
    return Cluster()
