"""The `vacate_memory` fixture."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import pytest

from vacate_monitors.units import format_size

from .._core import direct
from .._options import positive_count
from .._report import Result
from .._stage import spec_of, stage
from . import _meters
from ._case import Case

T = TypeVar("T")

_FACTOR = 10


class VacateMemory:
    def __init__(self, find_case: Callable[[], Case]) -> None:
        self._find_case = find_case

    @property
    def _case(self) -> Case:
        return self._find_case()  # not sooner, since other fixtures may still change which GPUs are visible

    def __call__(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Result[T]:
        """Run a function or stage in a fresh worker. Its peaks count for the test's limits and baseline."""
        __tracebackhide__ = True
        spec, limit = spec_of(stage(function)), self._case.gpu_limit
        budget = spec.options.gpu_memory
        own_budget = budget is not None and (not limit or (not budget.is_share and budget.of(0) <= limit))
        # A cap made from the test's limit would change what is measured.
        outcome = direct.call(
            dataclasses.replace(spec, caps_frameworks=own_budget), args, kwargs, direct.DropWithheld()
        )
        self._case.measured.append(outcome.report)
        return outcome.result()

    def assert_flat(self, function: Callable[[int], object], n: int) -> None:
        """Fail if `function(10 * n)` peaks higher than `function(n)`, beyond the tolerance."""
        __tracebackhide__ = True
        self._assert_growth(function, n, 1, "stay flat")

    def assert_linear(self, function: Callable[[int], object], n: int) -> None:
        """Fail if `function(10 * n)` peaks at more than ten times `function(n)`, beyond the tolerance."""
        __tracebackhide__ = True
        self._assert_growth(function, n, _FACTOR, "grow at most linearly")

    def _assert_growth(self, function: Callable[[int], object], n: int, times: int, promise: str) -> None:
        __tracebackhide__ = True
        n = positive_count("n", n)
        small, large = (self(function, size).report for size in (n, _FACTOR * n))
        figures = [("Host", small.host_peak_bytes, large.host_peak_bytes, 0)]
        if small.devices:  # a context does not grow with the input, and would excuse ten times its size
            context = _meters.probe_on(small.devices[0]).context if times > 1 and small.gpu_peak_bytes else 0
            figures.insert(0, ("GPU", small.gpu_peak_bytes, large.gpu_peak_bytes, context))
        for kind, before, after, fixed in figures:
            most = None if before is None else self._case.settings.allowed(fixed + times * max(0, before - fixed))
            if after is None or most is None or after > most:
                pytest.fail(
                    f"{kind} memory should {promise}, to at most {format_size(most)}: the peak was "
                    f"{format_size(before)} at size {n:,} and {format_size(after)} at size {_FACTOR * n:,}."
                )
