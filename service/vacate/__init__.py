"""Run GPU work in stages, and get its outputs only once its GPU memory is verified free."""

import importlib as _importlib
import typing as _typing

# Nothing loads until it is used, since pytest imports this package for its plugin in every run.
if _typing.TYPE_CHECKING:
    from . import beam as beam
    from . import ray as ray
    from . import tfdata as tfdata
    from . import tft as tft
    from . import tfx as tfx
    from ._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> _typing.Any:
        if name in ("beam", "ray", "tfdata", "tft", "tfx"):
            return _importlib.import_module(f"{__name__}.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = _importlib.import_module(f"{__name__}._api")
            globals().update({public: getattr(api, public) for public in ("__all__", *api.__all__)})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "beam", "ray", "tfdata", "tft", "tfx"]


def load_ipython_extension(shell: _typing.Any) -> None:
    """For ``%load_ext vacate``, which adds ``%%vacate``."""
    _importlib.import_module(f"{__name__}._notebook.magic").install(shell)
