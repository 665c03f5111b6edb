"""Decide from a stage's account and its device's book whether a finished stage has given its GPU memory back.

Nothing here calls the driver or sleeps, so a recorded trace gets the verdict that its stage got.
A reading that failed is never evidence of release: it yields ``unverified``.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum

from .account import Account
from .amounts import Amount, near
from .book import Book
from .members import CONFIRM_SECONDS
from .ownership import UNSEEN
from .samples import TOLERANCE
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


def judge(account: Account, book: Book) -> Judgement:
    """The stage's verdict on one device. The account and the book must have a sample from after its tree's death."""
    verdict, evidence, held = _weigh(account, book)
    advice = "" if verdict is Verdict.RELEASED or account.error else advice_for(account.view)
    can_change = account.level is not None or account.error or account.entries.ours or account.entries.candidates
    return Judgement(verdict, evidence, held, not can_change and verdict is not Verdict.RELEASED, advice)


_Finding = tuple[Verdict, str, int | None]


def _weigh(account: Account, book: Book) -> _Finding:
    label, entries = account.label, account.entries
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
    if account.level is None:
        return _weigh_without_total(account)
    if awaited := book.awaited_by(account.stage):
        return _weigh_what_is_out(account, book, awaited)
    if hiding := book.may_hide(account.stage):
        doubt = f"a process of the stage ended unseen while {label} had yet to get back the memory of"
        return Verdict.UNVERIFIED, f"{doubt} {_others(account, hiding) or 'another program'}", None
    if book.is_unconfirmed(account.stage):
        doubt = f"the use of {label} has fallen, but other stages moved it too, so the fall has yet to stand"
        return Verdict.UNVERIFIED, f"{doubt} for {CONFIRM_SECONDS:g} s", None
    return Verdict.RELEASED, _how_it_came_back(account, book), 0


def _weigh_what_is_out(account: Account, book: Book, awaited: list[Amount]) -> _Finding:
    label, first = account.label, min(awaited, key=lambda one: one.before.at)
    later = (one for one in (*book.out, *book.taken) if one.before.at >= first.before.at and one not in awaited)
    remains = min(
        book.level - first.before.level - sum(one.likely_size for one in later), sum(one.likely_size for one in awaited)
    )
    if book.level < first.before.level - TOLERANCE:
        doubt = f"another program has freed memory on {label}, which may hide memory of the stage"
    elif near(book.level, first.before.level) and book.level < first.top - TOLERANCE:
        doubt = f"the use of {label} is back at baseline, but has not yet stayed there"
    elif remains <= TOLERANCE:
        doubt = f"the use of {label} has not fallen by what the stage held since its processes ended"
    elif not (all(one.is_doubtful for one in awaited) or any(one.holds_unlisted for one in book.members.values())):
        return Verdict.HELD, f"{label} has not got back {format_size(remains)} that the stage's processes held", remains
    else:
        other = f"that of {names}" if (names := _others(account, awaited)) else "another program's"
        doubt = f"{label} has {format_size(remains)} in use that may be the stage's or {other}"
    return Verdict.UNVERIFIED, doubt, None


def _others(account: Account, amounts: list[Amount]) -> str:
    return " or ".join(sorted({title for one in amounts for stage, title in one.left_by if stage != account.stage}))


def _how_it_came_back(account: Account, book: Book) -> str:
    label, change = account.label, book.level - account.start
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
