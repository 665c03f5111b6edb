"""Notice, in a few microseconds, that a job has changed the memory in use.

The caller then takes a sample before the next job, so that a passed budget is blamed on the job that passed it, and
so that a leak is noticed in time.
"""

import resource
import time

from .. import frameworks
from ..frameworks import cuda
from ..frameworks.base import PoolUse

_NOTABLE = 16 << 20
_CONTEXT_SECONDS = 0.0003  # no job that is shorter has loaded CUDA, and looking for it takes a third as long
_POOL_SECONDS = 0.005  # between two looks at frameworks' own books, which take a tenth of a millisecond


class Growth:
    def __init__(self) -> None:
        self._cuda: cuda.Library | None = None
        self._levels: tuple[int, int, int] | None = None
        self._pools_due = 0.0
        self.pools: dict[tuple[str, int], PoolUse] = {}  # those that hold anything

    def noticed(self, job_seconds: float) -> bool:
        if self._cuda is None and job_seconds > _CONTEXT_SECONDS:
            self._cuda = cuda.library()
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        free = cuda.free_bytes(self._cuda) if self._cuda else 0
        before = self._levels
        has_moved = not before or host - before[0] >= _NOTABLE or abs(free - before[1]) >= _NOTABLE
        if self._cuda and (has_moved or time.monotonic() >= self._pools_due):
            earlier = self._in_pools()
            self.pools = {pool: use for pool, use in frameworks.pool_uses().items() if use.now}
            # While they rise, look after every job: quick ones could fill a pool between two looks.
            self._pools_due = 0.0 if self._in_pools() > earlier else time.monotonic() + _POOL_SECONDS
        in_pools = self._in_pools()
        if has_moved := has_moved or bool(before and in_pools - before[2] >= _NOTABLE):
            self._levels = host, free, in_pools
        return has_moved

    def _in_pools(self) -> int:
        return sum(use.now for use in self.pools.values())
