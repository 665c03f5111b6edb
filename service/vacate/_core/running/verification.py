"""What must be true for a stage's GPU memory to count as back, and the one loop that waits for it."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from vacate_monitors import processes, verdict
from vacate_monitors.baseline import DeviceBaseline
from vacate_monitors.drivers import Driver
from vacate_monitors.drivers.readings import Device
from vacate_monitors.verdict import TOLERANCE, Judgement, Verdict
from vacate_monitors.views import View
from vacate_monitors.watch import DeviceWatch

from ..._events import Notice
from ..._leases import leftovers
from ..._leases.eviction import EvictionFiles
from ..._leases.lease import Siblings
from ..._leases.records import LeaseRecord
from ..cancel import Cancel, Level
from . import siblings_word

# The shortest pause, and its share of the time waited so far. Two changes within one pause are taken for one.
_USUAL_POLL, _RESTLESS_POLL = (0.005, 0.02), (0.0005, 0.0002)
_LONGEST_POLL = 0.05
_SIBLINGS_GRACE_SECONDS = 3.0
_STANDING_SECONDS = 0.5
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
    """Check until the memory is back, or has stayed for `timeout` seconds. A sibling gets a moment more to speak."""
    began = time.monotonic()
    while not (judgement := baseline.check()).clear and not judgement.final:
        on_wait()
        waited = time.monotonic() - began
        if waited >= timeout + _SIBLINGS_GRACE_SECONDS * bool(judgement.waits_for):
            break
        if cancel and cancel.level is Level.HURRY:
            break
        if notice:
            advice = " (Ctrl-C again to stop waiting)" if cancel and cancel.interruption else ""
            notice.waiting(f"waiting up to {timeout:g} s for its GPU memory: {judgement.evidence}{advice}")
        shortest, share = _RESTLESS_POLL if judgement.restless else _USUAL_POLL
        time.sleep(min(max(shortest, share * waited), _LONGEST_POLL))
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
        self._restored = False
        self._fell_at_once: set[str] = set()  # devices whose use fell, as the worker died, by all that it said it held
        self._standing: dict[str, tuple[int | None, float]] = {}  # each device's use, and since when
        self.markers: EvictionFiles | None = None  # where another process may leave the verdict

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
        baseline._restored = True
        baseline.watches = [DeviceWatch.restore(driver, one) for one in stored if one.boot == processes.boot_id()]
        return baseline

    def stored(self) -> list[DeviceBaseline]:
        return [watch.baseline() for watch in self.watches]

    def add(self, watch: DeviceWatch, earlier: Sequence[LeaseRecord] = ()) -> None:
        self.watches.append(watch)
        for sibling in earlier:
            for theirs in sibling.baselines:
                if theirs.uuid == watch.uuid and theirs.facts.floor is not None:
                    self._siblings_floors[sibling.id, watch.uuid] = theirs.facts.floor
                    watch.ground = min(
                        theirs.facts.floor if theirs.ground is None else theirs.ground, watch.ground or 0
                    )
                    if _may_be_lagging(sibling, watch):  # then its memory is in our baseline, and will leave it
                        watch.lower_floor(theirs.facts.floor)
        if watch.facts.start is not None:
            watch.leftovers = leftovers.on(watch.uuid, watch.facts.start)
        if watch.leftovers and watch.tracker.account:
            watch.tracker.account.expect(watch.leftovers.amounts)

    def expect_siblings(self) -> None:
        """Just before the stage ends. A sibling in another container is not listed, and may end in the same instant."""
        for watch in self.watches:
            account, listed = watch.tracker.account, watch.last.reading.entries or {}
            if account and account.basis == "listed" and account.level > TOLERANCE:
                sizes = (one.holds.get(watch.uuid, (0, 0))[0] for one in self._running_on([watch]) or ())
                account.expect([size for size in sizes if size and size not in listed.values()])

    def check(self) -> Judgement:
        """Judge every device, now that the stage's processes are dead."""
        if not self.watches:
            return Judgement(Verdict.RELEASED, "the machine has restarted since the stage ran", 0)
        if self.markers and (others := self.markers.verdict()):  # the device may be in use again by now
            self._judgements = []
            return others
        first, self._first_check = self._first_check is None, self._first_check or time.monotonic()
        self._discount_ended_siblings()
        self._judgements = [watch.check() for watch in self.watches]
        if first:
            self._fell_at_once = {watch.uuid for watch in self.watches if siblings_word.fell_by_its_word(watch)}
        readable = [watch for watch, _ in self._pending() if not watch.last.reading.error]
        running = self._running_on(readable)
        for watch in readable:  # the next check has the benefit
            found = (one for one in running or () if any(b.view is View.HOST_PIDS for b in one.baselines))
            watch.tracker.unplaced.disown({entry for one in found for entry in one.listed.get(watch.uuid, ())})
        if running:
            pairs = zip(self.watches, self._judgements, strict=True)
            self._judgements = [one if one.clear else self._beside(watch, running) or one for watch, one in pairs]
        judgement = verdict.combine(self._judgements)
        # Where memory cannot be attributed, a running sibling's looks like our leak.
        doubtful = {watch.uuid for watch, _ in self._pending() if watch in readable and not watch.attributed}
        if doubtful and running is None:
            evidence = f"{judgement.evidence}, but the leases cannot be read, so it may be another stage's"
            return Judgement(Verdict.UNVERIFIED, evidence, advice=judgement.advice)
        if not (blamed := [one for one in running or () if doubtful.intersection(one.devices)]):
            return judgement
        for warm in (one for one in blamed if one.kind == "warm"):
            if self._siblings and time.monotonic() - self._first_check > _BEFORE_BLAMING_WARM_SECONDS:
                self._siblings.ask_to_leave(warm)
        sibling = blamed[0].describe()
        evidence = f"{judgement.evidence}, but it may be that of {sibling}, as this driver cannot tell them apart"
        return dataclasses.replace(
            judgement, verdict=Verdict.UNVERIFIED, evidence=evidence, held=None, waits_for=sibling
        )

    def outwait_unseen_lag(self, timeout: float, cancel: Cancel, on_wait: Callable[[], None]) -> None:
        """After a clear verdict. What stays is still taken for another's, so this delays and never withholds."""
        until = (self._first_check or 0) + timeout
        for watch in self.watches:
            while watch.may_hide_a_lag and time.monotonic() < until and cancel.level is not Level.HURRY:
                on_wait()
                time.sleep(_USUAL_POLL[0])
                watch.observe(None)

    def _beside(self, watch: DeviceWatch, running: Sequence[LeaseRecord]) -> Judgement | None:
        earlier = {one.id for one in running if self._restored or (one.id, watch.uuid) in self._siblings_floors}
        at_once, level, now = watch.uuid in self._fell_at_once, watch.last.reading.used, time.monotonic()
        if self._standing.get(watch.uuid, (None, now))[0] != level:
            self._standing[watch.uuid] = level, now
        if not at_once and now - self._standing.get(watch.uuid, (None, now))[1] < _STANDING_SECONDS:
            return None  # a stranger that shrinks passes through every level
        return siblings_word.judge(watch, running, earlier, fell_at_once=at_once)

    def remember_leftovers(self) -> None:
        """Call it on giving up, before the lease ends, so that no later stage takes this memory for its own."""
        for watch, judgement in self._pending():
            if watch.facts.floor is not None:
                leftovers.remember(watch.uuid, watch.facts.floor, judgement.held)

    def _pending(self) -> list[tuple[DeviceWatch, Judgement]]:
        return [(watch, one) for watch, one in zip(self.watches, self._judgements, strict=False) if not one.clear]

    def _running_on(self, watches: Sequence[DeviceWatch]) -> list[LeaseRecord] | None:
        others = self._siblings.on([watch.uuid for watch in watches]) if watches and self._siblings else []
        return others and [one for one in others if one.alive and one.state == "running"]

    def _discount_ended_siblings(self) -> None:
        """If a stage that was in our baseline has ended, the memory that it freed must not be taken for ours."""
        unattributed = [watch for watch in self.watches if not watch.attributed and self._siblings_floors]
        running = {one.id for one in self._running_on(unattributed) or ()}  # if unknown, each may have ended
        for watch in unattributed:
            for (sibling, uuid), floor in self._siblings_floors.items():
                if uuid == watch.uuid and sibling not in running:
                    watch.lower_floor(floor)


def _may_be_lagging(sibling: LeaseRecord, watch: DeviceWatch) -> bool:
    """Whether a process of it has died that may still have memory on the device."""
    gone = set(sibling.listed.get(watch.uuid, ())) - set(watch.last.reading.entries or ())
    return bool(gone) or sibling.state == "verifying" or not sibling.alive
