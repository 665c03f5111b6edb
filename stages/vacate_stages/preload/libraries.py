"""Know which libraries are slow to import, and in which order a template imports them."""

import sys
from collections.abc import Iterable
from pathlib import Path

from ..users_code import OURS, is_library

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
_LIGHT = frozenset({"numpy", "pyarrow", "pandas", "scipy", *OURS})


def our_roots() -> list[str]:
    """The folders that hold our own packages, which may be a checkout that is not installed."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in OURS)
    return list(dict.fromkeys(str(Path(file).absolute().parent.parent) for file in files if file))


def imported() -> frozenset[str]:
    return frozenset(_HEAVY.keys() & sys.modules.keys())


def is_light(modules: Iterable[str]) -> bool:
    """Whether a template with these modules still forks about as fast as an empty one."""
    return all(name.partition(".")[0] in _LIGHT for name in modules)


SLOW = frozenset(name for name in _HEAVY if not is_light([name]))


def in_import_order(names: Iterable[str]) -> tuple[str, ...]:
    """The installed ones among `names`, with the heavy libraries that they bring along first."""
    names = list(dict.fromkeys(names))
    wanted = set(heavy_among(names))
    for library in reversed(_HEAVY):
        wanted.update(_HEAVY[library] if library in wanted else ())
    heavy = [_SUBMODULES.get(library, library) for library in _HEAVY if library in wanted]
    return tuple(filter(is_library, dict.fromkeys([*heavy, *(name for name in names if name not in _HEAVY)])))


def heavy_among(modules: Iterable[str]) -> frozenset[str]:
    return frozenset({".".join(name.split(".")[:depth]) for name in modules for depth in (1, 2)} & _HEAVY.keys())
