"""Import libraries in the template so that a worker cannot tell them from its own imports."""

import contextlib
import ctypes
import gc
import importlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType

from vacate_monitors import processes
from vacate_monitors.processes import Process

from .. import frameworks
from ..frameworks import cuda
from ..limits import hook
from ..messages import Loaded, Preload, Unforkable
from . import libraries
from .keras_choice import KerasChoice

_GPUS = "CUDA_VISIBLE_DEVICES"
_set_by_imports: dict[str, str] = {}


def load(request: Preload, caller: Process) -> Loaded | Unforkable:
    """A library that asks about GPUs is unforkable too, since it would keep an answer that is not the stage's."""
    before, keras, variables = dict(os.environ), KerasChoice(), _Variables()
    gc.disable()  # nearly all that the imports make is there to stay
    for name in request.modules:
        with _leaving_with(caller), variables.noting(), keras.importing(name), contextlib.suppress(Exception):
            importlib.import_module(name)  # if it fails, it fails again in the worker, where the user sees it
        started = any(framework.started() for framework in frameworks.in_use())
        has_asked = variables.asked_for_gpus or cuda.initialised() or _has_loaded_nvml()
        if started or has_asked or threading.active_count() > 1:
            return Unforkable(name)
        if request.step_by_step and not cuda.usable_in_forks():
            return Unforkable(name)
    if not request.step_by_step and not cuda.usable_in_forks():
        return Unforkable(None)
    keras.reopen()
    _set_by_imports.update(os.environ.items() - before.items())
    return Loaded(frozenset(variables.read - _set_by_imports.keys()), frozenset(_set_by_imports.items()))


def with_import_effects(env: Mapping[str, str]) -> dict[str, str]:
    """`env` as it would be had the worker done the imports itself."""
    return {**_set_by_imports, **env}


def on_first_slow_library(tell: Callable[[str], object]) -> None:
    """In a worker. The caller can then prepare a template for the next call, while this one imports."""
    imports = itertools.count()

    def tell_once(module: ModuleType) -> None:
        if next(imports) == 0:
            tell(module.__name__)

    hook.before_import(dict.fromkeys(libraries.SLOW, tell_once))


@contextlib.contextmanager
def _leaving_with(caller: Process) -> Iterator[None]:
    """An import takes seconds, and can hang; the template must not outlive the caller meanwhile."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            if not processes.still_alive(caller):
                os._exit(0)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


class _Variables:
    """Notes which environment variables the imports read."""

    def __init__(self) -> None:
        self.read: set[str] = set()
        self.asked_for_gpus = False

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        plain, listed = type(os.environ), _GPUS.encode().decode()  # an equal text, but another object

        def get(environ: "os._Environ[str]", name: str) -> str:
            # A copy of the whole environment, as for a subprocess, depends on no variable in particular.
            if sys._getframe(1).f_code.co_name not in ("copy", "__iter__"):
                self.read.add(name)
            self.asked_for_gpus |= name == _GPUS and name is not listed  # fsspec, for one, goes through them all
            return plain.__getitem__(environ, name)

        def each(environ: "os._Environ[str]") -> Iterator[str]:
            return (listed if name == _GPUS else name for name in plain.__iter__(environ))

        os.environ.__class__ = type(plain.__name__, (plain,), {"__getitem__": get, "__iter__": each})
        try:
            yield
        finally:
            os.environ.__class__ = plain


def _has_loaded_nvml() -> bool:
    with contextlib.suppress(OSError):
        return bool(ctypes.CDLL("libnvidia-ml.so.1", mode=os.RTLD_NOLOAD | os.RTLD_LAZY))
    return False
