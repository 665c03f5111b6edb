"""Graphs by reference: each node once, none before its inputs' release, and nothing lost after a failure."""

import collections
import json
import os
import random
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import simgpu
import vacate
from simgpu import GiB, MiB
from support import Gate, alive, hold, in_background, published, stored_bytes, wait_for
from vacate._graph.graph import Graph
from vacate._graph.keys import Keys

add = vacate.stage(lambda *numbers: sum(numbers), name="add")


def ladder(diamonds):
    node = add.bind(1)
    for _ in range(diamonds):
        node = add.bind(add.bind(node), add.bind(node))
    return node


def chain(length):
    node = add.bind(0)
    for _ in range(length - 1):
        node = add.bind(node, 1)
    return node


def kept_reports():
    (file,) = Path(".vacate/runs").glob("*/reports.jsonl")
    return {
        entry["report"]["stage"]: entry["report"]["status"] for entry in map(json.loads, file.read_text().splitlines())
    }


def test_a_ladder_of_60_diamonds_runs_each_node_once():
    result = vacate.run(ladder(60))
    assert (result.value, len(result.reports)) == (2**60, 181)


def test_a_chain_of_10000_nodes_is_built_and_keyed_without_recursion_in_linear_memory():
    def cost(length):
        tracemalloc.start()
        graph = Graph(chain(length))
        keys = Keys(graph, Path(".vacate").absolute(), {})
        assert len({keys.of(step, [str(step.index)] * len(step.inputs)).id for step in graph.steps.values()}) == length
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert cost(10_000) < 15 * cost(1_000)


def test_a_chain_of_10000_nodes_is_scheduled_and_freed_without_recursion():
    node = vacate.stage(lambda: 1 / 0).bind()
    for _ in range(9_999):
        node = add.bind(node)
    ends = collections.Counter()
    with pytest.raises(ZeroDivisionError):
        vacate.run(node, on_event=lambda event: ends.update([event.kind] if event.report else []))
    assert ends == {"failed": 1, "skipped": 9_999}


def test_a_chain_deeper_than_the_recursion_limit_runs():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(200)
    try:
        assert vacate.run(chain(250)).value == 249
    finally:
        sys.setrecursionlimit(limit)


def test_nodes_inside_containers_become_values_and_the_result_has_the_shape_given():
    one, two = add.bind(1), add.bind(2)
    nested = vacate.stage(lambda x, y: (x, y)).bind({"a": [one, (two,)]}, y=one)
    result = vacate.run({"nested": nested, "both": [one, two]})
    assert result.value == {"nested": ({"a": [1, (2,)]}, 1), "both": [1, 2]} and len(result.reports) == 3


def test_a_cycle_is_refused():
    later = []
    later.append(node := add.bind(later))
    with pytest.raises(ValueError, match="depends on itself"):
        vacate.run(node)


@pytest.mark.parametrize("constant", [np.ones(MiB), b"x" * (8 * MiB), list(range(2 * MiB))], ids=type)
def test_a_large_constant_is_stored_once(constant):
    measure = vacate.stage(lambda data: (len(data), stored_bytes()))
    for length, stored in vacate.run([measure.bind(constant) for _ in range(6)], max_workers=6).value:
        assert length == len(constant) and stored < 12 * MiB


def test_independent_stages_run_side_by_side_up_to_max_workers(tmp_path):
    gates, events = [Gate(tmp_path, name) for name in "abc"], []
    nodes = [vacate.stage(Gate.pass_through).bind(gate) for gate in gates]
    run = in_background(vacate.run, nodes, max_workers=2, on_event=events.append)
    wait_for(lambda: gates[0].arrived and gates[1].arrived)
    assert {event.index for event in events} == {0, 1}
    for gate in gates:
        gate.open()
    assert len(run.result().reports) == 3


def test_after_a_failure_running_stages_finish_dependants_are_skipped_and_every_report_is_kept(gate):
    def fail():
        gate.news()
        raise KeyError("first")

    slow, bad = vacate.stage(Gate.pass_through, name="slow").bind(gate), vacate.stage(fail).bind()
    with pytest.raises(KeyError, match="first"):
        vacate.run([slow, add.bind(bad)], on_event=lambda event: event.kind == "failed" and gate.open())
    assert kept_reports() == {"fail": "failed", "slow": "succeeded", "add": "skipped"} and len(published()) == 1


def test_events_come_in_the_lifecycles_order_and_tell_the_truth(gpu):
    gpu.set(release_lag_ms=100)
    seen = []
    vacate.run(vacate.stage(hold).bind("1GiB"), on_event=lambda event: seen.append((event, gpu.used())))
    kinds = [event.kind for event, _ in seen if event.kind not in ("waiting", "progress")]
    assert kinds == ["queued", "started", "exited", "verified", "published"]
    assert [used for _, used in seen[-2:]] == [0, 0] and seen[-1][0].report.verdict == "released"


@pytest.mark.parametrize("kind", ["queued", "started", "exited", "verified", "published"])
def test_a_hook_that_raises_leaks_no_process_or_lease(gpu, gate, tmp_path, kind):
    def hook(event):
        if event.kind == kind and event.stage == "quick":
            gate.news()
            raise LookupError("the hook")

    nodes = [vacate.stage(hold, gpu_memory="2GiB", name=name) for name in ("slow", "quick")]
    with pytest.raises(LookupError, match="the hook"):
        vacate.run([nodes[0].bind("1GiB", gate), nodes[1].bind("1GiB")], on_event=hook)
    assert (alive(gate.news()), gpu.used(), list((tmp_path / "runtime/leases").iterdir())) == (False, 0, [])


def node_of_a_random_graph(number, gib, fails, *upstream):
    with open("ran", "a") as file:
        print(number, file=file)
    holders = {holding.pid for holding in simgpu.Ledger().holdings()}
    assert not holders & set().union(*upstream), "started before an input's release"
    for device in range(len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))):
        simgpu.allocate(gib * GiB - 300 * MiB, device)  # all of its budget, so oversubscription would fail here
    if fails:
        raise InterruptedError
    return {os.getpid()}.union(*upstream)


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_never_oversubscribe_deadlock_repeat_or_start_early(machine, seed):
    chance = random.Random(seed)
    devices = chance.choice([1, 2])
    driver = chance.choice([{}, {}, {"list_dead_pids": 1}, {"hide_processes": 1}, {"pid_offset": 4_000_000}])
    rig = machine(gpus=devices, release_lag_ms=chance.choice([0, 30]), **driver)
    nodes, doomed = [], set()
    for number in range(chance.randint(5, 12)):
        gib, fails = chance.choice([1, 4, 7, 12]), seed % 3 == 0 and chance.random() < 0.2
        inputs = chance.sample(range(number), min(number, chance.randint(0, 2)))
        doomed |= {number} if fails or doomed.intersection(inputs) else set()
        options = {"gpu_memory": chance.choice([gib * GiB] * 3 + [None]), "gpus": chance.randint(1, devices)}
        stage = vacate.stage(node_of_a_random_graph, name=str(number), **options)
        nodes.append(stage.bind(number, gib, fails, *(nodes[at] for at in inputs)))

    error = in_background(vacate.run, nodes, max_workers=chance.randint(2, 6)).exception(timeout=90)

    ran, statuses = Path("ran").read_text().split(), kept_reports()
    assert type(error) is (InterruptedError if doomed else type(None))
    assert len(ran) == len(set(ran)) and len(statuses) == len(nodes)
    assert all(statuses[str(number)] != "succeeded" for number in doomed) and (doomed or len(ran) == len(nodes))
    assert (rig.events("oom"), rig.holdings()) == ([], [])
