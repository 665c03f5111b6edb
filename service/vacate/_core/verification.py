"""What must be true for a stage's GPU memory to count as back, and the one loop that waits for it."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from vacate_monitors import processes, verdict
from vacate_monitors.baseline import DeviceBaseline
from vacate_monitors.book import RECENT_SECONDS
from vacate_monitors.drivers import Driver
from vacate_monitors.verdict import Judgement, Verdict
from vacate_monitors.watch import DeviceWatch

from .._events import Notice
from .._leases.books import BookFiles
from .._leases.eviction import EvictionFiles
from .._leases.lease import Lease, Siblings
from .cancel import Cancel, Level

# The shortest pause, and its share of the time waited so far. Two changes within one pause are taken for one.
_USUAL_POLL, _RESTLESS_POLL = (0.005, 0.02), (0.0005, 0.0002)
_LONGEST_POLL = 0.05
_BEFORE_BLAMING_WARM_SECONDS = 1.0  # most memory that lags is back by then
_BEFORE_STOPPING_NEWCOMERS_SECONDS = 2.0


class Checkable(Protocol):
    @property
    def restless(self) -> bool:
        """Whether other programs' memory is moving, so that the next check should come at once."""

    @property
    def is_confirming(self) -> bool:
        """Whether the memory seems to be back, and a wait of 2 s at most will settle that."""

    def check(self) -> Judgement: ...


def await_release(
    devices: Checkable,
    timeout: float,
    cancel: Cancel | None = None,
    notice: Notice | None = None,
    on_wait: Callable[[Judgement, float], None] = lambda judgement, waited: None,
) -> Judgement:
    """Check until the memory is back, or has stayed for `timeout` seconds."""
    began = time.monotonic()
    while not (judgement := devices.check()).clear and not judgement.final:
        on_wait(judgement, waited := time.monotonic() - began)
        if (waited >= timeout and not devices.is_confirming) or (cancel and cancel.level is Level.HURRY):
            break
        if notice:
            advice = " (Ctrl-C again to stop waiting)" if cancel and cancel.interruption else ""
            notice.waiting(f"waiting up to {timeout:g} s for its GPU memory: {judgement.evidence}{advice}")
        shortest, share = _RESTLESS_POLL if devices.restless else _USUAL_POLL
        time.sleep(min(max(shortest, share * waited), _LONGEST_POLL))
    return judgement


def tell_others(lease: Lease | None, watches: Sequence[DeviceWatch], judgement: Judgement, waited: float) -> None:
    """Update the lease of a stage that waits, and pause admissions if its verdict has long been in doubt.

    While other stages keep ending beside it, memory of its size may never be all back, nor the level still.
    """
    if lease:
        lease.update(watches, verifying=True)
        is_moving = any(time.monotonic() - watch.book.still.at < RECENT_SECONDS for watch in watches)
        if is_moving and judgement.verdict is Verdict.UNVERIFIED and waited > _BEFORE_STOPPING_NEWCOMERS_SECONDS:
            lease.stop_newcomers()


def with_holders(judgement: Judgement) -> Judgement:
    """Name the processes that may have the memory. Finding them is slow, so it is for the last judgement only."""
    holders = processes.device_holders() if judgement.verdict is Verdict.HELD else []
    if not holders:
        return judgement
    names = ", ".join(f"{holder.name} (pid {holder.pid})" for holder in holders[:8])
    evidence = f"{judgement.evidence}; these have the driver open and may hold it: {names}"
    return dataclasses.replace(judgement, evidence=evidence)


class Verification:
    """The devices of a stage whose tree is dead."""

    def __init__(
        self, watches: Sequence[DeviceWatch], siblings: Siblings | None, eviction: EvictionFiles | None = None
    ) -> None:
        """Another process may leave the verdict in the `eviction` files."""
        self._watches, self._siblings, self._eviction = watches, siblings, eviction
        self._began = time.monotonic()

    @classmethod
    def restore(cls, driver: Driver, stored: Iterable[DeviceBaseline], siblings: Siblings | None) -> "Verification":
        """Go on from stored baselines. Those from before the machine's last restart are left out."""
        here = (one for one in stored if one.boot == processes.boot_id())
        return cls([DeviceWatch.restore(driver, one, BookFiles(one.uuid, siblings)) for one in here], siblings)

    def close(self) -> None:
        """Take the stage out of its devices' books, once it has its verdict."""
        for watch in self._watches:
            watch.leave()

    @property
    def restless(self) -> bool:
        return any(watch.restless for watch in self._watches)

    @property
    def is_confirming(self) -> bool:
        return any(watch.is_confirming for watch in self._watches)

    def check(self) -> Judgement:
        if not self._watches:
            return Judgement(Verdict.RELEASED, "the machine has restarted since the stage ran", 0)
        if self._eviction and (others := self._eviction.verdict()):  # the device may be in use again by now
            return others
        found = {watch: watch.check() for watch in self._watches}
        judgement = verdict.combine(list(found.values()))
        if judgement.clear or self.is_confirming:
            return judgement
        doubtful = [
            watch.uuid for watch, one in found.items() if one.verdict is Verdict.UNVERIFIED and not watch.account.error
        ]
        return self._with_siblings(judgement, doubtful, self._siblings) if doubtful and self._siblings else judgement

    def _with_siblings(self, judgement: Judgement, doubtful: list[str], siblings: Siblings) -> Judgement:
        """A sibling's end may remove the doubt, so it is named, and a warm one is asked to leave."""
        running = [one for one in siblings.on(doubtful) or () if one.alive and one.state == "running"]
        for watch in self._watches:
            uses = (one.use[watch.uuid] for one in running if watch.uuid in one.use)
            watch.siblings_entries = {entry for use in uses for entry in use.entries} & {
                *watch.account.entries.outlasting
            }
        for warm in (one for one in running if one.gives_way == "when_idle"):
            if time.monotonic() - self._began > _BEFORE_BLAMING_WARM_SECONDS:
                siblings.ask_to_leave(warm)
        if not running:
            return judgement
        return dataclasses.replace(judgement, evidence=f"{judgement.evidence}; {running[0].describe()} runs there too")
