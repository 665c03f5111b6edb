"""What must be true for a stage's GPU memory to count as back, and the one loop that waits for it."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from vacate_monitors import processes, verdict
from vacate_monitors.baseline import DeviceBaseline
from vacate_monitors.drivers import Driver
from vacate_monitors.drivers.readings import Device
from vacate_monitors.verdict import Judgement, Verdict
from vacate_monitors.watch import DeviceWatch

from .._events import Notice
from .._leases import leftovers
from .._leases.lease import Siblings
from .._leases.markers import Markers
from .._leases.records import Record
from . import pins
from .cancel import Cancel, Level

_SHORTEST_POLL, _LONGEST_POLL = 0.005, 0.05
_POLL_SHARE = 0.02  # of the time waited so far
_BEFORE_BLAMING_WARM_SECONDS = 1.0  # most memory that lags is back by then


class Checkable(Protocol):
    def check(self) -> Judgement: ...


def await_release(
    baseline: Checkable,
    timeout: float,
    cancel: Cancel | None = None,
    notice: Notice | None = None,
    on_wait: Callable[[], None] = lambda: None,
) -> Judgement:
    """Check until the memory is back, or until it has stayed for `timeout` seconds with nobody else to blame."""
    began = clock_from = time.monotonic()
    while not (judgement := baseline.check()).clear and not judgement.final:
        on_wait()
        now = time.monotonic()
        if judgement.waits_for:
            clock_from = now
            news = f"waiting for {judgement.waits_for} to end, as this driver cannot tell them apart"
        elif now - clock_from >= timeout:
            break
        else:
            advice = " (Ctrl-C again to stop waiting)" if cancel and cancel.interruption else ""
            news = f"waiting up to {timeout:g} s for its GPU memory: {judgement.evidence}{advice}"
        if cancel and cancel.level is Level.HURRY:
            break
        if notice:
            notice.waiting(news)
        time.sleep(min(max(_SHORTEST_POLL, _POLL_SHARE * (now - began)), _LONGEST_POLL))
    return judgement


def with_holders(judgement: Judgement) -> Judgement:
    """Name the processes that may have the memory. Finding them is slow, so it is for the last judgement only."""
    holders = processes.device_holders() if judgement.verdict is Verdict.HELD else []
    if not holders:
        return judgement
    names = ", ".join(f"{holder.name} (pid {holder.pid})" for holder in holders[:8])
    evidence = f"{judgement.evidence}; these have the driver open and may hold it: {names}"
    return dataclasses.replace(judgement, evidence=evidence)


class Baseline:
    """A stage's devices as they were before it, and what other stages have done to them since."""

    def __init__(self, siblings: Siblings | None) -> None:
        self.watches: list[DeviceWatch] = []
        self._siblings = siblings
        self._siblings_floors: dict[tuple[str, str], int] = {}  # by lease and device, of those that were there first
        self._judgements: list[Judgement] = []
        self._first_check: float | None = None
        self.markers: Markers | None = None  # where another process may leave the verdict

    @classmethod
    def take(cls, driver: Driver, devices: Sequence[Device], siblings: Siblings, *, alone: bool) -> "Baseline | None":
        """Call it just before the stage starts. None if the other leases cannot be known just now."""
        baseline, watches = cls(siblings), [DeviceWatch.begin(driver, device) for device in devices]
        earlier = [] if alone or not watches else siblings.on([watch.uuid for watch in watches])
        if earlier is None:
            return None
        for watch in watches:
            baseline.add(watch, earlier)
        return baseline

    @classmethod
    def restore(cls, driver: Driver, stored: Iterable[DeviceBaseline], siblings: Siblings | None) -> "Baseline":
        """Those from before the machine's last restart are left out, since no memory outlives that."""
        baseline = cls(siblings)
        baseline.watches = [DeviceWatch.restore(driver, one) for one in stored if one.boot == processes.boot_id()]
        return baseline

    def stored(self) -> list[DeviceBaseline]:
        return [watch.baseline() for watch in self.watches]

    def add(self, watch: DeviceWatch, earlier: Sequence[Record] = ()) -> None:
        self.watches.append(watch)
        for sibling in earlier:
            for theirs in sibling.baselines:
                if theirs.uuid == watch.uuid and theirs.facts.floor is not None:
                    self._siblings_floors[sibling.id, watch.uuid] = theirs.facts.floor
                    if _may_be_lagging(sibling, watch):  # then its memory is in our baseline, and will leave it
                        watch.lower_floor(theirs.facts.floor)
        if watch.facts.start is not None:
            watch.leftovers = leftovers.on(watch.uuid, watch.facts.start)

    def check(self) -> Judgement:
        """Judge every device, now that the stage's processes are dead."""
        if not self.watches:
            return Judgement(Verdict.RELEASED, "the machine has restarted since the stage ran", 0)
        if self.markers and (others := self.markers.verdict()):  # the device may be in use again by now
            self._judgements = []
            return others
        self._first_check = self._first_check or time.monotonic()
        self._discount_ended_siblings()
        self._judgements = [watch.check() for watch in self.watches]
        judgement = verdict.combine(self._judgements)
        # Where memory cannot be attributed, a running sibling's looks like our leak.
        doubtful = [watch for watch, _ in self._pending() if not watch.attributed and not watch.last.reading.error]
        running = self._running_on(doubtful)
        if running is None:
            evidence = f"{judgement.evidence}, but the leases cannot be read, so it may be another stage's"
            return Judgement(Verdict.UNVERIFIED, evidence)
        if not running:
            return judgement
        for warm in (one for one in running if one.kind == "warm"):  # it might stay for good
            if self._siblings and time.monotonic() - self._first_check > _BEFORE_BLAMING_WARM_SECONDS:
                self._siblings.ask_to_leave(warm)
        pinned = pins.pinned()
        if awaited := [one for one in running if one.id not in pinned]:
            return dataclasses.replace(judgement, waits_for=awaited[0].describe())
        return Judgement(Verdict.UNVERIFIED, f"{judgement.evidence}, but it may be that of {running[0].describe()}")

    def remember_leftovers(self) -> None:
        """Call it on giving up, before the lease ends, so that no later stage takes this memory for its own."""
        for watch, judgement in self._pending():
            if watch.facts.floor is not None:
                leftovers.remember(watch.uuid, watch.facts.floor, judgement.held)

    def _pending(self) -> list[tuple[DeviceWatch, Judgement]]:
        return [(watch, one) for watch, one in zip(self.watches, self._judgements, strict=False) if not one.clear]

    def _running_on(self, watches: Sequence[DeviceWatch]) -> list[Record] | None:
        others = self._siblings.on([watch.uuid for watch in watches]) if watches and self._siblings else []
        return others and [one for one in others if one.alive and one.state == "running"]

    def _discount_ended_siblings(self) -> None:
        """A stage that was part of our baseline and has ended since must not hide our memory by its going."""
        unattributed = [watch for watch in self.watches if not watch.attributed and self._siblings_floors]
        running = {one.id for one in self._running_on(unattributed) or ()}  # if unknown, each may have ended
        for watch in unattributed:
            for (sibling, uuid), floor in self._siblings_floors.items():
                if uuid == watch.uuid and sibling not in running:
                    watch.lower_floor(floor)


def _may_be_lagging(sibling: Record, watch: DeviceWatch) -> bool:
    """Whether a process of it has died that may still have memory on the device."""
    gone = set(sibling.listed.get(watch.uuid, ())) - set(watch.last.reading.entries or ())
    return bool(gone) or sibling.state == "verifying" or not sibling.alive
