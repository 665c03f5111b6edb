"""What vacate needs to know about a library, and about a GPU framework. Nothing here may import one."""

import contextlib
import operator
import os
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from ..limits.caps import LEAST_ALLOWANCE, Cap, measured


class RefusedError(Exception):
    """A value must not travel. The text says why, and what to do instead."""


class Setting(NamedTuple):
    """Both functions are given the library's module. Neither may start a device."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    default: Any


def by_functions(getter: str, setter: str, default: Any) -> Setting:
    """The functions are named by their dotted paths in the library."""
    get, put = operator.attrgetter(getter), operator.attrgetter(setter)
    return Setting(lambda module: get(module)(), lambda module, value: put(module)(value), default)


def by_attribute(path: str, default: Any) -> Setting:
    owner, _, name = path.rpartition(".")
    find = operator.attrgetter(owner)
    return Setting(operator.attrgetter(path), lambda module, value: setattr(find(module), name, value), default)


class GeneratorKind(NamedTuple):
    """How to handle a class of random generators. Equal states must pickle alike in every process.

    For a global generator, the functions are given its library's module.
    """

    state_of: Callable[[Any], Any]
    set_state: Callable[[Any, Any], object]
    seed: Callable[[Any, int], object]
    next_number: Callable[[Any], object] | None = None  # a quicker way than its state to tell whether it has moved


class PoolUse(NamedTuple):
    """How much of a framework's pool on one device holds live data, by its own books."""

    now: int
    peak: int = 0
    limit: int = 0  # if it has one of its own


class Library:
    """Methods that take a `module` are called only once the user's program has imported it."""

    name = ""  # its module
    settings: Mapping[str, Setting] = {}
    unkeyed: Collection[str] = ()  # settings on which no stored result depends
    prefixes: tuple[str, ...] = ()  # of its environment variables, if they do not begin with its name
    global_generator: GeneratorKind | None = None
    needs_settings_to_unpickle = False
    keeps_its_globals = False  # a wrapper that it has put around a script's function reads its real state, not a copy

    def read_settings(self, module: Any) -> dict[str, Any]:
        """As they are for the calling thread."""
        found = {}
        for name, setting in self.settings.items():
            # A release may lack it, and PyTorch refuses to give an old setting once its successor has been used.
            with contextlib.suppress(AttributeError, TypeError, RuntimeError):
                found[name] = setting.read(module)
        return found

    def default_of(self, module: Any, name: str) -> Any:
        return self.settings[name].default

    def write_setting(self, module: Any, name: str, value: Any) -> None:
        self.settings[name].write(module, value)

    def reads_variable(self, variable: str) -> bool:
        """Whether that environment variable may be one of its own."""
        return variable.startswith(self.prefixes or f"{self.name.upper()}_")

    def keyed(self, changed: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        """The changed settings that can change the result of code that mentions these attributes and classes."""
        return {name: value for name, value in changed.items() if name not in self.unkeyed}

    def uses_global_generator(self, module: Any) -> bool:
        return True

    def follow_pythons_random(self, module: Any) -> None:
        """Python's global generator has been given another state."""

    def generator_kinds(self, module: Any) -> dict[type, GeneratorKind]:
        return {}

    def is_plain(self, value: Any) -> bool:
        """Whether one of its objects is data, as opposed to a model or a handle."""
        return False

    def reduce(self, value: Any) -> Any:
        """How one of its objects is pickled for a worker, if not as usual. It may raise RefusedError."""
        return NotImplemented

    def reduce_result(self, value: Any) -> Any:
        """The same on its way back."""
        return NotImplemented

    def content_of(self, value: Any) -> Any:
        """What resume compares in place of one of its objects, if equal objects do not pickle alike."""
        return NotImplemented

    def paths_in(self, value: Any) -> list[str]:
        """Texts that may name the files behind one of its objects, if its pickle does not have them as texts."""
        return []

    def outline(self, module: Any, value: Any) -> str | None:
        """If the value is one of its models: words that change once the model has been changed."""
        return None

    def modes_of(self, module: Any, model: Any) -> list[bool]:
        """For a model that it gives an outline for: whether each of its parts is in training mode."""
        return []

    def set_modes(self, module: Any, model: Any, modes: list[bool]) -> None:
        """The other way round."""


class Framework(Library):
    capped_module = ""  # the module that `apply_caps` needs

    def configure(self, env: MutableMapping[str, str], caps: Sequence[Cap]) -> None:
        """Set the variables for growth, and for `caps` if there are any."""

    def mind_variable(self, env: MutableMapping[str, str], name: str) -> None:
        """Under a budget, the stage has set this variable for itself."""

    def apply_caps(self, module: ModuleType) -> None:
        """Called once `capped_module` is imported. It must not initialise CUDA.

        By default it sets the variables again, if the device's context turns out to need more room than they left.
        """
        caps = list(measured().values())
        if any(cap.allowance > LEAST_ALLOWANCE for cap in caps):
            self.configure(os.environ, caps)

    def watch_start(self, module: ModuleType) -> None:
        """Called once `capped_module` is imported, in a stage that has a GPU. It must not initialise CUDA."""

    def is_out_of_memory(self, kinds: Collection[str], text: str) -> bool:
        """`kinds` names the error's class and its bases, each as package.Class."""
        return False

    def may_fit_in_one_piece(self, text: str) -> bool:
        """After that error: whether its pool may have had enough free, scattered over the pieces that it grew in."""
        return False

    def reseed(self) -> None:
        """Give a fork random numbers of its own, if it would repeat the template's."""

    def started(self) -> bool:
        """Whether it has run something, after which a fork of this process is unsafe."""
        return False

    def release_cache(self) -> None:
        """Give back memory that its allocator keeps for reuse. It must not initialise CUDA."""

    def pool_uses(self) -> list[PoolUse]:
        """For each of its devices. It must not start the framework."""
        return []

    def forget_peaks(self) -> None:
        """Make those peaks start again from what is in use now, if it keeps a pool that cannot be emptied."""

    def writer_types(self) -> list[type]:
        """Its file objects that lose data unless they are closed."""
        return []

    def by_itself(self, row: Any) -> Any:
        """One row of a batch's result, in a form that does not pickle the whole batch along."""
        return row

    def to_host(self, value: Any) -> Any:
        """A stand-in for `value` that needs no GPU, or NotImplemented if it needs none itself."""
        return NotImplemented
