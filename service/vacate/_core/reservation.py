"""Admission without a worker, for GPU work in the calling process."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence

from vacate_monitors.drivers.readings import Device

from .._leases import devices
from .._leases.lease import Lease
from .._options import Options
from .admission import nesting
from .admission.waiting import admit
from .context import RunContext


def reserve(
    *, gpu_memory: str | int | None = None, gpus: int = 1
) -> contextlib.AbstractContextManager[tuple[str, ...]]:
    """Hold a place on the GPU for the length of a ``with`` block, which gets the devices' UUIDs.

    The devices are the first that this process sees, as those are what a framework uses. Stages
    started inside the block draw on the reservation. Nothing is limited, torn down or verified.
    """
    return _reserved(Options().changed({"gpu_memory": gpu_memory, "gpus": gpus}))


@contextlib.contextmanager
def _reserved(options: Options) -> Iterator[tuple[str, ...]]:
    context = RunContext()
    chosen = devices.choose(context.driver, "the reservation", options, os.environ, ordered=True).devices[
        : options.gpus
    ]
    if not chosen:
        yield ()
        return
    with holding("reserve", options, chosen, context):
        yield tuple(device.uuid for device in chosen)


@contextlib.contextmanager
def holding(
    name: str, options: Options, chosen: Sequence[Device], context: RunContext, *, needs_free_room: bool = True
) -> Iterator[None]:
    """Wait for a reservation of all the `chosen` devices, and let the block's stages draw on it."""
    options = dataclasses.replace(options, gpus=len({device.memory_id for device in chosen}))
    lease = Lease(name, options, chosen, nesting.innermost(), reservation=True, needs_free_room=needs_free_room)
    try:
        admit(lease, "the reservation", options, context)
        with nesting.announced(lease):
            yield
    finally:
        lease.release()
