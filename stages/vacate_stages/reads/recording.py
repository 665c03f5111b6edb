"""Note what a process reads and writes, from Python's audit events, in a log that its whole tree adds to."""

import atexit
import contextlib
import json
import os
import re
import shlex
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from .. import users_code
from . import ignored, states
from .states import Read

VARIABLE = "VACATE_READS"

_LOADS_CODE = ("importlib", "_frozen_importlib", "zipimport", "linecache", "tokenize", "pkgutil", "coverage")
_PASSES_ON_VARIABLES = ("os", "collections.abc", "_collections_abc", "posixpath")
_RUNS_THE_STAGES_CODE = re.compile(r"multiprocessing|loky|vacate_stages|apache_beam")


class Watching(NamedTuple):
    """Tells a job where to record what it reads."""

    log: str
    cwd: str  # the caller's
    worker: int = 0
    job: int = -1
    names: Sequence[str] = ()  # paths that the code spells out, for libraries that open files unseen


class Noter:
    def __init__(self, first: Watching, env: Mapping[str, str] | None) -> None:
        """`env` is the one that a worker was started with. A child's may be the stage's making, so it gives None."""
        self._watching, self._env = first, env
        self._workspace = os.path.dirname(os.path.dirname(os.path.dirname(first.log)))
        self._noted: dict[tuple[int, str, str], Any] = {}  # in this job
        self._may_write: set[str] = set()
        self._written: set[str] = set()
        self._names: dict[str, str | None] = {}
        self._busy = threading.local()
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "sqlite3.connect": lambda frame, path: self._read(frame, "file", path, may_write=True),
            "os.listdir": self._on_listing,
            "os.scandir": self._on_listing,
            "glob.glob": lambda frame, pattern, _: self._read(frame, "glob", pattern),
            "pathlib.Path.glob": lambda frame, path, pattern: self._read(frame, "glob", f"{path}/{pattern}"),
            "pathlib.Path.rglob": lambda frame, path, pattern: self._read(frame, "glob", f"{path}/**/{pattern}"),
            "os.mkdir": lambda frame, path, *_: None if os.path.exists(path) else self._wrote(path, "made"),
            "os.rename": lambda frame, old, new, *_: self._wrote(new, "made"),
            "subprocess.Popen": lambda frame, _, words, cwd, env: self._on_command(frame, words, cwd),
            "os.system": lambda frame, line: self._on_command(frame, [line], None),
        }
        if env is None and not _RUNS_THE_STAGES_CODE.search(" ".join(sys.orig_argv)):  # no key covers its sources
            self._handlers["exec"] = self._on_exec
        users_code.look_ahead()
        sys.addaudithook(self._hear)
        self._watch_variables()

    def begin_job(self, watching: Watching) -> None:
        self._watching, self._noted, self._may_write = watching, {}, set()
        os.environ[VARIABLE] = json.dumps(watching[:4])
        with self._not_listening():
            for name in watching.names:
                self._names[self._absolute(name)] = state = states.of_name(self._absolute(name))
                self._log(0, "name", name, state)

    def end_job(self, *, last: bool = False) -> None:
        """Find out what it has written without Python's seeing that."""
        with self._not_listening():
            for (site, kind, name), state in list(self._noted.items()):
                path = self._absolute(name)
                if kind == "file" and (now := states.of_file(path)) != state and (not now or path in self._may_write):
                    self._wrote(path)
                elif kind in ("listing", "glob") and self._has_written_in(re.split(r"[*?[]", path)[0]):
                    self._log(site, kind, name, states.STATES[kind](path))
            for path in (path for path, state in self._names.items() if last and states.of_name(path) != state):
                self._wrote(path)

    def _has_written_in(self, start: str) -> bool:
        return any(path.startswith(start) for path in self._written)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in self._handlers and not getattr(self._busy, "now", False) and not _is_our_thread():
            with self._not_listening(), contextlib.suppress(OSError, TypeError, ValueError):  # the call itself says so
                self._handlers[event](sys._getframe().f_back, *arguments)

    @contextlib.contextmanager
    def _not_listening(self) -> Iterator[None]:
        self._busy.now = True
        try:
            yield
        finally:
            self._busy.now = False

    def _on_open(self, frame: FrameType | None, path: Any, mode: object, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self._wrote(path)
        else:
            self._read(frame, "file", path, may_write=bool(flags & os.O_RDWR))

    def _on_listing(self, frame: FrameType | None, path: Any) -> None:
        if not any(_module_of(one) == "glob" or "_select_from" in one.f_code.co_name for one in _stack(frame)[:3]):
            self._read(frame, "listing", "." if path is None else path)

    def _on_exec(self, frame: FrameType | None, code: Any) -> None:
        if os.path.isfile(name := getattr(code, "co_filename", "")) and ignored.is_users_code({}, name):
            self._read(None, "file", name)

    def _on_command(self, frame: FrameType | None, words: Any, cwd: Any) -> None:
        words = [os.fsdecode(one) for one in ([words] if isinstance(words, str | bytes | os.PathLike) else words)]
        for line in list(words):
            for variable in re.findall(r"\$\{?([A-Za-z_]\w*)", line):
                self._note_variable(frame, variable)
            with contextlib.suppress(ValueError):
                lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
                lexer.whitespace_split = True
                words += list(lexer)
        for word in {*words, *(one.partition("=")[2] for one in words)}:
            if os.path.isfile(path := os.path.join(os.fsdecode(cwd or ""), word)):
                self._read(frame, "file", path, may_write=True)

    def _read(self, frame: FrameType | None, kind: str, given: Any, *, may_write: bool = False) -> None:
        path, cwd = os.path.abspath(text := os.fsdecode(given)), self._watching.cwd
        if "://" in text or ignored.is_never_input(path, self._workspace):  # an address may hold a password
            return
        if kind == "file" and path in self._written:
            return
        stack = _stack(frame)
        within_libraries = stack[: next((at for at, one in enumerate(stack) if _is_users(one)), None)]
        if any(map(_is_loading_code, within_libraries)):
            return
        packages = {_module_of(one).partition(".")[0] for one in within_libraries}
        if not packages.isdisjoint(("vacate", "vacate_monitors")) and len(within_libraries) < len(stack):
            return  # the housekeeping of a nested stage
        is_by_user = len(within_libraries) < len(stack) and packages <= sys.stdlib_module_names
        if not is_by_user and (ignored.is_a_librarys_own(path, cwd) or (kind == "listing" and text in sys.path)):
            return
        if may_write:
            self._may_write.add(path)
        name = path if os.path.isabs(text) else os.path.relpath(path, cwd)
        self._note(_site_of(stack), kind, name, lambda: states.STATES[kind](self._absolute(name)))

    def _wrote(self, given: Any, kind: str = "wrote") -> None:
        path = os.path.abspath(os.fsdecode(given))
        if path not in self._written and not ignored.is_never_input(path, self._workspace):
            self._written.add(path)
            self._log(0, kind, path)

    def _watch_variables(self) -> None:
        plain = type(os.environ)

        listing = threading.local()

        def get(environ: "os._Environ[str]", name: str) -> str:
            frame: FrameType | None = sys._getframe(1)
            while frame and _module_of(frame) in _PASSES_ON_VARIABLES:
                frame = frame.f_back
            # A copy of the whole environment, as for a subprocess, depends on no variable in particular.
            if frame and _is_users(frame) and type(name) is str and id(name) not in getattr(listing, "names", ()):
                self._note_variable(frame, name)
            return plain.__getitem__(environ, name)

        def each(environ: "os._Environ[str]") -> Iterator[str]:
            listing.names = {id(name): name for name in plain.__iter__(environ)}
            return iter([str(name) for name in listing.names.values()])

        os.environ.__class__ = type(plain.__name__, (plain,), {"__getitem__": get, "__iter__": each})

    def _note_variable(self, frame: FrameType | None, name: str) -> None:
        if not ignored.is_set_by_us(name):
            env = self._env
            self._note(
                _site_of(_stack(frame)), "variable", name, lambda: env and states.of_variable(name, env.get(name))
            )

    def _note(self, site: int, kind: str, name: str, state: Callable[[], Any]) -> None:
        if (site, kind, name) not in self._noted and len(self._noted) <= states.MOST_FILES:
            self._noted[site, kind, name] = now = state()
            self._log(site, kind if len(self._noted) <= states.MOST_FILES else "too many", name, now)

    def _log(self, site: int, kind: str, name: str, state: Any = None) -> None:
        """The log is opened each time, since a stage may close any descriptor."""
        busy, self._busy.now = getattr(self._busy, "now", False), True
        try:
            with (
                contextlib.suppress(FileNotFoundError),
                open(os.open(self._watching.log, os.O_WRONLY | os.O_APPEND), "wb") as log,
            ):
                log.write(Read(self._watching.worker, self._watching.job, site, kind, name, state).encoded())
        finally:
            self._busy.now = busy

    def _absolute(self, name: str) -> str:
        return os.path.normpath(os.path.join(self._watching.cwd, name))


def install_in_child() -> None:
    """For a process that a watched stage has started, be it the worker of a nested stage."""
    if told := os.environ.get(VARIABLE):
        atexit.register(Noter(Watching(*json.loads(told)), None).end_job)


def _is_our_thread() -> bool:
    """Whether this thread only watches a nested stage, or keeps its lease alive."""
    return threading.current_thread().name in ("vacate-monitor", "vacate-upkeep")


def _stack(frame: FrameType | None) -> list[FrameType]:
    found = []
    while frame:
        found.append(frame)
        frame = frame.f_back
    return found


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_users(frame: FrameType) -> bool:
    return ignored.is_users_code(frame.f_globals, frame.f_code.co_filename)


def _is_loading_code(frame: FrameType) -> bool:
    return _module_of(frame).startswith(_LOADS_CODE) and not _module_of(frame).startswith("importlib.resources")


def _site_of(stack: Sequence[FrameType]) -> int:
    return zlib.crc32(ascii([(one.f_code.co_name, one.f_lineno) for one in stack if _is_users(one)]).encode())
