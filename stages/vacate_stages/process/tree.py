"""The caller's handle on one worker and all that it starts: send it jobs, listen to it, and wait for its end."""

import collections
import contextlib
import os
import pickle
import re
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vacate_monitors import processes
from vacate_monitors.processes import Process

from ..messages import (
    LEAVING_FILE,
    Accepted,
    Begin,
    Counted,
    CountRequest,
    Covered,
    Deadline,
    Done,
    Ended,
    Fallback,
    Finish,
    Grew,
    Importing,
    Job,
    KeepWarm,
    Leaving,
    Log,
    Progress,
    Prompt,
    Shown,
    Signal,
    Start,
    Stop,
    Warned,
)
from ..transport import displays, logs, warning_relay
from ..transport.output import Listener, Relay
from . import coverage_relay, debugging, tagging
from .channel import Channel, readable
from .descriptors import adopt
from .launcher import IdleWorker

_LEAVING_SECONDS = 5.0
_COUNTING_SECONDS = 10.0


@dataclass(frozen=True)
class Setup:
    """What a worker is started with."""

    folder: Path  # where it leaves its last message if the stage has closed its channel
    temporary: bool  # the folder is removed if the caller dies
    env: Mapping[str, str]
    preload: tuple[str, ...]
    keep_open: Sequence[int]  # the supervisor holds these until the tree is dead
    descriptors: Sequence[int]  # the worker gets copies of these
    before_relaying: Callable[[], None]  # what follows runs the user's streams and handlers, and may block
    on_progress: Callable[[str, int | None, int | None], None]
    on_growth: Callable[[Grew], Literal["go on", "leave", "stay paused"]]
    on_importing: Callable[[str], None]
    keep_warm: KeepWarm | None = None
    ended: str | None = None  # a file for the supervisor to make once the tree is dead
    listener: Listener | None = None  # the tree closes it
    marks_items: bool = False


class ProcessTree:
    """`signal` and `stop` may be called from any thread until `close`. The rest is for one thread at a time."""

    def __init__(self, worker: IdleWorker) -> None:
        self.pids = worker.pids
        self.accepted = False  # if the tree ends before this is set, the idle worker had died and has run nothing
        self.done: collections.deque[Done] = collections.deque()  # in the order of the jobs
        self.leaving: Leaving | None = None
        self.fallback: Fallback | None = None
        self.ended: Ended | None = None
        self.known: Iterable[Process] = ()  # its processes when they were last seen
        self._worker = worker
        self._token = uuid.uuid4().hex
        self._relays: list[Relay] = []
        self._pause: Channel | None = None  # while the worker waits for us
        self._listener: Listener | None = None
        self._items: collections.deque[int | None] = collections.deque()  # of the jobs that are not yet done
        self._begun = False
        self.prompts = debugging.Prompts(self._resume_deadline)
        self.resumed_at = 0.0  # when a debugger was last answered, after which the timeout counts anew
        self._deadline: float | None = None
        self._filters: list[object] | None = None

    def start(self, setup: Setup) -> None:
        self._setup, self._listener = setup, setup.listener
        for name in ("stdout", "stderr"):
            self._relays.append(Relay(name, setup.listener, setup.marks_items))
        start = self._start_message()
        self._begun = True
        begin = Begin(str(setup.folder) if setup.temporary else None, setup.ended)
        if self._worker.supervisor.send(begin, setup.keep_open):
            self._worker.channel.send(start, [*(relay.inlet.fd for relay in self._relays), *setup.descriptors])
        for relay in self._relays:
            relay.inlet.close()

    def send(self, message: Job | Finish) -> bool:
        """Send the worker a job, or the word to finish. False if it was no longer there to get it."""
        if isinstance(message, Job) and self._filters != warnings.filters:
            self._filters, message = list(warnings.filters), message._replace(warning_filters=warning_relay.snapshot())
        self._items.append(message.item if isinstance(message, Job) else None)
        return self._worker.channel.send(message)

    def set_deadline(self, seconds: float | None) -> None:
        """Have the supervisor end the tree after this long, even if the caller is suspended by then."""
        self._deadline = seconds
        self._worker.supervisor.send(Deadline(seconds))

    def _resume_deadline(self) -> None:
        self.resumed_at = time.monotonic()
        self.set_deadline(self._deadline)

    def listen(self, timeout: float | None) -> bool:
        """Wait up to `timeout` for news, and pass on what the stage has printed or logged. True if any came."""
        worker, supervisor = self._worker.channel, self._worker.supervisor
        ready = readable(
            [worker.fileno(), supervisor.fileno(), self.prompts.fileno(), *map(Relay.fileno, self._relays)], timeout
        )
        for relay in self._relays:
            if relay.fileno() in ready:
                if not self.leaving:
                    self._setup.before_relaying()
                relay.pump()
        if self.prompts.fileno() in ready:
            self.prompts.answer()
        if worker.fileno() in ready:
            self._hear_worker()
        if supervisor.fileno() in ready:
            self._hear_end()
        return bool(ready)

    def wait_for_end(self, timeout: float) -> None:
        """Wait up to that long for the tree to end. It reads nothing, so any thread may call it."""
        readable([self._worker.supervisor.fileno()], timeout)

    def has_ended(self) -> bool:
        """Whether the tree has ended, also if `listen` has yet to hear of that. Any thread may call it."""
        return bool(readable([self._worker.supervisor.fileno()], 0) or self.ended)

    def last_lines(self) -> str:
        """The last lines of its standard error, or else of its standard output."""
        return next(filter(None, map(Relay.last_lines, reversed(self._relays))), "")

    def count(self, device: str, context: int | None, *, may_measure: bool) -> Counted | None:
        """Ask a worker that has paused what it holds on a device. None if it does not say in time."""
        if (pause := self._pause) is None or not pause.send(CountRequest(device[4:], context, may_measure)):
            return None
        if not readable([pause.fileno()], _COUNTING_SECONDS):
            self.let_go_on()  # a late answer must not pass for that of the next question
            return None
        counted: Counted | None = pause.receive()[0]
        return counted

    def let_go_on(self) -> None:
        pause, self._pause = self._pause, None
        if pause:
            pause.close()

    def signal(self, number: int, pids: Sequence[int] = ()) -> None:
        """By default it is for the worker."""
        self._worker.supervisor.send(Signal(number, tuple(pids) or (self.pids.worker,)))

    def stop(self) -> None:
        self._worker.supervisor.send(Stop())

    def wait_until_dead(self, *, politely: bool = False) -> None:
        """End the tree if it still lives. `politely` first gives a worker that was let go a moment to do so."""
        patience = time.monotonic() + _LEAVING_SECONDS * politely
        while not self.ended and (left := patience - time.monotonic()) > 0:
            self.listen(left)
        if self._begun and not self.ended:
            self.stop()
            while not self.ended:
                self.listen(None)

    def close(self) -> None:
        """Return the supervisor, once the tree is dead."""
        try:
            self.wait_until_dead()
        finally:
            self.prompts.close()
            self.let_go_on()
            for relay in self._relays:
                relay.close()
            if self._listener:
                self._listener.close()
            self._worker.give_back(reusable=self.ended is not None and not self.ended.supervisor_died)

    def _hear_worker(self) -> None:
        message, fds = self._worker.channel.receive()
        if message is None:
            self._worker.channel.close()
        elif isinstance(message, Done):
            self.done.append(message)
            self._items.popleft()
        elif isinstance(message, Accepted):
            self.accepted = True
        elif isinstance(message, Log):
            self._setup.before_relaying()
            logs.deliver(message)
            self.note(logs.text_of(message))
        elif isinstance(message, Warned):
            self._setup.before_relaying()
            warning_relay.deliver(message)
            self.note(f"{message.filename}:{message.line}: {message.categories[0][1]}: {message.text}")
        elif isinstance(message, Covered):
            coverage_relay.deliver(message)
        elif isinstance(message, Importing):
            self._setup.on_importing(message.library)
        elif isinstance(message, Prompt) and fds:
            self._setup.before_relaying()
            self._worker.supervisor.send(Deadline(None))
            for relay in self._relays:
                relay.drain()
            if self._listener:
                self._listener.flush()
            self.prompts.add(adopt(fds[0]))
        elif isinstance(message, Shown) and fds:
            self._setup.before_relaying()
            with contextlib.closing(adopt(fds[0])):
                for relay in self._relays:
                    relay.drain()
                displays.deliver(message)
        elif isinstance(message, Progress):
            self._setup.before_relaying()
            self._setup.on_progress(message.text, message.done, message.total)
        elif isinstance(message, Fallback):
            self.fallback = message
        elif isinstance(message, Grew | Leaving):
            self.let_go_on()
            self._pause = Channel(fds[0]) if fds else None
            if isinstance(message, Leaving):
                self.leaving = message
            elif (answer := "go on" if self.ended else self._setup.on_growth(message)) != "stay paused":
                if answer == "leave" and self._pause:
                    self._pause.send(Finish())
                self.let_go_on()

    def note(self, text: str) -> None:
        """Add it to the log, if one is kept."""
        if self._listener:
            self._listener.note(text, self._items[0] if self._items else None)

    def _hear_end(self) -> None:
        self.ended = self._worker.supervisor.receive()[0] or self._end_without_help()
        while readable([self._worker.channel.fileno()], 0):
            self._hear_worker()
        for relay in self._relays:
            relay.drain()
        if self.leaving is None:
            with contextlib.suppress(FileNotFoundError):
                self.leaving = pickle.loads((self._setup.folder / LEAVING_FILE).read_bytes())
                (self._setup.folder / LEAVING_FILE).unlink()

    def _end_without_help(self) -> Ended:
        """The supervisor and the template are both dead, so it falls to us."""
        began = time.monotonic()
        # A worker that never answered may have died long ago, and its PID may be another program's by now.
        strays = tagging.end_tagged(self._token, self.known if self.accepted else ())
        return Ended(None, tuple(strays), began, supervisor_died=True)

    def _start_message(self) -> Start:
        setup = self._setup
        try:
            cwd: str | None = os.getcwd()
        except FileNotFoundError:
            cwd = None
        umask = re.search(rb"Umask:\s+(\d+)", processes.read_file("self", "status"))  # os.umask can only swap it
        return Start(
            token=self._token,
            folder=str(setup.folder),
            cwd=cwd,
            path=[os.fspath(entry) for entry in sys.path],
            argv=list(sys.argv),
            env={**setup.env, tagging.VARIABLE: self._token},
            umask=int(umask[1], 8) if umask else None,
            recursion_limit=sys.getrecursionlimit(),
            preload=setup.preload,
            logging=logs.snapshot(),
            descriptors=tuple(setup.descriptors),
            keep_warm=setup.keep_warm,
            coverage=coverage_relay.settings(),
            has_display=displays.are_shown(),
            marks_items=setup.marks_items,
        )
