"""The files and variables that an attempt read besides its arguments, and whether they are still the same."""

import collections
import contextlib
import functools
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from vacate_stages.reads import ignored, states
from vacate_stages.reads.recording import Watching
from vacate_stages.reads.states import Read

from .._store.checkpoints import Checkpoint
from . import inputs

_ASKS_IF_THERE = frozenset({"exists", "isfile", "is_file"})


def watch(attempt: Path, texts: Sequence[str], names: Collection[str]) -> Watching:
    """Start an attempt's log of reads. The stage's code has these `texts` as constants, and mentions these `names`."""
    (attempt / states.FILE).write_text(states.HEADER)
    cwd, workspace = os.sep, str(attempt.parent.parent)
    with contextlib.suppress(FileNotFoundError):
        cwd = os.getcwd()
    home, paths = os.path.expanduser("~"), set(inputs.local_paths(texts))
    if not _ASKS_IF_THERE.isdisjoint(names):
        paths |= set(filter(inputs.looks_like_a_file, texts))

    def may_be_input(path: str) -> bool:
        whole = os.path.abspath(os.path.join(cwd, path))
        is_above_us = any(f"{one}/".startswith(os.path.join(whole, "")) for one in (cwd, workspace, home))
        is_the_systems = os.path.isdir(whole) and (whole.count("/") == 1 or ignored.is_a_librarys_own(whole, cwd))
        return not (is_above_us or is_the_systems or ignored.is_never_input(whole, workspace))

    return Watching(str(attempt / states.FILE), cwd, names=sorted(filter(may_be_input, paths)))


def settle(attempt: Path, env: Mapping[str, str]) -> None:
    """Add the state of each variable that the stage's children have read, which only the caller knows."""
    unknown = [one for one in _lines_in(attempt / states.FILE) if one.kind == "variable" and one.state is None]
    _add(attempt, [one._replace(state=states.of_variable(one.name, env.get(one.name))) for one in unknown])


def take_over(checkpoint: Checkpoint, attempt: Path, env: Mapping[str, str]) -> str | None:
    """A checkpoint depends on what was read before it was written. Says why, if it had to be cleared."""
    if reason := checkpoint.folder.exists() and Changes(checkpoint.reads, env).reason:
        checkpoint.clear()
    if checkpoint.folder.exists():
        _add(attempt, _lines_in(checkpoint.reads))
    checkpoint.reads.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # a file system without hard links
        os.link(attempt / states.FILE, checkpoint.reads)
    return reason or None


def _add(attempt: Path, lines: Sequence[Read]) -> None:
    if lines:
        with (attempt / states.FILE).open("ab") as log:
            log.writelines(one.encoded() for one in lines)


class Changes:
    """Which of the things that an attempt read have changed since. An attempt with no log of reads has none."""

    def __init__(self, log: Path, env: Mapping[str, str]) -> None:
        reads = _inputs_among(_lines_in(log))

        @functools.cache
        def now(kind: str, name: str) -> object:
            if kind == "variable":
                return states.of_variable(name, env.get(name))
            return states.STATES[kind](_absolute(name)) if kind in states.STATES else object()

        self._changed = [one for one in reads if one.state != now(one.kind, one.name)]
        self._sites = {one[:3] for one in reads}
        self._jobs: dict[int, dict[int, set[int]]] = collections.defaultdict(dict)  # by worker and site
        for one in self._changed:
            self._jobs[one.worker].setdefault(one.site, set()).add(one.job)

    @property
    def reason(self) -> str | None:
        if not self._changed:
            return None
        if (first := self._changed[0]).kind == "too many":
            return f"it read more than {states.MOST_FILES:,} files, too many to check"
        what = f"the variable {first.name}" if first.kind == "variable" else repr(first.name)
        return f"{what}, which it read, changed"

    def reach(self, worker: int, item: int) -> bool:
        """Whether a change affects this item, which may have had the data from its worker's cache."""
        sites = self._jobs.get(worker, {}).items()
        return any(item in jobs or (worker, item, site) not in self._sites for site, jobs in sites)


def _lines_in(path: Path) -> list[Read]:
    """A later line about the same read replaces an earlier one."""
    found: dict[tuple[object, ...], Read] = {}
    with contextlib.suppress(FileNotFoundError), path.open("rb") as log:
        if log.readline().strip() != states.HEADER.encode():
            return [Read(0, -1, 0, "unknown", states.FILE)]
        for line in log:
            with contextlib.suppress(ValueError, TypeError):  # cut short by a kill
                read = Read(*json.loads(line))
                found[read[:5]] = read
    return list(found.values())


def _inputs_among(lines: Sequence[Read]) -> list[Read]:
    written = {one.name for one in lines if one.kind in ("wrote", "made")}
    made = {one.name for one in lines if one.kind == "made"}
    seen = (_absolute(one.name) for one in lines if one.kind in ("wrote", "made", "file", "listing", "glob"))
    # Where Python was seen to use a folder that the code names, it is known which of its files matter.
    entered = (
        {folder for path in seen for folder in _with_parents(path)} if any(one.kind == "name" for one in lines) else ()
    )

    def is_input(one: Read) -> bool:
        if one.kind not in states.STATES:
            return one.kind not in ("wrote", "made")
        path = _absolute(one.name)
        if one.kind in ("listing", "glob"):  # others may put files into a folder that the stage has made
            folder = path if one.kind == "listing" else os.path.dirname(re.split(r"[*?[]", path)[0])
            return made.isdisjoint(_with_parents(os.path.dirname(folder)))
        is_own = path in written or bool(made and one.state and not made.isdisjoint(_with_parents(path)))
        return not (is_own or (one.kind == "name" and path in entered))

    return list(filter(is_input, lines))


def _absolute(name: str) -> str:
    with contextlib.suppress(FileNotFoundError):
        return os.path.abspath(name)
    return name


def _with_parents(path: str) -> Iterable[str]:
    while path.strip("/"):
        yield path
        path = os.path.dirname(path)
