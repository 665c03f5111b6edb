"""Wait in the queue until a lease is granted, finishing meanwhile what killed callers left unverified."""

import time
from collections.abc import Sequence

from vacate_monitors.drivers.readings import Reading
from vacate_monitors.units import format_size
from vacate_stages.limits import oom_detection

from ..._errors import DeviceError, StageCancelledError, StageTimeoutError
from ..._events import Notice, log
from ..._leases import history, runtime
from ..._leases.eviction import EvictionFiles
from ..._leases.lease import Lease, Siblings
from ..._leases.records import LeaseRecord
from ..._leases.table import UnknownError
from ..._options import Options
from ..._report import Report, Status
from ..context import RunContext
from ..verification import Verification, await_release
from . import deadlocks

_FIRST_POLL_SECONDS, _POLL_SECONDS = 0.002, 0.05
_POLL_FOR_WARM_SECONDS = 0.01
# A warm worker's caller has this long to begin the verification, and then between two looks, before we take it over.
_TO_BEGIN_SECONDS, _BETWEEN_LOOKS_SECONDS = 0.03, 0.5
_REMEDIES = {
    "never": "Ask for less, or make room",
    "deadlock": "That cannot end while this waits. Run this before or after it, or give both budgets that fit "
    "together. vacate.release() closes what open() has left open",
}
_UNREADABLE_SECONDS = 5.0


def admit(lease: Lease, who: str, options: Options, context: RunContext) -> None:
    """Wait until the lease is granted. If this raises, the caller must still release the lease."""
    notice, abandoned = Notice(who, context.emit), _Abandoned(lease, options.release_timeout, context)
    pause, readable_at, waiting_since = _FIRST_POLL_SECONDS, time.monotonic(), time.monotonic()
    # With one device to have whole, the leases alone can say yes. The baseline reads the device anyway.
    skip_readings = lease.alone and [device.exclusive for device in lease.candidates.values()] == [False]
    in_the_way: tuple[str, ...] = ()
    while True:
        context.cancel.check()
        optional = context.optional()
        readings = {uuid: Reading() if skip_readings else context.driver.read(uuid) for uuid in lease.candidates}
        skip_readings = False
        if sum(not one.error or one.torn for one in readings.values()) >= lease.record.count:
            readable_at = time.monotonic()
        try:
            decision, others = lease.ask(readings, deadlocks.pinned(), optional=optional)
        except UnknownError as error:
            reason = str(error)
        else:
            if decision.answer == "now":
                return
            if decision.answer in _REMEDIES or time.monotonic() - readable_at > _UNREADABLE_SECONDS:
                if decision.answer == "never" and lease.record.parent:
                    oom_detection.note()  # the stage around this one may get more
                remedy = _REMEDIES.get(decision.answer, "Run `vacate doctor`")
                raise DeviceError(f"{who} cannot get {_request(lease.record)}: {decision.reason}. {remedy}.")
            if abandoned.clear(others):
                continue
            # A reading that is older than the leases can show too little room, so two decisions in a row must agree.
            for holder in in_the_way if in_the_way == decision.in_the_way else ():
                EvictionFiles(lease.table.root, holder).ask()
            reason, in_the_way = decision.reason, decision.in_the_way
            if decision.answer == "after_strangers" and (private := runtime.why_private()):
                reason += f". {private}"
            if in_the_way or any(one.gives_way == "when_idle" and one.leaving and one.devices for one in others):
                pause = min(pause, _POLL_FOR_WARM_SECONDS)
        if optional:
            waiting_since = time.monotonic()
        elif options.queue_timeout is not None and time.monotonic() - waiting_since >= options.queue_timeout:
            raise StageTimeoutError(
                f"{who} did not get {_request(lease.record)} within its queue_timeout of {options.queue_timeout:g} s: "
                f"{reason}. Wait longer, or give it a higher priority."
            )
        else:
            notice.waiting(f"waiting for {_request(lease.record)}: {reason}")
        time.sleep(pause)
        if lease.is_cancelled:
            raise StageCancelledError(f"{who} was cancelled with `vacate cancel` while it waited.")
        context.on_queued()
        pause = min(2 * pause, _POLL_SECONDS)


def _request(record: LeaseRecord) -> str:
    budget = next(iter(record.wanted.values()), None)
    devices = "a GPU" if record.count == 1 else f"{record.count} GPUs"
    return f"{format_size(budget)} on {devices}" if budget else f"{devices} to itself"


class _Abandoned:
    """The leases, on devices that we want, whose callers died before their verdict or are too busy to reach it."""

    def __init__(self, lease: Lease, timeout: float, context: RunContext) -> None:
        self._lease, self._timeout, self._driver = lease, timeout, context.driver
        self._found: dict[str, tuple[float, Verification]] = {}

    def clear(self, records: Sequence[LeaseRecord]) -> bool:
        """Check each once, since the queue must be watched too. True if a lease went."""
        cleared = False
        for record in records:
            patience = _BETWEEN_LOOKS_SECONDS if record.state == "verifying" else _TO_BEGIN_SECONDS
            if (record.alive and record.dead_for < patience) or not self._lease.record.wanted.keys() & record.devices:
                continue
            if record.id not in self._found:
                self._found[record.id] = (
                    time.monotonic(),
                    Verification.restore(self._driver, record.baselines, Siblings(record.id, record.parent)),
                )
            since, verification = self._found[record.id]
            judgement = await_release(verification, timeout=0)
            if not (judgement.clear or judgement.final):
                if time.monotonic() - since < ((record.release_timeout or 0) if record.alive else self._timeout):
                    continue
                log.warning("vacate: gave up waiting for %s: %s", record.describe(), judgement.evidence)
            verification.close()
            if record.alive:
                (files := EvictionFiles(self._lease.table.root, record.id)).leave_verdict(judgement)
                cleared |= files.verdict() is not None
                continue
            if self._lease.table.forget(record.id):
                devices = tuple(record.devices)
                history.count(
                    Report(stage=record.stage, status=Status.FAILED, verdict=judgement.verdict, devices=devices)
                )
            cleared = True
        return cleared
