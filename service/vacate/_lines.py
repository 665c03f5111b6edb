"""The lines of the user's code at which a stage's memory rose."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from vacate_monitors.units import format_size

from ._text import html_table, plain

HEADINGS = ("GPU", "RAM", "line")
MOST_SHOWN = 10
_MOST_KEPT = 100


@dataclass(frozen=True)
class Line:
    """The most that one line held at once, in any one process. A phase of Transform has only a `function`."""

    file: str
    line: int
    function: str
    gpu_bytes: int | None  # None if the stage had no GPU, or that could not be read
    host_bytes: int

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line} in {self.function}" if self.file else self.function


class Lines(tuple[Line, ...]):
    """The largest come first. It prints as a table."""

    __slots__ = ()

    @classmethod
    def merged(cls, lines: Iterable[Line]) -> "Lines":
        found: dict[tuple[str, int, str], Line] = {}
        for one in lines:
            other = found.get(place := (one.file, one.line, one.function), one)
            on_gpu = None if one.gpu_bytes is None or other.gpu_bytes is None else max(one.gpu_bytes, other.gpu_bytes)
            found[place] = Line(*place, on_gpu, max(one.host_bytes, other.host_bytes))
        return cls(sorted(found.values(), key=lambda one: -(one.gpu_bytes or 0) - one.host_bytes)[:_MOST_KEPT])

    def rows(self) -> list[list[str]]:
        return [
            ["-" if one.gpu_bytes is None else format_size(one.gpu_bytes), format_size(one.host_bytes), one.place]
            for one in self[:MOST_SHOWN]
        ]

    def __str__(self) -> str:
        if not self:
            return "No line was seen to take memory."
        rows = [f"{on_gpu:>10} {in_ram:>10}  {plain(place)}" for on_gpu, in_ram, place in (HEADINGS, *self.rows())]
        return "\n".join(rows + [f"{'':23}and {len(self) - MOST_SHOWN} more"] * (len(self) > MOST_SHOWN))

    def _repr_html_(self) -> str:
        return html_table(HEADINGS, self.rows())
