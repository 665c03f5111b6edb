"""Notice, in a few microseconds, that a job has changed the memory in use.

The caller then takes a sample before the next job, so that a passed budget is blamed on the job that passed it.
"""

import resource

from ..frameworks import cuda

_NOTABLE = 16 << 20
_CONTEXT_SECONDS = 0.0003  # no job that is shorter has loaded CUDA, and looking for it takes a third as long


class Growth:
    def __init__(self) -> None:
        self._cuda: cuda.Library | None = None
        self._levels: tuple[int, int] | None = None

    def noticed(self, job_seconds: float) -> bool:
        if self._cuda is None and job_seconds > _CONTEXT_SECONDS:
            self._cuda = cuda.library()
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        free = cuda.free_bytes(self._cuda) if self._cuda else 0
        if self._levels and host - self._levels[0] < _NOTABLE and abs(free - self._levels[1]) < _NOTABLE:
            return False
        self._levels = host, free
        return True
