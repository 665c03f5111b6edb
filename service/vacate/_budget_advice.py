"""Suggest a gpu_memory from what a run has measured."""

import bisect
import collections
import math
from collections.abc import Sequence

from vacate_monitors.units import MiB, format_size
from vacate_stages.limits.caps import LEAST_ALLOWANCE

from ._report import Status
from ._store.journal import Entry

_HEADROOM = 1.1
_STEP = 256 * MiB
_LEAST_WAIT_SECONDS = 0.25


def figure_for(entry: Entry) -> int | None:
    """A budget with room to spare, or None if that is more than the device has. Its peak must be known."""
    gpus = [gpu for one in (entry, *entry.workers) if one.timeline for gpu in one.timeline["gpus"].values()]
    capacities, contexts = (gpu["capacity"] for gpu in gpus), max((gpu["processes"] or 1 for gpu in gpus), default=1)
    size = math.ceil(((entry.report.gpu_peak_bytes or 0) * _HEADROOM + contexts * LEAST_ALLOWANCE) / _STEP) * _STEP
    return None if size > min(filter(None, capacities), default=size) else size


def on_budgets(entries: Sequence[Entry]) -> list[str]:
    """A sentence for each stage whose budget is over twice its need, or that had none and kept others waiting."""
    stages: dict[tuple[str, int | None], list[Entry]] = collections.defaultdict(list)
    ran = [one for one in entries if one.report.devices and (one.timeline or one.workers)]
    for entry in ran:
        if not entry.report.gpu_budget_auto:
            stages[entry.report.stage, entry.report.gpu_budget_bytes].append(entry)
    waits, advice = _Waits(ran), []
    for (name, budget), nodes in stages.items():
        if any(one.report.gpu_peak_bytes is None or one.report.status is Status.FAILED for one in nodes):
            continue
        if None in (figures := [figure_for(one) for one in nodes]):
            continue
        figure, peak = max(filter(None, figures)), max(one.report.gpu_peak_bytes or 0 for one in nodes)
        remedy = f"Try gpu_memory='{figure / (1024 * MiB):g}GiB' or 'auto'." if peak else "Try gpus=0."
        used = f"peaked at {format_size(peak)}" if peak else "used none of it"
        if budget and budget > 2 * figure:
            advice.append(f"Stage {name!r} has a budget of {format_size(budget)}, and {used}. {remedy}")
        elif not budget and any(map(waits.during, nodes)):
            advice.append(f"Stage {name!r} had the GPU to itself while others waited, and {used}. {remedy}")
    return advice


class _Waits:
    """The times at which some stage was queued, for each device that it then got."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._spans: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
        for began, admitted, _, devices in sorted(span for entry in entries for span in _spans_of(entry)):
            for spans in (self._spans[device] for device in devices if admitted - began >= _LEAST_WAIT_SECONDS):
                first, last = spans.pop() if spans and began <= spans[-1][1] else (began, admitted)
                spans.append((first, max(last, admitted)))

    def during(self, entry: Entry) -> bool:
        for _, admitted, ended, devices in _spans_of(entry):
            for spans in (self._spans[device] for device in devices):
                at = bisect.bisect(spans, admitted, key=lambda span: span[1])
                if any(
                    min(last, ended) - max(first, admitted) >= _LEAST_WAIT_SECONDS for first, last in spans[at:][:2]
                ):
                    return True
        return False


def _spans_of(entry: Entry) -> list[tuple[float, float, float, tuple[str, ...]]]:
    """When each of its workers was queued, admitted and done, and on which devices."""
    spans = []
    for one in entry.workers or [entry]:
        if one.timeline:
            began, seconds = one.timeline["began"], one.report.seconds
            ended = began + sum(filter(None, seconds.values()))
            spans.append((began, began + (seconds.queued or 0), ended, one.report.devices))
    return spans
