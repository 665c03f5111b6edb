"""Admission without a worker, for GPU work in the calling process."""

import contextlib
import contextvars
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator, Sequence

from vacate_monitors.drivers.readings import Device
from vacate_stages.limits.environment import LEASE

from .._leases import devices
from .._leases.lease import Lease, capacity
from .._options import Options
from .admission.waiting import admit
from .spec import RunContext

_innermost: contextvars.ContextVar[str | None] = contextvars.ContextVar("vacate_reservation", default=None)


class _OpenReservations:
    """This process's, from all its threads. The newest is named in a variable, so that child processes find it."""

    def __init__(self) -> None:
        self._reset()
        self._inherited: str | None = None  # the variable's value before the oldest
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._leases: list[Lease] = []
        self._lock = threading.Lock()

    def add(self, lease: Lease) -> None:
        with self._lock:
            self._inherited = self._inherited if self._leases else os.environ.get(LEASE)
            self._leases.append(lease)
            os.environ[LEASE] = lease.record.id

    def remove(self, lease: Lease) -> None:
        with self._lock:
            self._leases = [one for one in self._leases if one is not lease]
            if value := self._leases[-1].record.id if self._leases else self._inherited:
                os.environ[LEASE] = value
            else:
                os.environ.pop(LEASE, None)

    def newest(self, suits: Callable[[Lease], bool]) -> str | None:
        """The newest that `suits`, or else the lease that this process was started under."""
        with self._lock:
            inherited = self._inherited if self._leases else os.environ.get(LEASE)
            return next((lease.record.id for lease in reversed(self._leases) if suits(lease)), inherited)


_open = _OpenReservations()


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
    parent = _innermost.get() or _open.newest(lambda lease: False)
    options = dataclasses.replace(options, gpus=len({device.memory_id for device in chosen}))
    lease = Lease(name, options, chosen, parent, reservation=True, needs_free_room=needs_free_room)
    try:
        admit(lease, "the reservation", options, context)
        with _announced(lease):
            yield
    finally:
        lease.release()


@contextlib.contextmanager
def _announced(lease: Lease) -> Iterator[None]:
    """Let stages find the lease: by context in this thread, and by a variable in child processes."""
    outer = _innermost.get()
    _innermost.set(lease.record.id)
    _open.add(lease)
    try:
        yield
    finally:
        _innermost.set(outer)
        _open.remove(lease)


def enclosing(options: Options) -> str | None:
    """The lease that a stage with these options draws on, if any."""

    def has_room(lease: Lease) -> bool:
        size = options.gpu_memory
        asked = {device.memory_id: size.of(capacity(device)) if size else 0 for device in lease.devices}
        return options.gpus <= len(asked) and all(asked[uuid] <= most for uuid, most in lease.budgets.items())

    # Another thread's reservation may be waiting for this thread, so use it where the stage fits in it.
    return _innermost.get() or _open.newest(has_room)
