"""What an attempt printed: a file in its run's folder, for its user alone. A long one keeps its start and its end."""

import contextlib
import os
import re
import threading
from pathlib import Path
from typing import IO, Literal, NamedTuple

import msgspec

from vacate_stages.process.descriptors import Private

from .files import from_json, to_json
from .workspace import Workspace

FOLDER = "logs"
START_BYTES, END_BYTES, MOST_BYTES = 1 << 20, 4 << 20, 10 << 20
_GAP = b"\n[vacate: %20d bytes are left out here]\n"  # at START_BYTES, and always of one length
_GAP_PATTERN, _GAP_BYTES = re.compile(rb"\n\[vacate: ([ \d]{20}) bytes are left out here\]\n"), len(_GAP % 0)
_TERMINAL_CODES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


class Header(msgspec.Struct):
    """A log's first line."""

    format: Literal[1]
    stage: str
    label: str | None


class LogWriter:
    """The file is made when there is something to write. A full disk loses the log, not the stage."""

    def __init__(self, run_folder: Path, attempt: str, stage: str, label: str | None) -> None:
        self._run_folder, self._attempt, self._names = run_folder, attempt, (stage, label)
        self._file: Private | None = None
        self._size = self._left_out = 0
        self._lock = threading.Lock()

    @property
    def path(self) -> Path:
        return self._run_folder / FOLDER / f"{self._attempt}.log"

    @property
    def exists(self) -> bool:
        return self._size > 0

    def write(self, data: bytes) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._file is None:
                self.path.parent.mkdir(exist_ok=True)
                self._replace(f"{to_json(Header(1, *self._names))}\n".encode())
            assert self._file
            self._size += os.write(self._file.fd, data)
            if self._size > MOST_BYTES:
                start, end = (
                    os.pread(self._file.fd, *part) for part in ((START_BYTES, 0), (END_BYTES, self._size - END_BYTES))
                )
                end = end.partition(b"\n")[2]
                left_out = self._left_out + self._size - START_BYTES - len(end) - _GAP_BYTES * bool(self._left_out)
                self._replace(start + _GAP % left_out + end)
                self._left_out = left_out

    def _replace(self, content: bytes) -> None:
        draft = self.path.with_suffix(".draft")
        with contextlib.ExitStack() as closing:
            new = Private(lambda: os.open(draft, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600))
            closing.callback(new.close)
            size = os.write(new.fd, content)
            os.replace(draft, self.path)
            closing.pop_all()
        self.close()
        self._file, self._size = new, size

    def close(self) -> None:
        if self._file:
            self._file.close()


class Read(NamedTuple):
    header: Header | None  # None if the file is no log of this format
    text: str
    position: int  # among all the bytes that were ever written


def read(path: Path, position: int = 0) -> Read:
    """The log's whole lines, from that position on."""
    with path.open("rb") as file:
        first, left_out = file.readline(), _left_out(file)
        position, shift = max(position, len(first)), left_out and left_out - _GAP_BYTES
        is_in_the_end = left_out and position >= START_BYTES + left_out
        start = position - shift if is_in_the_end else min(position, START_BYTES) if left_out else position
        file.seek(start)
        data = (data := file.read())[: data.rfind(b"\n") + 1]
    text = _TERMINAL_CODES.sub("", data.decode(errors="replace"))
    return Read(from_json(first, Header), text, start + len(data) + shift)


def _left_out(file: IO[bytes]) -> int:
    found = _GAP_PATTERN.fullmatch(os.pread(file.fileno(), _GAP_BYTES, START_BYTES))
    return int(found[1]) if found else 0


def by_attempt(workspace: Workspace) -> dict[str, Path]:
    return {path.stem: path for path in (workspace.root / "runs").glob(f"*/{FOLDER}/*.log")}
