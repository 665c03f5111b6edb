"""A real Ray of two nodes, each with a simulated GPU and a runtime folder of its own."""

import contextlib
import json
import os
import socket
import tempfile
from pathlib import Path
from unittest import mock

import pytest

import simgpu
from support import ROOT, bring_loopback_up


class Nodes:
    def __init__(self, stack, folder):
        from ray.cluster_utils import Cluster

        self._stack, self._folder, self.rigs, self._nodes = stack, folder, [], []
        self.cluster = Cluster()
        stack.callback(self.cluster.shutdown)

    def add(self, gpus=1):
        rig = self._stack.enter_context(simgpu.Rig(gpus=gpus))
        path = os.pathsep.join([str(ROOT / one) for one in ("service", "stages", "monitors", "tests", "tests/simgpu")])
        own = {"VACATE_RUNTIME_DIR": self.runtime_folder(len(self.rigs)), "PYTHONPATH": path}
        settings = {"num_cpus": 2, "num_gpus": gpus, "memory": 4 << 30, "object_store_memory": 100 << 20}
        if not self._nodes:
            settings |= {"include_dashboard": False}
            settings |= {"_system_config": {"health_check_period_ms": 1000, "prestart_worker_first_driver": False}}
        with mock.patch.dict(os.environ, rig.env() | own):
            self._nodes.append(self.cluster.add_node(node_ip_address="127.0.0.1", **settings))
        self.rigs.append(rig)
        return rig

    def kill(self, rig):
        self.cluster.remove_node(self._nodes[self.rigs.index(rig)], allow_graceful=False)

    def set(self, **knobs):
        for rig in self.rigs:
            rig.set(**knobs)

    def runtime_folder(self, at):
        return f"{self._folder}/node-{at}/runtime"

    def count_released(self):
        """None while any node has a lease."""
        folders = list(Path(self._folder).glob("node-*/runtime"))
        if any(list(folder.glob("leases/*")) for folder in folders):
            return None
        totals = (path for folder in folders for path in folder.glob("history/totals.json"))
        return sum(json.loads(path.read_text())["verdicts"]["released"] for path in totals)

    def used(self):
        return sum(rig.used(at) for rig in self.rigs for at in range(len(rig.devices)))


@pytest.fixture(scope="module")
def gpus_of_each_node():
    return [1, 1]


@pytest.fixture(scope="module")
def started(gpus_of_each_node):
    # Ray asks cloud metadata addresses whatever its settings say.
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("these tests need a network of their own; run `make test-ray`", 2)
    bring_loopback_up()
    os.environ.update(RAY_USAGE_STATS_ENABLED="0")
    import ray

    ray._private.node.Node.start_api_server = lambda *_, **__: None
    ray._private.accelerators.get_all_accelerator_resource_names = set
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, RAY_TMPDIR=folder))
        nodes = Nodes(stack, folder)
        for gpus in gpus_of_each_node:
            nodes.add(gpus)
        ray.init(nodes.cluster.address, _node_ip_address="127.0.0.1")
        stack.callback(ray.shutdown)
        yield nodes


@pytest.fixture
def nodes(started):
    """The test's own process is the driver, and has no GPU."""
    yield started
    started.set(release_lag_ms=0, hold_release=0)
