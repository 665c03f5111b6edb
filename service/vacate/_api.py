"""The public names, which ``vacate`` loads on first use."""

from vacate_monitors.verdict import Verdict

from ._core.reservation import reserve
from ._core.warm import release
from ._errors import (
    DeviceError,
    MemoryLimitError,
    MemoryNotReleasedError,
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
from ._stage import Stage, checkpoint_dir, output_dir, stage

__all__ = [
    "DeviceError",
    "Event",
    "EventKind",
    "MemoryLimitError",
    "MemoryNotReleasedError",
    "Node",
    "Report",
    "Result",
    "Stage",
    "StageCrashedError",
    "StageError",
    "StageTimeoutError",
    "Status",
    "VacateError",
    "Verdict",
    "WorkspaceError",
    "checkpoint_dir",
    "output_dir",
    "release",
    "reserve",
    "run",
    "stage",
]

# Tracebacks and stored pickles then use the public names, which do not move.
for _name in __all__:
    if isinstance(globals()[_name], type) and _name != "Verdict":
        globals()[_name].__module__ = "vacate"
