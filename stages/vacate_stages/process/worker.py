"""Run a worker's jobs, one after another, and leave through ``os._exit``.

Success is a complete result, not an exit code: a normal shutdown takes seconds, and after
TensorFlow Transform it ends in a segfault.
"""

import contextlib
import decimal
import faulthandler
import importlib
import io
import os
import pickle
import random
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from .. import frameworks, users_code
from ..frameworks import cuda
from ..limits import environment
from ..locating import line_profile, stack_dumps
from ..messages import (
    LEAVING_FILE,
    OUTPUT_VARIABLE,
    Accepted,
    Done,
    Failure,
    Fallback,
    Finish,
    Grew,
    Importing,
    Job,
    Leaving,
    Progress,
    Sealed,
    Start,
)
from ..preload import importing, libraries
from ..reads import recording
from ..transport import displays, failures, logs, output, values, warning_relay
from . import counting, coverage_relay, debugging, finishing, handling, reaper, tagging, threads, writers
from .channel import Channel, readable
from .growth import Growth
from .jobs import Jobs
from .restarts import Restarts
from .warm_idling import WarmIdling

_current: "_Worker | None" = None  # for the functions below, which a stage's own code calls


def progress(text: str, done: int | None = None, total: int | None = None) -> None:
    """Tell the caller how far the stage has come."""
    if _current:
        _current.channel.send(Progress(text, done, total))


def offer_fallback(env: dict[str, str], text: str) -> None:
    if _current:
        _current.channel.send(Fallback(env, text))


def leave_after_this_job() -> None:
    """The job's value or exception then waits for the verdict, even if the worker was to stay."""
    if _current:
        _current.must_leave = True


def before_leaving(callback: Callable[[], None]) -> None:
    """Call it after the last job, before threads are awaited. What it raises fails the stage."""
    if _current:
        _current.last_callbacks.append(callback)


def fail_now(error: BaseException) -> NoReturn:
    """From any thread, during a job or between two: end the worker, with this as the stage's failure."""
    assert _current
    _current.leave(Leaving(None, failures.describe(error), False, (), frozenset(), waits=False))
    os._exit(1)


def check_growth(seconds: float, before_waiting: Callable[[], object] = lambda: None) -> None:
    """After `seconds` of work within a job. If that work has passed a budget, the worker is ended during this call."""
    if _current:
        _current.check_growth(seconds, before_waiting)


def passed_descriptors() -> dict[int, int]:
    """The descriptors that the caller passed to this worker, by the number that each has in the caller."""
    return _current.descriptors if _current else {}


def serve(channel: Channel, supervisor: int) -> None:
    global _current
    reaper.die_with_parent()
    if os.getppid() != supervisor:
        return
    os.setpgid(0, 0)  # so that a stage's `kill 0` stays among its own
    signal.pthread_sigmask(signal.SIG_UNBLOCK, handling.WARNINGS)
    _reseed()
    stack_dumps.install()
    inherited, preloaded = dict(os.environ), libraries.imported()
    _touch_pages_while_idle(channel)
    start, fds = channel.receive()
    if start is not None:
        _current = _Worker(channel, start, fds, inherited)
        _current.serve(preloaded)


class _Worker:
    def __init__(self, channel: Channel, start: Start, fds: list[int], inherited: dict[str, str]) -> None:
        self.channel, self._start = channel, start
        self.descriptors = dict(zip(start.descriptors, fds[2:], strict=True))
        self.must_leave = False
        self.last_callbacks: list[Callable[[], None]] = []
        # Logging is set up again after imports, in place of any handlers that they have added.
        self._jobs = Jobs(lambda: logs.forward(start.logging, channel), writers.watch)
        self._growth, self._idling = Growth(), start.keep_warm and WarmIdling(start.keep_warm)
        self._tag = tagging.tag_this_process(start.token)
        channel.send(Accepted())
        _take_streams(fds[:2])
        sys.stdin, self._warnings = debugging.Input(channel), warning_relay.Forwarder(channel.send)
        self._coverage: coverage_relay.Meter | None = None
        importing.on_first_slow_library(lambda name: channel.send(Importing(name)))
        self._unusable: Failure | None = None
        self._restarts: Restarts | None = None
        self._noter: recording.Noter | None = None
        self._marker = output.Marker() if start.marks_items else None
        try:
            _become_like_the_caller(start, inherited)
            self._restarts = Restarts(self._jobs)
            recording.install_in_child()
            logs.forward(start.logging, channel)
            self._coverage = coverage_relay.Meter(start.coverage) if start.coverage else None
            if start.has_display:
                displays.forward(channel)
            for name in start.preload:
                importlib.import_module(name)
        except BaseException as error:
            self._unusable = failures.describe(error)

    def serve(self, preloaded: frozenset[str]) -> None:
        last: Done | None = None
        invited, answered = True, 0
        run = self._profile if environment.PROFILE in self._start.env else self._run
        while last is None:
            # The job that loads it and the first call are always served, or it might never get anything done.
            if self._idling and answered > 1 and not (invited := self._idling.wait_for_job(self.channel)):
                break
            if not isinstance(job := self.channel.receive()[0], Job):
                break
            began = time.monotonic()
            if job.warning_filters is not None:
                self._warnings.apply(job.warning_filters)
            answer = self._unusable or run(job)
            done = Done(answer, after_sigterm=handling.had_sigterm, generators=self._jobs.generator_states)
            if self.must_leave or self._must_end_after(job, done):
                last = done
            else:
                if self._idling:
                    self._idling.note_sources()
                    self._send_coverage()
                done = done._replace(began=began, ended=time.monotonic())
                self.check_growth(done.ended - began, items=answered)
                last, answered = None if not self.must_leave and self.channel.send(done) else done, answered + 1
        used = libraries.imported() - preloaded
        failure = self._finish(failed=bool(last and last.failure))
        self._send_coverage()
        loaded = cuda.loaded()
        contexts = tuple(map(cuda.uuid_of, cuda.active_contexts())) if loaded else ()
        drawn = frozenset(self._jobs.borrower.drawn)
        self.leave(Leaving(last, failure, loaded, contexts, used, waits=invited, drawn=drawn))

    def _profile(self, job: Job) -> Sealed | Failure:
        line_profile.start()
        try:
            return self._run(job)
        finally:
            line_profile.stop()

    def _run(self, job: Job) -> Sealed | Failure:
        if not job.watching:
            return self._jobs.run(job)
        self._noter = self._jobs.noter = self._noter or recording.Noter(job.watching, self._start.env)
        self._noter.begin_job(job.watching)
        if self._marker and job.item is not None:
            finishing.flush_native_streams()
            self._marker.mark(job.item)
        answer = self._jobs.run(job)
        self._noter.end_job()
        return answer

    def _send_coverage(self) -> None:
        if self._coverage:
            self.channel.send(self._coverage.so_far())

    def check_growth(
        self, seconds: float, before_waiting: Callable[[], object] = lambda: None, items: int = -1
    ) -> None:
        if self._growth.noticed(seconds):
            before_waiting()
            self._pause(Grew(items, self._growth.pools))

    def _finish(self, *, failed: bool) -> Failure | None:
        failure = None
        try:
            for callback in self.last_callbacks:
                callback()
        except BaseException as error:
            failure = failures.describe(error)
        finishing.end_idle_pools()
        folder = self._jobs.history[-1].output_dir if self._jobs.history else os.devnull
        if (died := threads.wait(_tell, failed=failed)) and os.path.isdir(folder):
            text = f"returned, and then its thread {died[0]}, so output_dir() may be incomplete"
            failure = Failure("transport", f"{text}. See stderr for the traceback")
        try:
            self._jobs.close()
            finishing.finish(list(self._jobs.namespaces.values()))
        except OSError as error:
            failure = Failure("transport", f"could not finish writing a file that it left open: {error}")
        if not (failed or failure) and (unfinished := writers.wait_for_children(folder, _tell)):
            failure = Failure(
                "transport",
                f"returned, but {unfinished} was still at work {writers.PATIENCE_SECONDS:g} s later and had to be "
                "ended, so output_dir() may be incomplete. Wait for that process, or end it, before returning",
            )
        if not (failed or failure) and (fault := self._jobs.handed_on.fault()):
            failure = Failure("transport", fault)
        if self._noter:
            self._noter.end_job(last=True)
        return failure

    def _must_end_after(self, job: Job, done: Done) -> bool:
        if job.last or (done.failure and (job.last_if_failed or done.failure.kind not in ("raised", "transport"))):
            return True
        if not job.own_output:
            return False
        if (
            self._restarts and self._restarts.have_run_a_job()
        ):  # its trainer would take the dead ranks for the next job's
            return True
        # Only a worker's end closes files, and waits for threads and children.
        if os.access(job.output_dir, os.F_OK):
            at_work = bool(
                threads.at_work() or writers.has_open_file(job.output_dir) or writers.children(job.output_dir)
            )
        else:
            at_work = bool(threads.at_work()) and any(map(self._jobs.mentions, ("output_dir", OUTPUT_VARIABLE)))
        if at_work:
            _tell("something is still at work in output_dir(), so this worker ends and the next job loads again")
        return at_work

    def _pause(self, message: Grew | Leaving) -> bool:
        """Send it, and wait while the caller reads the devices. The usual channel may have jobs waiting in it."""
        try:
            ours, theirs = Channel.pair()
        except OSError:
            return self.channel.send(message)
        with contextlib.closing(ours):
            with contextlib.closing(theirs):
                sent = self.channel.send(message, [theirs.fileno()])
            while question := ours.receive()[0]:
                if isinstance(question, Finish):
                    self.must_leave = True
                else:
                    ours.send(counting.count(question))
        return sent

    def leave(self, leaving: Leaving) -> None:
        if self._pause(leaving) if leaving.waits else self.channel.send(leaving):
            return
        draft = Path(self._start.folder, LEAVING_FILE + ".draft")
        draft.write_bytes(pickle.dumps(leaving))
        draft.rename(draft.with_name(LEAVING_FILE))


def _tell(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"vacate: {text}", file=sys.stderr)


def prepare_template() -> None:
    """Do once, in the template, what every worker would otherwise do for itself."""
    users_code.look_ahead()
    values.touch_pages()


def _touch_pages_while_idle(channel: Channel) -> None:
    """Until it is needed, run some of a job's code. A fork's first touch of each page is most of that code's cost."""
    steps: tuple[Callable[[], object], ...] = (
        time.tzset,
        threading.enumerate,
        logs.snapshot,
        lambda: pickle.loads(pickle.dumps(Leaving(Done(Sealed("")), None, cuda.loaded(), (), libraries.imported()))),
        lambda: Jobs(time.tzset),
        lambda: signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT)),
        lambda: pickle.dumps(random.getstate()),
        decimal.getcontext,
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
    for name, value in env.items() - inherited.items():
        os.environ[name] = value
    users_code.read_variable()
    time.tzset()
    tempfile.tempdir = None
    sys.path[:], sys.argv[:] = start.path, start.argv
    sys.setrecursionlimit(start.recursion_limit)
    if start.umask is not None:
        os.umask(start.umask)
    if start.cwd is not None:
        os.chdir(start.cwd)
    environment.install()
