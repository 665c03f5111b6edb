"""The files that a stage writes outside its own folder. They are not its inputs, and some are a part of its result."""

import os
from collections.abc import Iterable

from . import states
from .log import Log


class Outputs:
    """A file counts as an output if the result names it, or if the stage has made it anew at a path of its own."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self.written: set[str] = set()
        self._outputs: dict[tuple[int, str], str | None] = {}  # the states, by job and path
        self._new: set[str] = set()  # in this job

    def note_written(self, path: str, kind: str = "wrote") -> None:
        if path not in self.written:
            self.written.add(path)
            self._log.add(0, kind, path)

    def note_output(self, path: str) -> None:
        self._new.add(path)

    def note_returned(self, paths: Iterable[str], since: int) -> None:
        """Of a folder, only the files count that have changed `since` the job began."""
        for path in paths:
            if os.path.isdir(path):
                files = (os.path.join(folder, name) for folder, name, _ in states.files_below(path))
                self._new.update(one for one in files if states.changed_at(one) >= since)
            else:
                self._new.add(path)

    def end_job(self, *, last: bool) -> None:
        """A file that was left open has its final state only after the last job."""
        new, self._new = [(self._log.watching.job, path) for path in self._new], set()
        for job, path in (*new, *(self._outputs if last else ())):
            if (state := states.of_file(path)) != self._outputs.get((job, path)):
                self._outputs[job, path] = state
                self._log.add(0, "output", path, state, job)
