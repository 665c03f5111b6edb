"""The watchdog's rule, on samples that are made by hand."""

from types import SimpleNamespace

from simgpu import GiB
from vacate._core.running import budgets
from vacate_monitors.account import Account
from vacate_monitors.samples import CudaUse, Sample


def test_a_neighbours_entry_does_not_end_a_stage_whose_own_is_a_moment_late(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(budgets, "time", clock, raising=False)
    watch = SimpleNamespace(uuid="gpu", account=Account.open("a stage", "GPU 0", Sample(0, 0, {})), first_entries=())
    rule = budgets.GpuBudgets({"gpu": GiB}, SimpleNamespace(on=lambda _: []), 1)

    def breach_at(at, entries):
        clock.monotonic = lambda: at
        watch.account.add(Sample(at, sum(entries.values()), entries, processes={7: CudaUse(context=True)}))
        return rule.review(watch)

    assert breach_at(0.1, {900: 12 * GiB}) is None
    assert breach_at(0.2, {900: 12 * GiB, 901: GiB}) is None
    assert breach_at(5.0, {900: 12 * GiB, 901: 2 * GiB}) is None
    assert breach_at(5.6, {900: 12 * GiB, 901: 2 * GiB}).peak == 2 * GiB


def test_a_sibling_that_starts_and_ends_with_a_stage_is_not_taken_for_it():
    watch = SimpleNamespace(uuid="gpu", account=Account.open("a stage", "GPU 0", Sample(0, 0, {})), first_entries=())
    rule = budgets.GpuBudgets({"gpu": GiB}, SimpleNamespace(on=lambda _: ["a sibling"]), 1)
    watch.account.add(Sample(1, 13 * GiB, {900: 12 * GiB, 901: GiB}, processes={7: CudaUse(context=True)}))
    assert rule.review(watch, paused=True) is None
    watch.account.add(Sample(2, GiB, {901: GiB}, ending=True))  # the sibling's entry is the first to go
    assert rule.review(watch) is None
