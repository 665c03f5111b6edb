"""Decide from an account whether a finished stage has given its GPU memory back.

Nothing here calls the driver or sleeps, so a recorded trace gets the verdict that its stage got.
A reading that failed is never evidence of release: it yields ``unverified``.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum

from .account import Account
from .debts import Debts
from .ownership import UNSEEN
from .samples import TOLERANCE, Sample
from .units import format_size
from .views import advice_for


class Verdict(StrEnum):
    """What is known about a stage's GPU memory once its processes are dead."""

    NO_GPU = "no_gpu"
    RELEASED = "released"
    HELD = "held"
    UNVERIFIED = "unverified"
    WARM = "warm"  # not a verdict on dead processes: the worker stays, as keep_warm asks, and has yet to get one


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    evidence: str
    held: int | None = None
    final: bool = False  # waiting cannot change it
    advice: str = ""  # what kind of driver this is, and what would help
    waived: bool = False  # its outputs were published regardless once, so they are never withheld again

    @property
    def sentence(self) -> str:
        return f"{self.evidence[0].upper()}{self.evidence[1:]}."

    @property
    def clear(self) -> bool:
        return self.verdict in (Verdict.RELEASED, Verdict.NO_GPU)


def judge_samples(label: str, samples: Sequence[Sample]) -> Judgement:
    """The verdict on samples that begin just before a stage's start, and end after its whole tree's death."""
    account = Account.open(label, samples[0])
    for sample in samples[1:]:
        account.add(sample)
    return judge(account)


def judge(account: Account) -> Judgement:
    """The account's last sample must be from after the tree's death."""
    verdict, evidence, held = _weigh(account)
    advice = "" if verdict is Verdict.RELEASED or account.error else advice_for(account.view)
    waits_in_vain = not (account.debts or account.error or account.entries.ours or account.entries.candidates)
    return Judgement(verdict, evidence, held, waits_in_vain and verdict is not Verdict.RELEASED, advice)


_Finding = tuple[Verdict, str, int | None]


def _weigh(account: Account) -> _Finding:
    label, entries, debts = account.label, account.entries, account.debts
    if account.error:
        return Verdict.UNVERIFIED, f"{label} could not be read: {account.error}", None
    has_one_candidate = [UNSEEN in pids for pids in entries.candidates.values()] == [False]
    has_one_candidate &= not entries.outlasting
    if listed := entries.ours or (entries.candidates if has_one_candidate else {}):
        sizes = [entries.sizes[one] for one in listed]
        held = sum(filter(None, sizes)) if all(sizes) else None
        return Verdict.HELD, f"{label} still lists the stage's dead {_processes(listed)}", held
    if entries.candidates:
        return Verdict.UNVERIFIED, f"{label} lists {_processes(entries.candidates)}, which may be the stage's", None
    if debts is None:
        return _weigh_without_total(account)
    if not (debts.total or account.unsized.pids):
        if account.has_held_any_of(account.remains):
            doubt = f"{label} has memory in use that may be the stage's or that of an ended program, which held as much"
            return Verdict.UNVERIFIED, doubt, None
        return Verdict.RELEASED, _how_it_came_back(account, debts), 0
    # Managed memory is in no entry, and so may be in no cgroup's figure either.
    if account.cgroup is not None and account.cgroup <= TOLERANCE and not account.peak_with_managed:
        return Verdict.RELEASED, f"the driver counts no memory of {label} for the stage's cgroup", 0
    return _weigh_debts(account, debts)


def _weigh_debts(account: Account, debts: Debts) -> _Finding:
    label, excess = account.label, debts.level - debts.base
    if excess > TOLERANCE and debts.total > sum(debts.doubts) and not (debts.contested or account.unsized.pids):
        held = min(excess, debts.total)
        return Verdict.HELD, f"{label} has not got back {format_size(held)} that the stage's processes held", held
    if excess > TOLERANCE:
        doubt = f"{label} has {format_size(excess)} in use that may be the stage's or another program's"
    elif excess < -TOLERANCE:
        doubt = f"another program has freed memory on {label}, which may hide memory of the stage"
    elif account.unsized.awaits_fall:
        doubt = f"the use of {label} has not fallen since a process of the stage ended"
    else:
        doubt = f"the use of {label} is back at baseline, but has not yet stayed there"
    return Verdict.UNVERIFIED, doubt, None


def _how_it_came_back(account: Account, debts: Debts) -> str:
    label, change = account.label, debts.level - debts.start
    moved = abs(change) > TOLERANCE
    if account.was_unsized:
        fell = "has fallen by what the stage held" if moved else "is back at baseline"
        evidence = f"the memory in use on {label} {fell} (the driver gave no size for a process of the stage)"
    elif account.entries.view:
        fell = "its use fell by as much as they held" if moved else "its memory is back at baseline"
        evidence = f"the stage's processes left the list of {label}, and {fell}"
    else:
        evidence = f"no process of the stage was seen to take memory on {label}"
    way = "rose" if change > 0 else "fell"
    return f"{evidence}; unowned memory {way} by {format_size(abs(change))} at other times" if moved else evidence


def _weigh_without_total(account: Account) -> _Finding:
    device = f"{account.label} has no memory total"
    if account.entries.view:
        return Verdict.RELEASED, f"{device}; the stage's processes were in its list and are gone", 0
    if account.unsized.pids:
        return Verdict.UNVERIFIED, f"{device}, and it never listed the stage's processes", None
    return Verdict.RELEASED, f"{device}, and the stage was not seen to use CUDA", 0


def combine(judgements: Sequence[Judgement]) -> Judgement:
    """One judgement for several devices, or tries: the worst of them."""
    deciding = [judgement for judgement in judgements if not judgement.clear] or judgements
    verdicts = {judgement.verdict for judgement in deciding}
    amounts = [judgement.held for judgement in judgements]
    return Judgement(
        Verdict.HELD if Verdict.HELD in verdicts else deciding[0].verdict,
        "; ".join(judgement.evidence for judgement in deciding),
        None if None in amounts else sum(filter(None, amounts)),
        final=any(judgement.final for judgement in deciding),
        waived=all(judgement.waived for judgement in deciding),
        advice=next((judgement.advice for judgement in deciding if judgement.advice), ""),
    )


def _processes(entries: Collection[int]) -> str:
    return ("process " if len(entries) == 1 else "processes ") + ", ".join(map(str, sorted(entries)))
