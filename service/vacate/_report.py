"""What happened to a stage, as a frozen record. A figure that is unknown is None, never 0."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import msgspec

from vacate_monitors.units import format_seconds, format_size
from vacate_monitors.verdict import Verdict
from vacate_stages.messages import KilledProcess

from ._lines import Line, Lines
from ._text import escaped, html_table

FORMAT = 1
SUMMARY_HEADINGS = ("stage", "status", "verdict", "peak GPU", "peak host", "release", "GPU budget")
_MOST_ROWS = 100

T_co = TypeVar("T_co", covariant=True)
Kind = Literal["call", "map", "session", "warm"]


def title_of(kind: Kind, name: str) -> str:
    """What messages call a stage of this kind, such as "stage 'embed'"."""
    return f"{'session' if kind == 'session' else 'stage'} {name!r}"


class Status(StrEnum):
    SUCCEEDED = "succeeded"
    REUSED = "reused"
    WITHHELD = "withheld"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Seconds(Mapping[str, float | None]):
    """The length of each phase, by attribute or by key; None for one that was not reached."""

    queued: float | None = None
    start: float | None = None
    run: float | None = None
    teardown: float | None = None
    release: float | None = None

    def __getitem__(self, phase: str) -> float | None:
        seconds: float | None = vars(self)[phase]
        return seconds

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


@dataclass(frozen=True, kw_only=True)
class Report:
    stage: str
    status: Status
    verdict: Verdict | None = None  # None if the stage never started
    evidence: str = "The stage did not start."
    devices: tuple[str, ...] = ()
    gpu_peak_bytes: int | None = None
    gpu_held_bytes: int | None = None
    host_peak_bytes: int | None = None
    killed_processes: tuple[KilledProcess, ...] = ()
    seconds: Seconds = dataclasses.field(default_factory=Seconds)
    output_dir: Path | None = None
    error: str | None = None
    kind: Kind = "call"
    calls: int | None = None  # the items or calls that were finished, unless its kind is "call"
    gpu_budget_bytes: int | None = None  # None if it had its devices to itself
    gpu_budget_auto: bool = False
    gpu_budgets_outgrown: tuple[int, ...] = ()  # learned budgets that it passed, before it was given more
    label: str | None = None  # such as embed[train], if its graph has several nodes of this stage
    node: str | None = None  # the machine of a Ray cluster that it ran on
    lines: Lines = Lines()  # with profile=True  # noqa: RUF009 - it is a tuple
    stack: str | None = None  # where its threads were, if vacate had to end it
    gpu_growth_bytes: int | None = None  # for each item or call, if a worker's memory has kept growing
    host_growth_bytes: int | None = None

    def to_dict(self) -> dict[str, Any]:
        """The report as plain JSON data, with ``"format": 1``."""
        return {
            "format": FORMAT,
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(self)},
            "status": self.status.value,
            "verdict": self.verdict and self.verdict.value,
            "devices": list(self.devices),
            "gpu_budgets_outgrown": list(self.gpu_budgets_outgrown),
            "killed_processes": [process._asdict() for process in self.killed_processes],
            "lines": list(map(dataclasses.asdict, self.lines)),
            "seconds": dict(self.seconds),
            "output_dir": self.output_dir and str(self.output_dir),
        }


class _StoredProcess(msgspec.Struct):
    pid: int
    name: str


def report_from_dict(stored: Mapping[str, Any]) -> Report:
    """The inverse of `to_dict`. Raises msgspec.ValidationError."""
    killed = msgspec.convert(stored.get("killed_processes"), list[_StoredProcess])
    fields = {**stored, "killed_processes": [(one.pid, one.name) for one in killed]}
    fields["lines"] = Lines(msgspec.convert(stored.get("lines", []), list[Line]))
    return msgspec.convert(fields, Report, dec_hook=lambda kind, text: kind(text))


@dataclass(frozen=True)
class Result(Generic[T_co]):
    """A value, with the report of every stage behind it in the order they ended."""

    value: T_co
    reports: list[Report]

    @property
    def report(self) -> Report:
        """The report of the stage that ended last."""
        if not self.reports:
            raise IndexError("there is no report, since a map with no items starts no worker")
        return self.reports[-1]

    def _repr_html_(self) -> str:
        rows = ([*summary_of(report), report.error or report.evidence] for report in self.reports[-_MOST_ROWS:])
        left_out = f"<p>The last {_MOST_ROWS} of {len(self.reports):,} stages.</p>" * (len(self.reports) > _MOST_ROWS)
        profiles = "".join(map(profile_as_html, self.reports[-_MOST_ROWS:]))
        return html_table([*SUMMARY_HEADINGS, "evidence"], rows) + left_out + profiles


def profile_as_html(report: Report) -> str:
    name = escaped(report.label or report.stage)
    return f"<h3>The lines that took memory in {name}</h3>{report.lines._repr_html_()}" if report.lines else ""


def summary_of(report: Report) -> list[str]:
    """The cells under SUMMARY_HEADINGS. A dash is a figure that does not apply."""
    started, on_gpu = report.verdict is not None, report.verdict not in (None, Verdict.NO_GPU)
    release = report.seconds.release if report.verdict is Verdict.RELEASED else None
    return [
        (report.label or report.stage) + ("" if report.kind == "call" else f" ({report.kind})"),
        report.status,
        report.verdict or "-",
        format_size(report.gpu_peak_bytes) if on_gpu else "-",
        format_size(report.host_peak_bytes) if started else "-",
        "-" if release is None else format_seconds(release),
        _budget_of(report) if on_gpu else "-",
    ]


def _budget_of(report: Report) -> str:
    budget, outgrown = report.gpu_budget_bytes, report.gpu_budgets_outgrown
    notes = ["auto"] * report.gpu_budget_auto + ([f"outgrew {format_size(min(outgrown))}"] if outgrown else [])
    return (format_size(budget) if budget else "none") + (f" ({', '.join(notes)})" if notes else "")
