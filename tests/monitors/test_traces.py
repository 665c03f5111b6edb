"""Every recorded trace gets its verdict again. A file from `vacate doctor --record` goes in traces/."""

from pathlib import Path

import pytest

from vacate_monitors import traces
from vacate_monitors.samples import TOLERANCE

FILES = sorted(Path(__file__).with_name("traces").glob("*.jsonl"))
every_trace = pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)


@every_trace
def test_each_scenario_is_released_and_never_before_its_memory_is_back(path):
    replayed = traces.replay(traces.decode(path.read_bytes()))
    assert {one.scenario.name for one in replayed} >= {"clean exit", "kill", "child", "lag", "managed memory"}
    for scenario, verdicts, result in replayed:
        assert verdicts[-1][1].verdict == result.verdict == "released", (scenario, verdicts[-1])
        last_death = max(at for at, (sample, _) in enumerate(verdicts) if sample.ending)
        is_alone = scenario.name != "siblings"
        for sample, judgement in verdicts[last_death:] if is_alone and result.used_later is not None else ():
            assert not (judgement.clear and (sample.used or 0) - result.used_later > TOLERANCE), (scenario, sample)


@every_trace
def test_a_simulated_trace_says_so(path):
    header = traces.decode(path.read_bytes())[0]
    assert path.name.startswith("simulated-") == (header.gpu == "Simulated GPU") and header.driver
