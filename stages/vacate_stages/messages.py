"""Who sends what to whom.

    caller -> template      Preload, then one NewSupervisor for each supervisor
    template -> caller      Loaded, or Unforkable
    supervisor -> caller    Ready for each worker that it forks, Ended once that worker's tree is dead
    caller -> supervisor    Begin, then perhaps Deadline, Signal or Stop
    caller -> worker        Start; any number of Job; Finish, unless a Job was the last
    worker -> caller        Accepted; Done for each Job but the last; Leaving
                            and at any time Log, Warned, Covered, Prompt, Shown, Progress, Fallback, Importing or Grew

After Grew and Leaving, the worker pauses until the channel that comes with them is closed. Meanwhile it answers each
CountRequest there with Counted.

If a supervisor dies, the template ends its tree and sends Ended in its place.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .frameworks.base import PoolUse
from .reads.log import Watching

OUTPUT_VARIABLE = "VACATE_OUTPUT_DIR"  # so that the processes that a stage starts find the folder too
CHECKPOINT_VARIABLE = "VACATE_CHECKPOINT_DIR"
REQUEST_FILE = "request"
VALUE_FILE = "value"
LEAVING_FILE = "leaving"  # stands in for the Leaving message if the stage closed the worker's channel


@dataclass(frozen=True)
class Preload:
    modules: tuple[str, ...]
    path: tuple[str, ...]
    step_by_step: bool  # make the slow check after each import, to find the one to blame


@dataclass(frozen=True)
class Loaded:
    variables: frozenset[str]  # those that the imports read
    effects: frozenset[tuple[str, str]] = frozenset()  # those that they set, with their values


@dataclass(frozen=True)
class Unforkable:
    """Importing `module` left the template unsafe to fork."""

    module: str | None  # None if it could be any of them


@dataclass(frozen=True)
class NewSupervisor:
    """Comes with the supervisor's end of a new channel."""


@dataclass(frozen=True)
class Ready:
    """Comes with the caller's end of the worker's channel."""

    supervisor: int
    worker: int


@dataclass(frozen=True)
class Begin:
    """Comes with the descriptors, such as the lease's, that must stay open while the tree lives."""

    scratch: str | None  # to be removed if the caller dies
    ended: str | None = None  # a file to make once the tree is dead, for others to see


@dataclass(frozen=True)
class Deadline:
    seconds: float | None  # from now, after which the tree is ended; None takes an earlier one back


@dataclass(frozen=True)
class Signal:
    number: int
    pids: tuple[int, ...]  # of the tree's processes that are to get it


@dataclass(frozen=True)
class Stop:
    pass


class KilledProcess(NamedTuple):
    """A process that the stage left running, and that teardown ended."""

    pid: int
    name: str


class Dump(NamedTuple):
    """Where a Python process's threads are, as faulthandler writes that."""

    pid: int
    text: str


@dataclass(frozen=True)
class Ended:
    exit_code: int | None  # negative for a signal; the supervisor's own if `supervisor_died`
    strays: tuple[KilledProcess, ...]
    teardown_began: float  # on the monotonic clock
    timed_out: bool = False
    supervisor_died: bool = False
    dumps: tuple[Dump, ...] = ()  # from just before the tree was ended, if its worker was still alive


@dataclass(frozen=True)
class KeepWarm:
    seconds: float  # of idleness, after which the worker leaves by itself
    asked: str | None  # a file that appears when its room is wanted


@dataclass(frozen=True)
class Start:
    """Comes with standard output, standard error, and one descriptor for each of `descriptors`."""

    token: str
    folder: str
    cwd: str | None
    path: list[str]
    argv: list[str]
    env: dict[str, str]
    umask: int | None
    recursion_limit: int
    preload: tuple[str, ...]
    logging: Any
    descriptors: tuple[int, ...] = ()
    keep_warm: KeepWarm | None = None
    coverage: dict[str, Any] | None = None
    has_display: bool = False  # the caller is IPython, which can show more than text
    marks_items: bool = False


@dataclass(frozen=True)
class Accepted:
    pass


class Inherited(NamedTuple):
    """What a job takes over from the thread that asked for it."""

    settings: Mapping[str, bytes] | None = None  # by library; None leaves them as the last job had them
    generators: Mapping[int | str, bytes | int] = {}  # where each starts, as `inheritance.generators` describes
    wants_states: bool = False  # the caller goes on from where the job leaves them


class Job(NamedTuple):
    """A request is a function with its arguments. In place of the function, it may name the worker's kept value."""

    request: bytes | str  # itself if it is small, or else its path
    # The value stays in the `worker`, or goes to a `file` at `result`, or is added to the `spool` there. One for
    # the `caller` is read at once, so it may point into the caller's open files, and a small one comes in Done.
    result_to: Literal["worker", "file", "spool", "caller", "nobody"]
    result: str
    output_dir: str
    last: bool = False
    last_if_failed: bool = False
    own_output: bool = False  # no later job writes to this one's output_dir, so it must be complete when Done is sent
    checkpoint_dir: str = ""
    warning_filters: list[tuple[Any, ...]] | None = None  # the caller's, if they have changed since the last job
    inherited: Inherited = Inherited()
    watching: Watching | None = None  # in a graph: where to note what it reads
    item: int | None = None  # in a map whose output is kept: what it prints is marked as this item's
    limit_file: str = ""  # for a generator that is read as it goes: says how many values it may have yielded
    feeds_a_map: bool = False  # its values are the items of a map
    batch: slice | None = None  # its arguments are lists, and it is to give a value for each row in this part of them


@dataclass(frozen=True)
class Grew:
    """A job has changed the memory in use. The caller may answer with Finish, and then that job is the last."""

    items: int  # how many jobs are done, without the one that loads; -1 in the middle of a job
    pools: Mapping[tuple[str, int], PoolUse]


@dataclass(frozen=True)
class Finish:
    pass


@dataclass(frozen=True)
class Log:
    logger: str  # whose handlers get it, which may be an ancestor of the logger that made it
    record: dict[str, Any]


@dataclass(frozen=True)
class Warned:
    text: str
    categories: list[tuple[str, str]]  # the module and the name of its class, and then of that one's bases
    pickled: bytes | None  # the warning itself, if its class is the user's
    filename: str
    line: int
    module: str | None


@dataclass(frozen=True)
class Covered:
    """What coverage.py has seen run, by file."""

    files: dict[str, list[Any]]
    are_arcs: bool


@dataclass(frozen=True)
class Prompt:
    """A debugger wants a line of input. It comes with the pipe to write that to."""


@dataclass(frozen=True)
class Shown:
    """A call for the caller's IPython display. The worker waits until the pipe that comes with it is closed."""

    method: Literal["publish", "clear_output"]
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Importing:
    """The stage has begun to import a slow library that its template lacks."""

    library: str


@dataclass(frozen=True)
class Progress:
    text: str
    done: int | None = None
    total: int | None = None


@dataclass(frozen=True)
class Fallback:
    """If the stage runs out of memory from now on, it is worth a fresh try with these variables."""

    env: dict[str, str]
    text: str
    repeats_users_code: bool = False  # then that try is one of `retries`


@dataclass(frozen=True)
class Failure:
    kind: Literal["raised", "out_of_memory", "no_room", "exited", "transport", "program_failed", "program_crashed"]
    summary: str
    traceback: str = ""
    exception: bytes | None = None
    may_fit_in_one_piece: bool = False  # its framework ran out of memory with enough free, but scattered
    exit_code: int | None = None  # of the program that the worker ran; negative for a signal


class Sealed(NamedTuple):
    """A job's value, which nobody may read yet. It is at `path`, unless it is small enough to be `inline`."""

    path: str  # empty for a value that stays in the worker
    temporary: bool = False
    inline: bytes | None = None
    locations: Sequence[tuple[int, int]] = ()  # if `path` is a spool: one, or one for each row of a batch
    lazy: bool = False  # it is a map's, whose values are to be read on demand

    @property
    def folder(self) -> Path:
        return Path(self.path).parent


class Done(NamedTuple):
    answer: Sealed | Failure
    began: float = 0.0  # on the monotonic clock, as is `ended`
    ended: float = 0.0
    after_sigterm: bool = False
    generators: Mapping[int | str, bytes] = {}  # the new states of those that the job has drawn from

    @property
    def failure(self) -> Failure | None:
        return self.answer if isinstance(self.answer, Failure) else None


@dataclass(frozen=True)
class Leaving:
    """The worker has run its last job and closed its files."""

    last_job: Done | None
    failure: Failure | None  # in closing, which puts every job's output in doubt
    loaded_cuda: bool
    contexts: tuple[str, ...]  # UUIDs, with no prefix, of the devices on which the worker has a context
    libraries: frozenset[str]
    waits: bool = True  # one that leaves by itself does not pause, since its caller may be busy
    at: float = field(default_factory=time.monotonic)
    drawn: frozenset[str] = frozenset()  # the libraries whose global generators a map's or a graph's job has used


@dataclass(frozen=True)
class CountRequest:
    """How much does the worker hold on this device?"""

    device: str  # its UUID, with no prefix
    context: int | None  # the size of a context there, if that is known
    may_measure: bool  # if it is not, the worker may make a second context to find out


@dataclass(frozen=True)
class Counted:
    allocations: int
    context: int | None  # None if its size could not be measured
