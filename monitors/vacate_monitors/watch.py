"""Follow one device through one stage: a baseline before it, samples while it runs, and checks after it."""

import copy
import dataclasses
import time

from . import processes
from .attribution import Attribution, Observation, total
from .baseline import DeviceBaseline
from .drivers import Driver
from .drivers.readings import Device, Reading
from .series import Series
from .steps import Account
from .tracking import Tracker
from .unplaced import TreeLook
from .verdict import TOLERANCE, CgroupUse, Evidence, Facts, Judgement, Leftovers, Verdict, judge
from .views import View

# Memory that is taken and freed again between two queries fools the check for torn readings.
# Where an error of that kind would count as evidence, this many readings in a row must agree.
_REPEATS = 3
_REPEATS_UNDER_CHURN = 12
_UNSEEN_LAG_SECONDS = 2.0


class UnreadableError(Exception):
    """The device gave no baseline."""


class DeviceWatch:
    def __init__(self, driver: Driver, uuid: str, facts: Facts, attribution: Attribution) -> None:
        self.uuid, self.facts, self.attribution = uuid, facts, attribution
        self.cuda_uuid = uuid  # another, for a MIG instance that shares its memory
        self.exclusive = False  # the device takes one CUDA process at a time
        self.tracker = Tracker(None)
        self.leftovers: Leftovers | None = None
        self.cgroup: CgroupUse | None = None
        self.view: View | None = None
        self.ground = facts.floor
        self.signatures: dict[int, int] = {}  # by child: what it has taken at our request, which is not its use
        self.said: int | None = None  # the least that the stage holds, by its processes' own word
        self.said_at_level: int | None = None  # the device's use then, if it stood still meanwhile
        self.use: int | None = None  # the stage's bytes at the last sample
        self.estimated = False  # `use` is the device's rise, since the driver does not attribute it
        self.process_count: int | None = None
        self.most_processes: int | None = None
        self.last = Observation(Reading(error="it has not been read"))
        self.used = Series()  # the whole device's
        self._driver = driver
        self._churn = self._torn = self._restored = False
        self._at_review: tuple[int | None, int | None] = None, None  # our entries, and the whole device
        self._running = False  # the last observation was of a live tree
        self._left_at_death = 0  # the rise above our floor, at the first look after the tree's death

    @classmethod
    def begin(cls, driver: Driver, device: Device) -> "DeviceWatch":
        """Take the baseline. Call it just before the stage starts."""
        readings = [driver.read(device.memory_id)]
        if readings[0].entries or readings[0].error:
            readings += [driver.read(device.memory_id) for _ in range(_REPEATS - 1)]
        if not (good := [reading for reading in readings if not reading.error]):
            raise UnreadableError(f"{device.label} cannot be read: {readings[0].error}")
        if good[-1].used is None and good[-1].entries is None:
            raise UnreadableError(f"{device.label} cannot be read: NVML gives neither its memory nor its processes")
        seen = [Observation(reading, neighbours=reading.entries or {}) for reading in good]
        level = sorted(seen, key=lambda one: one.unowned or 0)[len(seen) // 2].unowned
        watch = cls(driver, device.memory_id, Facts(device.label, level, level), Attribution(good[-1].entries or ()))
        watch.last, watch.cuda_uuid = seen[-1], device.uuid
        watch.exclusive = device.exclusive and not watch.last.reading.compute
        watch.tracker = Tracker(None if level is None else Account(level, level), watch.last)
        watch.cgroup = None if good[-1].cgroup is None else CgroupUse(good[-1].cgroup)
        watch.used.add(watch.last.reading.used)
        return watch

    @classmethod
    def restore(cls, driver: Driver, stored: DeviceBaseline) -> "DeviceWatch":
        watch = cls(driver, stored.uuid, copy.copy(stored.facts), Attribution(stored.earlier, stored.ours))
        watch.leftovers, watch.cgroup, watch.view = copy.copy(stored.leftovers), copy.copy(stored.cgroup), stored.view
        watch.tracker, watch._restored = Tracker.restore(stored), True
        watch.ground = stored.ground
        return watch

    def baseline(self) -> DeviceBaseline:
        earlier, ours = sorted(self.attribution.earlier), sorted(self.attribution.ours)
        facts, leftovers = copy.copy(self.facts), copy.copy(self.leftovers)
        rest = *self.tracker.stored(), copy.copy(self.cgroup), self.view, self.ground
        return DeviceBaseline(self.uuid, processes.boot_id(), facts, earlier, ours, leftovers, *rest)

    @property
    def attributed(self) -> bool:
        """Whether the stage's memory can be told from a running sibling's."""
        if account := self.tracker.account:
            return account.basis == "listed" and not account.doubts
        return (self.facts.sized or self.attribution.works) and self.last.reading.entries is not None

    def sample(self, root: int) -> None:
        """Look at the device while the tree below `root` runs. Call `review` next."""
        now, facts = self.observe(root), self.facts
        if facts.floor is not None and now.unlisted is not None and now.unlisted < facts.floor - TOLERANCE:
            levels = [self.observe(root).unlisted for _ in range(self._repeats() - 1)]
            if None not in levels:
                self.lower_floor(max(now.unlisted, *filter(None, levels), 0))

    def track(self, look: TreeLook, root: int | None) -> None:
        """Enter the last observation in the account."""
        now, account = self.last, self.tracker.account
        # Beside a listed process that takes and frees memory all the time, a change must be read again and again.
        doubtful = account and self._torn and now.reading.entries and now.unlisted != account.level
        steady = not doubtful or all(self.observe(root).unlisted == now.unlisted for _ in range(self._repeats() - 1))
        self.tracker.follow(now if steady else None, self.attribution.owners, look)
        self.facts.listed |= bool(now.ours or self.tracker.unplaced.found_peak)
        self.facts.sized |= bool(now.ours) and all(now.ours.values())
        self.view = self._view(now)

    def _view(self, now: Observation) -> View | None:
        if self.attribution.by_experiment or self.tracker.unplaced.found_peak:
            return View.HOST_PIDS
        if now.ours:
            return View.OWN if all(now.ours.values()) else View.NO_SIZES
        if now.unknown and self.view in (None, View.NOTHING):
            return View.HOST_PIDS if any(now.unknown.values()) else View.NO_SIZES
        return self.view or (View.NOTHING if self.tracker.unplaced.pids else None)

    def review(self) -> None:
        """Work out the stage's use from the last observation."""
        now, facts = self.last, self.facts
        self._at_review = total(now.ours), now.reading.used
        sized = bool(now.ours) and all(now.ours.values())
        all_placed = self.attribution.works if self.tracker.account is None else not self.tracker.unplaced.pids
        self.process_count = len(now.ours) or None
        self.most_processes = max(self.most_processes or 0, len(now.ours)) or None
        self.estimated = False
        if sized or (all_placed and not now.ours and now.reading.entries is not None):
            self.use = total(now.ours) - self._signed
        elif now.unowned is not None and facts.floor is not None:
            self.use, self.estimated = max(0, now.unowned - facts.floor), True
        else:
            self.use = None

    @property
    def _signed(self) -> int:
        return sum(self.signatures.get(pid, 0) for pid in self.attribution.owners.values())

    def holding(self) -> tuple[int, int] | None:
        """The least that the stage is known to hold, and the device's use for which that is so."""
        size, level = (self.said, self.said_at_level) if self.estimated else self._at_review
        return (size, level) if size and level else None

    def lower_floor(self, level: int) -> None:
        if self.facts.floor is not None:
            self.facts.floor = min(self.facts.floor, level)

    def check(self) -> Judgement:
        """Judge the device now that the tree is dead."""
        judgement = self._judge_now()
        if total(self.last.neighbours):
            agreed = 1
            while judgement.verdict is Verdict.RELEASED and agreed < self._repeats():
                judgement, agreed = self._judge_now(), agreed + 1
        if judgement.clear:
            return judgement
        advice = self.view.advice if self.view else ""
        return dataclasses.replace(judgement, advice=advice, restless=self.tracker.restless)

    @property
    def may_hide_a_lag(self) -> bool:
        """Whether memory that passes for another's may be that of a process of ours which has only just ended.

        If that process took as much as the other freed, between the same two readings, no step shows it.
        """
        account, ended_at = self.tracker.account, self.tracker.ended_at
        if not account or account.basis != "listed" or ended_at is None:
            return False
        return time.time() - ended_at < _UNSEEN_LAG_SECONDS and bool(self._rise(self.last) or self.last.reading.error)

    def _judge_now(self) -> Judgement:
        self.observe(None)
        self.track(TreeLook((), self.tracker.note_death()), None)
        tracker = self.tracker
        if tracker.account and self.last.unlisted not in (None, tracker.account.level):
            return Judgement(Verdict.UNVERIFIED, f"the memory of {self.facts.label} changed during every reading")
        evidence = Evidence(tracker.account, sorted(tracker.unplaced.suspects), self.cgroup, self._restored)
        return judge(self.facts, self.last, self.leftovers, evidence)

    def observe(self, root: int | None) -> Observation:
        before, self.last = self.last, self.attribution.observe(self._driver.read(self.uuid), root)
        self.used.add(self.last.reading.used)
        moved = not before.reading.error and before.neighbours != self.last.neighbours
        self._torn |= self.last.reading.torn
        self._churn |= self._torn or moved
        if self.cgroup and (self.last.reading.cgroup or 0) > self.cgroup.start + TOLERANCE:
            self.cgroup.counted_us = True
        just_died, self._running = self._running and root is None, root is not None
        if self.leftovers:
            self._follow_lag(self.leftovers, before, just_died)
        return self.last

    def _follow_lag(self, leftovers: Leftovers, before: Observation, just_died: bool) -> None:
        """Tell the return of our memory from that of earlier stages', by its moment or its size."""
        if rise := self._rise(self.last):
            leftovers.our_lag = rise
        elif just_died and self._rise(before) and not self.last.reading.error:
            leftovers.our_lag = 0  # memory that goes at the very moment of our processes' death was theirs
        if just_died:
            self._left_at_death = rise
        elif self._left_at_death and before.unlisted is not None and self.last.unlisted is not None:
            fall = before.unlisted - self.last.unlisted
            theirs = any(abs(fall - returned) <= TOLERANCE for returned in leftovers.sums())
            if abs(fall - self._left_at_death) <= TOLERANCE and not theirs:
                self.leftovers = None

    def _rise(self, seen: Observation) -> int:
        rise = 0 if seen.unlisted is None or self.facts.floor is None else seen.unlisted - self.facts.floor
        return rise if rise > TOLERANCE else 0

    def _repeats(self) -> int:
        return _REPEATS_UNDER_CHURN if self._churn else _REPEATS
