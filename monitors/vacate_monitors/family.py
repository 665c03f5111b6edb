"""Follow a stage's processes through /proc: which of them use CUDA, and whether one has ended unseen."""

from collections.abc import Callable
from typing import NamedTuple

from . import processes
from .processes import Process
from .samples import CudaUse

# No process makes a CUDA context without touching more pages than this. `true` touches about a hundred.
FEWEST_PAGES_FOR_CUDA = 500
_MOST_SEARCHES = 3


class Endings(NamedTuple):
    """What has happened in a tree between two looks."""

    any: bool = False
    unseen: bool = False  # a process that ended may have taken GPU memory after the first look
    pids: frozenset[int] = frozenset()  # those that were seen alive before
    is_new: bool = False  # False if all that `any` stands for is a process that is slow to exit

    def and_then(self, later: "Endings") -> "Endings":
        return Endings(self.any or later.any, self.unseen or later.unseen, self.pids | later.pids)


class Family:
    def __init__(self, root: int, worker: int, has_ended: Callable[[], bool] = lambda: False) -> None:
        """`root` adopts every orphan of the tree, and is no part of it. Once the tree `has_ended`, it forks another."""
        self.root, self.worker, self._has_ended = root, worker, has_ended
        first = processes.find(worker)
        self.alive: list[Process] = [first] if first else []
        self.cuda: dict[int, CudaUse] = {}
        self.had_children = False
        self.worker_is_done = False
        self.is_orphaned = False  # `root` was killed, so the tree's processes can no longer be told from strangers
        self._dead_pages = self._pages_reaped_by_root()
        self._pages_seen = {one.pid: one.faults for one in self.alive}  # those that cannot hide the start of CUDA
        self._unread = {worker}  # which may have loaded CUDA since their mappings were last read
        self._gone_quiet: set[int] = set()  # which have touched enough pages for that, but not just now
        self._late_forks: set[int] = set()
        self._exiting: set[int] = set()
        self._exiting_unseen = False

    def scan(self, *, dead: bool = False) -> Endings:
        """With `dead`, nothing of the tree is left, and `root` may already have its next worker."""
        found, dead_pages = self._find_with_pages_of_the_dead(dead=dead)
        self.is_orphaned |= (root := processes.find(self.root)) is None or root.exiting
        if self.is_orphaned and not dead:
            return Endings()
        pages, self._dead_pages = self._dead_pages, dead_pages
        before, self.alive = {one.pid: one for one in self.alive}, [one for one in found if not one.exiting]
        ended = before.keys() - {one.pid for one in self.alive}
        # The kernel adds a dead process's page faults to its parent's, so even one that was never seen shows.
        touched = self._dead_pages - pages - sum(self._pages_seen.get(pid, 0) for pid in ended)
        self._note_pages_seen(before)
        had_cuda = ended & (self.cuda.keys() - ({self.worker} if self.worker_is_done else set()))
        uncounted = touched < 0 or any(not before[pid].faults for pid in ended)  # as under gVisor
        unseen = bool(had_cuda) or touched > FEWEST_PAGES_FOR_CUDA or (uncounted and not self._is_quiet(ended))
        # A process gives up its memory while it exits, which can last for many looks.
        exiting, self._exiting = self._exiting, {one.pid for one in found if one.exiting and one.alive}
        is_new = bool(ended or touched) or exiting != self._exiting
        unseen |= self.is_orphaned
        endings = Endings(is_new or bool(exiting), unseen or self._exiting_unseen, frozenset(ended), is_new)
        self._exiting_unseen = bool(self._exiting) and endings.unseen
        self.had_children |= any(one.pid != self.worker for one in found) or (bool(touched) and not ended)
        self._note_late_forks(before)
        self.cuda = {pid: use for pid, use in self.cuda.items() if pid not in ended}
        return endings

    def includes(self, pid: int) -> bool:
        """Whether the process is in the tree. The last scan counts too, since a dying parent breaks the chain."""
        return any(one.pid == pid for one in self.alive) or processes.is_within(pid, self.root)

    def _note_pages_seen(self, before: dict[int, Process]) -> None:
        # What this scan shows may have happened after the devices were last read, so it counts from the next on.
        seen = {pid: self._pages_seen.get(pid, 0) if pid in self._unread else one.faults for pid, one in before.items()}
        pages = {one.pid: one.faults for one in self.alive if one.pid in before}
        quiet = (pid for pid in pages if pages[pid] - before[pid].faults <= FEWEST_PAGES_FOR_CUDA)
        self._pages_seen = seen
        self._gone_quiet = {pid for pid in quiet if pages[pid] - seen[pid] > FEWEST_PAGES_FOR_CUDA}

    def note_last_look(self) -> None:
        """The worker has run its last job, and has been looked at since."""
        self.worker_is_done = True
        self._pages_seen |= {one.pid: one.faults for one in self.alive if one.pid == self.worker}

    @property
    def has_free_children(self) -> bool:
        """Whether any live child could make a CUDA context."""
        return any(one.pid != self.worker and one.pid not in self._late_forks for one in self.alive)

    def _is_quiet(self, ended: set[int]) -> bool:
        return self.worker_is_done and ended == {self.worker}

    def _find_with_pages_of_the_dead(self, *, dead: bool) -> tuple[list[Process], int]:
        """A process that is reaped during the search would count twice, or not at all, so then it is made again.

        Each parent is read once more after its children, so that even in a tree that never rests none goes uncounted.
        """
        for _ in range(_MOST_SEARCHES):
            before = self._pages_reaped_by_root()
            found = [] if dead else processes.descendants(self.root)
            reaped = sum((processes.find(one.pid) or one).reaped_faults for one in reversed(found))
            if self._has_ended():
                found, reaped = [], 0
            reaped += before if dead else self._pages_reaped_by_root()
            if reaped == before + sum(one.reaped_faults for one in found):
                break
        return found, reaped + sum(one.faults for one in found if one.exiting)

    def _pages_reaped_by_root(self) -> int:
        root = processes.find(self.root)
        return root.reaped_faults if root else 0

    def _note_late_forks(self, before: dict[int, Process]) -> None:
        """CUDA cannot be used in a fork of a process that has a context, and a data loader makes many."""
        parents = self._late_forks | {pid for pid, use in self.cuda.items() if use.context}
        forks = (one for one in self.alive if one.forked)
        self._late_forks = {
            one.pid for one in forks if one.pid in self._late_forks or (one.pid not in before and one.parent in parents)
        }

    def read_mappings(self, *, of_all: bool) -> bool:
        """Read which processes have CUDA loaded, before each scan. True if anything has changed.

        It is slow, so `of_all` is for when a device's reading has changed.
        """
        before, able = self.cuda, {one.pid for one in self.alive} - self._late_forks
        unknown = able - before.keys()
        chosen = able if of_all else unknown & self._gone_quiet
        self._unread = unknown - chosen
        # One that has only just begun to exit has no mappings left, and the next scan finds it gone.
        self.cuda = before | {pid: use for pid in chosen if (use := processes.cuda_use(pid))}
        return self.cuda != before
