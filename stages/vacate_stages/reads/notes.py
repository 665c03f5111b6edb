"""Decide which of the paths and variables that a process uses are inputs of its stage, and log their states."""

import collections
import glob
import itertools
import os
import posix
import re
import sys
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from . import ignored, names, states
from .callers import Caller
from .log import Log, Watching
from .outputs import Outputs

_MANY_READS = 1000  # in one job, after which each folder that it reads in counts as a whole, which is much quicker
_MOST_TEXT_FILES = 20  # in one job, whose words are followed: so many with a usual ending, and as many others
_CLOCK_TICK_NS = 10_000_000  # by which a file's times may lag behind the clock
_PATH_LIKE = re.compile(r"/|\.[A-Za-z*]")
_NAMED = ("name", "handed")  # the kinds that stand for all that is at a path


class Notes:
    def __init__(self, first: Watching, env: Mapping[str, str] | None) -> None:
        self.words = set(first.words)  # that may name variables
        self.sources: set[str] = set()  # of the modules that were imported by a computed name
        self._log, self._env = Log(first), env
        self._outputs, self._cwd = Outputs(self._log), first.cwd
        self._workspace = os.path.dirname(os.path.dirname(os.path.dirname(first.log)))
        self._endings = tuple(name.rpartition("*")[2] for kind, name in first.spelled if kind == "ending")
        self._endings_used: set[tuple[str, str]] = set()
        self._named: dict[str, str | None] = {}  # the first state of each path that a library may use unseen
        self._may_open_unseen = False
        self._seen_read: set[str] = set()
        self._may_write: set[str] = set()
        self._made_by_libraries: set[str] = set()
        self._listings: dict[str, set[str]] = {}
        self._forget_job()

    def _forget_job(self) -> None:
        self.may_have_removed, self._began = False, time.time_ns() - _CLOCK_TICK_NS
        self._files_searched = collections.Counter[bool]()
        self._scans: states.Scans = {}
        self.whole_folders: set[str] = set()  # each as it is spelled in the current working folder

    # ---- Jobs ----

    def begin_job(self, watching: Watching) -> None:
        self._log.begin_job(watching)
        self._forget_job()
        for kind, name in watching.spelled:
            self._note(0, kind, name)

    def given(self, arguments: Any) -> None:
        """The key has the paths among a node's own arguments, but not those that another node has returned."""
        texts = set(names.texts_in(arguments))
        self.words.update(filter(str.isupper, texts))
        self._follow(0, texts.union(*map(names.quoted_in, texts)), [self._cwd])

    def returned(self, value: Any) -> None:
        paths = (os.path.abspath(one) for one in names.texts_in(value) if os.path.exists(one))
        self._outputs.note_returned(filter(self._may_be_input, paths), self._began)

    def end_job(self, *, last: bool) -> None:
        """Find out what it has written without Python's seeing that."""
        outputs, noted = self._outputs, list(self._log.noted.items())
        for (_, kind, name), state in noted if self._may_write or self.may_have_removed else ():
            path = self._log.absolute(name)
            is_changed = kind in ("file", "journal", "presence") and (now := states.STATES[kind](path)) != state
            if is_changed and (not now or path in self._may_write):
                outputs.note_written(path)
        for path, state in self._named.items() if last else ():
            if path not in outputs.written and not self._is_only_read(path) and states.of_name(path) != state:
                self._made_by_libraries.add(path)
                outputs.note_written(path)
        for (site, kind, name), _ in noted if outputs.written else ():
            start = names.MAGIC.split(path := self._log.absolute(name))[0] if kind in ("folder", "matches") else ""
            if start and any(one.startswith(start) for one in outputs.written):
                self._log.add(site, kind, name, states.STATES[kind](path))
        while self._made_by_libraries:
            if (path := self._made_by_libraries.pop()) in self._named and os.path.isfile(path):
                outputs.note_output(path)
        outputs.end_job(last=last)
        if not self._may_open_unseen and (libraries := [*filter(sys.modules.get, names.OPENING_UNSEEN)]):
            self._may_open_unseen = True
            self._log.add(0, "opens unseen", min(libraries))

    def _is_only_read(self, path: str) -> bool:
        """If such a path has changed meanwhile, that was another program's doing."""
        if path in self._may_write or path in self._seen_read:
            return path not in self._may_write
        some = itertools.islice(self._seen_read, _MANY_READS) if os.path.isdir(path) else ()
        return any(one.startswith(f"{path}/") for one in some)

    # ---- What the process does ----

    def is_in_a_whole_folder(self, path: Any, mode: object, flags: int) -> bool:
        """Whether opening this file can be ignored. It is asked for every file, so it must be quick."""
        if not self.whole_folders or flags & os.O_ACCMODE:
            return False
        try:
            return posix.fspath(path).rpartition("/")[0] in self.whole_folders
        except TypeError:
            return False

    def opened(self, caller: Caller, text: str, *, may_write: bool) -> None:
        if (path := self.read(caller, "file", text, may_write=may_write)) is None:
            return
        self._seen_read.add(path)
        if len(self._log.noted) > _MANY_READS and self._may_be_input(folder := os.path.dirname(path)):
            self.read(caller, "folder", folder)
            self.whole_folders.add(text.rpartition("/")[0])
        if self._files_searched[is_usual := path.endswith(names.TEXT_FILES)] < _MOST_TEXT_FILES:
            self._files_searched[is_usual] += 1
            words = names.words_in_file(path)
            self.words.update(filter(str.isupper, words))
            self._follow(caller.site, words, {self._cwd, os.path.dirname(path)})

    def read(self, caller: Caller, kind: str, text: str, *, may_write: bool = False) -> str | None:
        """Gives the absolute path, if it is an input."""
        if caller.is_housekeeping or "://" in text:  # an address may hold a password
            return None
        path = os.path.abspath(text)
        if not caller.is_user and (ignored.is_a_librarys_own(path, self._cwd) or text in sys.path):
            return None
        self._note_ending("read ending", text)
        is_own = path in self._outputs.written and kind not in ("folder", "matches")
        if is_own or ignored.is_never_input(path, self._workspace):
            return None
        self._may_write.update([path] if may_write else [])
        if kind == "presence":
            self._log.note_latest(caller.site, kind, self._name_of(text, path), states.of_presence(path))
        else:
            self._note(caller.site, kind, self._name_of(text, path))
        return path

    def handed(self, caller: Caller, text: str) -> None:
        """A library that opens a file in C nearly always passes its path through Python first."""
        if caller.is_housekeeping or caller.library.startswith("vacate") or "://" in text or text.endswith(".py"):
            return
        path = os.path.abspath(text := os.path.expanduser(text))
        if path in sys.path or path in self._outputs.written or ignored.is_a_librarys_own(path, self._cwd):
            return
        self._note_ending("read ending", text)
        if self._may_be_input(path):
            (self._seen_read if caller.is_reading else self._may_write).add(path)
            is_pattern = names.MAGIC.search(text) and not os.path.exists(path)
            self._note(caller.site, "matches" if is_pattern else "handed", self._name_of(text, path))

    def wrote(self, caller: Caller, text: str, kind: str, *, is_anew: bool) -> None:
        """A file that is read first, such as a counter, or that is only added to, such as a log, is no output."""
        self._note_ending("written ending", text)
        if not ignored.is_never_input(path := os.path.abspath(text), self._workspace):
            self._outputs.note_written(path, kind)
            if is_anew and path not in self._seen_read and not caller.is_housekeeping:
                (self._outputs.note_output if caller.is_user else self._made_by_libraries.add)(path)

    def source(self, file: str) -> None:
        self.sources.add(file)
        self._note(0, "source", os.path.abspath(file))

    def variable(self, caller: Caller, name: str) -> None:
        def state() -> str | None:
            return states.of_variable(name, self._env) if self._env else None

        if not ignored.is_set_by_us(name) and self._log.note(caller.site, "variable", name, state):
            self._follow(caller.site, [os.environ.get(name, "")], [self._cwd])

    # ---- Noting ----

    def _follow(self, site: int, texts: Collection[str], folders: Iterable[str]) -> None:
        """Note the texts that name something, seen from one of the folders."""
        paths = [os.path.expanduser(one) for one in texts if _PATH_LIKE.search(one) and "://" not in one]
        for folder in folders:
            if folder not in self._listings:
                self._listings[folder] = set(os.listdir(folder)) if os.access(folder, os.R_OK) else set()
            for text in (*paths, *self._listings[folder].intersection(texts)):
                path, is_pattern = os.path.normpath(os.path.join(folder, text)), "*" in text and "." in text
                is_there = next(glob.iglob(path), None) if is_pattern else os.path.exists(path)
                if is_there and self._may_be_input(path):
                    self._note(site, "matches" if is_pattern else "name", self._name_of(text, path))

    def _note(self, site: int, kind: str, name: str) -> None:
        path = self._log.absolute(name)
        if self._log.note(site, kind, name, lambda: self._state(kind, path)) and kind in _NAMED:
            self._named.setdefault(path, self._log.noted[site, kind, name])

    def _state(self, kind: str, path: str) -> str | None:
        """A job looks through each folder once. If that changes later, the node is computed again."""
        if kind == "folder":
            return states.of_folder(path, self._scans)
        return states.of_name(path, self._scans) if kind in _NAMED else states.STATES[kind](path)

    def _note_ending(self, kind: str, text: str) -> None:
        """Python is seen to use a file with such an ending, which may be what the code's computed name stands for."""
        for ending in filter(text.endswith, self._endings):
            if (kind, ending) not in self._endings_used:
                self._endings_used.add((kind, ending))
                self._log.add(0, kind, ending)

    def _name_of(self, text: str, path: str) -> str:
        return path if os.path.isabs(text) else os.path.relpath(path, self._cwd)

    def _may_be_input(self, path: str) -> bool:
        return ignored.may_be_named_input(path, self._cwd, self._workspace)
