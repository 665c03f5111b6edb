"""A small share of what `make campaign` runs."""

import pytest

import campaign
import histories
import shared_histories


@pytest.mark.filterwarnings("ignore:vacate. the watchdog cannot")
@pytest.mark.parametrize("view", campaign.VIEWS)
def test_a_few_stages_of_the_campaign(machine, tmp_path, monkeypatch, view):
    faults = []
    for seed in range(4):
        monkeypatch.setenv("VACATE_RUNTIME_DIR", str(tmp_path / f"runtime{seed}"))
        (folder := tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(folder)
        faults.append(campaign.one_stage(view, seed, machine()))
    # A stranger's step can come in the same instant as a death, which no reading can settle.
    found = [fault for fault, _ in faults if fault]
    assert set(found) <= {"false alarm"} and (len(found) <= 1 or view in ("no_sizes", "nothing")), faults


@pytest.mark.parametrize(
    ("view", "most_alarms", "most_misses"),
    [("own", 0.01, 0.01), ("host_pids", 0.001, 0), ("no_sizes", 0.2, 0.02), ("nothing", 0.2, 0.02)],
)
def test_over_generated_histories_errors_are_as_rare_as_the_manual_says(view, most_alarms, most_misses):
    found = histories.rates(1000, view)
    assert found["false alarms"] <= most_alarms * found["clean"] and found["misses"] <= most_misses * 1000


@pytest.mark.parametrize("strangers", ["none", "still"])
@pytest.mark.parametrize("view", ["own", "host_pids"])
def test_with_sizes_and_no_moving_stranger_shared_histories_have_no_error(view, strangers):
    found = shared_histories.rates(90, view, strangers)
    assert found["stages"] > 500 and not (found["false alarms"] or found["misses"])
