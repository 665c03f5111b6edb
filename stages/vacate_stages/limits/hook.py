"""Run a function when a module is imported. A mere search for it, or an import that finds nothing, runs none."""

import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


def before_import(actions: Mapping[str, Action]) -> None:
    """Each action gets its module while that is still empty."""
    sys.meta_path.insert(0, _Finder(dict(actions), acts_first=True))


def after_import(actions: Mapping[str, Action]) -> None:
    """The action of a module that is already imported runs now."""
    waiting = {}
    for name, action in actions.items():
        if sys.modules.get(name):
            action(sys.modules[name])
        else:
            waiting[name] = action
    if waiting:
        sys.meta_path.insert(0, _Finder(waiting, acts_first=False))


class _Finder:
    def __init__(self, waiting: dict[str, Action], *, acts_first: bool) -> None:
        self._waiting, self._acts_first = waiting, acts_first

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (action := self._waiting.pop(name, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._waiting[name] = action  # this may be only a look, with the import still to come
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, action, self._acts_first)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, action: Action, acts_first: bool) -> None:
        self._loader, self._action, self._acts_first = loader, action, acts_first

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        if self._acts_first:
            self._action(module)
        self._loader.exec_module(module)
        if not self._acts_first:
            self._action(module)
