"""Ask a tree's Python processes where they are, and put their answers into words."""

import collections
import contextlib
import linecache
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from typing import BinaryIO, NamedTuple

from vacate_monitors import processes
from vacate_monitors.processes import Process

from ..messages import Dump
from ..reads.ignored import is_users_code
from .stack_dumps import FILE_NAME, SIGNAL

_POLL_SECONDS, _PATIENCE_SECONDS = 0.003, 1.0
_MOST_PLACES, _MOST_USERS_FRAMES, _MOST_LIBRARY_FRAMES, _MOST_NAMED = 20, 10, 3, 4
_THREAD = re.compile(r"(?m)^(?:Current t|T)hread 0x.*$")
_FRAME = re.compile(r'(?m)^  File "(.*)", line (\d+) in (.*)$')
_OURS = re.compile(r"(/service|-packages)/vacate/|/vacate_(stages|monitors)/")
_THE_WORKERS_LOOP = "/vacate_stages/process/worker.py"


def collect(tree: Iterable[Process], send: Callable[[Process, int], None]) -> tuple[Dump, ...]:
    """Only a process that is ready for the signal gets it. One that does not answer within a second is left out."""
    with contextlib.ExitStack() as closing:
        files = {one: closing.enter_context(file) for one in tree if (file := _open_dump_file(one.pid))}
        written = dict.fromkeys(files, b"")
        for process in files:
            send(process, SIGNAL)
        waiting, deadline = set(files), time.monotonic() + _PATIENCE_SECONDS
        while waiting and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            for process in list(waiting):
                is_over = not processes.still_alive(process) or (written[process] and not _is_writing(process.pid))
                written[process] += (more := files[process].read())
                if is_over and not more:
                    waiting.remove(process)
    return tuple(Dump(one.pid, text.decode("unicode_escape", "replace")) for one, text in written.items() if text)


def _open_dump_file(pid: int) -> BinaryIO | None:
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(f"/proc/{pid}/fd")):
            with contextlib.suppress(OSError):
                if os.readlink(entry.path).startswith(f"/memfd:{FILE_NAME} "):
                    (file := open(entry.path, "rb")).seek(0, os.SEEK_END)  # noqa: SIM115 - the caller closes it
                    return file
    return None


def _is_writing(pid: int) -> bool:
    """The kernel blocks a signal while its handler runs."""
    with contextlib.suppress(OSError):
        blocked = re.search(rb"\nSigBlk:\s+(\w+)", processes.read_file(pid, "status"))
        return bool(blocked and int(blocked[1], 16) >> (SIGNAL - 1) & 1)
    return False


class _Frame(NamedTuple):
    file: str
    line: str
    function: str

    @property
    def is_users(self) -> bool:
        return not _OURS.search(self.file) and is_users_code({}, self.file)


def describe(dumps: Sequence[Dump], worker: int) -> str | None:
    """Threads that are in the user's code come first, and those that are in the same place are named together."""
    places: dict[tuple[_Frame, ...], list[str]] = collections.defaultdict(list)
    for dump in dumps:
        process = "the worker" if dump.pid == worker else f"child process {dump.pid}"
        for number, thread in enumerate(reversed(_THREAD.split(dump.text)[1:])):
            frames = _frames_in(thread)
            if any(one.is_users for one in frames) or (frames and not _is_only_ours(frames)):
                places[frames].append(f"thread {number + 1} of {process}" if number else process)
    ordered = sorted(places, key=lambda frames: not any(one.is_users for one in frames))
    parts = [f"In {_listed(places[frames])}:\n{_lines_of(frames)}" for frames in ordered[:_MOST_PLACES]]
    parts += [f"{len(ordered) - _MOST_PLACES} more places are left out."] * (len(ordered) > _MOST_PLACES)
    return "\n".join(parts) or None


def _frames_in(thread: str) -> tuple[_Frame, ...]:
    """Without those that a worker has from its template."""
    frames = tuple(map(_Frame._make, _FRAME.findall(thread)))
    loop = [at for at, one in enumerate(frames) if one.file.endswith(_THE_WORKERS_LOOP)]
    return frames[: loop[-1] + 1] if loop else frames


def _is_only_ours(frames: Sequence[_Frame]) -> bool:
    """Such a thread waits for a job or for a program, or watches something."""
    library = os.path.dirname(os.__file__)
    others = (one.file for one in frames if not _OURS.search(one.file) and not one.file.startswith("<frozen"))
    is_plain = all(file.startswith(library) and "-packages/" not in file for file in others)
    return is_plain and any(_OURS.search(one.file) for one in frames)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)


def _lines_of(frames: Sequence[_Frame]) -> str:
    """`frames` begin with the innermost."""
    users = [one for one in frames if one.is_users]
    below = [one for one in (frames[: frames.index(users[0])] if users else frames) if not _OURS.search(one.file)]
    lines = []
    for one in users[:_MOST_USERS_FRAMES]:
        source = linecache.getline(one.file, int(one.line)).strip()
        lines += [f'  File "{one.file}", line {one.line}, in {one.function}', *[f"    {source}"] * bool(source)]
    lines += ["  The first of those lines is inside these calls to libraries:"] * bool(users and below)
    indent = "    " if users else "  "
    lines += [f'{indent}File "{one.file}", line {one.line}, in {one.function}' for one in below[:_MOST_LIBRARY_FRAMES]]
    return "\n".join(lines)
