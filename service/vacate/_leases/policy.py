"""Decide whether a request fits now, later or never. A pure function of leases and readings.

The highest priority goes first, and among equals the first to come. A request takes all its devices at once or
none, so no two can deadlock.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from vacate_monitors.drivers.readings import Reading
from vacate_monitors.samples import TOLERANCE, total
from vacate_monitors.units import format_size

from .records import LeaseRecord

_SUSPENDED_AFTER = 10.0  # seconds of silence from a waiter, as after Ctrl-Z
_ALL = 1 << 60


class Candidate(NamedTuple):
    label: str
    capacity: int
    one_context: bool  # only one CUDA process at a time can use it
    reading: Reading
    has_lost_lease: bool = False


@dataclass(frozen=True)
class Decision:
    answer: Literal["now", "after_leases", "after_strangers", "never", "deadlock"]
    reason: str = ""
    devices: tuple[str, ...] = ()
    room: int = 0
    out_of_reach: tuple[str, ...] = ()  # devices that the end of other leases would not give it
    in_the_way: tuple[str, ...] = ()  # the leases of warm workers and maps that must be asked to leave


class LeaseTree:
    """Which lease draws on which."""

    def __init__(self, records: Iterable[LeaseRecord]) -> None:
        self.by_id = {record.id: record for record in records}

    def parent(self, record: LeaseRecord) -> LeaseRecord | None:
        parent = self.by_id.get(record.parent or "")
        return parent if parent and (parent.alive or not record.alive) else None

    def ancestors(self, record: LeaseRecord) -> list[LeaseRecord]:
        found: list[LeaseRecord] = []
        while (parent := self.parent(found[-1] if found else record)) and parent not in found:
            found.append(parent)
        return found

    def peers(self, record: LeaseRecord) -> list[LeaseRecord]:
        parent = self.parent(record)
        return [one for one in self.by_id.values() if one.id != record.id and self.parent(one) is parent]

    def with_descendants(self, record: LeaseRecord) -> list[LeaseRecord]:
        return [record, *(one for one in self.by_id.values() if record in self.ancestors(one))]

    def unrelated(self, own: str | None, parent: str | None) -> list[LeaseRecord]:
        """All but the lease `own` with those inside it, and the lease `parent` with those around it."""
        kin = self.with_descendants(self.by_id[own]) if own in self.by_id else []
        if parent in self.by_id and self.by_id[parent].alive:
            kin += [self.by_id[parent], *self.ancestors(self.by_id[parent])]
        return [one for one in self.by_id.values() if one not in kin]


def decide(me: LeaseRecord, records: Sequence[LeaseRecord], candidates: Mapping[str, Candidate]) -> Decision:
    leases = LeaseTree([*records, me])
    decision = _decide(me, leases, candidates)
    if decision.answer in ("now", "never"):
        return decision
    if me.pinned and (blocked := _blocked_for_good(me, leases, candidates)):
        return blocked
    return decision if me.optional else dataclasses.replace(decision, in_the_way=_in_the_way(me, leases, candidates))


def unpromised(me: LeaseRecord, leases: LeaseTree, uuid: str, capacity: int) -> int:
    """What the other leases on a device leave for this one."""
    parent = leases.parent(me)
    whole = (parent and parent.wanted.get(uuid)) or capacity
    return whole - sum(peer.wanted[uuid] or whole for peer in leases.peers(me) if uuid in peer.devices)


def _blocked_for_good(me: LeaseRecord, leases: LeaseTree, candidates: Mapping[str, Candidate]) -> Decision | None:
    """Whether it waits for leases that cannot end before it is admitted."""

    def beside(request: LeaseRecord, pinned: Collection[str]) -> Decision:
        return _decide(request, leases, candidates, gone=leases.by_id.keys() - pinned)

    pinned = set(me.pinned)
    for peer in leases.peers(me):  # an earlier request that waits for ours to end keeps its own, too
        waits = peer.state == "waiting" and peer.place < me.place and peer.wanted.keys() <= candidates.keys()
        if (
            waits
            and peer.pinned
            and not peer.optional
            and beside(peer, pinned | {*peer.pinned}).answer == "after_leases"
        ):
            pinned.update(peer.pinned)
    decision = beside(me, pinned)
    return Decision("deadlock", decision.reason) if decision.answer == "after_leases" and not me.optional else None


def _in_the_way(me: LeaseRecord, leases: LeaseTree, candidates: Mapping[str, Candidate]) -> tuple[str, ...]:
    """Warm workers, and maps of a lower priority, whose room it needs. None of them could stay instead."""
    holders = [peer for peer in leases.peers(me) if peer.devices]
    warm = [one for one in holders if one.gives_way == "when_idle"]
    lower = (one for one in holders if one.priority < me.priority and one.id not in me.pinned)
    maps = [one for one in lower if one.gives_way == "between_items"]
    if all(one.leaving for one in (*warm, *maps)):
        return ()
    # If their room is not enough, those warm workers must go that would be in the way even once the running stages
    # have ended. A map goes on until its leaving helps.
    running = [one for one in holders if one.id not in me.pinned]
    for ending, asked in (([*warm, *maps], [*warm, *maps]), (running, warm)):
        if _decide(me, leases, candidates, gone := {one.id for one in ending}).answer == "now":
            staying = sorted((one for one in asked if not one.leaving), key=_claim_to_stay)
            for one in staying:
                if _decide(me, leases, candidates, gone - {one.id}).answer == "now":
                    gone.discard(one.id)
            return tuple(one.id for one in staying if one.id in gone)
    return ()


def _claim_to_stay(one: LeaseRecord) -> tuple[float, ...]:
    """A key that sorts first the holder that should be the last to be asked to leave."""
    smallest = min(size or _ALL for size in one.wanted.values())
    return one.gives_way == "when_idle", -one.priority, smallest, -one.since


def _decide(
    me: LeaseRecord, leases: LeaseTree, candidates: Mapping[str, Candidate], gone: set[str] | None = None
) -> Decision:
    """With `gone`, the decision as it would be once those leases have ended."""
    each = {uuid: _decide_one(me, leases, uuid, candidates[uuid], gone) for uuid in me.wanted}
    # The best devices first: those that are free now, and among them the roomiest.
    order = ("now", "after_leases", "after_strangers", "never")
    best = sorted(each, key=lambda uuid: (order.index(each[uuid].answer), -each[uuid].room))[: me.count]
    worst = each[best[-1]]
    if worst.answer == "now":
        return Decision("now", devices=tuple(uuid for uuid in me.wanted if uuid in best), room=worst.room)
    reasons = "; ".join(dict.fromkeys(one.reason for one in each.values() if one.reason))
    out_of_reach = tuple(uuid for uuid, one in each.items() if one.answer in ("after_strangers", "never"))
    return Decision(worst.answer, reasons, out_of_reach=out_of_reach)


def _decide_one(me: LeaseRecord, leases: LeaseTree, uuid: str, device: Candidate, gone: set[str] | None) -> Decision:
    label, budget, entries = device.label, me.wanted[uuid], device.reading.entries or {}
    parent, peers = leases.parent(me), leases.peers(me)
    holders = [peer for peer in peers if uuid in peer.devices]
    # The caller waits for this request, so it will not free what it holds.
    waiting_pids = {me.pid, parent.pid} if parent and parent.reservation else {me.pid}
    own = 0 if me.reservation else sum(entries.get(pid) or 0 for pid in waiting_pids)
    parents_budget = parent.wanted.get(uuid) if parent else None
    most = (parents_budget or device.capacity) - own
    if (budget or 1) > most:
        whole = f"{parent.describe()} has a budget of" if parent and parents_budget else f"{label} has"
        held = f", of which the calling process itself holds {format_size(own)}" if own else ""
        return Decision("never", f"{whole} {format_size(most + own)}{held}")
    if device.one_context and me.pid in device.reading.compute and not me.reservation:
        return Decision("never", f"{label} allows one process at a time, and the calling process itself is on it")
    if device.reading.error:
        return Decision("after_strangers", f"{label} cannot be read: {device.reading.error}")

    if device.has_lost_lease:
        return Decision("after_leases", f"a lease on {label} has lost its file, and its holder has yet to restore it")

    uses = _uses(holders, leases, uuid, device.reading)
    used = total(entries) if device.reading.used is None else device.reading.used
    strangers = max(0, used - sum(uses) - ((entries.get(me.pid) or 0) if me.reservation else 0))
    settling = any(holder.leaving for holder in holders)  # then its memory may be among the strangers'
    if settling and gone is not None:
        strangers = 0
    room = (
        most if parents_budget else device.capacity - (strangers if strangers > TOLERANCE and me.needs_free_room else 0)
    )
    if budget and budget > room and not settling:
        return Decision("after_strangers", f"{label} has {format_size(strangers)} in use outside vacate's leases")
    if device.one_context and not holders and (others := sorted(device.reading.compute - {me.pid})):
        return Decision("after_strangers", f"{label} allows one process at a time, and process {others[0]} is on it")

    if gone:
        uses = [use for holder, use in zip(holders, uses, strict=True) if holder.id not in gone]
        holders = [holder for holder in holders if holder.id not in gone]
    budgets = [holder.wanted[uuid] for holder in holders]
    room -= sum(max(share or 0, use) for share, use in zip(budgets, uses, strict=True))
    unverified = not all(holder.alive for holder in holders)
    if holders and (unverified or budget is None or None in budgets or device.one_context or budget > room):
        return Decision("after_leases", f"{label} is taken by {', '.join(holder.describe() for holder in holders)}")
    for holder in (one for one in holders if one.stops_newcomers):
        return Decision("after_leases", f"{holder.describe()} needs {label} to settle for its verdict")
    for peer in () if me.pinned else peers:  # those ahead may be waiting for what is pinned
        if peer.place < me.place and _waits_for(peer, uuid):
            return Decision("after_leases", f"{peer.describe()} is ahead in the queue")
    return Decision("now", room=room)


def _waits_for(peer: LeaseRecord, uuid: str) -> bool:
    in_line = peer.state == "waiting" and not peer.yields and peer.silent_for < _SUSPENDED_AFTER
    fits = uuid in peer.wanted and uuid not in peer.yields_on
    return in_line and fits


def _uses(holders: Sequence[LeaseRecord], leases: LeaseTree, uuid: str, reading: Reading) -> list[int]:
    """How much of the device's use is each holder's. What cannot be shown to be theirs counts as strangers'."""
    uses = []
    for holder in holders:
        ids = {listed for one in leases.with_descendants(holder) for listed in one.use_on(uuid).entries}
        seen = sum((reading.entries or {}).get(listed) or 0 for listed in ids)
        # The driver lists no process of another container, but its holder says what it saw.
        own = holder.use_on(uuid)
        told = 0 if own.is_estimate or holder.leaving else own.bytes or 0
        uses.append(seen or told)
    # Each estimate is the whole device's rise since that lease began, so the largest contains the others.
    rise = max((one.estimate_on(uuid) for each in holders for one in leases.with_descendants(each)), default=0)
    for at, holder in enumerate(holders):
        if not uses[at]:
            uses[at] = min(rise, holder.wanted[uuid] or rise)
            rise -= uses[at]
    return uses
