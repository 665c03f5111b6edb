"""Hear what a process does with files and variables, from Python's audit events and from our own hooks."""

import atexit
import contextlib
import json
import os
import re
import shlex
import sys
import threading
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from .. import users_code
from . import callers, hooks, ignored, names
from .log import Watching
from .notes import Notes

VARIABLE = "VACATE_READS"

_RUNS_THE_STAGES_CODE = re.compile(r"multiprocessing|loky|vacate_stages|apache_beam")
_OUR_THREADS = ("vacate-monitor", "vacate-profile", "vacate-upkeep")  # they only watch, or keep a lease alive
_ASKING_IF_THERE = frozenset({"exists", "lexists", "isfile", "isdir", "is_file", "is_dir", "islink", "is_symlink"})
_LISTING_FOR_OTHERS = frozenset({"glob", "iglob", "_iglob", "rglob", "rmtree"})  # each has an event of its own
# A library hands a path to these on its way to opening it. Others, such as `join`, get mere parts of paths.
_PREPARING_TO_OPEN = frozenset({"expanduser", "abspath", "fsencode", "fsdecode"})
_RESOLVING = frozenset({"realpath", "resolve", "makedirs", "mkdir"})  # they look at every folder on the way


class Noter:
    def __init__(self, first: Watching, env: Mapping[str, str] | None) -> None:
        """`env` is the one that a worker was started with. A child's may be the stage's making, so it gives None."""
        self._notes = Notes(first, env)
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
            "os.chdir": lambda *_: self._notes.whole_folders.clear(),
            "os.rename": self._on_rename,
            "os.remove": lambda *_: setattr(self._notes, "may_have_removed", True),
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
            "missing module": self._on_missing_module,
        }
        # No key covers the sources of a program that the stage has started.
        self._is_a_program = env is None and not _RUNS_THE_STAGES_CODE.search(" ".join(sys.orig_argv))
        users_code.look_ahead()
        sys.addaudithook(self._audit_hook())
        hooks.install(self._hear_hook)

    def begin_job(self, watching: Watching) -> None:
        with self._not_listening():
            os.environ[VARIABLE] = json.dumps(watching[:4])
            self._notes.begin_job(watching)

    def note_given(self, arguments: Any) -> None:
        with self._not_listening():
            self._notes.given(arguments)

    def note_returned(self, value: Any) -> None:
        with self._not_listening():
            self._notes.returned(value)

    def end_job(self, *, last: bool = False) -> None:
        with self._not_listening():
            self._notes.end_job(last=last)

    def _audit_hook(self) -> Callable[[str, tuple[Any, ...]], None]:
        """Python takes much longer to call a hook that is a method than one that is a function."""
        handlers, is_in_a_whole_folder = self._handlers, self._notes.is_in_a_whole_folder

        def hear(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers and not (event == "open" and is_in_a_whole_folder(*arguments)):
                self._handle(handlers[event], None, arguments)

        return hear

    def _hear_hook(self, event: str, frame: FrameType | None, argument: Any) -> None:
        if frame and not str(frame.f_globals.get("__name__")).startswith("vacate_stages"):
            self._handle(self._hooked[event], frame, (argument,))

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
        else:
            self._notes.opened(callers.of(frame), os.fsdecode(path), may_write=bool(flags & os.O_RDWR))

    def _on_rename(self, frame: FrameType | None, old: Any, new: Any, *_: object) -> None:
        self._notes.may_have_removed = True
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
            self._notes.handed(caller, os.fsdecode(path))
        else:
            self._read(frame, "presence" if asks_if_there or caller.helpers & _ASKING_IF_THERE else "file", path)

    def _on_path(self, frame: FrameType | None, path: Any) -> None:
        if frame and (
            frame.f_code.co_name in _PREPARING_TO_OPEN or not frame.f_code.co_filename.startswith("<frozen ")
        ):
            caller = callers.of(frame)
            if not caller.is_user and (not caller.helpers or caller.helpers & _PREPARING_TO_OPEN):
                self._notes.handed(caller, os.fsdecode(path))

    def _on_exec(self, frame: FrameType | None, code: Any) -> None:
        name = getattr(code, "co_filename", "<")
        is_users = not name.startswith("<") and os.path.isfile(name) and ignored.is_users_code({}, name)
        if is_users and (self._is_a_program or callers.is_a_computed_import(frame, self._notes.sources)):
            self._notes.source(name)

    def _on_module(self, frame: FrameType | None, module: Any) -> None:
        """It may have been imported already, with the modules that it uses."""
        if not callers.of(frame).library.startswith("vacate"):
            for file in names.sources_of(module):
                self._notes.source(file)

    def _on_missing_module(self, frame: FrameType | None, name: str | None) -> None:
        package, _, last = (name or "").rpartition(".")
        folders = getattr(sys.modules.get(package), "__path__", ()) if package else sys.path
        for folder in folders if last and callers.of(frame).is_user else ():
            self._read(frame, "presence", os.path.join(folder, last))
            self._read(frame, "presence", os.path.join(folder, f"{last}.py"))

    def _on_command(self, frame: FrameType | None, words: Any, cwd: Any) -> None:
        self._notes.may_have_removed = True
        words = [os.fsdecode(one) for one in ([words] if isinstance(words, str | bytes | os.PathLike) else words)]
        for line in list(words):
            for variable in re.findall(r"\$\{?([A-Za-z_]\w*)", line):
                self._notes.variable(callers.of(frame), variable)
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
            name in self._notes.words and not caller.is_housekeeping and not caller.library.startswith("vacate")
        ):
            self._notes.variable(caller, name)

    def _on_environment(self, frame: FrameType | None, _: None) -> None:
        """Of a copy of all the variables, those count that the code spells out, or whose prefix it does."""
        caller = callers.of(frame)
        ignores_case = caller.library == "pydantic_settings"
        for word in list(self._notes.words) if caller.is_user or ignores_case else ():
            if word.isidentifier() and len(word.strip("_")) > 1 and not ignored.is_set_by_us(word):
                is_prefix = word.endswith("_") or (word.isupper() and not ignores_case)
                self._notes.variable(
                    caller, f"{word.upper()}*" if is_prefix else word.upper() if ignores_case else word
                )

    def _read(self, frame: FrameType | None, kind: str, given: Any, *, may_write: bool = False) -> None:
        self._notes.read(callers.of(frame), kind, os.fsdecode(given), may_write=may_write)

    def _wrote(self, frame: FrameType | None, given: Any, kind: str = "wrote", *, is_anew: bool = False) -> None:
        self._notes.wrote(callers.of(frame), os.fsdecode(given), kind, is_anew=is_anew)


def install_in_child() -> None:
    """For a process that a watched stage has started, be it the worker of a nested stage."""
    if told := os.environ.get(VARIABLE):
        atexit.register(Noter(Watching(*json.loads(told)), None).end_job, last=True)


def _is_pathlibs_glob(frame: FrameType | None) -> bool:
    return any("select" in name for name in callers.of(frame).helpers)
