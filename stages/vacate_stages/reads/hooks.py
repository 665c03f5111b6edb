"""Hear of the calls for which Python raises no audit event. They are told as if it did."""

import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

Tell = Callable[[str, FrameType | None, Any], None]  # an event, the frame that caused it, and its argument

_ABOUT_PATHS = ("stat", "lstat", "access", "readlink")


class _Heard:
    """Like the built-in function that it replaces, it does not become a method when it is put in a class."""

    def __init__(self, name: str, tell: Tell) -> None:
        self._name, self._tell, self._function = name, tell, getattr(os, name)
        functools.update_wrapper(self, self._function)
        for capable in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            capable.update([self] if self._function in capable else [])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if args and kwargs.get("dir_fd") is None:
            self._tell(self._name, sys._getframe().f_back, args[0])
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (_Os(), self._name)


class _Os:
    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, ("os",)


def install(tell: Tell) -> None:
    for name in _ABOUT_PATHS:
        setattr(os, name, _Heard(name, tell))
    _watch_paths(tell)
    _watch_variables(tell)
    _watch_imports(tell)


def _watch_paths(tell: Tell) -> None:
    """PyTorch's compiler, which its optimizers import, insists that this one is a function."""
    plain = os.fspath

    @functools.wraps(plain)
    def fspath(path: Any) -> Any:
        tell("fspath", sys._getframe().f_back, path)
        return plain(path)

    fspath.__module__ = "os"  # where pickle looks for it
    os.fspath = fspath


def _watch_imports(tell: Tell) -> None:
    plain = importlib.import_module

    @functools.wraps(plain)
    def import_module(name: str, package: str | None = None) -> Any:
        try:
            module = plain(name, package)
        except ModuleNotFoundError as error:
            tell("missing module", sys._getframe().f_back, error.name)
            raise
        tell("import_module", sys._getframe().f_back, module)
        return module

    importlib.import_module = import_module


def _watch_variables(tell: Tell) -> None:
    plain, listing = type(os.environ), threading.local()

    def get(environ: "os._Environ[str]", name: str) -> str:
        if type(name) is str and id(name) not in getattr(listing, "names", ()):
            tell("getenv", sys._getframe().f_back, name)
        return plain.__getitem__(environ, name)

    def each(environ: "os._Environ[str]") -> Iterator[str]:
        """A copy of the whole environment, as for a subprocess, does not read each variable."""
        tell("environ", sys._getframe().f_back, None)
        listing.names = {id(name): name for name in plain.__iter__(environ)}
        return iter([str(name) for name in listing.names.values()])

    os.environ.__class__ = type(plain.__name__, (plain,), {"__getitem__": get, "__iter__": each})
