"""Find the lease that a stage draws on: a reservation of this process, or the lease that it was started under."""

import contextlib
import contextvars
import os
import threading
from collections.abc import Callable, Iterator

from vacate_stages.limits.environment import LEASE

from ..._leases.lease import Lease, capacity
from ..._options import Options

_innermost: contextvars.ContextVar[str | None] = contextvars.ContextVar("vacate_reservation", default=None)


class _OpenReservations:
    """The reservations of all this process's threads. A variable names the newest, for child processes to find."""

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


def innermost() -> str | None:
    """This thread's reservation, or else the lease that this process was started under."""
    return _innermost.get() or _open.newest(lambda lease: False)


@contextlib.contextmanager
def announced(lease: Lease) -> Iterator[None]:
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
