"""The public names, which ``vacate`` loads on first use."""

from vacate_monitors.verdict import Verdict

from ._commands import command
from ._core.reservation import reserve
from ._errors import (
    CommandError,
    DeviceError,
    MemoryLimitError,
    MemoryNotReleasedError,
    StageCancelledError,
    StageCrashedError,
    StageError,
    StageTimeoutError,
    VacateError,
    WorkspaceError,
)
from ._events import Event, EventKind
from ._graph.coordinator import run
from ._nodes import Node
from ._report import Report, Result, Status
from ._servers import Server, server
from ._sessions import release
from ._stage import Stage, checkpoint_dir, output_dir, stage

__all__ = [
    "CommandError",
    "DeviceError",
    "Event",
    "EventKind",
    "MemoryLimitError",
    "MemoryNotReleasedError",
    "Node",
    "Report",
    "Result",
    "Server",
    "Stage",
    "StageCancelledError",
    "StageCrashedError",
    "StageError",
    "StageTimeoutError",
    "Status",
    "VacateError",
    "Verdict",
    "WorkspaceError",
    "checkpoint_dir",
    "command",
    "output_dir",
    "release",
    "reserve",
    "run",
    "server",
    "stage",
]

# Tracebacks and stored pickles then use the public names, which do not move.
for _name in __all__:
    if isinstance(globals()[_name], type) and _name != "Verdict":
        globals()[_name].__module__ = "vacate"
