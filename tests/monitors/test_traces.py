"""Every recorded trace gets its verdict again. A file from `vacate doctor --record` goes in traces/."""

from pathlib import Path

import pytest

from vacate_monitors import traces
from vacate_monitors.samples import TOLERANCE
from vacate_monitors.verdict import judge_samples

FILES = sorted(Path(__file__).with_name("traces").glob("*.jsonl"))
every_trace = pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)


@every_trace
def test_each_scenario_is_released_and_never_before_its_memory_is_back(path):
    replayed = traces.replay(traces.decode(path.read_bytes()))
    assert {scenario.name for scenario, *_ in replayed} >= {"clean exit", "kill", "child", "lag", "managed memory"}
    for scenario, samples, judgement, result in replayed:
        assert judgement.verdict == "released", (scenario, judgement)
        last_death = max(at for at, sample in enumerate(samples) if sample.ending)
        for at in range(last_death, len(samples)) if result.used_later is not None else ():
            still_held = (samples[at].used or 0) - result.used_later > TOLERANCE
            assert not (still_held and judge_samples("the GPU", samples[: at + 1]).clear), (scenario, samples[at])


@every_trace
def test_a_simulated_trace_says_so(path):
    header = traces.decode(path.read_bytes())[0]
    assert path.name.startswith("simulated-") == (header.gpu == "Simulated GPU") and header.driver
