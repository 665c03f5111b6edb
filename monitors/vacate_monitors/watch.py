"""Read one device on a stage's behalf, and enter each sample in its account and in the device's book."""

import collections
import time
from collections.abc import Callable
from typing import Any

import msgspec

from . import processes
from .account import Account
from .baseline import DeviceBaseline
from .book import Book
from .bookkeeper import Bookkeeper, SharedBook
from .drivers import Driver
from .drivers.readings import Device, Reading, has_shrunk
from .members import Note
from .samples import Sample, total
from .series import Series
from .verdict import Judgement, judge

Recorder = Callable[[Sample, int], None]  # is given each sample, and a number that sorts them as the book took them

# A listed process that takes memory and frees it again between two queries fools the check for torn readings.
# So beside listed processes, a change counts only once several readings agree, and many if one has been seen to free.
_REPEATS, _REPEATS_UNDER_CHURN, _MOST_READINGS = 3, 12, 60
_UNKNOWN_SECONDS = 3.0  # for which strangers that were there at the start are not yet trusted to stay still
_RESTLESS_SECONDS = 30.0  # for which a stranger that has moved is expected to move again


class UnreadableError(Exception):
    """The device gave no baseline."""


class _Reader:
    def __init__(self, driver: Driver, uuid: str) -> None:
        self.last = Reading(error="it has not been read")
        self.began = 0.0  # when the last reading did
        self._driver, self._uuid, self._churn = driver, uuid, False

    def read(self) -> bool:
        """Take a reading that can be relied on. True if it has another level or other entries than the last."""
        before, votes = _gist(self.last), collections.Counter[object]()
        for _ in range(_MOST_READINGS):
            self.began = time.monotonic()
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
    def __init__(self, driver: Driver, uuid: str, account: Account, keeper: Bookkeeper) -> None:
        self.uuid, self.account, self.keeper = uuid, account, keeper
        self.device: Device | None = None  # None if this goes on from a stored baseline
        self.first_entries = frozenset(account.entries.sizes)
        self.used = Series()  # the whole device's
        self.recorder: Recorder | None = None
        self.siblings_entries: set[int] = set()  # for the next sample
        self._driver, self._reader, self._began = driver, _Reader(driver, uuid), time.monotonic()
        self._ended = self._judged = False

    @classmethod
    def begin(
        cls, driver: Driver, device: Device, title: str, shared: SharedBook | None, recorder: Recorder | None = None
    ) -> "DeviceWatch":
        """Take the baseline. Call it just before the stage starts, and call `leave` once that has its verdict."""
        reader = _Reader(driver, device.memory_id)
        for _ in range(_REPEATS):
            reader.read()
            if not reader.last.error:
                break
        first = _sample_of(reader.last)
        if first.error or (first.used is None and first.entries is None):
            cause = first.error or "NVML gives neither its memory nor its processes"
            raise UnreadableError(f"{device.label} cannot be read: {cause}")
        account = Account.open(title, device.label, first)
        watch = cls(driver, device.memory_id, account, Bookkeeper(account.stage, Book.open(first), shared))
        watch.device, watch.recorder, watch._reader = device, recorder, reader
        watch._keep(first, None if first.level is None else Note(account.stage, title))
        return watch

    @classmethod
    def restore(cls, driver: Driver, stored: DeviceBaseline, shared: SharedBook) -> "DeviceWatch":
        keeper = Bookkeeper(stored.account.stage, stored.book, shared, is_apart=stored.is_apart)
        watch = cls(driver, stored.uuid, _copy_of(stored.account), keeper)
        watch.account.missed_an_end |= not stored.ended
        watch._ended = watch._judged = True
        return watch

    def baseline(self) -> DeviceBaseline:
        account, book = _copy_of(self.account), self.book.copy_for(self.account.stage)
        return DeviceBaseline(3, self.uuid, processes.boot_id(), account, book, self._ended, self.keeper.is_apart)

    @property
    def book(self) -> Book:
        return self.keeper.book

    @property
    def still_out(self) -> int:
        """About how much memory the stage's ended processes have yet to give back."""
        return sum(one.likely_size for one in self.book.awaited_by(self.account.stage))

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
        self._keep(sample, self.account.add(sample))
        self._ended = is_ours is None

    def check(self) -> Judgement:
        """Judge the device now that the tree is dead."""
        if self._judged or not self._ended:
            self.read()
            self.enter(None, ending=not self._ended, unseen=not self._ended)
        self._judged = True
        return judge(self.account, self.book)

    def leave(self) -> None:
        self.keeper.leave(time.monotonic())

    @property
    def restless(self) -> bool:
        """Whether another program may well change the device at any moment."""
        book, entries, now = self.book, self.account.entries, time.monotonic()
        if (member := book.members.get(self.account.stage)) is None:
            return False
        has_unlisted = any(one.before.at < member.base.at for one in book.taken)
        if has_unlisted and book.stranger_at is not None and now - book.stranger_at < _RESTLESS_SECONDS:
            return True
        return (has_unlisted or len(entries.sizes) > len(entries.ours)) and now - self._began < _UNKNOWN_SECONDS

    @property
    def is_confirming(self) -> bool:
        return not self.account.error and self.book.is_unconfirmed(self.account.stage)

    def _keep(self, sample: Sample, note: Note | None) -> None:
        if note:
            sample = self.keeper.enter(sample, note, self._reader.began, self._read_again)
        self.used.add(sample.used)
        if self.recorder:
            self.recorder(sample, self.keeper.position)

    def _read_again(self) -> Sample:
        """Take a second reading for the book alone. The account keeps the first, which goes with its scan of /proc."""
        reader = _Reader(self._driver, self.uuid)
        reader.read()
        return _sample_of(reader.last)


def _sample_of(reading: Reading, **more: Any) -> Sample:
    entries = None if reading.entries is None else dict(reading.entries)
    return Sample(time.monotonic(), reading.used, entries, reading.error, **more)


def _copy_of(account: Account) -> Account:
    return msgspec.convert(msgspec.to_builtins(account), Account)
