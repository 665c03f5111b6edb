"""Decide from NVML readings whether a finished stage has given its GPU memory back.

Nothing here calls the driver or sleeps, so every case can be tested with plain values.
A reading that failed is never evidence of release: it yields ``unverified``.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import msgspec

from .attribution import Observation, total
from .steps import TOLERANCE as TOLERANCE
from .steps import Account
from .units import format_size


class Verdict(StrEnum):
    """What is known about a stage's GPU memory once its processes are dead."""

    NO_GPU = "no_gpu"
    RELEASED = "released"
    HELD = "held"
    UNVERIFIED = "unverified"
    WARM = "warm"  # not a verdict on dead processes: the worker stays, as keep_warm asks, and has yet to get one


class Facts(msgspec.Struct):
    """What was seen of one device, from just before a stage's start to its end."""

    label: str
    start: int | None  # unowned bytes before the start; None if the device has no total
    floor: int | None  # the lowest level of memory that was neither ours nor a neighbour's
    listed: bool = False  # one of our processes was in the list
    sized: bool = False  # and with its bytes
    loaded_cuda: bool | None = None  # None: the worker died before we could tell
    level_with_context: int | None = None  # unowned bytes as the worker left, if it had a context then

    @property
    def may_use_gpu(self) -> bool:
        return self.listed or bool(self.loaded_cuda)


class Leftovers(msgspec.Struct):
    """Memory that earlier stages had not given back when this one started. Its return must not pass for ours."""

    floor: int  # the level before any of those stages
    amounts: list[int]  # what each of them left, where that is known
    our_lag: int = 0  # the last rise above our own floor, unless it was seen to end with our processes

    def sums(self) -> set[int]:
        """Every amount by which the total can fall when some of them come back whole."""
        return set(map(sum, itertools.product(*((0, amount) for amount in self.amounts))))


class CgroupUse(msgspec.Struct):
    """The driver's figure for our cgroup, which leaves out other containers."""

    start: int
    counted_us: bool = False  # it has risen, so it is no constant that stands for "unknown"


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    evidence: str
    held: int | None = None
    final: bool = False  # waiting cannot change it
    waits_for: str | None = None  # a running stage whose memory cannot be told from ours
    advice: str = ""  # what kind of driver this is, and what would help
    waived: bool = False  # its outputs were published regardless once, so they are never withheld again
    restless: bool = False  # strangers' memory is moving, so the next look should come at once

    @property
    def sentence(self) -> str:
        return f"{self.evidence[0].upper()}{self.evidence[1:]}."

    @property
    def clear(self) -> bool:
        return self.verdict in (Verdict.RELEASED, Verdict.NO_GPU)


@dataclass(frozen=True)
class Evidence:
    """What is known beyond the device's level."""

    account: Account | None = None  # up to and including the observation that is judged
    suspects: Sequence[int] = ()  # entries under foreign PIDs that may be ours
    cgroup: CgroupUse | None = None
    after_a_gap: bool = False  # nobody was watching for a while, so single steps were missed


def judge(
    facts: Facts, now: Observation, leftovers: Leftovers | None = None, evidence: Evidence | None = None
) -> Judgement:
    """Judge one device from an observation made after the stage's whole tree died."""
    label = facts.label
    if now.reading.error:
        return Judgement(Verdict.UNVERIFIED, f"{label} could not be read: {now.reading.error}")
    if now.ours:
        held = total(now.ours) if all(now.ours.values()) else None
        return Judgement(Verdict.HELD, f"{label} still lists the stage's dead {_pids(list(now.ours))}", held)
    if facts.floor is None:
        return _judge_without_total(facts, now)
    if now.unowned is None:
        return Judgement(Verdict.UNVERIFIED, f"{label} stopped reporting its memory")
    evidence = evidence or Evidence()
    account, cgroup = evidence.account, evidence.cgroup
    by_levels = _judge_by_levels(facts, facts.floor, now, now.unowned, leftovers)
    if cgroup and cgroup.counted_us and now.reading.cgroup is not None:
        excess = now.reading.cgroup - cgroup.start
        if now.reading.cgroup <= TOLERANCE:
            return Judgement(Verdict.RELEASED, f"the driver counts no memory of {label} for the stage's cgroup", 0)
        if not (account and account.basis == "listed"):
            if abs(excess) <= TOLERANCE and not leftovers and not (account and account.basis == "said"):
                return Judgement(Verdict.RELEASED, f"the stage's cgroup is back at its baseline on {label}", 0)
            if excess > TOLERANCE and by_levels.clear:
                more = f"the stage's cgroup has {format_size(excess)} more in use on {label} than at its start"
                by_levels = Judgement(Verdict.HELD, more, excess)
    if account and account.basis != "listed" and by_levels.held and by_levels.held <= account.wobble + TOLERANCE:
        within = _judge_by_levels(facts, facts.floor + account.wobble, now, now.unowned, leftovers)
        wobble = f"{within.evidence}, within the {format_size(account.wobble)} by which it moved before the start"
        by_levels = dataclasses.replace(within, evidence=wobble) if within.clear and not cgroup else by_levels
    if account is None or account.basis == "levels":
        return by_levels
    if evidence.suspects:
        held = by_levels.held if by_levels.verdict is Verdict.HELD and account.moved_at is None else None
        doubt = f"{label} lists {_pids(evidence.suspects)}, which may be the stage's"
        return Judgement(Verdict.HELD if held else Verdict.UNVERIFIED, doubt, held)
    return _judge_by_steps(facts, account, by_levels, now.at, lenient=evidence.after_a_gap)


def _judge_by_steps(facts: Facts, account: Account, by_levels: Judgement, at: float, *, lenient: bool) -> Judgement:
    label, fell_enough = facts.label, account.fallen >= account.total - TOLERANCE
    if not account.total:
        if by_levels.clear and account.moved_at is None and not account.shrinking:
            return by_levels
        if account.basis == "said":
            evidence = f"the use of {label} fell by what the stage's worker said that it held"
        elif facts.listed:
            evidence = f"the stage's processes left the list of {label}, and its use fell by as much as they held"
        else:
            evidence = f"no process of the stage was seen to take memory on {label}"
        if abs(change := account.level - account.start) > TOLERANCE:
            evidence += (
                f"; unowned memory {'rose' if change > 0 else 'fell'} by {format_size(abs(change))} at other times"
            )
        return Judgement(Verdict.RELEASED, evidence, 0)
    # A worker's own count is a lower bound, so it overrules the level only if no fall was about that size.
    if account.basis == "said":
        if not by_levels.clear or account.fell_roughly(at) or (fell_enough and lenient):
            return by_levels
    elif lenient and by_levels.clear and fell_enough:
        return by_levels
    size = format_size(account.total)
    only_doubts = sum(account.doubts) == account.total and account.moved_at is not None
    if only_doubts or (not account.broken and any(fall.size > account.total for fall in account.falls)):
        evidence = f"the stage may have left {size} on {label}, which cannot be told from other programs' changes"
        return Judgement(Verdict.UNVERIFIED, evidence)
    if (owed := account.owed()) == by_levels.held:
        return by_levels
    return Judgement(
        Verdict.HELD, f"{label} has not got back {format_size(owed)} that the stage's processes held", owed
    )


def _judge_by_levels(
    facts: Facts, floor: int, now: Observation, unowned: int, leftovers: Leftovers | None
) -> Judgement:
    label, excess = facts.label, unowned - floor
    if excess > TOLERANCE:
        evidence = f"{label} has {format_size(excess)} more in use than its baseline, with no other owner in sight"
        return Judgement(Verdict.HELD, evidence, excess)
    if leftovers and (doubt := _judge_beside(leftovers, label, floor, unowned)):
        return doubt
    if not facts.sized:
        # A stranger that frees memory can bring the total down while ours is still there. An entry that may
        # be ours, or a total that has not fallen since the worker had a context, still gives that away.
        if unsized := [listed for listed, size in now.unknown.items() if size is None]:
            return Judgement(Verdict.UNVERIFIED, f"{label} lists {_pids(unsized)}, which may be the stage's")
        if facts.level_with_context is not None and unowned >= facts.level_with_context:
            return Judgement(Verdict.UNVERIFIED, f"the stage had a context on {label}, and its use has not fallen")
    return Judgement(Verdict.RELEASED, _released(facts, unowned), 0)


def _judge_beside(leftovers: Leftovers, label: str, floor: int, unowned: int) -> Judgement | None:
    """The total is at or below our floor. Object unless earlier stages' memory accounts for all that is in use."""
    if unowned <= leftovers.floor + TOLERANCE:
        return None
    levels = {leftovers.floor, *(floor - returned for returned in leftovers.sums())}
    if not any(abs(unowned - level) <= TOLERANCE for level in levels):
        rest = format_size(unowned - max(level for level in levels if level < unowned))
        evidence = f"memory that an earlier stage left on {label} has come back, and {rest} more may be this stage's"
        return Judgement(Verdict.UNVERIFIED, evidence)
    if leftovers.our_lag and any(abs(unowned - leftovers.our_lag - level) <= TOLERANCE for level in levels):
        size = format_size(leftovers.our_lag)
        evidence = f"{size} came back on {label}, but an earlier stage left as much there, and it may have been that"
        return Judgement(Verdict.UNVERIFIED, evidence)
    return None


def _released(facts: Facts, unowned: int) -> str:
    label = facts.label
    if facts.listed:
        evidence = f"the stage's processes left the list of {label}, and its memory is back at baseline"
    elif facts.loaded_cuda is False:
        evidence = f"the stage was not seen to load CUDA, and the memory of {label} is at baseline"
    else:
        evidence = f"the memory of {label} is back at baseline (the driver never listed the stage's processes)"
    if facts.start is not None and facts.start - unowned > TOLERANCE:
        fall = format_size(facts.start - unowned)
        evidence += f", though unowned memory fell by {fall} meanwhile, which can mask a leak"
    return evidence


def _judge_without_total(facts: Facts, now: Observation) -> Judgement:
    device = f"{facts.label} has no memory total"
    if not facts.listed and facts.loaded_cuda is False:
        return Judgement(Verdict.RELEASED, f"{device}, and the stage was not seen to load CUDA", 0)
    if not facts.listed:
        return Judgement(Verdict.UNVERIFIED, f"{device}, and it never listed the stage's processes", final=True)
    if now.reading.entries is None:
        return Judgement(Verdict.UNVERIFIED, f"{device}, and its process list is refused")
    if now.unknown:
        return Judgement(
            Verdict.UNVERIFIED, f"{device}, and lists {_pids(list(now.unknown))}, which may be the stage's"
        )
    return Judgement(Verdict.RELEASED, f"{device}; the stage's processes were in its list and are gone", 0)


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
        restless=any(judgement.restless for judgement in deciding),
        advice=next((judgement.advice for judgement in deciding if judgement.advice), ""),
    )


def _pids(pids: Sequence[int]) -> str:
    return ("process " if len(pids) == 1 else "processes ") + ", ".join(map(str, sorted(pids)))
