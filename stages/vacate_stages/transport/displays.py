"""Show what a stage displays, such as HTML or a figure, in the caller's notebook.

IPython's `display` needs a shell. The worker gets one only when it is first needed, since libraries that find a shell
behave differently.
"""

import builtins
import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..limits import hook
from ..messages import Shown
from ..process.channel import Channel

_FUNCTIONS = ("display", "clear_output", "publish_display_data")
_HOMES = ("IPython.display", "IPython.core.display_functions")
_WIDGET = "application/vnd.jupyter.widget-view+json"  # it would refer to an object that the kernel does not have

_channel: Channel | None = None  # in a worker whose caller has a display


def are_shown() -> bool:
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return bool(_channel or (get_ipython and get_ipython()))


def deliver(message: Shown) -> None:
    with contextlib.suppress(Exception):  # a broken display loses the picture, not the stage
        target = shell() if _channel else sys.modules["IPython"].get_ipython()
        getattr(target.display_pub, message.method)(**message.arguments)


def forward(channel: Channel) -> None:
    global _channel
    _channel = channel
    vars(builtins)["display"] = lambda *args, **kwargs: importlib.import_module("IPython").display.display(
        *args, **kwargs
    )
    hook.after_import(
        {"IPython": _wrap_functions, "matplotlib.pyplot": lambda _: _show_figures(), "tqdm.notebook": _use_text_bars}
    )


@functools.cache
def shell() -> Any:
    """The worker's own."""
    from IPython.core.displaypub import DisplayPublisher
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    pid = os.getpid()

    class Publisher(DisplayPublisher):
        def publish(self, data: Any, metadata: Any = None, source: Any = None, **more: Any) -> None:
            data = {kind: one for kind, one in data.items() if kind != _WIDGET}
            _send(Shown("publish", {"data": data, "metadata": metadata, **more}), pid)

        def clear_output(self, wait: bool = False) -> None:
            _send(Shown("clear_output", {"wait": wait}), pid)

    class Shell(InteractiveShell):
        def enable_gui(self, gui: Any = None) -> None:
            """There is no event loop to start."""

        def init_virtualenv(self) -> None:
            """The worker has the caller's sys.path."""

    config = Config({"HistoryManager": {"enabled": False}})
    made = Shell.instance(config=config, display_pub_class=Publisher, user_module=ModuleType("__main__"))
    made.restore_sys_module_state()  # type: ignore[no-untyped-call]
    return made


def _send(message: Shown, sender: int) -> None:
    if _channel is None or os.getpid() != sender:  # a fork must not write to the worker's channel
        print(message.arguments.get("data", {}).get("text/plain", ""))
        return
    ours, theirs = os.pipe()
    with open(ours, "rb") as answer:
        with open(theirs, "wb"):
            _channel.send(message, [theirs])
        answer.read()  # so that what is printed next comes after it


def _wrap_functions(_: ModuleType) -> None:
    def with_shell(function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(function)(lambda *args, **kwargs: shell() and function(*args, **kwargs))

    homes = [importlib.import_module(name) for name in _HOMES]
    for name in _FUNCTIONS:
        wrapped = with_shell(getattr(homes[0], name))
        for home in homes:
            setattr(home, name, wrapped)


def _show_figures() -> None:
    """A kernel names Matplotlib's inline backend in the environment, and that needs a shell when it loads."""
    if "inline" in os.environ.get("MPLBACKEND", ""):
        shell()
        if backend := sys.modules.get("matplotlib_inline.backend_inline"):  # the template has loaded it
            backend._enable_matplotlib_integration()


def _use_text_bars(module: ModuleType) -> None:
    """Widgets cannot cross to the kernel, and a notebook draws text bars too."""
    plain = sys.modules["tqdm.std"]
    vars(module).update(tqdm=plain.tqdm, tqdm_notebook=plain.tqdm, trange=plain.trange, tnrange=plain.trange)
