"""Warnings about a stage that do not change its verdict."""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence

from vacate_monitors.units import format_size
from vacate_monitors.views import advice_for
from vacate_monitors.watch import DeviceWatch

from ..admission.placement import Placement
from ..spec import StageSpec


@functools.cache
def _times_told(topic: str, pid: int) -> Iterator[int]:
    return itertools.count()


def _is_news(topic: str) -> bool:
    """True only the first time that this process asks about the topic."""
    return not next(_times_told(topic, os.getpid()))


def callers_own_memory(place: Placement, watches: Sequence[DeviceWatch]) -> list[str]:
    pid = os.getpid()
    own = [watch for watch in watches if pid in watch.account.entries.sizes]
    if not own or (place.lease and place.lease.record.parent) or not _is_news("own memory"):
        return []
    size = own[0].account.entries.sizes[pid]
    return [
        f"the calling process itself holds {format_size(size) if size else 'memory'} of GPU memory on "
        f"{own[0].account.label}, which no teardown can free. Move the code that uses the GPU into a stage."
    ]


def unenforced_budget(spec: StageSpec, watches: Sequence[DeviceWatch]) -> list[str]:
    if not watches or not _is_news("budget"):
        return []
    return [
        f"the watchdog cannot enforce gpu_memory for {spec.who} on {watches[0].account.label}, since a rise there "
        "may be another program's. The frameworks' caps still hold, and a worker that counts more than the "
        f"budget after a job still fails. {advice_for(watches[0].account.view)}"
    ]


def escapes(spec: StageSpec, watches: Sequence[DeviceWatch]) -> list[str]:
    return [
        f"{spec.who} used {watch.account.label}, which it was not given, so no lease or budget applied there. "
        "Let the programs that it starts inherit CUDA_VISIBLE_DEVICES, and set gpus to the number that they need."
        for watch in watches
    ]
