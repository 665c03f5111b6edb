"""The graph from left to right, each node in its status's colour."""

import collections
from collections.abc import Sequence

from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .._store.journal import Entry
from . import drawing
from .drawing import AMBER, BLUE, GREEN, GREY, MANY, RED

_COLOURS = {"succeeded": GREEN, "reused": BLUE, "withheld": AMBER, "failed": RED, "skipped": "#6f7b87"}
_MOST_NAMED_COLUMNS, _MOST_NAMED_ROWS = 7, 16
_MOST_IN_A_LINE = 60


def draw(entries: Sequence[Entry]) -> str:
    places = _places(entries)
    columns, rows = (1 + max(place[axis] for place in places.values()) for axis in (0, 1))
    named, many = columns <= _MOST_NAMED_COLUMNS and rows <= _MOST_NAMED_ROWS, len(entries) > MANY
    with drawing.style():
        figure = Figure(figsize=(11, 0.55 + min(rows * (0.55 if named else 0.16), 9)), layout="constrained")
        axes = figure.subplots()
        edges = [
            (places[source], places[entry.index]) for entry in entries for source in entry.inputs if source in places
        ]
        for start, end in edges if named else ():
            bend = 0 if end[0] - start[0] == 1 or start[1] != end[1] else 0.3 / (end[0] - start[0])
            arrow = {"arrowstyle": "-", "color": GREY, "connectionstyle": f"arc3,rad={bend}"}
            axes.annotate("", end, start, arrowprops=arrow, zorder=1)
        for entry in entries if named else ():
            box = {"boxstyle": "round,pad=0.4", "facecolor": _COLOURS[entry.report.status], "linewidth": 0}
            text = f"{drawing.label(entry.report.label or entry.report.stage)}\n{entry.report.status}"
            text += "" if entry.report.calls is None else f", {entry.report.calls:,} items"
            axes.text(*places[entry.index], text, color="white", ha="center", va="center", bbox=box)
        if not named:
            axes.add_collection(LineCollection(edges, colors=GREY, linewidths=0.5, rasterized=many))
            xs, ys = zip(*(places[entry.index] for entry in entries), strict=True)
            axes.scatter(xs, ys, 30, [_COLOURS[entry.report.status] for entry in entries], zorder=2, rasterized=many)
            keys = [Patch(color=colour, label=status) for status, colour in _COLOURS.items()]
            figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
        axes.set(xlim=(-0.5, max(columns, 5) - 0.5), ylim=(rows - 0.3, -0.5))
        axes.set_axis_off()
        return drawing.as_svg(figure, "The graph of stages")


def _places(entries: Sequence[Entry]) -> dict[int, tuple[int, int]]:
    """Each node's column and row. A long chain wraps like text, and so does a tall column."""
    depths: dict[int, int] = {}
    for entry in sorted(entries, key=lambda entry: entry.index):  # inputs have lower indexes
        depths[entry.index] = 1 + max((depths.get(source, -1) for source in entry.inputs), default=-1)
    layers = collections.defaultdict(list)
    for index, depth in depths.items():
        layers[depth].append(index)
    height = min(max(map(len, layers.values())), _MOST_IN_A_LINE // 2)
    columns = [layer[at : at + height] for _, layer in sorted(layers.items()) for at in range(0, len(layer), height)]
    return {
        index: (number % _MOST_IN_A_LINE, number // _MOST_IN_A_LINE * (height + 1) + row)
        for number, column in enumerate(columns)
        for row, index in enumerate(column)
    }
