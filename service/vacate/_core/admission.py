"""Wait in the queue until a lease is granted, finishing meanwhile what killed callers left unverified."""

import time
from collections.abc import Sequence

from vacate_monitors.drivers.readings import Reading
from vacate_monitors.units import format_size

from .._errors import DeviceError
from .._events import Notice, log
from .._leases.lease import Lease
from .._leases.records import Record
from .._leases.table import UnknownError
from .release import Baseline, await_release
from .spec import Caller

_FIRST_POLL_SECONDS, _POLL_SECONDS = 0.002, 0.05
_UNREADABLE_SECONDS = 5.0


def admit(lease: Lease, who: str, release_timeout: float, caller: Caller) -> None:
    """Whatever this raises, the lease must still be released."""
    notice, abandoned = Notice(who, caller.emit), _Abandoned(lease, release_timeout, caller)
    pause, readable_at = _FIRST_POLL_SECONDS, time.monotonic()
    # With one device to have whole, the leases alone can say yes. The baseline reads the device anyway.
    skip_readings = lease.alone and [device.exclusive for device in lease.candidates.values()] == [False]
    while True:
        caller.cancel.check()
        readings = {uuid: Reading() if skip_readings else caller.driver.read(uuid) for uuid in lease.candidates}
        skip_readings = False
        if sum(not one.error or one.torn for one in readings.values()) >= lease.record.count:
            readable_at = time.monotonic()
        try:
            decision, others = lease.ask(readings)
        except UnknownError as error:
            reason = str(error)
        else:
            if decision.answer == "now":
                return
            if decision.answer == "never" or time.monotonic() - readable_at > _UNREADABLE_SECONDS:
                remedy = "Ask for less, or make room" if decision.answer == "never" else "Run `vacate doctor`"
                raise DeviceError(f"{who} cannot get {_request(lease.record)}: {decision.reason}. {remedy}.")
            if abandoned.clear(others):
                continue
            reason = decision.reason
        caller.on_queued()
        notice.waiting(f"waiting for {_request(lease.record)}: {reason}")
        time.sleep(pause)
        pause = min(2 * pause, _POLL_SECONDS)


def _request(record: Record) -> str:
    budget = next(iter(record.wanted.values()), None)
    devices = "a GPU" if record.count == 1 else f"{record.count} GPUs"
    return f"{format_size(budget)} on {devices}" if budget else f"{devices} to itself"


class _Abandoned:
    """The leases, on devices that we want, whose callers died before their verdict."""

    def __init__(self, lease: Lease, timeout: float, caller: Caller) -> None:
        self._lease, self._timeout, self._driver = lease, timeout, caller.driver
        self._found: dict[str, tuple[float, Baseline]] = {}

    def clear(self, records: Sequence[Record]) -> bool:
        """Check each once, since the queue must be watched too. True if a lease went."""
        cleared = False
        for record in records:
            if record.alive or not self._lease.record.wanted.keys() & record.devices:
                continue
            if record.id not in self._found:
                self._found[record.id] = time.monotonic(), Baseline.restore(self._driver, record.baselines, None)
            since, baseline = self._found[record.id]
            judgement = await_release(baseline, timeout=0)
            if not (judgement.clear or judgement.final):
                if time.monotonic() - since < self._timeout:
                    continue
                log.warning("vacate: gave up waiting for %s: %s", record.describe(), judgement.evidence)
                baseline.remember_leftovers()
            self._lease.table.remove(record.id)
            cleared = True
        return cleared
