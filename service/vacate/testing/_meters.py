"""Measure a test's own body: this process and those that it starts, above where they stood before."""

import contextlib
import gc
import os
import threading
import time
from collections.abc import Iterator, Sequence

from vacate_monitors import processes
from vacate_monitors.drivers import Driver
from vacate_monitors.drivers.readings import Device
from vacate_monitors.host import HostWatch
from vacate_monitors.processes import Process
from vacate_monitors.samples import TOLERANCE, total
from vacate_monitors.verdict import Judgement, Verdict
from vacate_stages import frameworks
from vacate_stages.frameworks import cuda
from vacate_stages.frameworks.base import PoolUse
from vacate_stages.probe import Probe, take_memory
from vacate_stages.process import launcher

from .._core.verification import await_release
from .._errors import VacateError
from .._stage import stage

_INTERVAL = 0.005
_RELEASE_SECONDS = 5.0


_probes: dict[str, Probe] = {}


def probe_on(uuid: str) -> Probe:
    """Made once, in a stage. The first call must come before a test's limit and meters, which would count it."""
    if uuid not in _probes:
        probe = stage(take_memory, name="trial", env={"CUDA_VISIBLE_DEVICES": uuid}, release_timeout=_RELEASE_SECONDS)
        _probes[uuid] = Probe(None, False, None, False)
        with contextlib.suppress(VacateError, OSError, RuntimeError):
            _probes[uuid] = probe(uuid)
    return _probes[uuid]


def has_probe(uuid: str) -> bool:
    return uuid in _probes


def settle() -> None:
    """Free what is only waiting to be collected or reused."""
    gc.collect()
    for framework in frameworks.in_use() if cuda.initialised() else ():
        framework.release_cache()


class PoolMeter:
    """Reads the frameworks' own books, since the driver shows nothing of a test that fits in an earlier test's pool."""

    def __init__(self) -> None:
        for framework in frameworks.in_use() if cuda.initialised() else ():
            framework.forget_peaks()
        self._first = frameworks.pool_uses()
        self.peak = 0

    def look(self) -> int:
        """Gives the most that any pool holds now beyond what it held at the start."""
        rises = [0]
        for pool, use in frameworks.pool_uses().items():
            first = self._first.get(pool, PoolUse(0))
            rises.append(use.now - first.now)
            self.peak = max(self.peak, rises[-1], use.peak - first.now if use.peak > first.peak else 0)
        return max(rises)


class GpuMeter:
    restless = is_confirming = False  # for `await_release`

    def __init__(self, driver: Driver, device: Device) -> None:
        self._driver, self.device = driver, device
        self._first = self._last = driver.read(device.memory_id)
        self._owners: dict[int, int | None] = {}  # the PID behind each entry, or None if that is not ours
        self._has_sizes = False  # the driver has listed a local process, ours or not, with its bytes
        self._sort_entries()
        self._owners = {entry: pid if pid == os.getpid() else None for entry, pid in self._owners.items()}
        self.held_at_start, self._unowned_at_start = self._ours(), self._unowned()
        self._was_listed = self._involved = any(self._owners.values())
        self.problem = self._first.error
        self._contexts = len(cuda.active_contexts())
        self._most_ours, self._most_used = self.held_at_start, self._first.used or 0

    def _sort_entries(self) -> None:
        entries = self._last.entries or {}
        self._owners = {entry: pid for entry, pid in self._owners.items() if entry in entries}
        for entry in entries.keys() - self._owners.keys():
            owner = processes.owner_of(entry)
            is_ours = owner is not None and processes.is_within(owner.pid, os.getpid())
            self._owners[entry] = owner.pid if owner and is_ours else None
            self._has_sizes |= bool(entries[entry] and owner and (is_ours or processes.cuda_use(owner.pid)))

    def _ours(self) -> int:
        return total({entry: size for entry, size in (self._last.entries or {}).items() if self._owners[entry]})

    def _unowned(self) -> int | None:
        """The device's use, less other programs' entries."""
        now = self._last
        return None if now.used is None else max(0, now.used - total(now.entries or {}) + self._ours())

    def look(self, tree: Sequence[Process] = ()) -> None:
        now = self._driver.read(self.device.memory_id)
        if now.error:
            self.problem = self.problem or (None if now.torn else now.error)
            return
        self._last = now
        self._sort_entries()
        self._most_ours, self._most_used = max(self._most_ours, self._ours()), max(self._most_used, now.used or 0)
        self._involved |= any(self._owners.values())
        if not self._involved and not self._has_sizes:
            children = (process for process in tree if process.pid != os.getpid())
            self._involved = cuda.initialised() or any(processes.cuda_use(one.pid) for one in children)

    def peak(self) -> int | None:
        if self._has_sizes or not self._involved:
            return None if self.problem else self._most_ours - self.held_at_start
        return self._since_start(self._most_used, self._first.used)

    def leak(self) -> int | None:
        """What is held now beyond the start, a first context aside. It waits for memory that is on its way back."""
        return await_release(self, _RELEASE_SECONDS).held

    def check(self) -> Judgement:
        self.look()
        ours, excess = self._ours() - self.held_at_start, None
        if not self._involved:
            excess = ours = 0
        elif self._has_sizes:
            excess = ours if self._last.used is None else self._since_start(self._unowned(), self._unowned_at_start)
        else:
            excess = self._since_start(self._last.used, self._first.used)
        if self.problem or excess is None:
            return Judgement(Verdict.UNVERIFIED, self.problem or "", final=True)
        context = probe_on(self.device.uuid).context if excess > TOLERANCE and self._made_first_context() else 0
        held = max(0, excess - context, ours - context)
        # What a live process of ours is listed with will not come back by waiting.
        final = excess - max(ours, context) <= TOLERANCE
        return Judgement(Verdict.HELD if held > TOLERANCE else Verdict.RELEASED, self.device.label, held, final)

    def _made_first_context(self) -> bool:
        if self._has_sizes:
            return not self._was_listed and os.getpid() in self._owners.values()
        return len(cuda.active_contexts()) > self._contexts

    def _since_start(self, now: int | None, start: int | None) -> int | None:
        if now is None or start is None:
            self.problem = self.problem or "the driver gives neither the device's total nor this process's share"
        return None if self.problem or now is None or start is None else now - start


@contextlib.contextmanager
def measuring(gpus: Sequence[GpuMeter], pools: PoolMeter) -> Iterator[HostWatch]:
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # resets the high-water mark, so that a spike between two samples shows
    host, done = HostWatch(os.getpid(), None), threading.Event()
    earlier = {(process.pid, process.started) for process in processes.descendants(os.getpid())}

    def look() -> None:
        tree = _tree(earlier)
        host.sample(tree)
        for gpu in gpus:
            gpu.look(tree)
        if gpus:
            pools.look()

    def keep_looking() -> None:
        cost = 0.0
        while not done.wait(max(_INTERVAL, 5 * cost)):
            began = time.thread_time()
            look()
            cost = time.thread_time() - began

    thread = threading.Thread(target=keep_looking, name="vacate-meter", daemon=True)
    thread.start()
    try:
        yield host
    finally:
        done.set()
        thread.join()
        look()


def _tree(earlier: set[tuple[int, int]]) -> list[Process]:
    """Without processes from before the test, and without templates, whose stages report their own peaks."""
    found = processes.descendants(os.getpid())
    left_out = launcher.template_pids()
    for process in found:
        if process.parent in left_out or (process.pid, process.started) in earlier:
            left_out.add(process.pid)
    return [process for process in (processes.find(os.getpid()), *found) if process and process.pid not in left_out]
