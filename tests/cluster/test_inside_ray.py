"""In a Ray task or actor, a stage takes what Ray has allotted, and Ray hands that on only after the verdict."""

import os

import pytest
import ray

import simgpu
import vacate
import vacate.ray
from simgpu import GiB
from support import Gate, hold, wait_for


def test_a_fraction_is_the_default_budget_and_none_is_none(nodes, tmp_path):
    def task(size, gate=None):
        try:
            return vacate.stage(hold).with_report(size, gate).report
        except Exception as error:
            return error

    half, gates = ray.remote(num_gpus=0.5, num_cpus=0)(task), [Gate(tmp_path, f"gate-{at}") for at in range(3)]
    running = [half.remote("1GiB", gate) for gate in gates]
    assert all(gate.news() for gate in gates)  # three at once on two GPUs
    for gate in gates:
        gate.open()
    assert {one.gpu_budget_bytes for one in ray.get(running)} == {int(7.875 * GiB)}
    assert isinstance(ray.get(ray.remote(num_gpus=0.25)(task).remote("14GiB")), vacate.MemoryLimitError)
    assert ray.get(ray.remote(lambda: vacate.stage(abs).with_report(1).report.verdict).remote()) == "no_gpu"


def test_a_function_keeps_rays_gpu_until_its_memory_is_back(nodes):
    def take(number):
        simgpu.allocate("14GiB")
        return number

    nodes.set(release_lag_ms=500)
    task = ray.remote(num_gpus=1)(vacate.ray.isolate(take))
    assert ray.get([task.remote(number) for number in range(3)]) == [0, 1, 2] and nodes.used() == 0
    with pytest.raises(TypeError):
        task.remote()


def model_class():
    class Model:
        def __init__(self, factor):
            self.factor, _ = factor, simgpu.allocate("2GiB")

        def scale(self, number):
            return number * self.factor, os.getpid()

        @staticmethod
        def count(end):
            yield from range(end)

        def __call__(self, batch):
            yield {"scaled": batch["id"] * self.factor, "worker": [os.getpid()] * len(batch["id"])}

    return vacate.ray.isolate(Model, gpu_memory="4GiB")


def test_a_class_loads_once_for_each_actor_and_is_verified_at_its_end(nodes):
    before = nodes.count_released()
    nodes.set(release_lag_ms=300)
    actor = ray.remote(num_gpus=1)(model_class()).remote(3)
    (first, worker), second = ray.get([actor.scale.remote(1), actor.scale.remote(2)])
    assert (first, second) == (3, (6, worker)) and nodes.used() > 2 * GiB
    assert list(map(ray.get, actor.count.remote(2))) == [0, 1]
    del actor
    wait_for(lambda: nodes.count_released() == before + 1)

    rows = (
        ray.data.range(20, override_num_blocks=4)
        .map_batches(
            model_class(), fn_constructor_args=[2], num_gpus=1, batch_size=5, compute=ray.data.ActorPoolStrategy(size=1)
        )
        .take_all()
    )
    assert sorted(row["scaled"] for row in rows) == list(range(0, 40, 2)) and len({row["worker"] for row in rows}) == 1
    wait_for(lambda: nodes.count_released() == before + 2)
    assert nodes.used() == 0
