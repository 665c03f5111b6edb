"""A small share of what `make campaign` runs, and the account's rules one by one."""

import pytest

import campaign
import histories
from vacate_monitors.steps import Account, Step

MiB = 1 << 20


@pytest.mark.filterwarnings("ignore:vacate. the watchdog cannot")
@pytest.mark.parametrize("container", campaign.CONTAINERS)
def test_a_few_stages_of_the_campaign(machine, tmp_path, monkeypatch, container):
    faults = []
    for seed in range(4):
        monkeypatch.setenv("VACATE_RUNTIME_DIR", str(tmp_path / f"runtime{seed}"))
        (folder := tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(folder)
        faults.append(campaign.one_stage(container, seed, machine()))
    # A stranger's step can come in the same instant as a death, which no reading can settle.
    found = [fault for fault, _ in faults if fault]
    assert found in ([], ["false alarm"]), faults


@pytest.mark.parametrize(("listed", "most_alarms", "most_missed"), [(True, 0.005, 0.003), (False, 0.02, 0.007)])
def test_over_generated_histories_both_errors_are_far_rarer_than_by_levels(listed, most_alarms, most_missed):
    found = histories.rates(1500, listed)
    assert found["steps", "false alarms"] <= most_alarms * found["clean"] < found["levels", "false alarms"] / 5
    assert found["steps", "missed"] <= most_missed * 1500 < found["levels", "missed"] / 5


def owed_after(*changes, start=4000):
    """A process of 1,000 MiB dies with its memory lagging, and then the level changes so, 0.2 s apart."""
    account, level = Account(start * MiB, start * MiB, exact=True), start + 1000
    account.record(Step(0, level * MiB, left=[1000 * MiB]))
    for number, change in enumerate(changes, 1):
        level += change
        account.record(Step(0.2 * number, level * MiB))
    return account.owed() // MiB if account.total else 0


@pytest.mark.parametrize(
    ("changes", "owed"),
    [
        ([-1000], 0),
        ([500, -300, -1000], 0),
        ([-744], 256),
        ([-2500], 1000),
        ([1000, -1000], 1000),
        ([700, -700, -1000], 0),
        ([-400, -600, 0, 0, 0], 0),
        ([-744, *[-64] * 8, 0, 0, 0], 256),
        ([-900, 100, 100, 100], 0),
        ([100, -900, 0, 100, 0, 0, 0, 100, 100], 100),
        ([-744, 256, 256, 256], 256),
    ],
    ids=str,
)
def test_only_a_fall_that_is_known_by_its_size_pays_a_debt(changes, owed):
    assert owed_after(*changes) == owed


@pytest.mark.parametrize(("size", "is_rival"), [(1324, True), (3372, True), (4396, True), (4096, False), (2000, False)])
def test_a_stranger_that_starts_in_two_steps_just_as_another_grows_is_a_rival(size, is_rival):
    account = Account(0, 0, exact=True)
    for at, level in [(1.0, 3072), (1.1, 3372), (1.2, 4396)]:
        account.record(Step(at, level * MiB))
    assert account.has_rival(size * MiB) == is_rival
