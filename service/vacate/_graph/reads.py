"""The files and variables that an attempt read besides its arguments, and whether they are still the same."""

import collections
import contextlib
import functools
import glob
import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from vacate_stages.reads import ignored, names, states
from vacate_stages.reads.log import Watching
from vacate_stages.reads.states import Read

from .._store.checkpoints import Checkpoint
from . import inputs

_MOST_WORDS = 5000
_LISTINGS = ("folder", "matches", "listing", "glob")
_SHOWING_USE = ("file", "handed", *_LISTINGS)
_HOW_USED = {"output": "wrote or returned", "presence": "looked for", "source": "imported"}


def watch(attempt: Path, texts: Sequence[str], suffixes: Collection[str]) -> Watching:
    """Start an attempt's log of reads. The code has these `texts`, of which the `suffixes` follow a computed part."""
    (attempt / states.FILE).write_text(states.HEADER)
    cwd, workspace = os.sep, str(attempt.parent.parent)
    with contextlib.suppress(FileNotFoundError):
        cwd = os.getcwd()

    def may_be_input(path: str) -> bool:
        return ignored.may_be_named_input(os.path.abspath(os.path.join(cwd, path)), cwd, workspace)

    texts = [*texts, *(one for text in texts if "'" in text or '"' in text for one in names.quoted_in(text))]
    paths = sorted(filter(may_be_input, set(inputs.local_paths(texts))))
    patterns = sorted(text for text in set(texts) if "*" in text and any(map(may_be_input, inputs.local_paths([text]))))
    folders = [os.curdir, *filter(os.path.isdir, paths)]
    guesses = (f"{glob.escape(folder)}/*{ending}" for ending in names.endings_in(texts, suffixes) for folder in folders)
    spelled = [("name", one) for one in paths] + [("matches", one) for one in patterns if ":" not in one]
    spelled += [("ending", one) for one in guesses if next(glob.iglob(one), None)]
    words = sorted((text for text in set(texts) if text.isidentifier()), key=str.islower)[:_MOST_WORDS]
    return Watching(str(attempt / states.FILE), cwd, spelled=spelled, words=words)


def settle(attempt: Path, env: Mapping[str, str]) -> None:
    """Add the state of each variable that the stage's children have read, which only the caller knows."""
    unknown = [
        one for one in _lines_in(attempt / states.FILE, b'"variable"') if one.kind == "variable" and not one.state
    ]
    _add(attempt, [one._replace(state=states.of_variable(one.name, env)) for one in unknown])


def take_over(checkpoint: Checkpoint, attempt: Path, env: Mapping[str, str]) -> str | None:
    """A checkpoint depends on what was read before it was written. Says why, if it had to be cleared."""
    if reason := checkpoint.folder.exists() and Changes(checkpoint.reads, env, with_outputs=False).reason:
        checkpoint.clear()
    if checkpoint.folder.exists():
        _add(attempt, [one for one in _lines_in(checkpoint.reads) if one.kind != "output"])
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

    def __init__(
        self, log: Path, env: Mapping[str, str], *, with_outputs: bool = True, others: Iterable[Path] = ()
    ) -> None:
        """`others` are the logs of the graph's other nodes, which may have written the same file after this one."""
        reads = [one for one in _inputs_among(_lines_in(log)) if with_outputs or one.kind != "output"]

        @functools.cache
        def now(kind: str, name: str) -> object:
            if kind == "variable":
                return states.of_variable(name, env)
            return states.STATES[kind](_absolute(name)) if kind in states.STATES else object()

        self._changed = [one for one in reads if one.state != now(one.kind, one.name)]
        if any(one.kind == "output" for one in self._changed):
            theirs = {one[3:] for path in others for one in _lines_in(path, b'"output"') if one.kind == "output"}
            self._changed = [one for one in self._changed if (*one[3:5], now(one.kind, one.name)) not in theirs]
        self._sites = {one[:3] for one in reads}
        self._jobs: dict[int, dict[int, set[int]]] = collections.defaultdict(dict)  # by worker and site
        self._with_changed_output = {one[:2] for one in self._changed if one.kind == "output"}
        for one in (one for one in self._changed if one.kind != "output" or one.job < 0):
            self._jobs[one.worker].setdefault(one.site, set()).add(one.job)

    @property
    def reason(self) -> str | None:
        if not self._changed:
            return None
        if (first := self._changed[0]).kind == "too many":
            return f"it read more than {states.MOST_READS:,} files, too many to check"
        what = f"the variable {first.name}" if first.kind == "variable" else repr(first.name)
        if first.kind == "ending":
            return f"it computes the name of a file that vacate could not see it read, and {what} changed"
        return f"{what}, which it {_HOW_USED.get(first.kind, 'read')}, changed"

    def reach(self, worker: int, item: int, *, in_order: bool) -> bool:
        """Whether a change affects this item, which may have had the data from its worker's cache.

        If the worker took its items `in_order`, a later item's read cannot have filled that cache.
        """
        if (worker, item) in self._with_changed_output:
            return True
        sites = ((site, jobs) for site, jobs in self._jobs.get(worker, {}).items() if not in_order or min(jobs) <= item)
        return any(item in jobs or (worker, item, site) not in self._sites for site, jobs in sites)


def _lines_in(path: Path, having: bytes = b"") -> list[Read]:
    """A later line about the same read replaces an earlier one."""
    found: dict[tuple[object, ...], Read] = {}
    with contextlib.suppress(FileNotFoundError), path.open("rb") as log:
        if log.readline().strip().decode(errors="replace") not in states.HEADERS:
            return [Read(0, -1, 0, "unknown", states.FILE)]
        for line in (line for line in log if having in line):
            with contextlib.suppress(ValueError, TypeError):  # cut short by a kill
                read = Read(*json.loads(line))
                found[read[:5]] = read
    return list(found.values())


def _inputs_among(lines: Sequence[Read]) -> list[Read]:
    written = {one.name for one in lines if one.kind in ("wrote", "made")}
    made = {one.name for one in lines if one.kind == "made"}
    # What the stage was seen to read shows which files a folder's name or a computed name stands for.
    # That proves nothing if it has a library that may have opened others.
    shown = () if any(one.kind == "opens unseen" for one in lines) else lines
    seen_endings = tuple(one.name for one in lines if one.kind == "written ending")
    seen_endings += tuple(one.name for one in shown if one.kind == "read ending")
    used = [_absolute(one.name) for one in shown if one.kind in _SHOWING_USE and (one.state or one.kind != "handed")]
    entered = _with_folders(written.union(used) if any(one.kind == "name" for one in lines) else ())
    written_in = _with_folders(written)

    def is_input(one: Read) -> bool:
        if one.kind not in states.STATES or one.kind == "output":
            return one.kind not in ("wrote", "made", "read ending", "written ending", "opens unseen")
        path = _absolute(one.name)
        if one.kind == "ending":
            return not path.endswith(seen_endings)
        if one.kind in _LISTINGS:  # others may put files into a folder that the stage has made
            folder = os.path.dirname(names.MAGIC.split(path)[0]) if one.kind in ("glob", "matches") else path
            return made.isdisjoint(states.with_parents(os.path.dirname(folder)))
        is_own = path in written or bool(made and one.state and not made.isdisjoint(states.with_parents(path)))
        return not (is_own or path in {"name": entered, "handed": written_in}.get(one.kind, ()))

    return list(filter(is_input, lines))


def _with_folders(paths: Iterable[str]) -> set[str]:
    return {folder for path in paths for folder in states.with_parents(path)}


def _absolute(name: str) -> str:
    with contextlib.suppress(FileNotFoundError):
        return os.path.abspath(name)
    return name
