"""Run a function just before this process starts its first child.

An audit hook would do the same, but would slow down every call of ``id`` and ``open`` in a stage.
A child that C code starts is missed here, and is found by sampling instead.
"""

import functools
import os
import posix
import subprocess
from collections.abc import Callable
from typing import Any

_STARTERS = ("system", "posix_spawn", "posix_spawnp", "execv", "execve")
_pending: list[Callable[[], None]] = []


def install() -> None:
    """Call it once, in the template."""
    for name in _STARTERS:
        wrapped = _announcing(getattr(posix, name))
        for module in (posix, os):
            setattr(module, name, wrapped)
    subprocess.Popen.__init__ = _announcing(subprocess.Popen.__init__)  # type: ignore[method-assign]
    os.register_at_fork(before=_announce)


def before_first_child(action: Callable[[], None]) -> None:
    _pending.append(action)


def _announce() -> None:
    for action in list(_pending):  # each thread that comes while the first one waits must wait too
        action()
    _pending.clear()


def _announcing(start: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(start)
    def announce_and_start(*args: Any, **kwargs: Any) -> Any:
        _announce()
        return start(*args, **kwargs)

    return announce_and_start
