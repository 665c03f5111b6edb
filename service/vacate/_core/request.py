"""A function with its arguments, pickled for a worker."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vacate_stages.inheritance import settings
from vacate_stages.inheritance.generators import Generators
from vacate_stages.inheritance.placing import Where
from vacate_stages.messages import REQUEST_FILE, VALUE_FILE, Inherited, Job
from vacate_stages.reads.log import Watching
from vacate_stages.transport import values
from vacate_stages.transport.pickle_errors import TransportError

from .._errors import StageError
from . import code_identity
from .spec import StageSpec

Call = tuple[Any, Sequence[Any], Mapping[str, Any]]


@dataclass(frozen=True)
class Request:
    """A worker's first job, and the folder that it works in."""

    call: bytes | str  # pickled, or the path of its pickle
    folder: Path
    output_dir: Path
    temporary: bool  # the value is read at once, and the folder then removed
    libraries: frozenset[str] | None  # those found in it; None forbids preloading
    keep_open: tuple[int, ...] = ()  # descriptors for the supervisor to hold until the tree is dead
    code: str = ""  # under which a learned budget is kept
    checkpoint: Path | None = None  # by default, it lasts as long as `folder`
    inherited: Inherited = dataclasses.field(default_factory=Inherited)
    generators: Generators = dataclasses.field(default_factory=dict)
    inputs: Path = Path(REQUEST_FILE)  # where a large pickle goes. A map's items go beside it.
    watching: Watching | None = None
    limit_file: str = ""  # as in a job
    feeds_a_map: bool = False  # the same
    placed: frozenset[Where] = frozenset()  # the data in modules that it brings, which later jobs can leave out

    @classmethod
    def write(
        cls,
        spec: StageSpec,
        call: Call,
        inherited: Inherited,
        folder: Path,
        output_dir: Path,
        *,
        temporary: bool,
        inputs: Path | None = None,
        **how: Any,
    ) -> "Request":
        inputs = inputs or folder / REQUEST_FILE
        written = write(spec, call, inputs, borrow=temporary, setup=spec.options.setup, **how)
        code = _code_of(spec, call) if spec.options.learns_budget else ""
        return cls(
            written.request,
            folder,
            output_dir,
            temporary,
            libraries=written.libraries(spec.function),
            code=code,
            inherited=inherited,
            generators=written.pickler.generators,
            inputs=inputs,
            placed=frozenset(place[:2] for place in written.data.places),
        )

    @property
    def checkpoint_dir(self) -> str:
        return str(self.checkpoint or f"{self.folder}/checkpoint")

    def as_only_job(self) -> Job:
        result = f"{self.folder}/{VALUE_FILE}"
        return Job(
            self.call,
            result_to="caller" if self.temporary else "file",
            result=result,
            output_dir=str(self.output_dir),
            last=True,
            checkpoint_dir=self.checkpoint_dir,
            inherited=self.inherited,
            watching=self.watching,
            limit_file=self.limit_file,
            feeds_a_map=self.feeds_a_map,
        )

    def as_loading_job(self, worker: int = 0) -> Job:
        """The request as a job whose value stays in the worker, for later jobs to call."""
        return Job(
            self.call,
            result_to="worker",
            result="",
            output_dir=str(self.output_dir),
            last_if_failed=True,
            checkpoint_dir=self.checkpoint_dir,
            inherited=self.inherited,
            watching=self.watching and self.watching._replace(worker=worker),
        )


def _code_of(spec: StageSpec, call: Call) -> str:
    """A function among the arguments counts too, since it may be what does the work, as in Transform."""
    _, args, kwargs = call
    return code_identity.of(spec.code or [spec.function, *filter(callable, [*args, *kwargs.values()])])


def write(spec: StageSpec, call: Call, path: Path, item: int | None = None, **how: Any) -> values.Written:
    try:
        return values.dump_request(call, path, **how)
    except TransportError as error:
        raise StageError(f"{dataclasses.replace(spec, item=item).who} {error}.") from error.__cause__


def inherit(spec: StageSpec, now: settings.Settings | None = None) -> Inherited:
    """Read the settings that a worker takes over. Call it in the user's thread, since some are that thread's own."""
    try:
        return Inherited(settings.pickled(settings.current() if now is None else now, spec.options.env))
    except TransportError as error:
        raise StageError(f"{spec.who} {error}.") from error.__cause__


def all_libraries(*found: frozenset[str] | None) -> frozenset[str] | None:
    return None if None in found else frozenset[str]().union(*filter(None, found))
