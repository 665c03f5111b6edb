"""Admission without a worker, for GPU work in the calling process."""

import contextlib
import contextvars
import dataclasses
import os
import threading
from collections.abc import Iterator, Sequence

from vacate_monitors.drivers.readings import Device
from vacate_stages.limits.environment import LEASE

from .._leases import devices
from .._leases.lease import Lease, capacity
from .._options import Options
from .admission.waiting import admit
from .spec import RunContext

_innermost: contextvars.ContextVar[str | None] = contextvars.ContextVar("vacate_reservation", default=None)
_open: list[Lease] = []
_inherited: list[str | None] = []  # the variable's value before the first of `_open`
_lock = threading.Lock()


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
    with _lock:
        parent = _innermost.get() or (_inherited[0] if _open else os.environ.get(LEASE))
    options = dataclasses.replace(options, gpus=len({device.memory_id for device in chosen}))
    lease = Lease(name, options, chosen, parent, reservation=True, needs_free_room=needs_free_room)
    try:
        admit(lease, "the reservation", options.release_timeout, context)
        with _announced(lease):
            yield
    finally:
        lease.release()


@contextlib.contextmanager
def _announced(lease: Lease) -> Iterator[None]:
    """Let stages find the lease: by context in this thread, and by a variable in child processes."""
    outer = _innermost.get()
    _innermost.set(lease.record.id)
    with _lock:
        if not _open:
            _inherited[:] = [os.environ.get(LEASE)]
        _open.append(lease)
        os.environ[LEASE] = lease.record.id
    try:
        yield
    finally:
        _innermost.set(outer)
        with _lock:
            if lease in _open:
                _open.remove(lease)
            if value := _open[-1].record.id if _open else _inherited[0]:
                os.environ[LEASE] = value
            else:
                os.environ.pop(LEASE, None)


def enclosing(options: Options) -> str | None:
    """The lease that a stage with these options draws on, if any."""
    with _lock:
        if innermost := _innermost.get():
            return innermost
        if not _open:
            return os.environ.get(LEASE)
        # Another thread's reservation may be waiting for this thread, so use it where the stage fits in it.
        for lease in reversed(_open):
            size = options.gpu_memory
            asked = {device.memory_id: size.of(capacity(device)) if size else 0 for device in lease.devices}
            if options.gpus <= len(asked) and all(asked[uuid] <= most for uuid, most in lease.budgets.items()):
                return lease.record.id
        return _inherited[0]


def _forget_in_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _open.clear()


os.register_at_fork(after_in_child=_forget_in_fork)
