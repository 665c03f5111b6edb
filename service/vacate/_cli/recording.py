"""`vacate doctor --record`: run each scenario on one device, and keep all that the driver showed."""

import importlib.util
import platform
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple

import msgspec

from vacate_monitors import traces
from vacate_monitors.drivers import Driver
from vacate_monitors.drivers.readings import Device
from vacate_monitors.samples import Sample
from vacate_monitors.units import format_size
from vacate_monitors.verdict import Verdict
from vacate_stages import scenarios

from .._core import direct
from .._core.context import RunContext
from .._core.gate import Outcome
from .._core.spec import StageSpec
from .._errors import MemoryLimitError, StageCrashedError
from .._options import Options

_SECONDS = {"timeout": 300, "release_timeout": 30}
_SECONDS_AFTER_THE_VERDICT = 0.5
_SKIPPED = "sees no GPU"


class _Trial(NamedTuple):
    name: str
    function: Callable[..., Any]
    expected: str = "returned"
    arguments: tuple[str, ...] = ()
    options: dict[str, Any] = {}  # noqa: RUF012 - it is never changed
    stages: int = 1  # side by side


def _trials() -> Iterator[_Trial]:
    yield _Trial("clean exit", scenarios.clean_exit)
    yield _Trial("kill", scenarios.kill, "crashed")
    yield _Trial("child", scenarios.child)
    yield _Trial("lag", scenarios.lag)
    yield _Trial("managed memory", scenarios.managed_memory)
    yield _Trial("siblings", scenarios.clean_exit, options={"gpu_memory": scenarios.CAP_BUDGET}, stages=3)
    for name in filter(importlib.util.find_spec, scenarios.ONES):
        yield _Trial(f"cap of {name}", scenarios.fill, "capped", (name,), {"gpu_memory": scenarios.CAP_BUDGET})


def record(driver: Driver, device: Device, file: IO[bytes], say: Callable[[str], None]) -> bool:
    """True if every scenario went as it should."""
    file.write(
        traces.encode(
            [traces.Header(traces.FORMAT, driver.version(), device.name, device.capacity, platform.python_version())]
        )
    )
    healthy = True
    for trial in _trials():
        lines = _run(driver, device, trial)
        file.write(traces.encode(lines))
        file.flush()  # a later scenario may hang the driver
        for result in (line for line in lines if isinstance(line, traces.Result)):
            as_expected = result.verdict is Verdict.RELEASED and result.outcome in (trial.expected, _SKIPPED)
            should = f" It should have {'been ' * (trial.expected == 'capped')}{trial.expected} and been released."
            remark = "" if as_expected else should
            say(f"  {trial.name}: {result.outcome}, {result.verdict}, peak {format_size(result.peak)}.{remark}")
            healthy &= as_expected
    return healthy


def _run(driver: Driver, device: Device, trial: _Trial) -> list[traces.Line]:
    began, lines = time.monotonic(), list[tuple[int, traces.Line]]()  # each with its position in the book
    env = {"CUDA_VISIBLE_DEVICES": device.uuid, "TF_CPP_MIN_LOG_LEVEL": "3"}  # reaching its cap would log pages
    given = {**_SECONDS, **trial.options, "on_unreleased": "warn", "env": env}
    spec = StageSpec(trial.function, "doctor", Options().changed(given))

    def since_the_start(sample: Sample) -> Sample:
        again = sample.again and since_the_start(sample.again)
        return msgspec.structs.replace(sample, at=round(sample.at - began, 6), again=again)

    def run_one(stage: int) -> tuple[int, Outcome]:
        latest = 0

        def keep(sample: Sample, position: int) -> None:
            nonlocal latest
            lines.append((latest := position, traces.Look(since_the_start(sample), stage)))

        def emit(kind: str, message: str, done: int | None = None, total: int | None = None) -> None:
            event = traces.Event(round(time.monotonic() - began, 4), str(kind))  # a message can name others' stages
            lines.append((latest, event))

        context = RunContext(driver, emit=emit, recorder=keep)
        outcome = direct.call(spec, trial.arguments, {}, direct.DropWithheld(), context)
        return latest, outcome

    with ThreadPoolExecutor() as pool:
        siblings = pool.map(run_one, range(1, trial.stages))
        ends = [run_one(0), *siblings]
    time.sleep(_SECONDS_AFTER_THE_VERDICT)
    later = driver.read(device.memory_id).used
    for stage, (position, outcome) in enumerate(ends):
        verdict, peak = outcome.report.verdict, outcome.report.gpu_peak_bytes
        lines.append((position, traces.Result(verdict, peak, _how_it_ended(outcome), later, stage)))
    return [traces.Scenario(trial.name), *(line for _, line in sorted(lines, key=lambda one: one[0]))]


def _how_it_ended(outcome: Outcome) -> str:
    """A word for how a scenario ended. An error's text can have paths in it, so only its class is kept."""
    if (error := outcome.error) is None:
        return _SKIPPED if outcome.value is False else "returned"
    if isinstance(error, MemoryLimitError):
        return "capped" if error.__cause__ else "ended by the watchdog"
    return "crashed" if isinstance(error, StageCrashedError) else f"raised {type(error).__name__}"
