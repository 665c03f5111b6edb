"""Run a session's jobs, one after another, and leave through ``os._exit``.

Success is a complete result, not an exit code: a normal shutdown takes seconds, and after
TensorFlow Transform it ends in a segfault.
"""

import contextlib
import faulthandler
import importlib
import io
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import frameworks
from ..frameworks import cuda
from ..limits import environment
from ..messages import (
    LEAVING_FILE,
    OUTPUT_VARIABLE,
    REQUEST_FILE,
    VALUE_FILE,
    Accepted,
    Done,
    Failure,
    Fallback,
    Job,
    Leaving,
    Progress,
    Spawning,
    Start,
)
from ..preload import importing, libraries
from ..transport import failures, logs, values
from ..transport.blame import TransportError
from . import finishing, reaper, spawning, tagging, threads
from .channel import Channel, readable

_SPAWN_PATIENCE = 1.0  # a driver that takes longer to read takes longer still to give a child a context

_current: "_Worker | None" = None  # for the functions below, which a stage's own code calls


def progress(text: str) -> None:
    """Tell the caller how far the stage has come."""
    if _current:
        _current.channel.send(Progress(text))


def offer_fallback(env: dict[str, str], text: str) -> None:
    if _current:
        _current.channel.send(Fallback(env, text))


def passed_descriptors() -> dict[int, int]:
    """The descriptors that the caller passed to this worker, by the number that each has in the caller."""
    return _current.descriptors if _current else {}


def serve(channel: Channel, supervisor: int) -> None:
    global _current
    reaper.die_with_parent()
    if os.getppid() != supervisor:
        return
    os.setpgid(0, 0)  # so that a stage's `kill 0` stays among its own
    _reseed()
    inherited, preloaded = dict(os.environ), libraries.imported()
    _touch_pages_while_idle(channel)
    start, fds = channel.receive()
    if start is not None:
        _current = _Worker(channel, start, fds, inherited)
        _current.serve(preloaded)


class _Worker:
    def __init__(self, channel: Channel, start: Start, fds: list[int], inherited: dict[str, str]) -> None:
        self.channel, self._start, self._pid = channel, start, os.getpid()
        self.descriptors = dict(zip(start.descriptors, fds[2:], strict=True))
        self._namespaces: list[dict[str, Any]] = []  # the globals of functions that came by value
        self._tag = tagging.tag_this_process(start.token)
        channel.send(Accepted())
        _take_streams(fds[:2])
        spawning.before_first_child(self._announce_child)
        self._unusable: Failure | None = None
        try:
            _become_like_the_caller(start, inherited)
            logs.forward(start.logging, channel)
            for name in start.preload:
                importlib.import_module(name)
        except BaseException as error:
            self._unusable = failures.describe(error)

    def serve(self, preloaded: frozenset[str]) -> None:
        last: Done | None = None
        while last is None and isinstance(job := self.channel.receive()[0], Job):
            done = Done(self._unusable or self._run(job))
            if job.last or not self.channel.send(done):
                last = done
        used = libraries.imported() - preloaded
        failure = self._finish(failed=bool(last and last.failure))
        loaded = cuda.loaded()
        contexts = tuple(map(cuda.uuid_of, cuda.active_contexts())) if loaded else ()
        self._leave(Leaving(last, failure, loaded, contexts, used))

    def _run(self, job: Job) -> Failure | None:
        failure = None
        try:
            os.environ[OUTPUT_VARIABLE] = job.output_dir
            (function, args, kwargs), namespaces = values.load_request(Path(job.folder, REQUEST_FILE))
            self._namespaces += namespaces
            logs.forward(self._start.logging, self.channel)  # again, in place of handlers that imports have added
            value = function(*args, **kwargs)
            if os.getpid() == self._pid:
                values.dump_result(value, Path(job.folder, VALUE_FILE), borrow=job.temporary)
        except TransportError as error:
            failure = failures.describe_transport(error)
        except BaseException as error:
            if os.getpid() != self._pid:
                os._exit(error.code or 0 if isinstance(error, SystemExit) and not isinstance(error.code, str) else 1)
            failure = failures.describe(error)
        if os.getpid() != self._pid:  # a fork made by the stage has run past the end of its function
            os._exit(0)
        return failure

    def _finish(self, *, failed: bool) -> Failure | None:
        failure = None
        try:
            threads.wait(os.environ.get(OUTPUT_VARIABLE, os.devnull), _tell, failed=failed)
        except threads.UnfinishedError as error:
            failure = Failure("transport", str(error))
        try:
            finishing.finish(self._namespaces)
        except OSError as error:
            failure = Failure("transport", f"could not finish writing a file that it left open: {error}")
        return failure

    def _announce_child(self) -> None:
        """Wait while the caller takes the baselines of devices that a child could reach. It then closes the pipe."""
        with contextlib.suppress(OSError):
            ours, theirs = os.pipe()
            self.channel.send(Spawning(), [theirs])
            os.close(theirs)
            readable([ours], _SPAWN_PATIENCE)
            os.close(ours)

    def _leave(self, leaving: Leaving) -> None:
        if self.channel.send(leaving):
            self.channel.receive()  # the caller reads the device once more while we are still on it
            return
        draft = Path(self._start.folder, LEAVING_FILE + ".draft")
        draft.write_bytes(pickle.dumps(leaving))
        draft.rename(draft.with_name(LEAVING_FILE))


def _tell(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"vacate: {text}", file=sys.stderr)


def prepare_template() -> None:
    """Do once, in the template, what every worker would otherwise do for itself."""
    libraries.is_library_path(os.sep)
    values.touch_pages()
    spawning.install()


def _touch_pages_while_idle(channel: Channel) -> None:
    """Until it is needed, run some of a job's code. A fork's first touch of each page is most of that code's cost."""
    steps: tuple[Callable[[], object], ...] = (
        time.tzset,
        threading.enumerate,
        logs.snapshot,
        lambda: pickle.loads(pickle.dumps(Leaving(Done(None), None, cuda.loaded(), (), libraries.imported()))),
        values.touch_pages,
        finishing.touch_pages,
    )
    for step in steps:
        if not readable([channel.fileno()], 0):
            step()


def _reseed() -> None:
    """NumPy's global generator is the same in every fork, unlike Python's own. So are some frameworks'."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    for framework in frameworks.in_use():
        framework.reseed()


def _take_streams(fds: list[int]) -> None:
    for target, fd, name in zip((1, 2), fds, ("stdout", "stderr"), strict=True):
        os.dup2(fd, target)
        os.close(fd)
        unbuffered = io.FileIO(target, "w", closefd=False)
        setattr(sys, name, io.TextIOWrapper(unbuffered, "utf-8", "backslashreplace", write_through=True))
    faulthandler.enable(2)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _become_like_the_caller(start: Start, inherited: dict[str, str]) -> None:
    env = importing.with_import_effects(start.env)
    for name in inherited.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env.items() - inherited.items())
    time.tzset()
    tempfile.tempdir = None
    sys.path[:], sys.argv[:] = start.path, start.argv
    sys.setrecursionlimit(start.recursion_limit)
    if start.umask is not None:
        os.umask(start.umask)
    if start.cwd is not None:
        os.chdir(start.cwd)
    environment.install()
