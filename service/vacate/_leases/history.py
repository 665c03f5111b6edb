"""Running totals of the stages that have ended, kept in the runtime folder for whoever observes.

Each caller adds its own stages, so the totals are complete whether or not the node service is up.
"""

import bisect
import contextlib
import fcntl
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from vacate_monitors.units import GiB
from vacate_monitors.verdict import Verdict
from vacate_stages.process.descriptors import Private

from .._errors import WorkspaceError
from .._report import Report
from .._store.files import Versioned, encodable, from_json
from . import runtime

FORMAT = 1
MOST_RECENT = 20
LONGEST_NAME = 100

_SIZES = tuple(GiB * 2.0**power for power in range(-2, 9))
BOUNDS = {
    "release_seconds": (0.01, 0.05, 0.25, 1.0, 5.0, 30.0, 120.0),
    "queue_seconds": (0.1, 1.0, 10.0, 60.0, 300.0, 1800.0, 7200.0),
    "gpu_peak_bytes": _SIZES,
    "host_peak_bytes": _SIZES,
}
_FINAL = [verdict for verdict in Verdict if verdict is not Verdict.WARM]
_FILE = "totals.json"
_READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_LARGEST_FILE = 1 << 18


class Recent(NamedTuple):
    stage: str
    verdict: str
    ended: int
    gpu_peak_bytes: int | None
    devices: list[str]


class Totals(msgspec.Struct):
    format: int
    verdicts: dict[str, int]
    counts: dict[str, list[int]]  # for each histogram, one more than its BOUNDS
    sums: dict[str, int | float]
    recent: list[Recent]

    def __post_init__(self) -> None:
        sized = all(len(self.counts.get(name, ())) == len(bounds) + 1 for name, bounds in BOUNDS.items())
        if not (sized and self.sums.keys() >= BOUNDS.keys() and self.verdicts.keys() >= {*_FINAL}):
            raise ValueError("a total is missing")
        "".join(one.stage for one in self.recent).encode()  # what cannot be written back counts as damaged

    def count(self, report: Report, verdict: Verdict) -> None:
        self.verdicts[verdict.value] += 1
        figures = {
            "release_seconds": report.seconds.release if verdict is Verdict.RELEASED else None,
            "queue_seconds": report.seconds.queued if report.devices else None,
            "gpu_peak_bytes": report.gpu_peak_bytes,
            "host_peak_bytes": report.host_peak_bytes,
        }
        for name, figure in figures.items():
            if figure is not None:
                self.counts[name][bisect.bisect_left(BOUNDS[name], figure)] += 1
                self.sums[name] += figure
        if report.devices:
            name, ended = encodable(report.stage[:LONGEST_NAME]), round(time.time())
            self.recent.append(Recent(name, verdict.value, ended, report.gpu_peak_bytes, list(report.devices)))
            del self.recent[:-MOST_RECENT]


observers: list[Callable[[Report], None]] = []  # are told of every stage that ends in this process, on its thread


def add(report: Report, *, is_final: bool = True) -> None:
    """Tell of a stage that has ended here. Unless its verdict `is_final`, whoever reaches that counts it."""
    for observer in list(observers):
        observer(report)
    if is_final:
        count(report)


def count(report: Report) -> None:
    """Add a stage's verdict to the totals. It never raises, since a stage must not fail for its statistics."""
    if report.verdict is None:
        return
    with contextlib.suppress(OSError, WorkspaceError):
        path = runtime.subfolder("history") / _FILE
        with contextlib.closing(Private(lambda: os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW))) as file:
            if not (text := _read_locked(file.fd, fcntl.LOCK_EX)):
                with contextlib.suppress(PermissionError):
                    os.fchmod(file.fd, 0o666)  # the folder decides who can reach it
            if totals := _parse(text):
                totals.count(report, report.verdict)
                os.pwrite(file.fd, msgspec.json.encode(totals).ljust(len(text)), 0)  # one write, so never half


def read() -> Totals | None:
    """The totals, or None if they cannot be read just now."""
    try:
        with contextlib.closing(Private(lambda: os.open(runtime.folder() / "history" / _FILE, _READING))) as file:
            return _parse(_read_locked(file.fd, fcntl.LOCK_SH))
    except FileNotFoundError:
        return _parse(b"")
    except OSError:
        return None


def _read_locked(fd: int, mode: int) -> bytes:
    if not runtime.lock_soon(fd, mode):
        raise BlockingIOError
    return os.pread(fd, _LARGEST_FILE, 0)


def _parse(text: bytes) -> Totals | None:
    """None for a newer format. A damaged file starts again from zero, which Prometheus takes for a restart."""
    totals = from_json(text, Totals)
    if (stored := totals or from_json(text, Versioned)) and stored.format != FORMAT:
        return None
    counts = {name: [0] * (len(bounds) + 1) for name, bounds in BOUNDS.items()}
    return totals or Totals(FORMAT, {verdict.value: 0 for verdict in _FINAL}, counts, dict.fromkeys(BOUNDS, 0), [])
