"""Ask a tree's Python processes where they are, and put their answers into words."""

import collections
import contextlib
import linecache
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import BinaryIO, NamedTuple

from vacate_monitors import processes
from vacate_monitors.processes import Process

from ..messages import Dump
from ..reads.ignored import is_users_code
from .stack_dumps import ALL_AT_ONCE, FILE_NAME, MAIN_AT_ONCE, SAFELY

_POLL_SECONDS, _SECONDS_FOR_PYTHON, _PATIENCE_SECONDS = 0.003, 0.1, 1.0
_MOST_PLACES, _MOST_USERS_FRAMES, _MOST_LIBRARY_FRAMES, _MOST_NAMED = 20, 10, 3, 4
_THREAD = re.compile(r"(?m)^(?:Current thread|Thread|Stack)\b.*$")
_FRAME = re.compile(r'(?m)^  File "(.*)", line (\d+) in (.*)$')
_OURS = re.compile(r"(/service|-packages)/vacate/|/vacate_(stages|monitors)/")
_THE_WORKERS_LOOP = "/vacate_stages/process/worker.py"


def collect(tree: Iterable[Process], send: Callable[[Process, int], None], *, runs_on: bool) -> tuple[Dump, ...]:
    """Only a process that is ready for our signals gets them. One that does not answer is left out."""
    with contextlib.ExitStack() as closing:
        files = {one: closing.enter_context(file) for one in tree if (file := _open_dump_file(one.pid))}
        ticks = {one: _ticks_of_other_threads(one.pid) for one in files}
        for process in files:
            send(process, SAFELY)
        written = _answers(files, _SECONDS_FOR_PYTHON * (5 if runs_on else 1))
        # The main thread of each of these runs no Python now, so it is safe to read. So are others that are asleep.
        ready = (one for one in files if not written[one] and processes.has_signal(one.pid, "SigCgt", ALL_AT_ONCE))
        silent = {one: files[one] for one in ready}
        for process in silent:
            is_risky = runs_on and _ticks_of_other_threads(process.pid) != ticks[process]
            send(process, MAIN_AT_ONCE if is_risky else ALL_AT_ONCE)
        written |= _answers(silent, _PATIENCE_SECONDS)
    return tuple(Dump(one.pid, text.decode("unicode_escape", "replace")) for one, text in written.items() if text)


def _answers(files: Mapping[Process, BinaryIO], seconds: float) -> dict[Process, bytes]:
    written, waiting, deadline = dict.fromkeys(files, b""), set(files), time.monotonic() + seconds
    while waiting and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        for process in list(waiting):
            # The kernel blocks a signal while its handler runs.
            is_writing = any(processes.has_signal(process.pid, "SigBlk", one) for one in (ALL_AT_ONCE, MAIN_AT_ONCE))
            is_over = not processes.still_alive(process) or (written[process] and not is_writing)
            written[process] += (more := files[process].read())
            if is_over and not more:
                waiting.remove(process)
    return written


def _open_dump_file(pid: int) -> BinaryIO | None:
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(f"/proc/{pid}/fd")):
            with contextlib.suppress(OSError):
                if os.readlink(entry.path).startswith(f"/memfd:{FILE_NAME} "):
                    (file := open(entry.path, "rb")).seek(0, os.SEEK_END)  # noqa: SIM115 - the caller closes it
                    return file
    return None


def _ticks_of_other_threads(pid: int) -> int:
    """The CPU time of all but its main thread."""
    ticks = 0
    with contextlib.suppress(OSError):
        for thread in set(os.listdir(f"/proc/{pid}/task")) - {str(pid)}:
            with contextlib.suppress(OSError):
                fields = processes.read_file(pid, f"task/{thread}/stat").rpartition(b") ")[2].split()
                ticks += sum(map(int, fields[11:13]))
    return ticks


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
    if any(one.text.startswith("Stack") for one in dumps):
        parts.append("Some threads are left out. They are busy, and reading them now could crash the stage.")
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
