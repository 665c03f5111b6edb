"""Stand in for the user's script when a library starts `__main__` again. `vacate_stages.rerun` is what then runs."""

import contextlib
import os
import pickle
import sys
import tempfile
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from ..inheritance.placing import Placer
from ..messages import Failure, Job
from .jobs import Jobs

MODULE = "vacate_stages.rerun"
_VARIABLE = "VACATE_JOBS"  # the path of a file that only the worker has open
_MARK = b"!"  # added to that file by each process that runs the job


class _Offer(NamedTuple):
    path: list[str]
    jobs: list[Job]  # the one that loaded the worker, if there was one, and the current one
    is_repeatable: bool
    as_imported: set[Any]  # modules' data that the caller has not changed, which may differ by rank


class Restarts:
    """Offers a worker's jobs to a process that starts `__main__` again. They are written only if one may."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs, self._fd = jobs, os.open(os.devnull, os.O_RDONLY)  # it reserves the number
        self._status = os.fstat(self._fd)
        self._written: tuple[Job, int] | None = None
        os.environ[_VARIABLE] = f"/proc/{os.getpid()}/fd/{self._fd}"
        sys.modules["__main__"].__spec__ = _Spec(self)

    def write(self) -> None:
        history = self._jobs.history
        if not history or (self._written and self._written[0] is history[-1]):
            return
        offer = pickle.dumps(_Offer(sys.path, history, self._jobs.is_repeatable, self._jobs.placer.as_imported))
        # A new file under the old number, since an earlier job's child may still be reading.
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
            if os.path.samestat(os.fstat(self._fd), self._status):  # or else the stage has closed it
                file.write(offer)
                file.flush()
                os.dup2(file.fileno(), self._fd, inheritable=False)
                os.environ[_VARIABLE] = f"/proc/{os.getpid()}/fd/{self._fd}"
                self._written, self._status = (history[-1], len(offer)), os.fstat(self._fd)

    def have_run_a_job(self) -> bool:
        with contextlib.suppress(OSError):
            return self._written is not None and os.fstat(self._fd).st_size > self._written[1]
        return False


class _Spec(ModuleSpec):
    def __init__(self, restarts: Restarts) -> None:
        self._restarts = restarts
        super().__init__(MODULE, None)

    @property
    def name(self) -> str:
        self._restarts.write()
        return MODULE

    @name.setter
    def name(self, _: str) -> None:
        pass

    @property
    def parent(self) -> str:
        return ""


def _read() -> _Offer:
    with open(os.environ[_VARIABLE], "rb") as file:
        offer: _Offer = pickle.load(file)
    return offer


def run_the_job() -> None:
    offer = _read()
    if not offer.is_repeatable:
        sys.exit(
            "vacate: a session has started this process to repeat its current call, but its earlier calls may have "
            "changed its object. Start several ranks in a session's first call, or from a plain stage."
        )
    with open(os.environ[_VARIABLE], "ab") as file:
        file.write(_MARK)
    sys.path[:] = offer.path
    jobs = Jobs(lambda: None)
    jobs.placer = Placer(offer.as_imported)
    for job in offer.jobs:
        if isinstance(
            failure := jobs.run(job if job.result_to == "worker" else job._replace(result_to="nobody")), Failure
        ):
            sys.exit(failure.traceback or failure.summary)


def definitions() -> dict[str, Any]:
    """The script's part in the jobs. The caller's settings apply here too, but all would share its random numbers."""
    main = vars(sys.modules["__main__"])
    before, jobs = set(main), Jobs(lambda: None)
    with contextlib.suppress(KeyError, OSError, EOFError):  # it has an environment of its own, or the worker is gone
        jobs.placer = Placer((offer := _read()).as_imported)
        for job in offer.jobs:
            if isinstance(job.request, bytes) or os.path.exists(job.request):  # or else that job is over
                jobs.load(job._replace(inherited=job.inherited._replace(generators={})))
    return {name: one for name, one in main.items() if name not in before}
