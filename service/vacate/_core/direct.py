"""A stage that is called directly. It leaves nothing on disk unless it wrote files or was withheld."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vacate_stages.messages import VALUE_FILE, Sealed
from vacate_stages.process import descriptors
from vacate_stages.transport import values

from .._store.files import unique_name, write_json
from .._store.scratch import Scratch
from .context import RunContext
from .gate import Destination, Outcome
from .request import Request, inherit
from .running import diagnosis, retry_loop
from .spec import StageSpec
from .worker_exit import WorkerExit


class DropWithheld:
    """The destination of a direct call: publishing is the call's return, and a withheld value is dropped."""

    next_step = "run it again"

    def publish(self, sealed: Sealed, ended: WorkerExit) -> None:
        pass

    def withhold(self, sealed: Sealed, ended: WorkerExit) -> Sequence[Path | str]:
        return ()


class SaveWithheld(DropWithheld):
    """The same, except that a withheld value is kept beside the call's files."""

    next_step = "call it again"

    def __init__(self, home: Path) -> None:
        self._home = home

    def withhold(self, sealed: Sealed, ended: WorkerExit) -> Sequence[Path | str]:
        self._home.mkdir(parents=True, exist_ok=True)
        if sealed.inline:
            values.store_inline(sealed.inline, self._home / VALUE_FILE)
        for file in values.files_of(Path(sealed.path)):
            move = shutil.copyfile if file.is_symlink() else shutil.move  # a symlink points into an open file of ours
            move(file, self._home / file.name)
        write_json(self._home / "report.json", ended.report.to_dict())
        return [self._home]


def call(
    spec: StageSpec,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    destination: Destination | None = None,
    context: RunContext | None = None,
) -> Outcome:
    """Run the spec's function through the lifecycle."""
    home, context = new_home(spec), context or RunContext()
    with contextlib.closing(new_scratch(spec)) as scratch:
        call, inherited = (spec.function, args, kwargs), context.inherited or inherit(spec)
        request = Request.write(spec, call, inherited, scratch.path, home / "files", temporary=True)
        context = dataclasses.replace(context, on_queued=scratch.guard)
        with context.cancel.deferring_signals(), context.lending() as loan:
            request = dataclasses.replace(request, inherited=loan.given_to(request.inherited, request.generators))
            outcome = retry_loop.run_once(spec, request, destination or SaveWithheld(home), context, loan)
        return outcome.opened()


def new_scratch(spec: StageSpec) -> Scratch:
    try:
        descriptors.require_spare(len(spec.descriptors))
        return Scratch()
    except OSError as error:
        raise diagnosis.of_system(spec, "could not start", error) from error


def new_home(spec: StageSpec) -> Path:
    """A folder, not yet made, for a call's files."""
    with contextlib.suppress(FileNotFoundError):
        if os.access(here := Path.cwd(), os.W_OK):
            return here / ".vacate" / "calls" / unique_name(spec.name)
    return Path(tempfile.gettempdir(), f"vacate-calls-{os.getuid()}", unique_name(spec.name))
