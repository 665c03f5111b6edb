"""Find what may still be writing to a stage's output folder after its function has returned."""

import contextlib
import os
import re
import resource
import stat
import sys
import time
from collections.abc import Callable, Iterator

from vacate_monitors import processes
from vacate_monitors.processes import Process

from ..messages import OUTPUT_VARIABLE, Job
from . import restarts
from .threads import QUIET_SECONDS

PATIENCE_SECONDS = 10.0
_DATA_LOADER = "pt_data_worker"  # PyTorch's forks, which have merely inherited our files
_POLL_SECONDS = 0.02
_MOST_ASKED = 20
_HELPERS = ("resource_tracker import main", "multiprocessing.forkserver import main")  # they wait for our end


def has_open_file(folder: str) -> bool:
    """Whether this process has a file in that folder open for writing."""
    return any(_is_within(path, folder) for path in _open_files("self", only_for_writing=True))


def watch(job: Job) -> Callable[[list[str]], bool]:
    """Gives a function that says whether the job has closed all that it has written, and has no child at work on it.

    That function takes the paths, besides the output folder, that the job has handed on.
    """
    before = set(_open_files("self", only_for_writing=True))

    def is_complete(paths: list[str]) -> bool:
        opened = set(_open_files("self", only_for_writing=True)) - before
        opened -= {os.path.realpath(job.watching.log)} if job.watching else set()
        if any(os.path.isfile(path) and not path.startswith(os.path.realpath(job.result)) for path in opened):
            return False
        return not (_has_had_children() and any(map(children, [job.output_dir, *paths[:_MOST_ASKED]])))

    return is_complete


def children(folder: str) -> list[Process]:
    """The stage's other processes that have the folder in their open files, arguments or working folder.

    One that is running the stage's own job, as a trainer's further rank does, counts too.
    """
    others = (one for one in processes.descendants(os.getppid()) if one.alive and one.pid != os.getpid())
    others = (one for one in others if one.name != _DATA_LOADER)
    return [one for one in others if one.pid not in _idle_pool_workers() and _uses(one.pid, folder)]


def wait_for_children(folder: str, tell: Callable[[str], None]) -> str | None:
    """Names those that are still there after their time."""
    if not (os.access(folder, os.F_OK) or _has_had_children()):  # a search is slow beside an empty stage
        return None
    began, told = time.monotonic(), False
    # One that hands over to a child of its own can be missed by a single look.
    while left := children(folder) or children(folder):
        names = ", ".join(f"{one.name} (pid {one.pid})" for one in left)
        if (waited := time.monotonic() - began) >= PATIENCE_SECONDS:
            return names
        if not told and waited >= QUIET_SECONDS:
            told = True
            tell(f"the stage has returned; waiting up to {PATIENCE_SECONDS:g} s for its processes: {names}")
            _give_up_our_output()
        time.sleep(_POLL_SECONDS)
    return None


def _give_up_our_output() -> None:
    """The stage may have sent it through a program such as tee, which ends only once we have."""
    with open(os.devnull, "wb") as nowhere:
        for fd in (1, 2):
            os.dup2(nowhere.fileno(), fd)


def _has_had_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return bool(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    return True


def _uses(pid: int, folder: str) -> bool:
    with contextlib.suppress(OSError):
        arguments, cwd = processes.arguments(pid), os.readlink(f"/proc/{pid}/cwd")
        if any(helper in arguments for helper in _HELPERS):
            return False
        spellings = (folder, os.path.realpath(folder), os.path.relpath(folder, cwd), OUTPUT_VARIABLE, restarts.MODULE)
        is_named = re.search(rf"(?<![\w.-])({'|'.join(map(re.escape, spellings))})(?![\w.-])", arguments)
        return bool(is_named) or not arguments or any(_is_within(path, folder) for path in (cwd, *_open_files(pid)))
    return False


def _idle_pool_workers() -> set[int]:
    """Those of a multiprocessing pool with no task have merely inherited our files and our working folder."""
    finalizers = getattr(sys.modules.get("multiprocessing.util"), "_finalizer_registry", {})
    pools = (
        one._args for one in list(finalizers.values()) if getattr(one._callback, "__name__", "") == "_terminate_pool"
    )
    return {worker.pid for _, _, _, workers, *_, tasks in pools if not tasks for worker in workers}


def _open_files(pid: int | str, *, only_for_writing: bool = False) -> Iterator[str]:
    for link in (f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd")):
        with contextlib.suppress(OSError):
            if not only_for_writing or os.lstat(link).st_mode & stat.S_IWUSR:
                yield os.readlink(link)


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{os.path.realpath(folder)}/")
