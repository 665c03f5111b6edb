"""The caller's side of `answering`: reach one process of a stage, and put questions to it."""

import contextlib
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from vacate_monitors import processes
from vacate_monitors.inquiry import Conversation, Verb
from vacate_monitors.processes import Process

from .. import probe
from . import answering, reaper

_SECONDS_TO_PICK_UP, _SECONDS_TO_ANSWER = 0.25, 5.0


class Witnesses:
    def __init__(self, contexts: Callable[[], Path]) -> None:
        """`contexts` gives the folder that keeps the sizes of contexts."""
        self._contexts = contexts

    def context_cost(self, device: str) -> int | None:
        return probe.known_context(self._contexts(), device)

    def note_context_cost(self, device: str, size: int) -> None:
        probe.note_context(self._contexts(), device, size)

    @contextlib.contextmanager
    def call(self, process: Process, device: str) -> Iterator[Conversation]:
        connection = self._connect(process)

        def ask(verb: Verb, size: int = 0) -> int | None:
            if connection is None:
                return None
            try:
                connection.send(answering.QUESTION.pack(verb.encode(), size, device[4:].encode()), socket.MSG_NOSIGNAL)
                answer = connection.recv(answering.ANSWER.size)
            except OSError:
                answer = b""
            if not answer:  # a late answer must not pass for that of the next question
                connection.close()
                return None
            number: int = answering.ANSWER.unpack(answer)[0]
            return number if number >= 0 else None

        try:
            yield ask
        finally:
            if connection:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)  # a fork of ours may have a copy of it
                connection.close()

    def _connect(self, process: Process) -> socket.socket | None:
        if not processes.catches(process.pid, answering.SIGNAL):
            return None
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(answering.address(process.pid))
            listener.listen()
            listener.settimeout(_SECONDS_TO_PICK_UP / 5)
            for _ in range(5):  # one that comes just before a blocking call does not interrupt it
                reaper.send(process, answering.SIGNAL)
                with contextlib.suppress(TimeoutError):
                    connection = listener.accept()[0]
                    if answering.peer_of(connection)[0] == process.pid:
                        connection.settimeout(_SECONDS_TO_ANSWER)
                        return connection
                    connection.close()
                if not processes.still_alive(process):
                    break
        return None
