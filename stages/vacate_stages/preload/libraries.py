"""Tell the user's code from installed libraries, and know which of those are slow to import."""

import functools
import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

OURS = ("vacate", "vacate_stages", "vacate_monitors")

# Libraries that are slow to import and safe to fork, in the order of importing, each with what it brings along.
_HEAVY = {
    "numpy": (),
    "pyarrow": ("numpy",),
    "pandas": ("numpy",),
    "scipy": ("numpy",),
    "sklearn": ("numpy", "scipy"),
    "cupy": ("numpy",),
    "torch": ("numpy",),
    "transformers": ("torch",),
    "sentence_transformers": ("transformers",),
    "jax": ("numpy",),
    "tensorflow": ("numpy", "keras"),
    "keras": ("numpy",),
    "tf_keras": ("numpy", "keras", "tensorflow"),
    "apache_beam": ("numpy",),
    "vacate.beam": ("numpy", "apache_beam"),
    "tensorflow_transform": ("numpy", "pyarrow", "pandas", "tensorflow", "keras", "tf_keras"),
    "tensorflow_transform.beam": ("apache_beam", "tensorflow_transform"),
    "tfx": ("tensorflow_transform.beam",),
}
_SUBMODULES = {"jax": "jax.numpy", "tfx": "tfx.components", "transformers": "transformers.pipelines"}
_OFTEN_EDITED = ("transformers", "sentence_transformers")  # a checkout of one of these is the user's code
_LIGHT = frozenset({"numpy", "pyarrow", "pandas", "scipy", *OURS})


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths["stdlib"], paths["platstdlib"], *site.getsitepackages(), site.getusersitepackages()]
    return tuple({os.path.join(form, "") for folder in folders for form in (folder, os.path.realpath(folder))})


def is_library_path(path: str) -> bool:
    path = os.path.join(path, "")
    return path.startswith(_library_folders()) or "/site-packages/" in path or "/dist-packages/" in path


def our_roots() -> list[str]:
    """The folders that hold our own packages, which may be a checkout that is not installed."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in OURS)
    return list(dict.fromkeys(str(Path(file).absolute().parent.parent) for file in files if file))


def is_users(module: object) -> bool:
    """Whether a module is the user's own code, as opposed to Python's, a library's or ours."""
    if not issubclass(type(module), ModuleType):
        return False
    namespace = object.__getattribute__(module, "__dict__")  # a lazy module would load at any other look
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    top = name.partition(".")[0]
    if name == "__main__":
        return True
    if top in OURS or (top in _HEAVY and top not in _OFTEN_EDITED):
        return False
    if isinstance(file, str):
        return not is_library_path(file)
    folders = namespace.get("__path__")
    if folders is not None and namespace.get("__spec__"):  # a namespace package
        return not any(map(is_library_path, folders))
    return top not in sys.stdlib_module_names and (top == name or is_users(sys.modules.get(top)))


def is_users_definition(definition: object) -> bool:
    """The same for a function or a class. One from no known module, as from exec, is the user's."""
    name = getattr(definition, "__module__", None)
    module = sys.modules.get(name) if isinstance(name, str) else None
    return is_users(module) if module else isinstance(definition, FunctionType)


def find_spec(name: str) -> Any:
    """Where a fresh process with our sys.path would find a top-level module, whatever is imported here."""
    for finder in sys.meta_path:
        # pytest's finder would rewrite the module, and a worker has no such finder anyway.
        asked = hasattr(finder, "find_spec") and not type(finder).__module__.startswith("_pytest")
        if asked and (spec := finder.find_spec(name, None)):
            return spec
    return None


def is_installed(name: str) -> bool:
    top = name.partition(".")[0]
    if top in OURS or top in sys.stdlib_module_names:
        return True
    spec = find_spec(top)
    places = ([spec.origin] if spec.origin else list(spec.submodule_search_locations or ())) if spec else []
    return any(map(is_library_path, places))


def imported() -> frozenset[str]:
    return frozenset(_HEAVY.keys() & sys.modules.keys())


def is_light(modules: Iterable[str]) -> bool:
    """Whether a template with these modules still forks about as fast as an empty one."""
    return all(name.partition(".")[0] in _LIGHT for name in modules)


def is_slow(name: str) -> bool:
    return name in _HEAVY and not is_light([name])


def in_import_order(names: Iterable[str]) -> tuple[str, ...]:
    """The installed ones among `names`, with the heavy libraries that they bring along first."""
    names = list(dict.fromkeys(names))
    wanted = set(heavy_among(names))
    for library in reversed(_HEAVY):
        wanted.update(_HEAVY[library] if library in wanted else ())
    heavy = [_SUBMODULES.get(library, library) for library in _HEAVY if library in wanted]
    return tuple(filter(is_installed, dict.fromkeys([*heavy, *(name for name in names if name not in _HEAVY)])))


def heavy_among(modules: Iterable[str]) -> frozenset[str]:
    return frozenset({".".join(name.split(".")[:depth]) for name in modules for depth in (1, 2)} & _HEAVY.keys())
