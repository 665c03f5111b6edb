"""Turn a device's observations and a tree's deaths into the steps of its account."""

import time
from collections.abc import Mapping

from .attribution import Observation
from .baseline import DeviceBaseline
from .steps import TOLERANCE, Account, Step
from .units import MiB
from .unplaced import TreeLook, Unplaced

_MOST_WOBBLE = 192 * MiB  # with the tolerance, less than the leak of 256 MiB that must be caught
_RESTLESS_SECONDS = 30.0  # after a stranger's last move
_UNKNOWN_SECONDS = 3.0  # for which strangers that were there at the start are not yet trusted to stay still


class Tracker:
    def __init__(self, account: Account | None, start: Observation | None = None) -> None:
        """Without an `account`, it does nothing, and the device is judged by levels."""
        self.account, self.unplaced = account, Unplaced()
        self.ends_quietly = False  # the worker is alone, has been looked at for the last time, and only waits to end
        self.ended_at: float | None = None  # when a process of ours last ended with no last look at it
        self._ours: dict[int, int] = {}  # entries with sizes that are or may be ours, at the last step
        self._others = _sized(start.neighbours) if start else {}
        self._owners: Mapping[int, int] = {}
        self._began = self._at = time.time()
        self._entries_moved_at = 0.0
        self._some_ended = self._dead = self._has_used_cuda = False
        self._lowest = self._highest = account.level if account else 0
        self._rose = self._fell = 0
        self._worker_with_context: int | None = None

    @classmethod
    def restore(cls, stored: DeviceBaseline) -> "Tracker":
        tracker = cls(stored.account and stored.account.copy())
        tracker._ours, tracker._has_used_cuda = dict(stored.entries), True
        tracker._dead = bool(stored.account and stored.account.died_at)
        tracker.unplaced = Unplaced(tracker._ours.keys() - stored.ours)
        tracker.unplaced.hid_memory_earlier = bool(stored.account and stored.account.basis != "listed")
        return tracker

    def stored(self) -> tuple[Account | None, list[tuple[int, int]]]:
        return self.account and self.account.copy(), sorted(self._ours.items())

    @property
    def restless(self) -> bool:
        if (account := self.account) is None or account.basis == "levels":
            return False
        now = time.time()
        shared = account.level - account.total > TOLERANCE or bool(self._others)
        unknown = shared and (now - self._began < _UNKNOWN_SECONDS or bool(self.unplaced.suspects))
        return unknown or now - max(account.moved_at or 0, self._entries_moved_at) < _RESTLESS_SECONDS

    @property
    def saw_strangers(self) -> bool:
        """Whether a device that does not list us has shown others' memory moving, by where its level has ended."""
        account = self.account
        return bool(
            account
            and self._dead
            and not account.total
            and abs(account.level - account.start) > TOLERANCE
            and account.basis == "said"
        )

    def follows_others_than(self, worker: int) -> bool:
        return bool({*self._owners.values(), *self.unplaced.pids} - {worker})

    def note_last_look(self, worker: int, *, has_context: bool) -> None:
        self._worker_with_context = worker if has_context else None

    def note_death(self) -> bool:
        """The whole tree is dead. True the first time."""
        news, self._dead = not self._dead, True
        return news

    def follow(self, now: Observation | None, owners: Mapping[int, int], look: TreeLook) -> None:
        """`now` is None if the device gave no steady reading."""
        self._some_ended |= look.some_ended and not self.ends_quietly
        account, unplaced = self.account, self.unplaced
        if account is None or now is None or (level := now.unlisted) is None:
            return
        if self._worker_with_context and self._worker_with_context not in owners.values():
            unplaced.place_on_device(self._worker_with_context)
        sizes, look = _sized(now.reading.entries or {}), look._replace(some_ended=self._some_ended)
        ending = unplaced.update(now, owners, look, level != account.level, self._at)
        ours = {entry: size for entry, size in sizes.items() if entry in now.ours or entry in unplaced.suspects}
        others = {entry: size for entry, size in sizes.items() if entry not in ours}
        if (unplaced.suspects and others.keys() != self._others.keys()) or len(unplaced.suspects) > 1:
            self._entries_moved_at = now.at
        step = Step(
            at=now.at,
            level=level,
            left=[size for entry, size in self._ours.items() if entry not in sizes],
            others_left=[size for entry, size in self._others.items() if entry not in sizes],
            shrank=sum(max(0, size - sizes.get(entry, size)) for entry, size in self._ours.items()),
            ended=self._some_ended or (ending and not self.ends_quietly),
            entries_changed=sizes != self._ours | self._others,
            arrived=bool(ours.keys() - self._ours.keys() - self._others.keys()),
        )
        if self._dead and account.died_at is None:
            account.died_at = now.at
        account.record(step)
        if step.ended:
            self.ended_at = now.at
        if account.basis == "listed" and not (unplaced.pids or self._has_used_cuda or ours or account.total):
            self._note_wobble(account)
        self._has_used_cuda |= bool(unplaced.pids or ours)
        if account.basis != "said":
            account.basis = "levels" if unplaced.hide_memory else "listed"
        self._ours, self._others, self._owners, self._at = ours, others, dict(owners), now.at
        self._some_ended, self._worker_with_context = False, None

    def _note_wobble(self, account: Account) -> None:
        self._lowest, self._highest = min(self._lowest, account.level), max(self._highest, account.level)
        self._rose, self._fell = (
            max(self._rose, account.level - self._lowest),
            max(self._fell, self._highest - account.level),
        )
        account.wobble = min(self._rose, self._fell, _MOST_WOBBLE)


def _sized(entries: Mapping[int, int | None]) -> dict[int, int]:
    return {entry: size for entry, size in entries.items() if size}
