"""The book's rules with several stages, on samples that are written by hand, and its files. Sizes are in MiB."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from vacate._leases.books import BookFiles
from vacate_monitors.account import Account
from vacate_monitors.book import Book
from vacate_monitors.bookkeeper import Bookkeeper
from vacate_monitors.members import Note
from vacate_monitors.samples import CudaUse, Sample
from vacate_monitors.traces import Replay
from vacate_monitors.unlisted import UnlistedEnd
from vacate_monitors.verdict import judge

MiB = 1 << 20


class Gpu:
    """Stage N has one process, whose PID and entry are N. An unlisted stranger holds 4,000 MiB."""

    def __init__(self):
        self.managed = {}
        self.rules, self.now, self.level, self.listed, self.dying = Replay(), 0.0, 4000, {}, set()

    def read(self, stage, seconds=0.01, **more):
        self.now += seconds
        entries = {pid: size * MiB for pid, size in self.listed.items()}
        own = {stage: stage} if stage in entries else {}
        use = CudaUse(context=True, managed=self.managed.get(stage, 0) * MiB)
        about = {"ours": own, "processes": dict.fromkeys(own, use), "ending": stage in self.dying}
        self.dying.discard(stage)
        sample = Sample(self.now, self.level * MiB + sum(entries.values()), entries, **about, **more)
        return self.rules.add(stage, sample)

    def start(self, stage, size):
        self.read(stage)
        self.listed[stage] = size
        self.read(stage)

    def end(self, stage):
        self.level += self.listed.pop(stage)
        self.dying.add(stage)

    def lag(self, stage, size):
        self.start(stage, size)
        self.end(stage)
        self.read(stage)


@pytest.fixture
def gpu():
    return Gpu()


def test_a_fall_releases_the_stage_of_its_size_and_no_other(gpu):
    gpu.lag(1, 1000)
    gpu.lag(2, 700)
    gpu.level -= 700
    assert (gpu.read(1).verdict, gpu.read(1).held, gpu.read(2).verdict) == ("held", 1000 * MiB, "released")


def test_a_twin_that_ends_after_all_of_the_size_was_back_holds_nobody_up(gpu):
    gpu.lag(1, 1000)
    gpu.start(2, 1000)
    gpu.level -= 1000
    gpu.read(2)
    gpu.end(2)
    assert (gpu.read(2).verdict, gpu.read(1).verdict) == ("held", "released")


def test_two_twins_that_end_just_as_two_others_come_back_are_both_still_out(gpu):
    gpu.lag(1, 1000)
    gpu.lag(2, 1000)
    for step in (gpu.start, lambda stage, _: gpu.end(stage)):
        step(3, 1000)
        step(4, 1000)
    gpu.level -= 2000
    assert not (gpu.read(3).clear or gpu.read(4).clear)


def test_a_rise_that_may_be_several_twins_keeps_each_of_them_waiting(gpu):
    gpu.read(1)
    gpu.level += 2000
    gpu.read(1, unseen=True)
    for stage in (2, 3):
        gpu.lag(stage, 1000)
        gpu.level -= 1000
        assert not gpu.read(stage).clear


@pytest.mark.parametrize("unseen", [False, True])
def test_a_fall_is_in_doubt_until_each_sibling_has_said_whether_a_larger_rise_was_its_own(gpu, unseen):
    gpu.read(1)
    gpu.start(2, 1000)
    gpu.level += 2000
    gpu.read(2)
    gpu.end(2)
    gpu.level -= 1000
    assert not gpu.read(2).clear
    gpu.read(1, unseen=unseen)
    assert gpu.read(2).clear == (not unseen)


def test_a_twin_that_was_last_seen_at_a_part_of_its_size_is_still_a_twin(gpu):
    gpu.start(1, 300)
    gpu.listed[1] = 1000
    gpu.end(1)
    gpu.read(1, unseen=True)
    gpu.lag(2, 1000)
    gpu.level -= 1000
    assert not gpu.read(2).clear


def test_an_unseen_process_may_have_taken_the_place_of_a_rise_that_a_sibling_has_yet_to_claim(gpu):
    gpu.read(1)
    gpu.read(2)
    gpu.level += 1000
    gpu.read(2)
    assert not gpu.read(2, unseen=True).clear


def test_a_siblings_rise_that_it_has_yet_to_claim_is_no_level_to_return_to(gpu):
    gpu.read(1)
    gpu.start(2, 1000)
    gpu.level += 1000
    gpu.read(2)
    gpu.end(2)
    gpu.read(2)
    gpu.level -= 1000
    assert not (gpu.read(2).clear or gpu.read(2, seconds=3).clear)


def test_an_entry_counts_with_the_size_that_any_stage_last_saw(gpu):
    gpu.start(1, 300)
    gpu.start(2, 700)
    gpu.listed[1] = 2000
    gpu.read(2)
    gpu.end(1)
    assert gpu.read(1).held == 2000 * MiB


@pytest.mark.parametrize("is_listed", [False, True])
def test_what_a_sibling_saw_of_a_process_that_ended_unseen_is_out(gpu, is_listed):
    gpu.start(2, 700)
    gpu.read(1)
    if is_listed:
        gpu.listed[9] = 1000
        gpu.read(2)
        del gpu.listed[9]
    gpu.level += 1000
    gpu.read(2)
    assert not gpu.read(1, unseen=True).clear and not gpu.read(1, seconds=30).clear
    gpu.level -= 1000
    assert gpu.read(1).clear


def test_after_an_unseen_end_a_stage_waits_for_what_was_out_but_only_for_ten_seconds(gpu):
    gpu.lag(1, 1000)
    gpu.read(2)
    assert "stage 1" in gpu.read(2, unseen=True).evidence and not gpu.read(2, seconds=9).clear
    assert gpu.read(2, seconds=2).clear


@pytest.mark.parametrize(("gave_up", "verdict"), [(False, "unverified"), (True, "released")])
def test_beside_a_leak_of_its_size_a_fall_at_its_end_releases_a_stage_once_nobody_waits_for_the_leak(
    gpu, gave_up, verdict
):
    gpu.lag(1, 1000)
    if gave_up:
        gpu.rules.end(1, gpu.now)
    gpu.start(2, 1000)
    gpu.end(2)
    gpu.level -= 1000
    assert gpu.read(2).verdict == verdict


@pytest.mark.parametrize(("seconds", "verdict"), [(30, "unverified"), (70, "released")])
def test_a_leak_that_nobody_waits_for_becomes_a_strangers_after_a_minute(gpu, seconds, verdict):
    gpu.lag(1, 1000)
    gpu.rules.end(1, gpu.now)
    gpu.now += seconds
    gpu.lag(2, 1000)
    gpu.level -= 1000
    gpu.read(2)
    assert gpu.read(2, seconds=2).verdict == verdict


def test_a_release_in_steps_counts_once_the_level_has_stayed_also_beside_a_leak(gpu):
    gpu.lag(1, 700)
    gpu.lag(2, 1000)
    for _ in range(4):
        gpu.level -= 250
        assert not gpu.read(2).clear
    assert gpu.read(2, seconds=2).clear and not gpu.read(1).clear


@pytest.mark.parametrize(("earlier", "is_clear"), [((300, 700), False), ((300, 400), True), ((1500, 1800), True)])
def test_a_level_that_returns_releases_no_stage_if_what_went_out_earlier_may_have_come_back(gpu, earlier, is_clear):
    for stage, size in enumerate((*earlier, 1000), 1):
        gpu.lag(stage, size)
    for _ in range(2):
        gpu.level -= 500
        gpu.read(3)
    assert gpu.read(3, seconds=3).clear == is_clear and not gpu.read(1).clear


def test_an_entry_that_shrinks_before_the_total_does_is_out_in_full(gpu):
    gpu.start(1, 1000)
    gpu.listed[1], gpu.level = 400, gpu.level + 600
    gpu.read(1)
    gpu.end(1)
    gpu.level -= 400
    assert gpu.read(1).held == 600 * MiB


def start_managed(gpu, stage, size):
    gpu.read(stage)
    gpu.managed[stage], gpu.listed[stage], gpu.level = size, 300, gpu.level + size
    gpu.read(stage)


@pytest.mark.parametrize("reader", [1, 2])
@pytest.mark.parametrize("leak", [1324, 700])
def test_the_end_of_a_stage_with_managed_memory_does_not_release_a_sibling_that_leaks(gpu, leak, reader):
    start_managed(gpu, 1, 1024)
    gpu.lag(2, leak)
    gpu.read(1)
    gpu.end(1)
    gpu.level -= 1324
    gpu.read(reader)
    gpu.read(1)
    assert not (gpu.read(2).clear or gpu.read(2, seconds=5).clear)


@pytest.mark.parametrize("third", [2000, 2500])
def test_two_releases_in_one_reading_count_unless_their_sum_is_a_third_stages_size(gpu, third):
    for stage, size in enumerate([1200, 800, third], 1):
        gpu.lag(stage, size)
    gpu.level -= 2000
    for stage in (1, 2, 3):
        gpu.read(stage)
    assert [gpu.read(stage).clear for stage in (1, 2, 3)] == [third != 2000, third != 2000, False]


def test_a_fall_that_smaller_amounts_could_add_up_to_waits_for_those_too(gpu):
    for stage, size in enumerate([1200, 2000, 800], 1):
        gpu.lag(stage, size)
    gpu.level -= 2000
    assert not gpu.read(2).clear


def test_all_is_back_at_the_last_rest_although_a_siblings_managed_memory_was_in_the_level(gpu):
    start_managed(gpu, 1, 1024)
    gpu.lag(2, 700)
    gpu.read(1)
    gpu.end(1)
    for fall in (0, 1500, 524):
        gpu.level -= fall
        gpu.read(1)
    assert gpu.read(2, seconds=2.5).clear and gpu.read(1).clear


def test_a_suspended_sibling_delays_a_verdict_by_two_seconds_at_most(gpu):
    gpu.read(1)
    gpu.start(2, 1000)
    gpu.level += 2000
    gpu.read(2)
    gpu.end(2)
    gpu.level -= 1000
    assert not gpu.read(2).clear and gpu.read(2, seconds=2.01).clear


def test_a_level_that_jitters_by_a_few_mib_counts_as_staying(gpu):
    gpu.lag(1, 1000)
    for change in (-500, -500, 2, -2):
        gpu.level += change
        judgement = gpu.read(1, seconds=1)
    assert judgement.clear


def test_a_second_reading_hides_no_rise_of_a_process_that_ends_unseen(gpu):
    gpu.read(1)
    gpu.read(1, again=Sample(gpu.now + 0.015, 5000 * MiB, {}))
    gpu.level += 1000
    assert not (gpu.read(1, unseen=True).clear or gpu.read(1, seconds=30).clear)


@pytest.mark.parametrize("last", ["the level is back at rest", "two seconds pass"])
def test_a_siblings_managed_rise_and_anothers_fall_do_not_add_up_to_a_release(gpu, last):
    gpu.lag(1, 1300)
    gpu.lag(2, 800)
    gpu.start(3, 300)
    gpu.managed[3], gpu.level = 500, gpu.level + 500 - 1300
    assert not gpu.read(2).clear
    gpu.read(1)
    gpu.read(3)
    assert "other stages moved it too" in gpu.read(2, seconds=1.9).evidence
    if last == "the level is back at rest":
        gpu.level = 4000
    assert gpu.read(2, seconds=0.2 if last == "two seconds pass" else 0.01).clear


@pytest.mark.parametrize("managed", [0, 500])
def test_beside_a_sibling_that_keeps_still_a_release_waits_for_no_more_than_its_next_look(gpu, managed):
    start_managed(gpu, 1, managed)
    gpu.lag(2, 800)
    gpu.level -= 800
    assert gpu.read(2).clear == (not managed)
    gpu.read(1)
    assert gpu.read(2).clear


def join(first):
    account = Account.open("a stage", "GPU 0", first)
    keeper = Bookkeeper(account.stage, Book.open(first), BookFiles("gpu"))
    keeper.enter(first, Note(account.stage, account.title), first.at, None)
    return account, keeper


def book_after(steps):
    """Each step is a level, with the note of the stage that has read it."""
    book = Book.open(Sample(0.0, 0, {}))
    for at, (level, note) in enumerate(steps, 1):
        book = book.after(Sample(at / 100, level * MiB, {}), note)
    return book


def test_a_stage_that_counts_a_siblings_rise_as_its_own_leaves_it_the_earlier_ones():
    counting, with_child = Note("a", "a", holds_unlisted=True), Note("b", "b")
    steps = [
        (0, with_child),
        (0, counting._replace(holds_unlisted=False)),
        (300, counting),
        (1000, counting),
        (1000, with_child),
        (2000, counting),  # the child's memory, which has the size of all that the worker took in two steps
        (2000, Note("a", "a", unlisted_end=UnlistedEnd(1000 * MiB, is_ahead=True))),
        (2000, with_child._replace(unseen_end=True)),
        (1000, Note("a", "a")),
    ]
    book = book_after(steps)
    assert book.awaited_by("b") and not book.after(Sample(1.0, 0, {}), with_child).awaited_by("b")


def test_a_stage_that_counts_its_memory_takes_only_one_rise_of_that_size():
    holding, with_child = [Note(name, name, holds_unlisted=True) for name in "ab"], Note("c", "c")
    ends = [Note(name, name, unlisted_end=UnlistedEnd(1000 * MiB, is_ahead=True)) for name in "ab"]
    steps = [(0, with_child), (0, Note("b", "b")), (1000, holding[1]), (1000, Note("a", "a")), (1000, with_child)]
    steps += [(2000, holding[0]), (3000, holding[0]), (3000, ends[0]), (3000, ends[1])]
    steps += [(3000, with_child._replace(unseen_end=True)), (2000, with_child), (1000, with_child)]
    book = book_after(steps)
    assert all(map(book.awaited_by, "abc"))


def test_the_end_of_managed_memory_leaves_a_later_rise_to_the_sibling_that_made_it():
    managed, with_child = Note("a", "a", holds_unlisted=True), Note("b", "b")
    steps = [(0, with_child), (0, Note("a", "a")), (500, managed), (500, with_child)]
    steps += [(1300, Note("a", "a", unlisted_end=UnlistedEnd(0, 500 * MiB)))]
    steps += [(1300, with_child._replace(unseen_end=True)), (800, with_child)]
    book = book_after(steps)
    assert [one.size for one in book.awaited_by("b")] == [800 * MiB]


def test_a_part_of_a_fall_may_be_the_memory_of_a_sibling_that_has_yet_to_notice_its_end():
    idle, holding = ({name: Note(name, name, holds_unlisted=holds) for name in "abc"} for holds in (False, True))
    counted = {
        name: Note(name, name, unlisted_end=UnlistedEnd(size * MiB, is_ahead=True))
        for name, size in [("a", 1300), ("b", 800)]
    }
    steps = [(0, idle[name]) for name in "abc"]
    steps += [(1300, holding["a"]), (1300, counted["a"]), (2100, holding["b"]), (2900, holding["c"])]
    steps += [(2900, holding["b"]), (2900, counted["b"]), (2900, idle["a"])]
    steps += [
        (800, idle["b"]),
        (800, idle["a"]),
        (800, Note("c", "c", unlisted_end=UnlistedEnd(None, had_context=True))),
    ]
    assert book_after(steps).awaited_by("b")


def test_a_reading_that_another_has_overtaken_is_taken_again_and_undoes_nothing():
    idle, running = Sample(1, 4000 * MiB, {}), Sample(2, 5000 * MiB, {7: 1000 * MiB}, ours={7: 7})
    (account, keeper), (slow_account, slow) = join(idle), join(idle)
    for sample in (running, dead := Sample(3, 5000 * MiB, {}, ending=True)):
        keeper.enter(sample, account.add(sample), sample.at, None)
    stale = replace(idle, at=4)
    entered = slow.enter(stale, slow_account.add(stale), 1.5, lambda: replace(dead, at=5))
    keeper.enter(later := replace(dead, at=6), account.add(later), 6, None)
    assert entered.again and not slow.is_apart and judge(account, keeper.book).held == 1000 * MiB


def test_no_writer_undoes_another_and_what_a_killed_one_left_is_removed(tmp_path):
    def add_to_the_level(_):
        files, added = BookFiles("gpu"), 0
        while added < 50:
            book = files.read()
            added += files.replace(replace(book, level=book.level + 1))

    (first := BookFiles("gpu")).read()
    assert first.replace(Book.open(Sample(0, 0, {})))
    (folder,) = (tmp_path / "runtime/books").iterdir()
    (folder / f"{2:012d}-ab-cd.json").write_text("half a page")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_to_the_level, range(4)))
    assert BookFiles("gpu").read().level == 200 and len(os.listdir(folder)) == 2
