"""All that is known of a worker once its tree is dead, and of several workers taken together."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vacate_monitors.baseline import DeviceBaseline
from vacate_monitors.verdict import Judgement, combine
from vacate_stages.messages import Fallback, Sealed

from .._lines import Lines
from .._report import Report
from .spec import Outgrown


@dataclass(frozen=True)
class WorkerExit:
    report: Report  # as it stands if the outputs are published
    judgement: Judgement
    baselines: list[DeviceBaseline]
    error: BaseException | None = None
    sealed: Sealed | None = None  # the value of the job that it ended with, if it had one
    fallback: Fallback | None = None  # what to change for another try, if it ran out of memory
    warnings: Sequence[str] = ()
    timeline: dict[str, Any] | None = None
    while_idle: bool = False  # the worker died or left between jobs, so any that was sent to it has not run
    outgrown: Outgrown | None = None  # the learned budget that it failed by
    lost: bool = False  # with its node, so that it has no verdict and nothing that it made may be used
    is_left_to_next: bool = False  # the wait for its memory was cut short, so the next stage reaches its verdict
    notice: str | None = None  # for the user: why it left before its work was done
    drawn: frozenset[str] = frozenset()  # as in its Leaving message


def worst_of(endings: Sequence[WorkerExit], earlier: str = "") -> WorkerExit:
    """The last one, with the worst verdict and the highest peaks of all. `earlier` introduces another's evidence."""
    endings = [one for one in endings[:-1] if not one.lost] + [endings[-1]]
    last, reports = endings[-1], [one.report for one in endings]
    if len(endings) == 1:
        return last
    unreleased = [one for one in endings if not one.judgement.clear]
    judgement = combine([one.judgement for one in unreleased or [last]])
    if unreleased and last.judgement.clear:
        judgement = dataclasses.replace(judgement, evidence=f"{earlier}{judgement.evidence}")
    # One that crashed early has no peak, which must not make the finished ones' unknown.
    finished = [one.report for one in endings if one.error is None] or [last.report]

    def highest(peak: str) -> int | None:
        known = all(getattr(report, peak) is not None for report in finished)
        return max(getattr(report, peak) or 0 for report in reports) if known else None

    largest = max(reversed(finished), key=lambda one: one.gpu_peak_bytes or 0)
    report = dataclasses.replace(
        last.report,
        gpu_budget_bytes=largest.gpu_budget_bytes,
        gpu_budgets_outgrown=tuple(dict.fromkeys(size for one in reports for size in one.gpu_budgets_outgrown)),
        verdict=judgement.verdict,
        evidence=judgement.sentence,
        devices=tuple(dict.fromkeys(uuid for one in reports for uuid in one.devices)),
        gpu_held_bytes=judgement.held,
        node=", ".join(sorted({one.node for one in reports if one.node})) or None,
        gpu_peak_bytes=highest("gpu_peak_bytes"),
        host_peak_bytes=highest("host_peak_bytes"),
        killed_processes=tuple(stray for one in endings if not one.outgrown for stray in one.report.killed_processes),
        lines=Lines.merged(line for one in reports for line in one.lines),
        gpu_growth_bytes=max(filter(None, (one.gpu_growth_bytes for one in reports)), default=None),
        host_growth_bytes=max(filter(None, (one.host_growth_bytes for one in reports)), default=None),
        stack=next((one.stack for one in reversed(reports) if one.stack), None),
        calls=None if last.report.calls is None else sum(one.calls or 0 for one in reports),
    )
    baselines = [baseline for one in unreleased for baseline in one.baselines]
    warnings = list(dict.fromkeys(text for one in endings for text in one.warnings))
    return dataclasses.replace(last, report=report, judgement=judgement, baselines=baselines, warnings=warnings)
