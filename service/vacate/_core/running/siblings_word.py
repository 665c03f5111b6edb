"""Judge a device by its level, less what the siblings that run on it say that they hold."""

from collections.abc import Collection, Sequence

from vacate_monitors.units import GiB
from vacate_monitors.verdict import TOLERANCE, Judgement, Verdict
from vacate_monitors.watch import DeviceWatch

from ..._leases.records import LeaseRecord

MOST_UNCOUNTED = GiB  # what a context is taken to grow by at most, with kernels that its process cannot count


def fell_by_its_word(watch: DeviceWatch) -> bool:
    account = watch.tracker.account
    return bool(account and account.basis == "said" and account.fallen >= account.total - TOLERANCE)


def _fell_short(watch: DeviceWatch) -> bool:
    """Most of what the worker said that it held has come back, but not all."""
    account = watch.tracker.account
    if not account or account.basis != "said" or account.fell_roughly(watch.last.at):
        return False
    return bool(account.broken) or any(fall.size > account.total / 2 for fall in account.falls)


def judge(
    watch: DeviceWatch, running: Sequence[LeaseRecord], earlier: Collection[str], *, fell_at_once: bool
) -> Judgement | None:
    """None unless that accounts for all the memory in use. The `earlier` leases are part of the stage's baseline."""
    now = watch.last
    if now.unowned is None or now.ours or watch.leftovers or watch.tracker.unplaced.suspects:
        return None
    if _fell_short(watch):
        return None
    holds = {}
    for sibling in running:
        size, level = sibling.holds.get(watch.uuid, (0, 0))
        is_listed = size == sum(now.neighbours.get(entry) or 0 for entry in sibling.listed.get(watch.uuid, ()))
        if level == now.reading.used and not is_listed:  # its word is good for as long as the device stands still
            holds[sibling.id] = size
    later = [size for sibling, size in holds.items() if sibling not in earlier]
    for base, sizes in ((watch.facts.floor, later), (watch.ground, [*holds.values()])):
        allowed = TOLERANCE + MOST_UNCOUNTED * len(sizes) * fell_at_once
        if sizes and base is not None and -TOLERANCE <= now.unowned - base - sum(sizes) <= allowed:
            evidence = f"the memory of {watch.facts.label} is back at baseline, apart from what other stages hold there"
            return Judgement(Verdict.RELEASED, evidence, 0)
    return None
