"""One test under watch: its place in the GPU's queue, its figures, and the checks made on them."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import psutil
import pytest

from vacate_monitors.drivers.readings import Device
from vacate_monitors.samples import TOLERANCE
from vacate_monitors.units import MiB, format_size
from vacate_monitors.verdict import Verdict

from .. import _api as _api  # for the public names in tracebacks
from .._core import reservation
from .._core.context import RunContext
from .._errors import MemoryLimitError, MemoryNotReleasedError
from .._leases import devices, history
from .._leases.lease import capacity
from .._lines import Lines
from .._options import Options, Size
from .._report import Report
from . import _baseline, _meters
from ._settings import settings_of

_PROBE_ROOM = 2048 * MiB


def highest(figures: Iterable[int | None]) -> int | None:
    """The largest of the figures. It is unknown if any of them is, or if there are none."""
    figures = list(figures)
    return None if None in figures or not figures else max(filter(None, figures), default=0)


def gpu_peaks(reports: Iterable[Report]) -> list[int | None]:
    return [report.gpu_peak_bytes for report in reports if report.verdict not in (None, Verdict.NO_GPU)]


def describe_lines(lines: Lines) -> str:
    return f"In another run, these lines took the most memory.\n{lines}"


class Case:
    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        try:
            self.settings = settings_of(item)
            self._accepted = _baseline.read(_baseline.path_of(item.config))
        except (TypeError, ValueError) as error:
            raise pytest.fail.Exception(f"vacate: {error}.", pytrace=False) from None
        self.measured: list[Report] = []  # of the stages that ran through the fixture
        self.to_profile: list[Callable[[], Lines]] = []  # each runs one of those again
        self._is_too_high = False
        self.row: dict[str, Any] | None = None
        self._stages: list[Report] = []
        self._problems: list[str] = []
        self._notes: list[str] = []
        self._context = RunContext()
        self._choice = devices.choose(self._context.driver, "the test", Options(on_unreleased="warn"), os.environ)
        self.devices = [one.memory_id for one in self._choice.devices]
        limit = self.settings.gpu_limit
        self.gpu_limit = min((limit.of(capacity(one)) for one in self._choice.devices), default=None) if limit else None

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        __tracebackhide__ = True
        watched = self._choice.devices if self.settings.watches_gpu else ()
        failure: BaseException | None = None
        if watched:
            _meters.settle()
        with self._queued(watched):
            gpus = [_meters.GpuMeter(self._context.driver, device) for device in watched]
            pools = _meters.PoolMeter()
            try:
                with self._hearing_of_stages(), _meters.measuring(gpus, pools) as host:
                    yield
            except BaseException as error:
                failure = error
            self._judge(gpus, pools, host.peak, failure)
            if self._is_too_high and (failure is None or isinstance(failure, MemoryLimitError)):
                self._problems.append(self._largest_lines())
        if self._problems and (failure is None or isinstance(failure, MemoryLimitError | MemoryNotReleasedError)):
            raise pytest.fail.Exception("\n".join(self._problems), pytrace=False) from None
        if failure:
            raise failure

    @contextlib.contextmanager
    def _hearing_of_stages(self) -> Iterator[None]:
        history.observers.append(self._stages.append)
        try:
            yield
        finally:
            history.observers.remove(self._stages.append)

    def _queued(self, watched: Sequence[Device]) -> contextlib.AbstractContextManager[None]:
        if not watched:
            return contextlib.nullcontext()
        parallel = hasattr(self._item.config, "workerinput")
        needs_probe = parallel or self.settings.no_leak or "vacate_memory" in getattr(self._item, "fixturenames", ())
        for device in (one for one in watched if needs_probe and not _meters.has_probe(one.uuid)):
            with self._place([device], None if parallel else _PROBE_ROOM):
                _meters.probe_on(device.uuid)
        if parallel and not _meters.probe_on(watched[0].uuid).size:  # the driver cannot tell tests apart
            return self._place(watched, None)
        return self._place(watched, self.gpu_limit) if self.gpu_limit else contextlib.nullcontext()

    def _place(self, watched: Sequence[Device], room: int | None) -> contextlib.AbstractContextManager[None]:
        held = max(_meters.GpuMeter(self._context.driver, device).held_at_start for device in watched)
        options = Options(gpu_memory=Size(min(room + held, *map(capacity, watched))) if room else None)
        name = self._item.name.partition("[")[0]
        return reservation.holding(name, options, watched, self._context, needs_free_room=False)

    def _largest_lines(self) -> str:
        if not self.measured:
            return "To see which lines take the memory, run that code through the vacate_memory fixture."
        return describe_lines(Lines.merged(line for again in self.to_profile for line in again()))

    def _judge(
        self,
        gpus: Sequence[_meters.GpuMeter],
        pools: _meters.PoolMeter,
        body_host: int | None,
        failure: BaseException | None,
    ) -> None:
        peaks = [*(gpu.peak() for gpu in gpus), *[pools.peak] * bool(gpus), *gpu_peaks(self._stages)]
        gpu_peak = highest(peaks)
        host_peak = highest([body_host, *filter(None, (report.host_peak_bytes for report in self._stages))])
        if self._choice.absence:
            self._no_gpu()
        elif self.settings.gpu_limit:
            self._check_limit("GPU", self.gpu_limit, gpu_peak, self._why_unknown(gpus))
        if limit := self.settings.host_limit:
            self._check_limit("Host", limit.of(psutil.virtual_memory().total), host_peak, "/proc cannot be read")
        if self.settings.no_leak and not self._choice.absence:
            self._check_leaks(gpus if failure is None else (), pools)
        baseline = self._check_baseline() if self.measured and failure is None else {"machine": None}
        self.row = {
            "test": self._name(),
            "gpu": format_size(gpu_peak) if peaks else "-",
            "host": format_size(host_peak),
            "notes": self._notes,
            **baseline,
        }
        figures = {"gpu_peak_bytes": gpu_peak, "host_peak_bytes": host_peak, "notes": "; ".join(self._notes) or None}
        self._item.user_properties += [(f"vacate_{name}", one) for name, one in figures.items() if one is not None]

    def _name(self) -> str:
        name = self._item.nodeid
        group = self._item.get_closest_marker("xdist_group")  # whose name xdist adds to the test's
        return name.rpartition("@")[0] if group and name.rfind("@") > name.rfind("]") else name

    def _no_gpu(self) -> None:
        if self._item.config.getoption("vacate_require_gpu") and (self.settings.watches_gpu or self.measured):
            self._problems.append(f"--vacate-require-gpu: no GPU was checked, since {self._choice.absence}.")
        elif self.settings.watches_gpu:
            self._notes.append("GPU check not run: no GPU")

    def _why_unknown(self, gpus: Sequence[_meters.GpuMeter]) -> str:
        problems = filter(None, [self._choice.problem, *(gpu.problem for gpu in gpus)])
        return next(problems, "the driver does not show the stage's share of the device")

    def _check_limit(self, kind: str, limit: int | None, peak: int | None, why_unknown: str) -> None:
        if peak is None or limit is None:
            self._problems.append(
                f"{kind} memory limit {format_size(limit)}: the peak is unknown, since {why_unknown}."
            )
        elif peak > limit:
            self._is_too_high = True
            self._problems.append(
                f"{kind} memory limit {format_size(limit)} exceeded: the peak was {format_size(peak)}, "
                f"{format_size(peak - limit)} over."
            )

    def _check_leaks(self, gpus: Sequence[_meters.GpuMeter], pools: _meters.PoolMeter) -> None:
        unreleased = [report for report in self._stages if report.verdict in (Verdict.HELD, Verdict.UNVERIFIED)]
        for report in unreleased:
            self._problems.append(
                f"GPU memory leak: stage {report.stage!r} left {format_size(report.gpu_held_bytes)}. {report.evidence}"
            )
        if self._choice.problem:
            self._problems.append(f"GPU memory leak check: nothing is known, since {self._choice.problem}.")
        if gpus:
            _meters.settle()
        problems = len(self._problems)
        for gpu in () if unreleased else gpus:
            if (leak := gpu.leak()) is None:
                self._problems.append(f"GPU memory leak check: what is left is unknown, since {gpu.problem}.")
            elif leak > TOLERANCE:
                self._problems.append(
                    f"GPU memory leak: the test left {format_size(leak)} more on {gpu.device.label} than it found. "
                    "Free it, or run that code through the vacate_memory fixture."
                )
        if gpus and len(self._problems) == problems and (left := pools.look()) > TOLERANCE:
            self._problems.append(
                f"GPU memory leak: the test left {format_size(left)} more in a framework's pool than it found. Free it."
            )

    def _check_baseline(self) -> dict[str, Any]:
        used = {uuid for report in self.measured for uuid in report.devices}
        names = {
            one.name + (f" ({format_size(one.capacity)} MIG)" if one.parent else "")
            for one in self._context.driver.inventory().devices
            if one.uuid in used
        }
        machine = " + ".join(sorted(names)) or "CPU"
        figures = {"GPU": highest(gpu_peaks(self.measured))} if used else {}
        figures["Host"] = highest(report.host_peak_bytes for report in self.measured)
        accepted = self._accepted.get(machine, {}).get(self._name())
        if self._item.config.getoption("vacate_update_baseline"):
            for kind in (kind for kind, figure in figures.items() if figure is None):
                self._problems.append(
                    f"{kind} memory baseline: the peak is unknown, so it cannot be accepted. Give the test a "
                    "limit_gpu_memory, or run it with no other stage on the device."
                )
        else:
            if accepted is None and self._accepted:
                self._notes.append(f"no baseline for {machine}")
            for kind, now in figures.items():
                if (old := (accepted or {}).get(f"{kind.lower()}_peak_mib")) is not None:
                    self._compare(kind, old * MiB, now)
        peaks = {f"{kind.lower()}_peak_mib": now and round(now / MiB) for kind, now in figures.items()}
        return {"machine": machine, "peaks": peaks}

    def _compare(self, kind: str, old: int, now: int | None) -> None:
        if now is None or now > self.settings.allowed(old):
            self._is_too_high |= now is not None
            self._problems.append(
                f"{kind} memory baseline {format_size(old)} exceeded: the peak was {format_size(now)}, and the "
                f"tolerance allows {format_size(self.settings.allowed(old))}. To accept it, run "
                f"pytest --vacate-update-baseline and commit {self._item.config.getini('vacate_baseline')}."
            )
        elif self.settings.allowed(now) < old:
            self._notes.append(f"{kind} peak is well below its baseline of {format_size(old)}")
