"""Stages' phases above GPU and host memory, on one axis of time."""

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from vacate_monitors.series import Point, thin
from vacate_monitors.units import GiB

from .._report import Status
from .._store.journal import Entry
from .._text import plain, shortened
from . import drawing
from .drawing import AMBER, BLUE, GREEN, GREY, MANY, RED

_PHASES = {"queued": "#e3e8ed", "start": GREY, "run": BLUE, "teardown": "#6b4fa0", "release": AMBER}
_MOST_POINTS = 1500
_MOST_NAMED, _MOST_LINES = 24, 3


@dataclass(frozen=True)
class _Span:
    entry: Entry
    timeline: dict[str, Any]
    edges: list[float]  # of its phases, in seconds since the epoch


@dataclass(frozen=True)
class _Clock:
    zero: float
    unit: int

    def __call__(self, moment: float) -> float:
        return (moment - self.zero) / self.unit


def draw(entries: Sequence[Entry]) -> str:
    spans = sorted(map(_span, entries), key=lambda span: span.edges[0])
    length = max(span.edges[-1] for span in spans) - spans[0].edges[0]
    unit, unit_name = (1, "seconds") if length < 600 else (60, "minutes") if length < 14400 else (3600, "hours")
    clock, lanes = _Clock(spans[0].edges[0], unit), _lanes(spans)
    uuids = sorted({uuid for span in spans for uuid in span.timeline["gpus"]})
    heights = [0.3 + 0.24 * min(max(lanes) + 1, _MOST_NAMED), *[2.1] * len(uuids), 1.4]
    with drawing.style():
        figure = Figure(figsize=(11, sum(heights) + 0.9), layout="constrained")
        phases, *gpus, host = figure.subplots(len(heights), sharex=True, height_ratios=heights)
        _draw_phases(phases, spans, lanes, clock)
        for uuid, axes in zip(uuids, gpus, strict=True):
            _draw_gpu(
                axes, [(span, span.timeline["gpus"][uuid]) for span in spans if uuid in span.timeline["gpus"]], clock
            )
        _draw_memory(
            host, _summed(spans), [(span, span.timeline["host"]) for span in spans], clock, "Host, stages' own"
        )
        for span in spans if len(spans) <= _MOST_NAMED else ():
            own = [axes for uuid, axes in zip(uuids, gpus, strict=True) if uuid in span.timeline["gpus"]]
            for rank, line in enumerate(span.timeline.get("lines", ())[:_MOST_LINES]):
                _mark_line(own[0] if own and line["gpu_bytes"] else host, line["place"], clock(line["time"]), rank)
        host.set_xlabel(unit_name)
        keys: list[Any] = [Patch(color=colour, label=phase) for phase, colour in _PHASES.items()]
        keys += [
            Line2D([], [], color=GREEN, marker="v", linestyle=":", label="hand-off"),
            Line2D([], [], color=RED, marker="X", linestyle="", label="failed or withheld"),
            Line2D([], [], color=RED, linestyle="--", label="budget"),
        ]
        figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
        return drawing.as_svg(figure, "Phases and memory over time")


def _span(entry: Entry) -> _Span:
    assert entry.timeline
    lengths = (entry.report.seconds[phase] or 0.0 for phase in _PHASES)
    return _Span(entry, entry.timeline, list(itertools.accumulate(lengths, initial=entry.timeline["began"])))


def _lanes(spans: Sequence[_Span]) -> list[int]:
    """A lane for each of a few stages. Many share lanes, as they shared workers."""
    if len(spans) <= _MOST_NAMED:
        return list(range(len(spans)))
    lanes, ends = [], [(-math.inf, 0)]
    for span in spans:
        lanes.append(heapq.heappop(ends)[1] if ends[0][0] <= span.edges[0] else len(ends))
        heapq.heappush(ends, (span.edges[-1], lanes[-1]))
    return lanes


def _draw_phases(axes: Axes, spans: Sequence[_Span], lanes: Sequence[int], clock: _Clock) -> None:
    many = len(spans) > MANY
    for at, colour in enumerate(_PHASES.values()):
        ends = (
            (clock(span.edges[at]), clock(span.edges[at + 1]), lane) for span, lane in zip(spans, lanes, strict=True)
        )
        bars = [[(a, y - 0.3), (b, y - 0.3), (b, y + 0.3), (a, y + 0.3)] for a, b, y in ends]
        axes.add_collection(PolyCollection(bars, facecolors=colour, linewidths=0, rasterized=many))
    for published, marker, colour in ((True, "v", GREEN), (False, "X", RED)):
        marks = [
            (clock(span.edges[-1]), lane)
            for span, lane in zip(spans, lanes, strict=True)
            if (span.entry.report.status is Status.SUCCEEDED) == published and not (published and many)
        ]
        axes.scatter([x for x, _ in marks], [y for _, y in marks], 36, colour, marker=marker, zorder=3, rasterized=many)
    if len(spans) <= _MOST_NAMED:
        axes.set_yticks(lanes, [drawing.label(span.entry.report.label or span.entry.report.stage) for span in spans])
    else:
        axes.set(yticks=[], ylabel="stages")
    axes.set_ylim(max(lanes) + 0.6, -0.6)


def _draw_gpu(axes: Axes, users: Sequence[tuple[_Span, dict[str, Any]]], clock: _Clock) -> None:
    points: list[Point] = [(moment, used) for _, gpu in users for moment, used in gpu["used"]]
    watched_until = -math.inf
    for _, gpu in sorted(users, key=lambda user: user[1]["used"][0][0]):
        if gpu["used"][0][0] > watched_until + 1 > -math.inf:  # nobody was reading the device meanwhile
            points.append((watched_until + 0.5, None))
        watched_until = max(watched_until, gpu["used"][-1][0])
    device = users[0][1]
    _draw_memory(axes, sorted(points, key=lambda point: point[0]), users, clock, drawing.label(device["label"]))
    for span, gpu in users if len(users) <= _MOST_NAMED else ():
        moment, level = gpu["used"][-1]
        axes.axvspan(clock(span.edges[-2]), clock(span.edges[-1]), color=AMBER, alpha=0.25, linewidth=0)
        if (
            level is not None and span.entry.report.status is Status.SUCCEEDED
        ):  # the fall itself can be too brief to see
            axes.plot(clock(moment), level / GiB, "v", color=GREEN, markersize=8, clip_on=False, zorder=4)
    if device["capacity"]:
        axes.axhline(device["capacity"] / GiB, color=GREY, linewidth=0.8)
        axes.set_ylim(0, 1.05 * device["capacity"] / GiB)


def _mark_line(axes: Axes, place: str, at: float, rank: int) -> None:
    """At the moment when a profiled line held the most."""
    axes.axvline(at, color=GREY, linewidth=0.8)
    where = axes.get_xaxis_transform()
    axes.text(at, 0.88 - 0.14 * rank, f" {shortened(plain(place), 40)}", transform=where, fontsize=8, in_layout=False)


def _summed(spans: Sequence[_Span]) -> list[Point]:
    changes: list[tuple[float, int]] = []
    for span in spans:
        points = [*span.timeline["host"]["used"]]
        points += [(max(span.edges[-2], points[-1][0]), 0)] if points else []
        changes += [(moment, now - before) for (_, before), (moment, now) in itertools.pairwise([(0, 0), *points])]
    changes.sort(key=lambda change: change[0])
    return list(zip((moment for moment, _ in changes), itertools.accumulate(step for _, step in changes), strict=True))


def _draw_memory(
    axes: Axes, points: Sequence[Point], users: Sequence[tuple[_Span, dict[str, Any]]], clock: _Clock, name: str
) -> None:
    points, many = thin(points, _MOST_POINTS), len(users) > MANY
    times, sizes = (
        [clock(moment) for moment, _ in points],
        [math.nan if size is None else size / GiB for _, size in points],
    )
    axes.fill_between(times, sizes, step="post", color=BLUE, alpha=0.25, linewidth=0, rasterized=many)
    axes.step(times, sizes, where="post", color=BLUE, linewidth=1.2, rasterized=many)
    budgets = [[(clock(span.edges[at]), use["budget"] / GiB) for at in (1, -1)] for span, use in users if use["budget"]]
    axes.add_collection(LineCollection(budgets, colors=RED, linestyles="--", linewidths=1, rasterized=many))
    for span, _ in users if len(users) <= _MOST_NAMED else ():
        if span.entry.report.status is Status.SUCCEEDED:
            axes.axvline(clock(span.edges[-1]), color=GREEN, linestyle=":", linewidth=1.2)
    axes.autoscale_view()
    axes.set_ylim(bottom=0)
    axes.set_ylabel(f"{name} (GiB)")
