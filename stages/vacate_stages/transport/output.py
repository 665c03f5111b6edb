"""Relay what a stage prints to the caller's streams, live."""

import codecs
import contextlib
import fcntl
import functools
import io
import os
import re
import sys
import termios
import tty
from typing import Protocol

from ..process.channel import readable
from ..process.descriptors import Private, adopt

_CHUNK = 1 << 16
_TAIL_BYTES, _TAIL_LINES = 8192, 20
_MARK, _START_OF_A_MARK = re.compile(rb"\0\x1b(\d{1,18})\x1b"), re.compile(rb"\0(\x1b\d{0,18})?\Z")


class Listener(Protocol):
    """Takes one worker's output in place of the caller's streams. `item` is that of a map."""

    def hear(self, stream: str, data: bytes, item: int | None) -> None: ...

    def note(self, text: str, item: int | None) -> None:
        """A log record or a warning, which the caller's own handlers show."""

    def flush(self) -> None:
        """Show an unfinished line now, since it is a prompt."""

    def close(self) -> None: ...


class CallersStream:
    def __init__(self, name: str) -> None:
        self._name, self._decoder = name, codecs.getincrementaldecoder("utf-8")(errors="replace")

    def write(self, data: bytes) -> None:
        """Take some output. Empty data means that the stream has ended."""
        stream = getattr(sys, self._name)  # looked up each time: notebooks and test runners swap it
        with contextlib.suppress(Exception):  # a broken stream loses the prints, not the stage
            if type(stream) is io.TextIOWrapper and codecs.lookup(stream.encoding).name == "utf-8":
                stream.flush()
                stream.buffer.write(data)
            elif text := self._decoder.decode(data, final=not data):
                encoding = getattr(stream, "encoding", None) or "utf-8"
                stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()


class Relay:
    """Carries one stream. If the caller's is a terminal, so is the stage's, and progress bars draw."""

    def __init__(self, name: str, listener: Listener | None, has_marks: bool) -> None:
        self._has_marks = has_marks
        self._name, self._listener, self._stream = name, listener, CallersStream(name)
        self._tail = self._held = b""
        self._item: int | None = None
        self._outlet, self.inlet = map(adopt, _terminal_like(getattr(sys, name)) or os.pipe())

    def fileno(self) -> int:
        return self._outlet.fd

    def pump(self) -> None:
        try:
            data = os.read(self._outlet.fd, _CHUNK)
        except OSError:  # a terminal's way to say that its other end is closed
            data = b""
        if not data:
            self._outlet.close()
            return self._pass_on(self._held)
        if not self._has_marks:
            return self._pass_on(data)
        first, *marked = _MARK.split(self._held + data)
        for item, text in ((self._item, first), *zip(marked[::2], marked[1::2], strict=True)):
            self._item, unfinished = None if item is None else int(item), _START_OF_A_MARK.search(text)
            self._held = unfinished[0] if unfinished else b""
            self._pass_on(text.removesuffix(self._held))

    def _pass_on(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        if self._listener is None:
            self._stream.write(data)
        elif data:
            self._listener.hear(self._name, data, self._item)

    def last_lines(self) -> str:
        lines = map(last_state, self._tail.split(b"\n"))
        return b"\n".join(list(filter(None, lines))[-_TAIL_LINES:]).decode(errors="replace")

    def drain(self) -> None:
        while readable([self.fileno()], 0):
            self.pump()

    def close(self) -> None:
        self._outlet.close()
        self.inlet.close()


def last_state(line: bytes) -> bytes:
    """What a terminal would show in the end of a line that a progress bar has drawn again and again."""
    return line.rstrip(b"\r").rpartition(b"\r")[2]


class Marker:
    """In a worker: says in its streams which item's output follows, since the caller reads them later."""

    def __init__(self) -> None:
        self._streams = [Private(functools.partial(os.dup, fd)) for fd in (1, 2)]  # the stage may redirect its own

    def mark(self, item: int) -> None:
        for stream in self._streams:
            with contextlib.suppress(OSError):
                if stream.intact():
                    os.write(stream.fd, b"\0\x1b%d\x1b" % item)


def _terminal_like(stream: io.TextIOBase) -> tuple[int, int] | None:
    try:
        size = fcntl.ioctl(stream.fileno(), termios.TIOCGWINSZ, bytes(8))
        outlet, inlet = os.openpty()
    except (OSError, ValueError, AttributeError, TypeError):
        return None
    tty.setraw(inlet)
    fcntl.ioctl(inlet, termios.TIOCSWINSZ, size)
    return outlet, inlet
