"""The `vacate_memory` fixture."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import pytest

from vacate_monitors.units import format_size

from .._core import direct
from .._core.gate import Outcome
from .._core.spec import StageSpec
from .._lines import Lines
from .._options import positive_count
from .._report import Result
from .._stage import spec_of, stage
from . import _meters
from ._case import Case, describe_lines
from ._returns import Held, held_at_returns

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
        return self._measure(self._spec_of(function), args, kwargs).result()

    def _spec_of(self, function: Callable[..., Any]) -> StageSpec:
        spec, limit = spec_of(stage(function)), self._case.gpu_limit
        budget = spec.options.gpu_memory
        own_budget = budget is not None and (not limit or (not budget.is_share and budget.of(0) <= limit))
        # A cap made from the test's limit would change what is measured.
        return dataclasses.replace(spec, caps_frameworks=own_budget)

    def _measure(self, spec: StageSpec, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outcome:
        outcome = direct.call(spec, args, kwargs, direct.DropWithheld())
        self._case.measured.append(outcome.report)
        self._case.to_profile.append(functools.partial(_profiled, spec, args, kwargs))
        return outcome

    def assert_flat(self, function: Callable[[int], object], n: int) -> None:
        """Fail if `function(10 * n)` peaks higher than `function(n)`, or holds more at a function's return."""
        __tracebackhide__ = True
        self._assert_growth(function, n, 1, "stay flat")

    def assert_linear(self, function: Callable[[int], object], n: int) -> None:
        """Fail if `function(10 * n)` peaks at more than ten times `function(n)`, beyond the tolerance."""
        __tracebackhide__ = True
        self._assert_growth(function, n, _FACTOR, "grow at most linearly")

    def _assert_growth(self, function: Callable[[int], object], n: int, times: int, promise: str) -> None:
        __tracebackhide__ = True
        n = positive_count("n", n)
        spec = self._spec_of(function)
        noting = dataclasses.replace(spec, function=held_at_returns, code=spec.code or (spec.function,))
        small, large = (
            self._measure(noting, (spec.function, size, self._case.devices), {}).result() for size in (n, _FACTOR * n)
        )
        first = small.report
        # A context does not grow with the input, and would excuse ten times its size.
        context = _meters.probe_on(first.devices[0]).context if times > 1 and first.gpu_peak_bytes else 0
        for kind, what, before, after in _figures(small, large, at_returns=times == 1):
            fixed = context if kind == "GPU" else 0
            most = None if before is None else self._case.settings.allowed(fixed + times * max(0, before - fixed))
            if after is None or most is None or after > most:
                pytest.fail(
                    f"{kind} memory should {promise}, to at most {format_size(most)}: {what} "
                    f"{format_size(before)} at size {n:,} and {format_size(after)} at size {_FACTOR * n:,}.\n"
                    + describe_lines(_profiled(spec, (_FACTOR * n,), {}))
                )


def _figures(
    small: Result[dict[str, Held]], large: Result[dict[str, Held]], *, at_returns: bool
) -> Iterator[tuple[str, str, int | None, int | None]]:
    """Each with its kind of memory, its words, and its values at the two sizes."""
    if small.report.devices:
        yield "GPU", "the peak was", small.report.gpu_peak_bytes, large.report.gpu_peak_bytes
    yield "Host", "the peak was", small.report.host_peak_bytes, large.report.host_peak_bytes
    for function in (one for one in small.value if at_returns and one in large.value):
        for kind, before in small.value[function].items():
            if before is not None and (after := large.value[function][kind]) is not None:
                yield kind, f"when {function} returned, it was", before, after


def _profiled(spec: StageSpec, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Lines:
    """The first run is not profiled, since that adds a little to what is measured."""
    spec = spec.with_options(profile=True, publish_to=None)
    return direct.call(spec, args, kwargs, direct.DropWithheld()).report.lines
