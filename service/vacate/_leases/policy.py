"""Decide whether a request fits now, later or never. A pure function of leases and readings.

First come, first served. A request takes all its devices at once or none, so no two can deadlock.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from vacate_monitors.attribution import total
from vacate_monitors.drivers.readings import Reading
from vacate_monitors.units import format_size
from vacate_monitors.verdict import TOLERANCE

from .records import Record

_SUSPENDED_AFTER = 10.0  # seconds of silence from a waiter, as after Ctrl-Z


class Candidate(NamedTuple):
    label: str
    capacity: int
    one_context: bool  # only one CUDA process at a time can use it
    reading: Reading
    has_lost_lease: bool = False


@dataclass(frozen=True)
class Decision:
    answer: Literal["now", "after_leases", "after_strangers", "never"]
    reason: str = ""
    devices: tuple[str, ...] = ()
    room: int = 0
    out_of_reach: tuple[str, ...] = ()  # devices that the end of other leases would not give it


class Family:
    """Which lease draws on which."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.by_id = {record.id: record for record in records}

    def parent(self, record: Record) -> Record | None:
        parent = self.by_id.get(record.parent or "")
        return parent if parent and (parent.alive or not record.alive) else None

    def ancestors(self, record: Record) -> list[Record]:
        found: list[Record] = []
        while (parent := self.parent(found[-1] if found else record)) and parent not in found:
            found.append(parent)
        return found

    def peers(self, record: Record) -> list[Record]:
        parent = self.parent(record)
        return [one for one in self.by_id.values() if one.id != record.id and self.parent(one) is parent]

    def with_descendants(self, record: Record) -> list[Record]:
        return [record, *(one for one in self.by_id.values() if record in self.ancestors(one))]

    def unrelated(self, own: str | None, parent: str | None) -> list[Record]:
        """All but the lease `own` with those inside it, and the lease `parent` with those around it."""
        kin = self.with_descendants(self.by_id[own]) if own in self.by_id else []
        if parent in self.by_id and self.by_id[parent].alive:
            kin += [self.by_id[parent], *self.ancestors(self.by_id[parent])]
        return [one for one in self.by_id.values() if one not in kin]


def decide(me: Record, records: Sequence[Record], candidates: Mapping[str, Candidate]) -> Decision:
    family = Family([*records, me])
    each = {uuid: _decide_one(me, family, uuid, candidates[uuid]) for uuid in me.wanted}
    # The best devices first: those that are free now, and among them the roomiest.
    order = ("now", "after_leases", "after_strangers", "never")
    best = sorted(each, key=lambda uuid: (order.index(each[uuid].answer), -each[uuid].room))[: me.count]
    worst = each[best[-1]]
    if worst.answer == "now":
        return Decision("now", devices=tuple(uuid for uuid in me.wanted if uuid in best), room=worst.room)
    reasons = "; ".join(dict.fromkeys(one.reason for one in each.values() if one.reason))
    out_of_reach = tuple(uuid for uuid, one in each.items() if one.answer in ("after_strangers", "never"))
    return Decision(worst.answer, reasons, out_of_reach=out_of_reach)


def _decide_one(me: Record, family: Family, uuid: str, device: Candidate) -> Decision:
    label, budget, entries = device.label, me.wanted[uuid], device.reading.entries or {}
    parent, peers = family.parent(me), family.peers(me)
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

    uses = _uses(holders, family, uuid, device.reading)
    used = total(entries) if device.reading.used is None else device.reading.used
    strangers = max(0, used - sum(uses) - ((entries.get(me.pid) or 0) if me.reservation else 0))
    room = (
        most if parents_budget else device.capacity - (strangers if strangers > TOLERANCE and me.needs_free_room else 0)
    )
    if budget and budget > room:
        return Decision("after_strangers", f"{label} has {format_size(strangers)} in use outside vacate's leases")
    if device.one_context and not holders and (others := sorted(device.reading.compute - {me.pid})):
        return Decision("after_strangers", f"{label} allows one process at a time, and process {others[0]} is on it")

    budgets = [holder.wanted[uuid] for holder in holders]
    room -= sum(max(share or 0, use) for share, use in zip(budgets, uses, strict=True))
    unverified = not all(holder.alive for holder in holders)
    if holders and (unverified or budget is None or None in budgets or device.one_context or budget > room):
        return Decision("after_leases", f"{label} is taken by {', '.join(holder.describe() for holder in holders)}")
    for peer in peers:
        if peer.ticket < me.ticket and _waits_for(peer, uuid, device):
            return Decision("after_leases", f"{peer.describe()} is ahead in the queue")
    return Decision("now", room=room)


def _waits_for(peer: Record, uuid: str, device: Candidate) -> bool:
    in_line = peer.state == "waiting" and not peer.yields and peer.silent_for < _SUSPENDED_AFTER
    # The first release's requests do not say which devices are too small for them.
    fits = uuid in peer.wanted and uuid not in peer.yields_on and (peer.wanted[uuid] or 0) <= device.capacity
    return in_line and fits


def _uses(holders: Sequence[Record], family: Family, uuid: str, reading: Reading) -> list[int]:
    """How much of the device's use is each holder's. What cannot be shown to be theirs counts as strangers'."""
    uses = []
    for holder in holders:
        ids = {listed for one in family.with_descendants(holder) for listed in one.listed.get(uuid, ())}
        uses.append(sum((reading.entries or {}).get(listed) or 0 for listed in ids))
    # Each estimate is the whole device's rise since that lease began, so the largest contains the others.
    rise = max((one.estimates.get(uuid, 0) for each in holders for one in family.with_descendants(each)), default=0)
    for at, holder in enumerate(holders):
        if not uses[at]:
            uses[at] = min(rise, holder.wanted[uuid] or rise)
            rise -= uses[at]
    return uses
