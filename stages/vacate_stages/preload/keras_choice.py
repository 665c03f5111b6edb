"""Keep preloading from deciding which Keras a stage gets.

Importing TensorFlow Transform sets TF_USE_LEGACY_KERAS and fixes ``tf.keras`` to Keras 2, unless
``tf.keras`` was used before. The template undoes both effects and hides the package. They come
back at the moment when the stage imports it, as they would in a fresh process.
"""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_VARIABLE = "TF_USE_LEGACY_KERAS"
_TRANSFORM = "tensorflow_transform"


class KerasChoice:
    def __init__(self) -> None:
        self._was_open = _VARIABLE not in os.environ
        self._loaders: list[tuple[ModuleType, dict[str, Any]]] = []
        self._packages = {_TRANSFORM}
        self._hidden: dict[str, ModuleType] = {}

    @contextlib.contextmanager
    def importing(self, name: str) -> Iterator[None]:
        if "tensorflow" in sys.modules and not self._loaders:
            lazy = [one for one in gc.get_objects() if type(one).__name__ == "KerasLazyLoader"]
            self._loaders = [(loader, dict(_state(loader))) for loader in lazy]
        yield
        if _TRANSFORM in sys.modules:  # from here on, any package may import it
            self._packages.add(name.partition(".")[0])

    def reopen(self) -> None:
        if not (self._was_open and self._loaders and _TRANSFORM in sys.modules):
            return
        os.environ.pop(_VARIABLE, None)
        for loader, state in self._loaders:
            if _state(loader).get("_tfll_initialized") and not state.get("_tfll_initialized"):
                _state(loader).clear()
                _state(loader).update(state)
                state["_tfll_parent_module_globals"][state["_tfll_name"]] = loader
        for name in [name for name in list(sys.modules) if name.partition(".")[0] in self._packages]:
            self._hidden[name] = sys.modules.pop(name)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._hidden:
            return None
        real = self._hidden[name].__spec__
        spec = ModuleSpec(name, self, origin=real and real.origin)  # type: ignore[arg-type]
        spec.submodule_search_locations = real.submodule_search_locations if real else None
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules.update(self._hidden)
        self._hidden.clear()
        os.environ.setdefault(_VARIABLE, "1")
        getattr(sys.modules["tensorflow"].keras, "version", None)


def _state(loader: ModuleType) -> dict[str, Any]:
    state: dict[str, Any] = object.__getattribute__(loader, "__dict__")  # any other look would load it
    return state
