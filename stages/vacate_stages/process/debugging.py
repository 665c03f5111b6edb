"""Let a debugger in a worker read the caller's standard input. To all other code, a stage's input is empty."""

import io
import os
import sys
from collections.abc import Callable
from typing import Any

from ..messages import Prompt
from .channel import Channel, readable
from .descriptors import Private


class Input(io.TextIOWrapper):
    """The worker's sys.stdin."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(io.BufferedReader(io.FileIO(0, closefd=False)), "utf-8")
        self._channel = channel

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        if sys._getframe(1).f_globals.get("__name__") not in ("cmd", "pdb", "code"):
            return super().readline(size)
        ours, theirs = os.pipe()
        self._channel.send(Prompt(), [theirs])
        os.close(theirs)
        with open(ours, encoding="utf-8", errors="replace") as answer:
            return answer.read()


class Prompts:
    """Reads a debugger's input in the caller. It never blocks on a terminal, so Ctrl-C and a death get through."""

    def __init__(self, on_answer: Callable[[], None]) -> None:
        self.waiting: list[Private] = []
        self._on_answer = on_answer

    def fileno(self) -> int:
        return _terminal() if self.waiting else -1

    def add(self, pipe: Private) -> None:
        self.waiting.append(pipe)
        if _terminal() < 0:
            self.answer()

    def answer(self) -> None:
        """With several stages in a debugger, the line goes to whichever reads it first."""
        terminal, line = _terminal(), b""
        if terminal >= 0 and not readable([terminal], 0):
            return
        try:
            line = os.read(terminal, 4096) if terminal >= 0 else f"{input()}\n".encode(errors="replace")
        except Exception:  # as at the end of its input, the debugger then quits
            line = b""
        finally:
            pipe = self.waiting.pop(0)
            try:
                os.write(pipe.fd, line)
            except OSError:
                pass
            finally:
                pipe.close()
        self._on_answer()

    def close(self) -> None:
        while self.waiting:
            self.waiting.pop().close()


def _terminal() -> int:
    stream: Any = sys.stdin
    try:
        return int(stream.fileno()) if stream.isatty() else -1
    except (AttributeError, OSError, ValueError):
        return -1
