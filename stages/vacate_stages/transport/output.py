"""Relay what a stage prints to the caller's streams, live."""

import codecs
import contextlib
import fcntl
import io
import os
import sys
import termios
import tty

from ..process.channel import readable
from ..process.descriptors import adopt

_CHUNK = 1 << 16
_TAIL_BYTES, _TAIL_LINES = 8192, 20


class Relay:
    """Carries one stream. If the caller's is a terminal, so is the stage's, and progress bars draw."""

    def __init__(self, name: str) -> None:
        self._name, self._tail = name, b""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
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
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        stream = getattr(sys, self._name)  # looked up each time: notebooks and test runners swap it
        with contextlib.suppress(Exception):  # a broken stream loses the prints, not the stage
            if type(stream) is io.TextIOWrapper and codecs.lookup(stream.encoding).name == "utf-8":
                stream.flush()
                stream.buffer.write(data)
            elif text := self._decoder.decode(data, final=not data):
                encoding = getattr(stream, "encoding", None) or "utf-8"
                stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()

    def last_lines(self) -> str:
        """A progress bar counts as its last state."""
        lines = (line.rstrip().rpartition("\r")[2] for line in self._tail.decode(errors="replace").split("\n"))
        return "\n".join(list(filter(None, lines))[-_TAIL_LINES:])

    def drain(self) -> None:
        while readable([self.fileno()], 0):
            self.pump()

    def close(self) -> None:
        self._outlet.close()
        self.inlet.close()


def _terminal_like(stream: io.TextIOBase) -> tuple[int, int] | None:
    try:
        size = fcntl.ioctl(stream.fileno(), termios.TIOCGWINSZ, bytes(8))
        outlet, inlet = os.openpty()
    except (OSError, ValueError, AttributeError, TypeError):
        return None
    tty.setraw(inlet)
    fcntl.ioctl(inlet, termios.TIOCSWINSZ, size)
    return outlet, inlet
