"""The status as Prometheus metrics. A figure that is unknown has no sample, and labels are bounded."""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from .._leases import history
from .._text import plain

_MOST_STAGE_LABELS = 20  # for each device
_STATES = ("running", "verifying", "reserved", "abandoned", "session", "warm")
_BY_DEVICE = {
    "capacity_bytes": "Memory that processes can take.",
    "used_bytes": "Memory in use.",
    "unowned_bytes": "Memory in use with no listed owner.",
}
_HISTOGRAMS = {
    "release_seconds": "From a tree's death until its memory was seen to be back.",
    "queue_seconds": "Time that stages waited for a GPU.",
    "gpu_peak_bytes": "Stages' peaks on a GPU.",
    "host_peak_bytes": "Stages' peaks of RAM.",
}


class StatusCollector(Collector):
    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield GaugeMetricFamily("vacate_healthy", "Whether NVML and the leases can be read.", not status["problem"])
        yield from _devices(status["gpus"])
        if status["queue"] is not None:
            yield from _leases(status["gpus"], [request["seconds"] for request in status["queue"]])
        yield from _ended(status["recent"])


def _label(stage: str) -> str:
    return plain(stage)[: history.LONGEST_NAME]


def _devices(gpus: list[dict[str, Any]]) -> Iterator[Metric]:
    for field, text in _BY_DEVICE.items():
        gauge = GaugeMetricFamily(f"vacate_gpu_{field}", text, labels=["uuid"])
        for gpu in (gpu for gpu in gpus if gpu[field] is not None):
            gauge.add_metric([gpu["uuid"]], gpu[field])
        yield gauge


def _leases(gpus: list[dict[str, Any]], waits: list[float]) -> Iterator[Metric]:
    yield GaugeMetricFamily("vacate_queue_length", "Requests that wait for a GPU.", len(waits))
    yield GaugeMetricFamily("vacate_queue_longest_wait_seconds", "The oldest one's wait.", max(waits, default=0))
    leases = GaugeMetricFamily("vacate_leases", "Leases on a device.", labels=["uuid", "state"])
    for gpu, state in itertools.product(gpus, _STATES):
        leases.add_metric([gpu["uuid"], state], sum(lease["state"] == state for lease in gpu["leases"]))
    yield leases
    for field, text in {"budget_bytes": "Budgets of the leases.", "use_bytes": "Memory that they use."}.items():
        gauge = GaugeMetricFamily(f"vacate_lease_{field}", text, labels=["uuid", "stage"])
        for gpu in gpus:
            sums: collections.Counter[str] = collections.Counter()
            for lease in (lease for lease in gpu["leases"] if lease[field] is not None):
                sums[_label(lease["stage"])] += lease[field]
            for stage, size in sums.most_common(_MOST_STAGE_LABELS):
                gauge.add_metric([gpu["uuid"], stage], size)
        yield gauge


def _ended(recent: list[dict[str, Any]]) -> Iterator[Metric]:
    if (totals := history.read()) is None:
        return
    stages = CounterMetricFamily("vacate_stages", "Stages that have ended.", labels=["verdict"])
    for verdict, count in totals.verdicts.items():
        stages.add_metric([verdict], count)
    yield stages
    for name, text in _HISTOGRAMS.items():
        buckets = zip([*map(str, history.BOUNDS[name]), "+Inf"], itertools.accumulate(totals.counts[name]), strict=True)
        yield HistogramMetricFamily(f"vacate_stage_{name}", text, list(buckets), totals.sums[name])
    last = GaugeMetricFamily("vacate_recent_gpu_peak_bytes", "Peaks of the latest stages.", labels=["stage"])
    for stage, peak in {_label(one["stage"]): one["gpu_peak_bytes"] for one in recent}.items():
        if peak is not None:
            last.add_metric([stage], peak)
    yield last
