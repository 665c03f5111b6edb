"""The verdict's rules one by one, on samples that are written by hand. Sizes are in MiB."""

import itertools

import pytest

from vacate_monitors.samples import Count, CudaUse, Sample
from vacate_monitors.traces import Replay

MiB = 1 << 20
ON_DEVICE = {1: CudaUse(context=True)}


def sample(at, used, entries=(), **more):
    return Sample(at, used * MiB, {entry: size and size * MiB for entry, size in dict(entries).items()}, **more)


def judge_samples(samples, rules=None):
    rules = rules or Replay()
    return [rules.add(1, one) for one in samples][-1]


def verdict_after(samples, changes):
    """The samples end with the tree's death. The level then changes so, a second apart."""
    levels = itertools.accumulate(changes, initial=samples[-1].used // MiB)
    later = [sample(samples[-1].at + number, level) for number, level in enumerate(levels)][1:]
    judgement = judge_samples([*samples, *later])
    return judgement.verdict.value, judgement.held and judgement.held // MiB


def listed(start, at_death=0):
    """A listed process of 1,000 MiB dies, and `at_death` of that comes back at once."""
    running = sample(1, start + 1000, {1: 1000}, ours={1: 1}, processes=ON_DEVICE)
    return [sample(0, start), running, sample(2, start + 1000 - at_death, ending=True)]


def hidden(start, count=None):
    running = sample(1, start + 1000, processes=ON_DEVICE, count=count and Count(1, count * MiB))
    return [sample(0, start), running, sample(2, start + 1000, ending=True)]


RELEASED, UNVERIFIED = ("released", 0), ("unverified", None)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([], ("held", 1000)),
        ([-1000], RELEASED),
        ([500, -500, -1000], RELEASED),
        ([500, -1500], UNVERIFIED),
        ([500, -1500, 0, 0], RELEASED),
        ([-744], ("held", 256)),
        ([-2500], UNVERIFIED),
        ([1000, -1000], UNVERIFIED),
        ([1000, -1000, -1000], RELEASED),
        ([-400, -600], UNVERIFIED),
        ([-400, -600, 0, 0, 0], RELEASED),
        ([-744, *[-64] * 8, 0, 0, 0], UNVERIFIED),
        ([-744, 256, 256, -256], ("held", 256)),
    ],
    ids=str,
)
def test_a_debt_is_paid_by_a_fall_of_its_size_or_by_a_level_that_is_back_and_stays(changes, expected):
    assert verdict_after(listed(4000), changes) == expected


def test_a_stranger_of_our_size_pays_nothing_unless_the_fall_comes_with_our_death():
    assert verdict_after(listed(1000), [-1000]) == UNVERIFIED
    assert verdict_after(listed(1000), [-1000, -1000]) == verdict_after(listed(1000, at_death=1000), []) == RELEASED


@pytest.mark.parametrize(
    ("start", "size", "left_behind", "expected"),
    [(0, 1000, 1000, UNVERIFIED), (4000, 1000, 1000, UNVERIFIED), (4000, 1000, 0, RELEASED), (0, 700, 700, RELEASED)],
)
def test_while_an_ended_program_of_our_size_has_memory_left_that_may_be_ours(start, size, left_behind, expected):
    samples = [
        sample(0, start + size, {9: size}),
        sample(1, start + size + 1000, {9: size, 1: 1000}, ours={1: 1}, processes=ON_DEVICE),
        sample(2, start + left_behind + 1000, {1: 1000}, processes=ON_DEVICE),
        sample(3, start + left_behind, ending=True),
    ]
    assert verdict_after(samples, []) == expected
    assert verdict_after(samples, [-left_behind]) == RELEASED


@pytest.mark.parametrize(
    ("count", "changes", "expected"),
    [
        (None, [], UNVERIFIED),
        (None, [-1000], RELEASED),
        (None, [-3000], UNVERIFIED),
        (None, [500, -1000], UNVERIFIED),
        (None, [-1000, -3000], RELEASED),
        (1000, [], ("held", 1000)),
        (1000, [500, -1000], RELEASED),
        (1000, [-3000], UNVERIFIED),
        (700, [-1000], RELEASED),
        (700, [-850], UNVERIFIED),
    ],
    ids=str,
)
def test_without_a_size_the_level_must_come_back_or_fall_by_the_workers_count(count, changes, expected):
    assert verdict_after(hidden(4000, count), changes) == expected


def test_a_process_with_a_context_must_be_followed_by_a_fall():
    as_a_stranger_frees = [sample(1, 5000, processes=ON_DEVICE), sample(2, 4000, processes=ON_DEVICE)]
    samples = [sample(0, 4000), *as_a_stranger_frees, sample(3, 4000, ending=True)]
    assert verdict_after(samples, []) == UNVERIFIED


def test_the_workers_count_does_not_excuse_what_a_child_left():
    child_leaks = sample(1, 4256, ending=True, unseen=True)
    worker = sample(2, 5256, processes=ON_DEVICE, count=Count(1, 1000 * MiB))
    assert verdict_after([sample(0, 4000), child_leaks, worker, sample(3, 4256, ending=True)], [0] * 20) == UNVERIFIED


@pytest.mark.parametrize(("unseen", "expected"), [(False, RELEASED), (True, UNVERIFIED)])
def test_a_rise_as_a_child_ends_is_in_doubt_only_if_the_child_may_have_used_cuda(unseen, expected):
    assert verdict_after([sample(0, 4000), sample(1, 5000, ending=True, unseen=unseen)], []) == expected


def test_a_failed_reading_is_no_evidence_and_hides_no_end():
    failed = Sample(1, error="it is lost", ending=True, unseen=True)
    assert judge_samples([sample(0, 0), failed]).verdict == "unverified"
    assert judge_samples([sample(0, 0), failed, sample(2, 1000)]).verdict == "unverified"


def test_of_two_foreign_entries_only_the_smaller_is_certain_until_one_leaves_with_the_process():
    judge_samples([sample(0, 0), sample(1, 4000, {71: 3000, 72: 1000}, processes=ON_DEVICE)], rules := Replay())
    entries = rules.accounts[1].entries
    assert (entries.least(), entries.peak) == (1000 * MiB, 0)
    assert rules.add(1, sample(2, 1000, {72: 1000}, ending=True)).clear and entries.peak == 3000 * MiB


def test_a_foreign_entry_that_comes_after_the_start_of_cuda_is_a_strangers():
    running = [sample(at, 1000, {71: 1000}, processes=ON_DEVICE) for at in (1, 2)]
    beside = sample(3, 4000, {71: 1000, 72: 3000}, processes=ON_DEVICE)
    dead = sample(4, 4000, {71: 1000, 72: 3000}, ending=True)
    assert judge_samples([sample(0, 0), *running, beside, dead]).held == 1000 * MiB
    assert judge_samples([sample(0, 0), *running, beside, dead, sample(5, 3000, {72: 3000})]).clear


def test_of_two_candidates_the_one_that_outlasts_a_late_leaver_is_in_doubt_until_a_sibling_claims_it():
    both = {71: 1000, 72: 3000}
    samples = [sample(0, 0), sample(1, 4000, both, processes=ON_DEVICE), sample(2, 4000, both, ending=True)]
    samples += [sample(2.1, 4000, both), sample(2.3, 3000, {72: 3000})]
    assert judge_samples(samples).verdict == "unverified"
    claimed = sample(2.4, 3000, {72: 3000}, outsiders=frozenset({72}))
    assert judge_samples([*samples, claimed], rules := Replay()).clear
    assert rules.accounts[1].entries.peak == 1000 * MiB


def test_no_sibling_can_claim_a_candidate_unless_another_has_left_in_its_place():
    samples = [sample(0, 0), sample(1, 1000, {71: 1000}, processes=ON_DEVICE), sample(2, 1000, {71: 1000}, ending=True)]
    assert judge_samples([*samples, sample(3, 1000, {71: 1000}, outsiders=frozenset({71}))]).verdict == "held"
