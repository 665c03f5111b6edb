"""One worker's part in a scheduler's warning: pass it on, and tell which of the worker's values came after it."""

import signal
import time
from collections.abc import Callable

from vacate_monitors import processes
from vacate_stages.messages import Done
from vacate_stages.process import handling
from vacate_stages.process.tree import ProcessTree

from ..spec import StageSpec


class Sigterm:
    def __init__(self, spec: StageSpec, tree: ProcessTree, is_at_work: Callable[[], bool]) -> None:
        self.passed_on_at: float | None = None
        self._spec, self._tree, self._is_at_work = spec, tree, is_at_work

    def handles(self, number: int) -> bool:
        return any(handling.handles(pid, self._tree.pids.supervisor, number) for pid in self._users_processes())

    def pass_on(self, number: int) -> None:
        if pids := self._users_processes():
            self.passed_on_at = time.monotonic() if number == signal.SIGTERM else self.passed_on_at
            self._tree.signal(number, pids)

    def came_before(self, done: Done) -> bool:
        """The worker's word counts too, since it may have had the signal sooner than its caller."""
        at = self.passed_on_at
        return done.after_sigterm or (at is not None and not 0 < done.ended < at)

    def _users_processes(self) -> list[int]:
        tree = self._tree
        if tree.ended or tree.leaving or not self._is_at_work():
            return []
        if not self._spec.is_program:
            return [tree.pids.worker]
        return [one.pid for one in processes.descendants(tree.pids.worker) if one.parent == tree.pids.worker]
