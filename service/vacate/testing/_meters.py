"""Measure a test's own body: this process and those that it starts, above where they stood before."""

import contextlib
import gc
import os
import threading
import time
from collections.abc import Iterator, Sequence

from vacate_monitors import processes
from vacate_monitors.attribution import Attribution, Observation, total
from vacate_monitors.drivers import Driver
from vacate_monitors.drivers.readings import Device
from vacate_monitors.host import HostWatch
from vacate_monitors.processes import Process
from vacate_monitors.verdict import TOLERANCE, Judgement, Verdict
from vacate_stages import frameworks
from vacate_stages.frameworks import cuda
from vacate_stages.probe import Probe, take_memory
from vacate_stages.process import launcher

from .._core.running.verification import await_release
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


class GpuMeter:
    def __init__(self, driver: Driver, device: Device) -> None:
        self._driver, self.device = driver, device
        reading = driver.read(device.memory_id)
        own = {one for one in reading.entries or () if (owner := processes.owner_of(one)) and owner.pid == os.getpid()}
        self._attribution = Attribution(set(reading.entries or ()) - own, own)
        self._first = self._last = self._attribution.observe(reading, os.getpid())
        self.held_at_start = total(self._first.ours)
        self.problem = reading.error
        self._contexts = len(cuda.active_contexts())
        self._most_ours, self._most_used = self.held_at_start, reading.used or 0
        self._involved = bool(own)

    def look(self, tree: Sequence[Process] = ()) -> Observation:
        now = self._attribution.observe(self._driver.read(self.device.memory_id), os.getpid())
        if now.reading.error:
            self.problem = self.problem or (None if now.reading.torn else now.reading.error)
            return self._last
        self._last = now
        self._most_ours = max(self._most_ours, total(now.ours))
        self._most_used = max(self._most_used, now.reading.used or 0)
        self._involved |= bool(now.ours)
        if not self._involved and not self._attribution.works:
            children = (process for process in tree if process.pid != os.getpid())
            self._involved = cuda.initialised() or any(processes.has_gpu_library(one.pid) for one in children)
        return now

    def peak(self) -> int | None:
        if self._attribution.works or not self._involved:
            return None if self.problem else self._most_ours - self.held_at_start
        return self._since_start(self._most_used, self._first.reading.used)

    def leak(self) -> int | None:
        """What is held now beyond the start, a first context aside. It waits for memory that is on its way back."""
        return await_release(self, _RELEASE_SECONDS).held

    def check(self) -> Judgement:
        now = self.look()
        ours, excess = total(now.ours) - self.held_at_start, None
        if not self._involved:
            excess = ours = 0
        elif self._attribution.works:
            excess = ours if now.unowned is None else self._since_start(now.unowned, self._first.unowned)
        else:
            excess = self._since_start(now.reading.used, self._first.reading.used)
        if self.problem or excess is None:
            return Judgement(Verdict.UNVERIFIED, self.problem or "", final=True)
        context = probe_on(self.device.uuid).context if excess > TOLERANCE and self._made_first_context() else 0
        held = max(0, excess - context, ours - context)
        # What a live process of ours is listed with will not come back by waiting.
        final = excess - max(ours, context) <= TOLERANCE
        return Judgement(Verdict.HELD if held > TOLERANCE else Verdict.RELEASED, self.device.label, held, final)

    def _made_first_context(self) -> bool:
        if self._attribution.works:
            owners = (processes.owner_of(listed) for listed in self._last.ours)
            return not self._first.ours and any(owner and owner.pid == os.getpid() for owner in owners)
        return len(cuda.active_contexts()) > self._contexts

    def _since_start(self, now: int | None, start: int | None) -> int | None:
        if now is None or start is None:
            self.problem = self.problem or "the driver gives neither the device's total nor this process's share"
        return None if self.problem or now is None or start is None else now - start


@contextlib.contextmanager
def measuring(gpus: Sequence[GpuMeter]) -> Iterator[HostWatch]:
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # resets the high-water mark, so that a spike between two samples shows
    host, done = HostWatch(os.getpid(), None), threading.Event()
    earlier = {(process.pid, process.started) for process in processes.descendants(os.getpid())}

    def look() -> None:
        tree = _tree(earlier)
        host.sample(tree)
        for gpu in gpus:
            gpu.look(tree)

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
