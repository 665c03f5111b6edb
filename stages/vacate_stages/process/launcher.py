"""Keep the caller's templates, and lend out supervisors that have a worker waiting."""

import atexit
import contextlib
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from .. import users_code
from ..limits import environment
from ..messages import CHECKPOINT_VARIABLE, OUTPUT_VARIABLE, Loaded, NewSupervisor, Preload, Ready, Unforkable
from ..preload import libraries
from . import tagging
from .channel import Channel, readable
from .descriptors import Private, in_memory

MAX_TEMPLATES = 4
_MAX_IDLE_SUPERVISORS = 4
_POLL_SECONDS = 0.05

# C code reads variables with these prefixes when Python or a library loads, so a template serves only stages that
# agree on them. The template itself reports which variables its Python code has read.
_READ_AT_IMPORT = (
    *("LD_", "PYTHON", "LANG", "LC_", "MALLOC_", "GLIBC_", "OMP_", "KMP_", "GOMP_", "MKL_", "OPENBLAS_", "NPY_"),
    *("TF_", "XLA_", "JAX_", "KERAS_", "TORCH_", "PYTORCH_", "CUPY_", "ARROW_", "GRPC_", "PROTOCOL_BUFFERS_"),
)
_SET_FOR_EACH_WORKER = environment.PER_STAGE | {tagging.VARIABLE, OUTPUT_VARIABLE, CHECKPOINT_VARIABLE}
_START = """
import os, sys
sys.path += sys.argv[3:]
from vacate_stages.process import template
template.main(int(sys.argv[1]), int(sys.argv[2]))
os._exit(0)
"""

Check = Callable[[], None]  # called while waiting; raises in order to give up


class LaunchError(Exception):
    """No worker could be started."""


class _Template:
    def __init__(self, modules: tuple[str, ...], env: Mapping[str, str], detached: bool) -> None:
        self.modules, self.env, self.detached = modules, dict(env), detached
        self.answer: Loaded | Unforkable | None = None
        self.idle: list[Channel] = []
        self.users, self.used = 0, False
        self._listening = threading.Lock()
        self._log = Private(lambda: in_memory("vacate-template"))
        self.control, theirs = Channel.pair()
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        arguments = [str(theirs.fileno()), str(os.getpid()), *libraries.our_roots()]
        try:
            self.process = subprocess.Popen(
                [sys.executable, *flags, "-u", "-P", "-c", _START, *arguments],
                # Jemalloc's thread would not survive a fork.
                env=environment.for_template(env) | {"JE_ARROW_MALLOC_CONF": "background_thread:false"},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=self._log.fd,
                stderr=self._log.fd,
                pass_fds=[theirs.fileno()],
                # Ctrl-C must reach the caller alone, which then ends the stage in good order.
                start_new_session=detached,
                process_group=None if detached else 0,
            )
        except OSError:
            self.control.close()
            self._log.close()
            raise
        finally:
            theirs.close()
        path = tuple(filter(users_code.is_installers_folder, map(str, sys.path)))
        self.control.send(Preload(modules, path, step_by_step=None in _pool.unforkable))

    def suits(self, modules: tuple[str, ...], env: Mapping[str, str], detached: bool) -> bool:
        return self.objection(modules, env, detached) is None

    def objection(self, modules: tuple[str, ...], env: Mapping[str, str], detached: bool) -> str | None:
        if missing := [name for name in modules if name not in self.modules]:
            return f"lacks {', '.join(missing)}"
        if detached != self.detached:
            return "is in another terminal session"
        if libraries.is_light(modules) and not libraries.is_light(self.modules):
            return "has slow libraries, which would make each fork slower"
        if env == self.env:
            return None
        loaded = self.answer if isinstance(self.answer, Loaded) else Loaded(frozenset())
        # A variable that its own imports have set is no change, if the caller has made those imports since.
        changed = {name for name, _ in env.items() ^ self.env.items() if (name, env.get(name)) not in loaded.effects}
        read = (
            name
            for name in changed - _SET_FOR_EACH_WORKER
            if name in loaded.variables or name.startswith(_READ_AT_IMPORT)
        )
        return next((f"was started with another {name}" for name in sorted(read)), None)

    def new_supervisor(self) -> Channel:
        ours, theirs = Channel.pair()
        self.control.send(NewSupervisor(), [theirs.fileno()])
        theirs.close()
        return ours

    def wait_until_loaded(self, check: Check) -> None:
        while self.answer is None:
            check()
            with self._listening:
                if self.answer is None and readable([self.control.fileno()], _POLL_SECONDS):
                    self.answer = self.control.receive()[0]
                    if self.answer is None:
                        raise LaunchError(self._explain_death())

    def _explain_death(self) -> str:
        code = self.process.wait()
        size = os.fstat(self._log.fd).st_size
        text = os.pread(self._log.fd, 2000, max(0, size - 2000)).decode(errors="replace").strip()
        imports = ", ".join(self.modules)
        return f"the template ended with code {code} while importing {imports}" + (f":\n{text}" if text else "")

    def close(self) -> None:
        """Let go. The template leaves once the last of its supervisors has."""
        for channel in (*self.idle, self.control):
            channel.close()
        self._log.close()
        if self.answer is None:  # it has forked nothing, and would not notice until its imports end
            self.process.kill()


@dataclass
class _Pool:
    lock: threading.RLock = field(default_factory=threading.RLock)
    templates: list[_Template] = field(default_factory=list)  # the most recently used last
    leaving: list[subprocess.Popen[bytes]] = field(default_factory=list)
    unforkable: set[str | None] = field(default_factory=set)  # modules that no template may import; None: one of many

    def choose(self, wanted: Iterable[str], env: Mapping[str, str], detached: bool) -> _Template:
        modules = tuple(name for name in libraries.in_import_order(wanted) if name not in self.unforkable)
        for template in list(self.templates):
            if not template.users and template.process.poll() is not None:
                self.retire(template)
        self.leaving = [process for process in self.leaving if process.poll() is None]
        fitting = [one for one in self.templates if one.suits(modules, env, detached) and one.process.poll() is None]
        if fitting:
            chosen = min(fitting, key=lambda template: (template.answer is None, len(template.modules)))
            self.templates.remove(chosen)
        else:
            unused = [template for template in self.templates if not template.users]
            for template in unused[: max(0, len(self.templates) + 1 - MAX_TEMPLATES)]:
                self.retire(template)
            reasons = [one.objection(modules, env, detached) or "has died" for one in self.templates]
            why = "; ".join(f"template {at} {reason}" for at, reason in enumerate(reasons, 1)) or "there is none"
            logging.getLogger("vacate").debug("vacate: starting a template for %s, since %s", ", ".join(modules), why)
            chosen = _Template(modules, env, detached)
            atexit.unregister(shutdown)
            atexit.register(shutdown)  # here, since a worker forgets what was registered before its fork
        self.templates.append(chosen)
        return chosen

    def retire(self, template: _Template) -> None:
        if template in self.templates:
            self.templates.remove(template)
            self.leaving.append(template.process)
            template.close()


_pool = _Pool()


@dataclass
class IdleWorker:
    """A supervisor, and the worker that it has forked for us."""

    template: _Template
    supervisor: Channel
    channel: Channel
    pids: Ready

    def give_back(self, reusable: bool) -> None:
        self.channel.close()
        with _pool.lock:
            self.template.users -= 1
            if reusable and self.template in _pool.templates and len(self.template.idle) < _MAX_IDLE_SUPERVISORS:
                self.template.idle.append(self.supervisor)
            else:
                self.supervisor.close()


def template_pids() -> set[int]:
    with _pool.lock:
        return {process.pid for process in (*_pool.leaving, *(template.process for template in _pool.templates))}


def warm_up(modules: Iterable[str], env: Mapping[str, str], *, makes_room: bool = False) -> None:
    """Start a template that will be needed soon, if there is room for it or it `makes_room`."""
    with _pool.lock, contextlib.suppress(OSError):
        if makes_room or len(_pool.templates) < MAX_TEMPLATES:
            _pool.choose(modules, env, detached=True)


def wait_for_imports(modules: Iterable[str], env: Mapping[str, str], detached: bool, check: Check) -> None:
    """Wait until a template has these modules, so that `borrow` with the same arguments is usually quick."""
    with _loaded_template(modules, env, detached, check):
        pass


def borrow(modules: Iterable[str], env: Mapping[str, str], detached: bool, check: Check) -> IdleWorker:
    """Wait for a worker whose template has imported `modules` under `env`."""
    for _ in range(_MAX_IDLE_SUPERVISORS + 3):
        with _loaded_template(modules, env, detached, check) as template:
            if worker := _borrow_from(template, check):
                with _pool.lock:
                    template.users += 1
                return worker
    raise LaunchError("supervisors keep dying before they have a worker; is the machine out of memory or processes?")


@contextlib.contextmanager
def _loaded_template(
    modules: Iterable[str], env: Mapping[str, str], detached: bool, check: Check
) -> Iterator[_Template]:
    """A template that has finished its imports. It is not retired during the block."""
    while True:
        with _pool.lock:
            template = _pool.choose(modules, env, detached)
            template.users += 1
        try:
            template.wait_until_loaded(check)
            if isinstance(template.answer, Unforkable):
                with _pool.lock:
                    _pool.unforkable.add(template.answer.module)  # from now on, workers import it themselves
                    _pool.retire(template)
            elif template.suits(template.modules, env, detached):  # again, now that it is known which variables it read
                yield template
                return
        finally:
            with _pool.lock:
                template.users -= 1


def _borrow_from(template: _Template, check: Check) -> IdleWorker | None:
    with _pool.lock:
        channel = template.idle.pop(0) if template.idle else template.new_supervisor()
        # From the second call on, two take turns: one forks its next worker while the other's runs.
        if template.used and not template.idle and template.users == 1:
            template.idle.append(template.new_supervisor())
        template.used = True
    try:
        while not readable([channel.fileno()], _POLL_SECONDS):
            check()
        message, fds = channel.receive()
    except BaseException:
        channel.close()
        raise
    if isinstance(message, Ready):
        return IdleWorker(template, channel, Channel(fds[0]), message)
    channel.close()
    return None


def shutdown() -> None:
    """End the templates and their idle workers. The next call starts new ones."""
    with _pool.lock:
        in_use = [template.process for template in _pool.templates if template.users]  # these leave when it ends
        for template in list(_pool.templates):
            _pool.retire(template)
        for process in (one for one in _pool.leaving if one not in in_use):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
        _pool.leaving[:] = in_use


def _start_afresh_in_fork() -> None:
    global _pool
    for process in (*_pool.leaving, *(template.process for template in _pool.templates)):
        process.returncode = 0  # not this fork's child, so nothing to wait for or warn of
    _pool = _Pool()


os.register_at_fork(after_in_child=_start_afresh_in_fork)
