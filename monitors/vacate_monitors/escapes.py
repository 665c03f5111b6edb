"""Notice a process tree's use of a device that it was not given, so that this device is verified too.

Such a device is usually busy with other people's work, and a rise on it proves nothing by itself.
It becomes the stage's only on one of three signs:

- The driver lists one of the tree's processes on it, or the worker says that it has a context there.
- Its memory rose while a child whose environment offers other devices had CUDA loaded, or as it ended.
- It was idle and unleased, and memory with no owner appeared as some child ended, or while a child had
  CUDA loaded and the stage's own devices were unused.
"""

import collections
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from . import processes
from .attribution import total
from .drivers import Driver
from .processes import Process
from .tracking import Tracker
from .verdict import TOLERANCE
from .watch import DeviceWatch, UnreadableError

_SECONDS_BETWEEN_LOOKS = 1.0  # while nothing happens in the tree
_LOOKS_TO_TRUST = 10  # a child that has lived through these without CUDA is not thought to load it as it ends


class _Signs(NamedTuple):
    """What happened in the tree since the last look. A process is unconfined if it can see other devices."""

    has_cuda: bool  # an unconfined process has CUDA loaded
    unconfined_ended: bool  # one that had CUDA, or that may have loaded it unseen
    child_may_have: bool  # some child ended, or has CUDA loaded and does not use the stage's own devices

    def with_those_of(self, other: "_Signs") -> "_Signs":
        return _Signs(*map(max, self, other))


_NO_SIGNS = _Signs(False, False, False)


class EscapeWatch:
    """It does not touch the driver until the tree starts a process, so that a lone worker costs nothing."""

    def __init__(
        self, driver: Driver, root: int, given: Collection[str], names: Collection[str], leased: Callable[[str], bool]
    ) -> None:
        """`given` has the UUIDs of the stage's devices, and `names` their entries in CUDA_VISIBLE_DEVICES."""
        self._driver, self._root, self._given, self._names, self._leased = driver, root, given, names, leased
        self._others: list[DeviceWatch] = []
        self._lock = threading.Lock()
        self._reader: threading.Thread | None = None
        self._waiting: list[Callable[[], None]] = []
        self._ready = False
        self._late = False  # a process may have reached another device before the baselines were read
        self._pids: set[int] = set()
        self._unreaped: set[int] = set()  # those whose end has been noted, and that still exist
        self._faults: int | None = None
        self._suspects: set[int] = set()  # unconfined processes, apart from those long seen without CUDA
        self._looks_without_cuda: collections.Counter[int] = collections.Counter()
        self._unchecked = _NO_SIGNS  # those that came after a reading, or with a failed one
        self._due = 0.0
        self._ever_had_cuda = False
        self._problem: str | None = None

    def prepare(self, then: Callable[[], None] = lambda: None) -> None:
        """Read the other devices' baselines on a thread of their own, since a driver may be slow or hung."""
        with self._lock:
            if self._reader is None:
                self._reader = threading.Thread(target=self._read_baselines, name="vacate-other-gpus", daemon=True)
                self._reader.start()
            if not self._ready:
                self._waiting.append(then)
                return
        then()

    def _read_baselines(self) -> None:
        try:
            inventory = self._driver.inventory()
            self._problem = inventory.problem
            for device in inventory.devices:
                if device.problem:
                    self._problem = f"{device.label}: {device.problem}"
                elif not (device.shares or device.uuid in self._given):
                    try:
                        self._others.append(DeviceWatch.begin(self._driver, device))
                    except UnreadableError as error:
                        self._problem = str(error)
        finally:
            with self._lock:
                self._ready = True
            for then in self._waiting:
                then()

    @property
    def problem(self) -> str | None:
        """Why a device that the tree may well have used could not be watched."""
        return self._problem if self._ever_had_cuda else None

    def look(
        self, tree: Sequence[Process], contexts: Collection[str] = (), *, uses_own: bool = False, last: bool = False
    ) -> list[DeviceWatch]:
        """The devices that turn out to be in use. `contexts` are the worker's, as UUIDs with no prefix."""
        contexts = set(contexts) - {uuid[4:] for uuid in self._given}
        if self._reader is None and len(tree) <= 1 and not contexts:
            return []
        if self._ready and not self._others and not self._problem:
            return []
        signs = self._signs_in(tree, contexts, uses_own).with_those_of(self._unchecked)
        self._ever_had_cuda |= signs.has_cuda
        self._late |= signs.has_cuda and not self._ready
        if self._reader is None:
            self.prepare()
        if self._late and last and self._reader:
            self._reader.join()
        if not self._ready or not (any(signs) or last or time.monotonic() >= self._due):
            return []
        self._due = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        self._unchecked = _NO_SIGNS
        found = [watch for watch in self._others if self._is_used(watch, signs, contexts, uses_own, last)]
        self._others = [watch for watch in self._others if watch not in found]
        self._late = False
        return found

    def _signs_in(self, tree: Sequence[Process], contexts: Collection[str], uses_own: bool) -> _Signs:
        pids = {process.pid for process in tree}
        faults = sum(process.reaped_faults for process in (*tree, processes.find(self._root)) if process)
        unconfined = set(filter(self._is_unconfined, pids))
        with_cuda = set(filter(processes.has_gpu_library, unconfined))
        # A program can change its own environment, which /proc does not show.
        programs = () if uses_own else (process.pid for process in tree if not process.forked)
        program_has_cuda = any(map(processes.has_gpu_library, programs))
        pids = {pid for pid in pids if "VmRSS" in processes.status(pid)}  # one on its way out has no mappings to show
        ended = (self._pids | {process.pid for process in tree}) - pids - self._unreaped
        self._unreaped = set(filter(processes.find, self._unreaped | ended))
        child_ended = bool(ended) or faults != self._faults
        signs = _Signs(
            has_cuda=bool(contexts or with_cuda),
            unconfined_ended=bool(self._suspects - pids),
            child_may_have=child_ended or program_has_cuda,
        )
        looks = collections.Counter({pid: self._looks_without_cuda[pid] + 1 for pid in unconfined - with_cuda})
        self._pids, self._faults, self._looks_without_cuda = pids, faults, looks
        self._suspects = {pid for pid in unconfined if looks[pid] < _LOOKS_TO_TRUST}
        return signs

    def _is_unconfined(self, pid: int) -> bool:
        value = processes.starting_variable(pid, "CUDA_VISIBLE_DEVICES")
        if value is None:  # which is also what a process shows on its way out
            return "VmRSS" in processes.status(pid)
        return not set(value.split(",")) <= {*self._names, "", "-1"}

    def _is_used(
        self, watch: DeviceWatch, signs: _Signs, contexts: Collection[str], uses_own: bool, last: bool
    ) -> bool:
        before = watch.last
        if self._late:  # what was listed at the baseline may be ours
            watch.attribution.earlier.clear()
        now = watch.observe(self._root)
        if now.reading.error:
            watch.last, self._unchecked = before, signs.with_those_of(self._unchecked)
            used = last and (signs.has_cuda or signs.unconfined_ended) and not now.reading.torn
        else:
            departed = total({one: size for one, size in before.neighbours.items() if one not in now.neighbours})
            rise = (now.unowned or 0) - (before.unowned or 0) - departed  # a neighbour's memory may lag, too
            was_idle = (before.unowned or 0) <= TOLERANCE and not before.unknown
            used = bool(now.ours) or watch.uuid[4:] in contexts
            if rise > TOLERANCE and not used:  # the reading is newer than the signs, and so may be the rise's cause
                tree = processes.descendants(self._root)  # with the dead, since a child that was never seen may be one
                self._unchecked = self._signs_in(tree, contexts, uses_own).with_those_of(self._unchecked)
                signs = signs.with_those_of(self._unchecked)
                suspected = signs.unconfined_ended or (signs.child_may_have and was_idle)
                used = signs.has_cuda or (suspected and not self._leased(watch.uuid))
        if used:
            watch.facts.loaded_cuda, watch.tracker = True, Tracker(None)  # its steps so far were not followed
            watch.facts.start = watch.facts.floor = before.unowned
            if self._late and not total(now.ours):  # our memory may be in the baseline, so only an empty device will do
                watch.lower_floor(0)
        return used
