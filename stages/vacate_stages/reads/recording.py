"""Note what a process reads and writes, from Python's audit events and from the names that it comes across."""

import atexit
import contextlib
import functools
import glob
import json
import os
import re
import shlex
import sys
import threading
import time
import urllib.parse
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from .. import users_code
from . import callers, hooks, ignored, names, states
from .callers import Caller
from .log import Log, Watching
from .outputs import Outputs

VARIABLE = "VACATE_READS"

_RUNS_THE_STAGES_CODE = re.compile(r"multiprocessing|loky|vacate_stages|apache_beam")
_OUR_THREADS = ("vacate-monitor", "vacate-upkeep")  # they only watch a nested stage, or keep its lease alive
_ASKING_IF_THERE = frozenset({"exists", "lexists", "isfile", "isdir", "is_file", "is_dir", "islink", "is_symlink"})
_LISTING_FOR_OTHERS = frozenset({"glob", "iglob", "_iglob", "rglob", "rmtree"})  # each has an event of its own
# A library hands a path to these on its way to opening it. Others, such as `join`, get mere parts of paths.
_PREPARING_TO_OPEN = frozenset({"expanduser", "abspath", "fsencode", "fsdecode"})
_RESOLVING = frozenset({"realpath", "resolve", "makedirs", "mkdir"})  # they look at every folder on the way
_MOST_TEXT_FILES = 20  # in one job, whose words are followed
_CLOCK_TICK_NS = 10_000_000  # by which a file's times may lag behind the clock


class Noter:
    def __init__(self, first: Watching, env: Mapping[str, str] | None) -> None:
        """`env` is the one that a worker was started with. A child's may be the stage's making, so it gives None."""
        self._log, self._env = Log(first), env
        self._outputs, self._cwd = Outputs(self._log), first.cwd
        self._workspace = os.path.dirname(os.path.dirname(os.path.dirname(first.log)))
        self._words = set(first.words)
        self._endings = tuple(name.rpartition("*")[2] for kind, name in first.spelled if kind == "ending")
        self._may_write: set[str] = set()
        self._names: dict[str, str | None] = {}  # the state of each path that a library may use unseen
        self._made_anew: set[str] = set()
        self._opened: set[str] = set()  # a file that is read and then written, such as a counter, is no output
        self._folders: dict[tuple[str, str, bool], tuple[str, bool, bool]] = {}
        self._text_files, self._may_have_removed, self._began = 0, False, 0
        self._busy = threading.local()
        self._handlers: dict[str, Callable[..., object]] = {
            "open": self._on_open,
            "sqlite3.connect": self._on_database,
            "os.listdir": self._on_listing,
            "os.scandir": self._on_listing,
            "glob.glob": lambda frame, pattern, _: self._read(frame, "matches", pattern),
            "pathlib.Path.glob": lambda frame, path, pattern: self._read(frame, "matches", f"{path}/{pattern}"),
            "pathlib.Path.rglob": lambda frame, path, pattern: self._read(frame, "matches", f"{path}/**/{pattern}"),
            "os.mkdir": lambda frame, path, *_: None if os.path.exists(path) else self._wrote(frame, path, "made"),
            "os.rename": self._on_rename,
            "os.remove": lambda *_: setattr(self, "_may_have_removed", True),
            "subprocess.Popen": lambda frame, _, words, cwd, env: self._on_command(frame, words, cwd),
            "os.system": lambda frame, line: self._on_command(frame, [line], None),
            "exec": self._on_exec,
        }
        self._hooked: dict[str, Callable[..., object]] = {
            **dict.fromkeys(("stat", "lstat"), self._on_stat),
            "access": lambda frame, path: self._on_stat(frame, path, asks_if_there=True),
            "readlink": lambda frame, path: self._read(frame, "link", path),
            "fspath": self._on_path,
            "getenv": self._on_variable,
            "environ": self._on_environment,
            "import_module": self._on_module,
        }
        # No key covers the sources of a program that the stage has started.
        self._is_a_program = env is None and not _RUNS_THE_STAGES_CODE.search(" ".join(sys.orig_argv))
        users_code.look_ahead()
        sys.addaudithook(self._hear)
        hooks.install(lambda event, frame, argument: self._handle(self._hooked[event], frame, (argument,)))

    # ---- Jobs ----

    def begin_job(self, watching: Watching) -> None:
        self._log.begin_job(watching)
        self._may_write, self._text_files, self._may_have_removed = set(), 0, False
        self._began = time.time_ns() - _CLOCK_TICK_NS
        with self._not_listening():
            os.environ[VARIABLE] = json.dumps(watching[:4])
            for kind, name in watching.spelled:
                self._note_name(0, kind, name)

    def note_given(self, arguments: Any) -> None:
        """The key has the paths among a node's own arguments, but not those that another node has returned."""
        with self._not_listening():
            texts = set(names.texts_in(arguments))
            self._words |= texts
            self._follow(0, texts.union(*map(names.quoted_in, texts)), [self._cwd])

    def note_returned(self, value: Any) -> None:
        with self._not_listening():
            paths = (os.path.abspath(one) for one in names.texts_in(value) if os.path.exists(one))
            self._outputs.note_returned(filter(self._may_be_input, paths), self._began)

    def end_job(self, *, last: bool = False) -> None:
        """Find out what it has written without Python's seeing that."""
        with self._not_listening():
            outputs, is_anything_written = self._outputs, self._may_write or self._may_have_removed
            for (site, kind, name), state in (
                list(self._log.noted.items()) if is_anything_written or outputs.written else ()
            ):
                if kind in ("file", "journal") and is_anything_written:
                    path = self._log.absolute(name)
                    if (now := states.STATES[kind](path)) != state and (not now or path in self._may_write):
                        outputs.note_written(path)
                elif kind in ("folder", "matches"):
                    start = names.MAGIC.split(path := self._log.absolute(name))[0]
                    if any(one.startswith(start) for one in outputs.written):
                        self._log.add(site, kind, name, states.STATES[kind](path))
            for path, state in self._names.items() if last else ():
                if states.of_name(path) != state:
                    self._made_anew.update([] if path in outputs.written else [path])
                    outputs.note_written(path)
            made, self._made_anew = self._made_anew, set()
            for path in made:
                if os.path.isfile(path) and self._is_named(path):
                    outputs.note_output(path)
            outputs.end_job(last=last)

    def _is_named(self, path: str) -> bool:
        return any(one in self._names for one in states.with_parents(path))

    # ---- Events ----

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if handler := self._handlers.get(event):
            self._handle(handler, None, arguments)

    def _handle(self, handler: Callable[..., object], frame: FrameType | None, arguments: tuple[Any, ...]) -> None:
        busy = self._busy.__dict__
        if busy.get("now") or threading.current_thread().name in _OUR_THREADS:
            return
        busy["now"] = True
        try:
            handler(frame or sys._getframe(1).f_back, *arguments)
        except (OSError, TypeError, ValueError):  # the call itself says so
            pass
        finally:
            busy["now"] = False

    @contextlib.contextmanager
    def _not_listening(self) -> Iterator[None]:
        self._busy.now = True
        try:
            yield
        finally:
            self._busy.now = False

    def _on_open(self, frame: FrameType | None, path: Any, mode: object, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self._wrote(frame, path, is_anew=not flags & os.O_APPEND)
        elif found := self._read(frame, "file", path, may_write=bool(flags & os.O_RDWR)):
            self._opened.add(found)
            if self._text_files < _MOST_TEXT_FILES and found.endswith(names.TEXT_FILES):
                self._text_files, words = self._text_files + 1, names.words_in_file(found)
                self._words.update(filter(str.isupper, words))
                self._follow(callers.of(frame).site, words, {self._cwd, os.path.dirname(found)})

    def _on_rename(self, frame: FrameType | None, old: Any, new: Any, *_: object) -> None:
        self._may_have_removed = True
        self._wrote(frame, new, "made", is_anew=True)

    def _on_database(self, frame: FrameType | None, given: Any) -> None:
        path = os.fsdecode(given)
        path = urllib.parse.unquote(urllib.parse.urlsplit(path).path) if path.startswith("file:") else path
        self._read(frame, "file", path, may_write=True)
        self._read(frame, "journal", f"{path}-wal", may_write=True)

    def _on_listing(self, frame: FrameType | None, path: Any) -> None:
        if callers.of(frame).helpers.isdisjoint(_LISTING_FOR_OTHERS) and not _is_pathlibs_glob(frame):
            self._read(frame, "folder", "." if path is None else path)

    def _on_stat(self, frame: FrameType | None, path: Any, *, asks_if_there: bool = False) -> None:
        caller = callers.of(frame)
        if not caller.helpers.isdisjoint(_RESOLVING | _LISTING_FOR_OTHERS) or _is_pathlibs_glob(frame):
            return
        if not caller.is_user:
            self._on_librarys_path(caller, path)
        else:
            self._read(frame, "presence" if asks_if_there or caller.helpers & _ASKING_IF_THERE else "file", path)

    def _on_path(self, frame: FrameType | None, path: Any) -> None:
        if frame and (
            frame.f_code.co_name in _PREPARING_TO_OPEN or not frame.f_code.co_filename.startswith("<frozen ")
        ):
            caller = callers.of(frame)
            if not caller.is_user and (not caller.helpers or caller.helpers & _PREPARING_TO_OPEN):
                self._on_librarys_path(caller, path)

    def _on_librarys_path(self, caller: Caller, given: Any) -> None:
        """A library that opens a file in C nearly always passes its path through Python first."""
        if caller.is_housekeeping or caller.library.startswith("vacate"):
            return
        path = os.path.abspath(text := os.path.expanduser(os.fsdecode(given)))
        is_data = "://" not in text and not text.endswith(".py") and path not in sys.path
        if is_data and path not in self._outputs.written and not ignored.is_a_librarys_own(path, self._cwd):
            self._note_ending(text)
            if self._may_be_input(path):
                kind = "matches" if names.MAGIC.search(text) and not os.path.exists(path) else "handed"
                self._note_name(caller.site, kind, self._name_of(text, path))

    def _on_exec(self, frame: FrameType | None, code: Any) -> None:
        name = getattr(code, "co_filename", "<")
        is_users = not name.startswith("<") and os.path.isfile(name) and ignored.is_users_code({}, name)
        if is_users and (self._is_a_program or callers.is_a_computed_import(frame)):
            self._note_source(name)

    def _on_module(self, frame: FrameType | None, module: Any) -> None:
        """It may have been imported already, with the modules that it uses."""
        if not callers.of(frame).library.startswith("vacate"):
            for file in names.sources_of(module):
                self._note_source(file)

    def _note_source(self, file: str) -> None:
        self._log.note(0, "source", path := os.path.abspath(file), lambda: states.of_source(path))

    def _on_command(self, frame: FrameType | None, words: Any, cwd: Any) -> None:
        self._may_have_removed = True
        words = [os.fsdecode(one) for one in ([words] if isinstance(words, str | bytes | os.PathLike) else words)]
        for line in list(words):
            for variable in re.findall(r"\$\{?([A-Za-z_]\w*)", line):
                self._note_variable(callers.of(frame), variable)
            with contextlib.suppress(ValueError):
                lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
                lexer.whitespace_split = True
                words += list(lexer)
        for word in {*words, *(one.partition("=")[2] for one in words)}:
            if os.path.isfile(path := os.path.join(os.fsdecode(cwd or ""), word)):
                self._read(frame, "file", path, may_write=True)

    def _on_variable(self, frame: FrameType | None, name: str) -> None:
        """A library's own variables do not count, unless the user's code or configuration names them."""
        if ((caller := callers.of(frame)).is_user and caller.helpers <= ignored.PASSING_ON_VARIABLES) or (
            name in self._words and not caller.is_housekeeping and not caller.library.startswith("vacate")
        ):
            self._note_variable(caller, name)

    def _on_environment(self, frame: FrameType | None, _: None) -> None:
        """Of a copy of all the variables, those count that the code spells out, or whose prefix it does."""
        caller = callers.of(frame)
        ignores_case = caller.library == "pydantic_settings"
        for word in list(self._words) if caller.is_user or ignores_case else ():
            if word.isidentifier() and (word.isupper() or ignores_case) and not ignored.is_set_by_us(word):
                name = f"{word.upper()}*" if word.endswith("_") and word.strip("_") else word.upper()
                self._note_variable(caller, name)

    # ---- Noting ----

    def _read(self, frame: FrameType | None, kind: str, given: Any, *, may_write: bool = False) -> str | None:
        """Gives the absolute path, if it was noted."""
        text, caller = given if type(given) is str else os.fsdecode(given), callers.of(frame)
        if caller.is_housekeeping or "://" in text:  # an address may hold a password
            return None
        path, is_never_input, is_a_librarys = self._judge(text, kind)
        if not (is_a_librarys and not caller.is_user):
            self._note_ending(text)
        if is_never_input or (kind != "folder" and kind != "matches" and path in self._outputs.written):
            return None
        if not caller.is_user and (is_a_librarys or (kind == "folder" and text in sys.path)):
            return None
        if may_write:
            self._may_write.add(path)
        if kind == "presence":
            self._log.note_latest(caller.site, kind, self._name_of(text, path), states.of_presence(path))
        else:
            self._log.note(caller.site, kind, self._name_of(text, path), lambda: states.STATES[kind](path))
        return path

    def _judge(self, text: str, kind: str) -> tuple[str, bool, bool]:
        """The absolute path, whether it is never an input, and whether it is a library's own."""
        folder, slash, file = text.rpartition("/")
        key = "" if text.startswith("/") else os.getcwd(), folder + slash, file.startswith(".")
        if kind == "file" and (known := self._folders.get(key)):  # the files of one folder are all alike
            return known[0] + file, known[1], known[2]
        path = os.path.abspath(text)
        found = ignored.is_never_input(path, self._workspace), ignored.is_a_librarys_own(path, self._cwd)
        if kind == "file" and file.strip(".") and not os.path.isdir(path):
            self._folders[key] = path.removesuffix(file), *found
        return path, *found

    def _name_of(self, text: str, path: str) -> str:
        if text.startswith("/"):
            return path
        return path[len(self._cwd) + 1 :] if path.startswith(f"{self._cwd}/") else os.path.relpath(path, self._cwd)

    def _wrote(self, frame: FrameType | None, given: Any, kind: str = "wrote", *, is_anew: bool = False) -> None:
        path, caller = os.path.abspath(text := os.fsdecode(given)), callers.of(frame)
        self._note_ending(text)
        if not ignored.is_never_input(path, self._workspace):
            self._outputs.note_written(path, kind)
            if is_anew and path not in self._opened and not caller.is_housekeeping:
                (self._outputs.note_output if caller.is_user else self._made_anew.add)(path)

    def _note_ending(self, text: str) -> None:
        """Once Python is seen to use a file with such an ending, the code's computed names need no guess."""
        if self._endings and text.endswith(self._endings):
            for ending in filter(text.endswith, self._endings):
                self._log.add(0, "seen ending", ending)
            self._endings = tuple(one for one in self._endings if not text.endswith(one))

    def _follow(self, site: int, texts: Collection[str], folders: Iterable[str]) -> None:
        for folder in folders:
            is_there = {"", "..", ".", *os.listdir(folder)}.__contains__
            for text in map(os.path.expanduser, texts):
                is_pattern = "*" in text and "." in text
                if not (text.strip("/.*") and (is_pattern or is_there(text.partition("/")[0]))) or "://" in text:
                    continue
                path = os.path.normpath(os.path.join(folder, text))
                if (next(glob.iglob(path), None) if is_pattern else os.path.exists(path)) and self._may_be_input(path):
                    self._note_name(site, "matches" if is_pattern else "name", self._name_of(text, path))

    def _may_be_input(self, path: str) -> bool:
        return ignored.may_be_named_input(path, self._cwd, self._workspace)

    def _note_name(self, site: int, kind: str, name: str) -> None:
        path = self._log.absolute(name)
        if self._log.note(site, kind, name, functools.partial(states.STATES[kind], path)) and kind in (
            "name",
            "handed",
        ):
            self._names.setdefault(path, self._log.noted[site, kind, name])

    def _note_variable(self, caller: Caller, name: str) -> None:
        env = self._env
        if not ignored.is_set_by_us(name) and self._log.note(
            caller.site, "variable", name, lambda: env and states.of_variable(name, env)
        ):
            self._follow(caller.site, [os.environ.get(name, "")], [self._cwd])


def install_in_child() -> None:
    """For a process that a watched stage has started, be it the worker of a nested stage."""
    if told := os.environ.get(VARIABLE):
        atexit.register(Noter(Watching(*json.loads(told)), None).end_job, last=True)


def _is_pathlibs_glob(frame: FrameType | None) -> bool:
    return any("select" in name for name in callers.of(frame).helpers)
