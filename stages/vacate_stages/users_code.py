"""Tell the user's code from libraries. Inheritance, resume and preloading all ask here.

A library is what an installer has put in place, wherever that is. A distribution is the user's all the same if it
makes stages, depends on vacate, or was installed from a folder or a file on this machine.
"""

import contextlib
import functools
import os
import re
import site
import sys
import sysconfig
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

VARIABLE = "VACATE_OWN_PACKAGES"
OURS = ("vacate", "vacate_stages", "vacate_monitors")
# However these were installed, their state reaches a worker only as `frameworks` describes.
_ALWAYS_LIBRARIES = frozenset(
    "apache_beam cupy hydra jax jaxlib keras numpy omegaconf pandas polars pyarrow pydantic pydantic_core "  # noqa: SIM905
    "pydantic_settings scipy sklearn tensorflow tensorflow_transform tf_keras tfx torch".split()
).union(OURS)
_SITE_FOLDER = re.compile(r".*/(?:site|dist)-packages/")
_TOP_NAME = re.compile(r"^[^/.,\n]+", re.MULTILINE)  # of a path, or of each line in a distribution's list of files
_DEPENDS_ON_US = re.compile(r"^Requires-Dist: *vacate(?![\w.-])", re.MULTILINE | re.IGNORECASE)
_HAS_A_HOME_PAGE = re.compile(r"^(Home-page|Project-URL): ", re.MULTILINE)
_LOCAL_URL = re.compile(r'"url": *"file:')

_own_packages: set[str] = set()


def read_variable() -> None:
    _own_packages.update(os.environ.get(VARIABLE, "").replace(",", " ").split())


def claim(module: object) -> None:
    """This module makes a stage, so its package is the user's. The variable tells workers and their children."""
    top = str(module).partition(".")[0]
    if top not in _ALWAYS_LIBRARIES and top not in sys.stdlib_module_names:
        read_variable()
        if (found := sys.modules.get(str(module))) and not is_users(found):
            _own_packages.add(top)
            os.environ[VARIABLE] = ",".join(sorted(_own_packages))


def is_users_file(path: str) -> bool:
    """The one rule. It takes the absolute path of any file or folder."""
    top, is_installed_library = _place_of(path, tuple(sys.path))
    return top not in _ALWAYS_LIBRARIES and (top in _own_packages or not is_installed_library)


def is_users(module: object) -> bool:
    """The same for an imported module."""
    if not issubclass(type(module), ModuleType):
        return False
    namespace = object.__getattribute__(module, "__dict__")  # a lazy module would load at any other look
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    top = name.partition(".")[0]
    if name == "__main__":
        return True
    if top in _ALWAYS_LIBRARIES:
        return False
    if isinstance(file, str):
        return is_users_file(file)
    folders = namespace.get("__path__")
    if folders is not None and namespace.get("__spec__"):  # a namespace package
        return all(map(is_users_file, folders))
    return top not in sys.stdlib_module_names and (top == name or is_users(sys.modules.get(top)))


def is_users_definition(definition: object) -> bool:
    """The same for a function or a class. One from no known module, as from exec, is the user's."""
    name = getattr(definition, "__module__", None)
    module = sys.modules.get(name) if isinstance(name, str) else None
    return is_users(module) if module else isinstance(definition, FunctionType)


def is_library(name: str) -> bool:
    """Whether importing this name would find a library's module."""
    top = name.partition(".")[0]
    if top in OURS or top in sys.stdlib_module_names:
        return True
    spec = find_spec(top)
    places = ([spec.origin] if spec.origin else list(spec.submodule_search_locations or ())) if spec else []
    return not all(map(is_users_file, places))


def find_spec(name: str) -> Any:
    """Where a fresh process with our sys.path would find a top-level module, whatever is imported here."""
    for finder in sys.meta_path:
        # pytest's finder would rewrite the module, and a worker has no such finder anyway.
        asked = hasattr(finder, "find_spec") and not type(finder).__module__.startswith("_pytest")
        if asked and (spec := finder.find_spec(name, None)):
            return spec
    return None


def look_ahead() -> None:
    """Read now what later questions need, so that forks share it, and so that no watch on reads sees it."""
    for root in _roots(tuple(sys.path)):
        is_users_file(root)
        _packages_in(root, only_users=True)


def is_installers_folder(folder: str) -> bool:
    """Whether this entry of sys.path is Python's own, or one that distributions were installed in."""
    folder = os.path.join(folder, "")
    return _is_site(folder) or (os.path.isabs(folder) and bool(_distributions_in(folder)))


def is_pythons_folder(folder: str) -> bool:
    """Whether Python searches this folder without being told to."""
    return os.path.join(folder, "").startswith(_pythons_folders())


@functools.cache
def _pythons_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths["stdlib"], paths["platstdlib"], *site.getsitepackages(), site.getusersitepackages()]
    return tuple({os.path.join(form, "") for folder in folders for form in (folder, os.path.realpath(folder))})


def _is_site(folder: str) -> bool:
    """In such a folder, even a file that no distribution lists is a library's."""
    return folder.startswith(_pythons_folders()) or bool(_SITE_FOLDER.match(folder))


@functools.lru_cache(maxsize=16)
def _roots(search_path: tuple[object, ...]) -> list[str]:
    """The folders that packages may lie in, the deepest first."""
    roots = set(_pythons_folders())
    for entry in search_path:
        with contextlib.suppress(FileNotFoundError):  # the working folder is gone
            roots.add(os.path.join(os.path.abspath(str(entry)), ""))
    return sorted(roots, key=len, reverse=True)


@functools.lru_cache(maxsize=8192)
def _place_of(path: str, search_path: tuple[object, ...]) -> tuple[str, bool]:
    """The top-level package that the path lies in, and whether that was installed as a library."""
    path = os.path.join(path, "")
    site_folder = _SITE_FOLDER.match(path)
    root = site_folder[0] if site_folder else next(filter(path.startswith, _roots(search_path)), None)
    if root is None:
        return "", False
    top = found[0] if (found := _TOP_NAME.match(path[len(root) :])) else ""
    if not _is_site(root) and top not in _packages_in(root, only_users=False):
        return "", False
    return top, top not in _packages_in(root, only_users=True)


@functools.cache
def _distributions_in(root: str) -> list[Path]:
    with contextlib.suppress(OSError):
        return [Path(root, name) for name in os.listdir(root) if name.endswith(".dist-info")]
    return []


@functools.cache
def _packages_in(root: str, *, only_users: bool) -> frozenset[str]:
    chosen = (one for one in _distributions_in(root) if not only_users or _is_users_distribution(one))
    return frozenset(name for one in chosen for name in _TOP_NAME.findall(_text(one / "RECORD")))


def _is_users_distribution(folder: Path) -> bool:
    metadata = _text(folder / "METADATA").partition("\n\n")[0]
    if _DEPENDS_ON_US.search(metadata):
        return True
    # An image may have been installed from a folder of wheels, with our own dependencies and all other libraries.
    ours = (one for one in _distributions_in(os.path.join(folder.parent, "")) if one.name.startswith("cloudpickle-"))
    return _is_local(folder) and not (_HAS_A_HOME_PAGE.search(metadata) and any(map(_is_local, ours)))


def _is_local(folder: Path) -> bool:
    """Each of conda's packages also names the folder that it was built in."""
    return bool(_LOCAL_URL.search(_text(folder / "direct_url.json"))) and "conda" not in _text(folder / "INSTALLER")


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text("utf-8", "replace")
    return ""


read_variable()
