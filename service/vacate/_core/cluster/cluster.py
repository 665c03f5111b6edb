"""The cluster as the driver knows it: its nodes, and what to ask of Ray for a stage."""

import math
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ray

from vacate_monitors import drivers
from vacate_monitors.units import format_size

from ..._errors import DeviceError, StageError, WorkspaceError
from ..._leases.lease import capacity
from ..._store import publishing
from ..context import RunContext
from ..request import Request
from ..spec import StageSpec
from .remote_run import Demand, RemoteRun

_STEPS = 10_000  # Ray counts a resource in ten-thousandths
_OVER_HALF = 0.5001  # two such requests cannot be on one GPU
_NODE_ID = "ray.io/node-id"
_started_here: set[str] = set()  # the one node of a Ray that vacate has started, which no other node will join


class ClusterNode(NamedTuple):
    id: str
    name: str
    gpus: int
    cpus: int
    memory: int


class Cluster:
    def __init__(self) -> None:
        if not ray.is_initialized():
            ray.init(address := os.environ.get("RAY_ADDRESS") or "local")
            _started_here.update(node.id for node in _nodes() if address == "local")
        self._gpu_sizes: dict[str, int] = {}  # by node: of its smallest GPU
        self._has_seen_a_gpu = any(node.gpus for node in _nodes())

    def open(self, spec: StageSpec, first: Request, context: RunContext) -> RemoteRun:
        if spec.options.publish_to:
            publishing.check(spec.options.publish_to)
        return RemoteRun.open(spec, first, context, lambda: self._demand(spec))

    def workers_for(self, spec: StageSpec) -> int:
        nodes, gpus = _nodes(), spec.options.gpus
        return (gpus and sum(node.gpus // gpus for node in nodes)) or sum(bool(node.cpus) for node in nodes) or 1

    def slots(self) -> int:
        return sum(node.cpus + node.gpus for node in _nodes())

    def check_shared(self, workspace: Path) -> None:
        (probe := workspace / f".probe-{uuid.uuid4().hex}").touch()
        try:
            nodes = [node for node in _nodes() if node.cpus or node.gpus]
            blind = [node.name for node, sees in _ask(nodes, _sees, str(probe)).items() if not sees]
        finally:
            probe.unlink()
        if blind:
            raise WorkspaceError(
                f"{len(blind)} of the cluster's nodes cannot see the workspace {workspace}: {', '.join(blind[:5])}. "
                "Choose a folder that every node has at the same path, with workspace= or --workspace."
            )

    def _demand(self, spec: StageSpec) -> Demand:
        options, nodes = spec.options, _nodes()
        has_gpus, may_grow = any(node.gpus for node in nodes), _started_here.isdisjoint(node.id for node in nodes)
        self._has_seen_a_gpu |= has_gpus
        has_asked = options.has_own_gpus or options.gpu_memory or options.learns_budget
        gpus = options.gpus if options.require_gpu or self._has_seen_a_gpu or (has_asked and may_grow) else 0
        if has_gpus or not (gpus and may_grow):
            return Demand(self._resources(spec, gpus, nodes), "a place; `ray status` shows what is in use")
        # The size of a GPU that has yet to come is unknown, so it asks for whole ones.
        resources = {"num_gpus": gpus, "num_cpus": 0}
        if (size := options.host_memory) and not size.is_share:
            resources["memory"] = size.of(0)
        return Demand(resources, "a node with a GPU, since the cluster has none now. To run on a CPU, set gpus=0")

    def _resources(self, spec: StageSpec, gpus: int, nodes: list[ClusterNode]) -> dict[str, Any]:
        """The options for its actor. Raises DeviceError if none of these nodes could ever run it."""
        options = spec.options
        wanted: dict[str, Any] = {"num_gpus": gpus, "num_cpus": 0 if gpus else 1}
        fitting, needs = [one for one in nodes if one.gpus >= gpus and (gpus or one.cpus)], [f"gpus={gpus}"]
        if size := options.host_memory:
            wanted["memory"] = size.of(min((node.memory for node in fitting), default=0))
            fitting = [node for node in fitting if node.memory >= wanted["memory"]]
            needs.append(f"{format_size(wanted['memory'])} of RAM")
        if gpus and (size := options.gpu_memory):
            share = size.amount
            if not size.is_share:
                sizes = self._gpu_sizes_of(fitting)
                fitting = [node for node in fitting if sizes[node.id] >= size.amount]
                share /= min((sizes[node.id] for node in fitting), default=1)
                needs.append(f"{format_size(int(size.amount))} on a GPU")
                if len(fitting) < len(sizes):
                    wanted["label_selector"] = {_NODE_ID: f"in({','.join(node.id for node in fitting)})"}
            if gpus == 1:
                wanted["num_gpus"] = max(math.ceil(share * _STEPS) / _STEPS, _OVER_HALF * spec.one_to_a_gpu)
        if not fitting:
            most = (
                f"{max(node.gpus for node in nodes)} GPUs, and {format_size(max(one.memory for one in nodes))} of RAM"
            )
            raise DeviceError(
                f"{spec.who} needs {' and '.join(needs)}, which no node of the Ray cluster has. The most that one "
                f"offers is {most}. Ask for less, or add a node."
            )
        return wanted

    def _gpu_sizes_of(self, nodes: list[ClusterNode]) -> dict[str, int]:
        new = _ask([node for node in nodes if node.id not in self._gpu_sizes], _smallest_gpu)
        self._gpu_sizes |= {node.id: size for node, size in new.items()}
        return {node.id: self._gpu_sizes.get(node.id, 0) for node in nodes}


def _nodes() -> list[ClusterNode]:
    return [
        ClusterNode(
            one["NodeID"],
            f"{one['NodeManagerHostname']} ({one['NodeID'][:8]})",
            *(int(one["Resources"].get(kind, 0)) for kind in ("GPU", "CPU", "memory")),
        )
        for one in ray.nodes()
        if one["Alive"]
    ]


def _ask(nodes: list[ClusterNode], question: Callable[..., Any], *args: Any) -> dict[ClusterNode, Any]:
    """Run a function on each node, and give the answers. A node that is lost meanwhile is left out."""
    pinned = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    task, answers = ray.remote(num_cpus=0, max_retries=0)(question), {}
    asked = {one: task.options(scheduling_strategy=pinned(one.id, soft=False)).remote(*args) for one in nodes}
    for node, answer in asked.items():
        try:
            answers[node] = ray.get(answer)
        except ray.exceptions.RayError as error:
            if node in _nodes():
                raise StageError(
                    f"node {node.name} cannot run vacate; install it there too. Ray says: {error}"
                ) from None
    return answers


def _sees(path: str) -> bool:
    folder, name = os.path.split(path)
    return os.path.isdir(folder) and name in os.listdir(folder)


def _smallest_gpu() -> int:
    return min(map(capacity, drivers.system().inventory().devices), default=0)
