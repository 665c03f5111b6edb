"""What travels between the driver and a node. Neither relies on the other's folders, apart from a graph's workspace."""

import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vacate_monitors.baseline import DeviceBaseline
from vacate_stages.messages import Job, Sealed
from vacate_stages.transport import failures, logs, pickling, values, warning_relay

from ..._leases.records import MapProgress
from ..cancel import Level
from ..worker_exit import WorkerExit


class Caller(NamedTuple):
    """What a node takes over from the driver."""

    cwd: str
    sources: Mapping[str, str]
    logging: logs.Snapshot
    warning_filters: warning_relay.Filters


class Order(NamedTuple):
    job: Job
    item: int | None
    files: dict[str, bytes]  # those of a large request, by what follows its own name
    spool_size: int | None  # if the driver is to get a copy of what the job adds to its spool


class DriverMessage(NamedTuple):
    """The driver's side of one exchange."""

    orders: list[Order]
    closes: bool
    optional: bool  # as in a RunContext
    level: Level
    progress: MapProgress | None
    patience: float  # how long to wait for a reply


class Reply(NamedTuple):
    """A node's answer to the request to open, to run a job, or to close."""

    value: Sealed | WorkerExit | None = None
    error: bytes | None = None  # packed
    seconds: float = 0.0
    spooled: bytes = b""
    has_files: bool = False


class NodeMessage(NamedTuple):
    """The node's side of one exchange."""

    replies: list[Reply]
    calls: list[tuple[str, tuple[Any, ...]]]  # for the context's `emit`, its listener's methods, and `deliver`
    is_over: bool
    must_give_way: bool
    has_measured: bool
    baselines: list[DeviceBaseline]  # as they were at the start
    node: str


def pack_error(error: BaseException | None) -> bytes | None:
    """Pickle an error. Ray's own pickling would lose its cause, and the identity of a script's class."""
    if error is None:
        return None
    pickling.ResultPickler(file := io.BytesIO()).dump(failures.WithCauses(error))
    return file.getvalue()


def unpack_error(packed: bytes) -> BaseException:
    error: BaseException = pickle.loads(packed)
    return error


def files_of(request: bytes | str) -> dict[str, bytes]:
    if isinstance(request, bytes):
        return {}
    return {str(path).removeprefix(request): path.read_bytes() for path in values.files_of(Path(request))}
