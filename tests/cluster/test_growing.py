"""A cluster whose GPU nodes come and go, as an autoscaler has them."""

import os

import pytest
import ray
from ray.autoscaler.v2.sdk import get_cluster_resource_state

import vacate
from support import in_background, python, wait_for


@pytest.fixture(scope="module")
def gpus_of_each_node():
    return [0]


def pending_demand():
    """What an autoscaler reads."""
    state = get_cluster_resource_state(ray._private.worker.global_worker.gcs_client)
    return [dict(one.request.resources_bundle) for one in state.pending_resource_requests]


def test_with_no_gpu_node_up_a_stage_that_asks_for_a_gpu_waits_for_one_and_ray_sees_that(nodes, caplog):
    def on_gpu(_):
        return os.environ["CUDA_VISIBLE_DEVICES"] != ""

    def scale_down(event):
        if (event.stage, event.kind) == ("int", "published"):
            nodes.kill(rig)
            wait_for(lambda: not any(node["Alive"] and "GPU" in node["Resources"] for node in ray.nodes()))

    assert vacate.stage(on_gpu).map([0], executor="ray") == [False]
    with pytest.raises(vacate.StageTimeoutError, match="waiting for a node with a GPU"):
        vacate.stage(on_gpu, gpu_memory="4GiB", queue_timeout=0).map([0], executor="ray")

    late = in_background(vacate.stage(on_gpu, gpus=1).map, [0], executor="ray")
    wait_for(lambda: "waiting for a node with a GPU" in caplog.text)
    wait_for(lambda: {"GPU": 1} in pending_demand())
    rig = nodes.add()
    assert late.result() == [True]

    caplog.clear()
    graph = vacate.stage(on_gpu).bind(vacate.stage(int, gpus=0).bind())
    run = in_background(vacate.run, graph, executor="ray", on_event=scale_down)
    wait_for(lambda: "waiting for a node with a GPU" in caplog.text)
    nodes.add()
    assert run.result().value is True


def test_a_ray_that_vacate_starts_on_a_machine_with_no_gpu_runs_stages_on_the_cpu_as_a_local_call_does(started):
    script = """
        import ray, vacate
        ray._private.node.Node.start_api_server = lambda *_, **__: None
        ray._private.accelerators.get_all_accelerator_resource_names = set
        print(vacate.stage(abs, gpu_memory="4GiB").map.with_report([-1], executor="ray").report.verdict)
    """
    assert python(script, env=os.environ | {"RAY_ADDRESS": ""}).endswith("no_gpu\n")
