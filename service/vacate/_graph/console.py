"""Pass on what a graph's stages print, and keep it in their logs.

While one worker runs, its output goes through as it is. While several do, each line is whole and has its stage's label.
"""

import threading
from pathlib import Path

from vacate_stages.transport import exceptions
from vacate_stages.transport.output import CallersStream, last_state

from .._core.spec import StageSpec
from .._errors import VacateError
from .._store.logs import LogWriter
from .._text import plain

_LONGEST_LINE = 1 << 16
_STREAMS = ("stdout", "stderr")


class Console:
    def __init__(self, run_folder: Path) -> None:
        self.lock, self.workers = threading.Lock(), 0
        self._folder, self._streams = run_folder, {name: CallersStream(name) for name in _STREAMS}
        self._mid_line: dict[str, object] = {}  # by stream, whose unfinished line it shows

    def output_of(self, spec: StageSpec, attempt: str) -> "StageOutput":
        return StageOutput(self, spec, LogWriter(self._folder, attempt, spec.name, spec.label))

    def show(self, stream: str, data: bytes, owner: object) -> None:
        """Print it. The caller must hold the lock."""
        if self._mid_line.pop(stream, owner) is not owner:
            data = b"\n" + data
        if not data.endswith(b"\n"):
            self._mid_line[stream] = owner
        self._streams[stream].write(data)

    def is_mid_line(self, stream: str, owner: object) -> bool:
        return self._mid_line.get(stream) is owner


class StageOutput:
    def __init__(self, console: Console, spec: StageSpec, log: LogWriter) -> None:
        self._console, self._spec, self._log = console, spec, log

    def listener(self) -> "_WorkerOutput":
        return _WorkerOutput(self._console, plain(self._spec.label or self._spec.name), self._log)

    def close(self, error: BaseException | None) -> None:
        self._log.close()
        if error is not None and self._log.exists:
            text = f"Its log is {self._log.path}."
            if isinstance(error, VacateError) and len(error.args) == 1:
                error.args = (f"{error.args[0]}\n{text}",)
            else:
                exceptions.add_note(error, f"vacate: {text[0].lower()}{text[1:]}")


class _WorkerOutput:
    def __init__(self, console: Console, label: str, log: LogWriter) -> None:
        self._console, self._label, self._log = console, label, log
        self._unfinished = dict.fromkeys(_STREAMS, b"")  # each stream's last line so far
        self._unshown = dict.fromkeys(_STREAMS, b"")  # the end of that, as far as it has not gone through
        self._items: dict[str, int | None] = dict.fromkeys(_STREAMS)
        with console.lock:
            console.workers += 1

    def hear(self, stream: str, data: bytes, item: int | None) -> None:
        if item != self._items[stream]:
            self._end_line(stream)
            self._items[stream] = item
        *lines, rest = (self._unfinished[stream] + data).split(b"\n")
        self._unfinished[stream] = rest[rest.rstrip(b"\r").rfind(b"\r") + 1 :]
        self._keep(lines, item)
        with self._console.lock:
            if self._console.workers == 1:
                self._console.show(stream, self._unshown[stream] + data, self)
                self._unshown[stream] = b""
            else:
                self._show_whole(stream, lines, data)
        if len(self._unfinished[stream]) > _LONGEST_LINE:
            self._end_line(stream)

    def _show_whole(self, stream: str, lines: list[bytes], data: bytes) -> None:
        if lines and self._console.is_mid_line(stream, self):  # its start went through while it was alone
            self._console.show(stream, self._unshown[stream] + data[: data.index(b"\n") + 1], self)
            lines = lines[1:]
        if lines:
            item = self._items[stream]
            label = f"[{self._label}{'' if item is None else f', item {item}'}] ".encode()
            self._console.show(stream, b"".join(label + last_state(line) + b"\n" for line in lines), self)
        is_begun = self._console.is_mid_line(stream, self)
        self._unshown[stream] = self._unshown[stream] + data if is_begun else self._unfinished[stream]

    def _keep(self, lines: list[bytes], item: int | None) -> None:
        label = b"" if item is None else b"[item %d] " % item
        if lines:
            self._log.write(b"".join(label + last_state(line) + b"\n" for line in lines))

    def _end_line(self, stream: str) -> None:
        line, self._unfinished[stream] = self._unfinished[stream], b""
        self._keep([line] if line else [], self._items[stream])
        if self._unshown[stream]:
            with self._console.lock:
                self._show_whole(stream, [line], b"\n")

    def note(self, text: str, item: int | None) -> None:
        self._keep(text.encode(errors="backslashreplace").split(b"\n"), item)

    def flush(self) -> None:
        with self._console.lock:
            for stream in (one for one in _STREAMS if self._unshown[one]):
                self._console.show(stream, self._unshown[stream], self)
                self._unshown[stream] = b""

    def close(self) -> None:
        for stream in _STREAMS:
            self._end_line(stream)
        with self._console.lock:
            self._console.workers -= 1
