"""Read one device on a stage's behalf, and enter each sample in its account."""

import collections
import time
from collections.abc import Callable
from typing import Any

import msgspec

from . import processes
from .account import Account
from .baseline import DeviceBaseline
from .drivers import Driver
from .drivers.readings import Device, Reading, has_shrunk
from .samples import TOLERANCE, Sample, total
from .series import Series
from .verdict import Judgement, judge

Recorder = Callable[[str, Sample], None]  # is given a device's UUID and each of its samples

# A listed process that takes memory and frees it again between two queries fools the check for torn readings.
# So beside listed processes, a change counts only once several readings agree, and many if one has been seen to free.
_REPEATS, _REPEATS_UNDER_CHURN, _MOST_READINGS = 3, 12, 60
_UNKNOWN_SECONDS = 3.0  # for which strangers that were there at the start are not yet trusted to stay still


class UnreadableError(Exception):
    """The device gave no baseline."""


class _Reader:
    def __init__(self, driver: Driver, uuid: str) -> None:
        self.last = Reading(error="it has not been read")
        self._driver, self._uuid, self._churn = driver, uuid, False

    def read(self) -> bool:
        """Take a reading that can be relied on. True if it has another level or other entries than the last."""
        before, votes = _gist(self.last), collections.Counter[object]()
        for _ in range(_MOST_READINGS):
            earlier, self.last = self.last, self._driver.read(self._uuid)
            self._churn |= self.last.torn or has_shrunk(earlier.entries, self.last.entries)
            if self.last.error and self.last.torn:
                if not votes:
                    break
                continue
            votes[gist := _gist(self.last)] += 1
            is_sure = not total(self.last.entries or {}) or (gist == before and len(votes) == 1)
            if is_sure or votes[gist] >= (_REPEATS_UNDER_CHURN if self._churn else _REPEATS):
                return gist != before
        self.last = Reading(error="the device's memory changed during every reading", torn=True)
        return True


def _gist(reading: Reading) -> object:
    entries = reading.entries or {}
    return reading.error, reading.used is not None and reading.used - total(entries), frozenset(entries)


class DeviceWatch:
    def __init__(self, driver: Driver, uuid: str, account: Account) -> None:
        self.uuid, self.account = uuid, account
        self.device: Device | None = None  # None if this goes on from a stored baseline
        self.first_entries = frozenset(account.entries.sizes)
        self.used = Series()  # the whole device's
        self.recorder: Recorder | None = None
        self.siblings_entries: set[int] = set()  # for the next sample
        self._reader, self._began = _Reader(driver, uuid), time.time()
        self._ended = self._judged = False

    @classmethod
    def begin(cls, driver: Driver, device: Device, recorder: Recorder | None = None) -> "DeviceWatch":
        """Take the baseline. Call it just before the stage starts."""
        reader = _Reader(driver, device.memory_id)
        for _ in range(_REPEATS):
            reader.read()
            if not reader.last.error:
                break
        first = _sample_of(reader.last)
        if first.error or (first.used is None and first.entries is None):
            cause = first.error or "NVML gives neither its memory nor its processes"
            raise UnreadableError(f"{device.label} cannot be read: {cause}")
        watch = cls(driver, device.memory_id, Account.open(device.label, first))
        watch.device, watch.recorder, watch._reader = device, recorder, reader
        watch._keep(first)
        return watch

    @classmethod
    def restore(cls, driver: Driver, stored: DeviceBaseline) -> "DeviceWatch":
        watch = cls(driver, stored.uuid, _copy_of(stored.account))
        watch.account.missed_an_end |= not stored.ended
        watch._ended = watch._judged = True
        return watch

    def baseline(self) -> DeviceBaseline:
        return DeviceBaseline(2, self.uuid, processes.boot_id(), _copy_of(self.account), self._ended)

    @property
    def reading(self) -> Reading:
        return self._reader.last

    def read(self) -> bool:
        """Call `enter` next. True if the reading may mean that one of our processes has begun to use the device."""
        return self._reader.read() or self.reading.used is None

    def enter(self, is_ours: Callable[[int], bool] | None, **about_the_tree: Any) -> None:
        """Add the last reading to the account. `is_ours` judges a live PID, and is None once our tree is dead."""
        ours, outsiders, self.siblings_entries = {}, self.siblings_entries, set()
        for entry in (self.reading.entries or {}).keys() - self.account.entries.sizes.keys():
            # A PID from another namespace can equal that of any local process, so the number alone proves nothing.
            if (owner := processes.owner_of(entry)) and is_ours and is_ours(owner.pid):
                ours[entry] = owner.pid
            elif owner and processes.cuda_use(owner.pid):
                outsiders.add(entry)
        sample = _sample_of(self.reading, ours=ours, outsiders=frozenset(outsiders), **about_the_tree)
        self.account.add(sample)
        self._keep(sample)
        self._ended = is_ours is None

    def check(self) -> Judgement:
        """Judge the device now that the tree is dead."""
        if self._judged or not self._ended:
            self.read()
            self.enter(None, ending=not self._ended, unseen=not self._ended)
        self._judged = True
        return judge(self.account)

    @property
    def restless(self) -> bool:
        """Whether another program may well change the device at any moment."""
        debts, now = self.account.debts, time.time()
        if debts is None:
            return False
        shared = debts.base > TOLERANCE or len(self.account.entries.sizes) > len(self.account.entries.ours)
        return debts.is_restless(now) or (shared and now - self._began < _UNKNOWN_SECONDS)

    def _keep(self, sample: Sample) -> None:
        self.used.add(sample.used)
        if self.recorder:
            self.recorder(self.uuid, sample)


def _sample_of(reading: Reading, **more: Any) -> Sample:
    entries = None if reading.entries is None else dict(reading.entries)
    return Sample(time.time(), reading.used, entries, reading.error, reading.cgroup, **more)


def _copy_of(account: Account) -> Account:
    return msgspec.convert(msgspec.to_builtins(account), Account)
