"""A function with its arguments, pickled for a worker."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vacate_stages.messages import REQUEST_FILE, VALUE_FILE, Job
from vacate_stages.transport import digests, generators, values
from vacate_stages.transport.pickle_errors import TransportError

from .._errors import StageError
from .._events import log
from . import code_identity
from .spec import StageSpec

Call = tuple[Any, Sequence[Any], Mapping[str, Any]]

_MOST_STATES = 1000
_told_of_trials: set[str] = set()  # stages, since each is told once
_generator_states: collections.Counter[tuple[str, str, bytes]] = collections.Counter()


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

    @classmethod
    def write(
        cls, spec: StageSpec, call: Call, folder: Path, output_dir: Path, *, temporary: bool, **how: Any
    ) -> "Request":
        written = write(spec, call, folder / REQUEST_FILE, borrow=temporary, **how)
        code = _code_of(spec, call) if spec.options.learns_budget else ""
        return cls(written.request, folder, output_dir, temporary, written.libraries(spec.function), code=code)

    @property
    def checkpoint_dir(self) -> str:
        return str(self.checkpoint or f"{self.folder}/checkpoint")

    def as_only_job(self) -> Job:
        result = f"{self.folder}/{VALUE_FILE}"
        return Job(
            self.call,
            "caller" if self.temporary else "file",
            result,
            str(self.output_dir),
            last=True,
            checkpoint_dir=self.checkpoint_dir,
        )

    def as_loading_job(self) -> Job:
        """Its value stays in the worker, for later jobs to call."""
        return Job(
            self.call, "worker", "", str(self.output_dir), last_if_failed=True, checkpoint_dir=self.checkpoint_dir
        )


def _code_of(spec: StageSpec, call: Call) -> str:
    """A function among the arguments counts too, since it may be what does the work, as in Transform."""
    _, args, kwargs = call
    return code_identity.of(spec.code or [spec.function, *filter(callable, [*args, *kwargs.values()])])


def write(spec: StageSpec, call: Call, path: Path, item: int | None = None, **how: Any) -> values.Written:
    try:
        written = values.dump_request(call, path, **how)
    except TransportError as error:
        raise StageError(f"{dataclasses.replace(spec, item=item).who} {error}.") from error.__cause__
    own = generators.found_in([("self", call[0])]) if call[0] is spec.function else {}
    for name, generator in (written.pickler.generators | own).items():
        _mind_repetition(spec, name, generator)
    if spec.name not in _told_of_trials and any(map(_is_a_trial, written.pickler.definitions)):
        _told_of_trials.add(spec.name)
        log.warning(
            "vacate: %s gets a copy of an Optuna trial, so the study never hears of what it suggests or reports. "
            "Ask the trial for its values outside the stage, and pass those.",
            spec.who,
        )
    return written


def _is_a_trial(definition: Any) -> bool:
    return (
        isinstance(definition, type) and definition.__name__ == "Trial" and definition.__module__.startswith("optuna")
    )


def _mind_repetition(spec: StageSpec, name: str, generator: Any) -> None:
    """A plain call would have advanced it. The second call with one state is where the numbers begin to repeat."""
    if len(_generator_states) > _MOST_STATES:
        _generator_states.clear()
    _generator_states[key := (spec.name, name, digests.of(generator))] += 1
    if _generator_states[key] == 2:
        log.warning(
            "vacate: %s gets a copy of the random generator %r, so every call draws the same numbers. "
            "Make the generator inside the stage, or give each call a seed of its own.",
            spec.who,
            name,
        )


def all_libraries(*found: frozenset[str] | None) -> frozenset[str] | None:
    return None if None in found else frozenset[str]().union(*filter(None, found))
