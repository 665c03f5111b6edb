"""OmegaConf: the resolvers that the program or Hydra has registered, and what makes two configurations equal."""

import functools
import pickle
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import cloudpickle

from .base import Library, Setting


class _Resolver:
    """It is unpickled when it is first used, since its own module may still be importing OmegaConf."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    @functools.cached_property
    def function(self) -> Any:
        return pickle.loads(self._pickled)

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Resolver, (self._pickled,)


class _Registered(_Resolver):
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.function = function
        try:
            super().__init__(cloudpickle.dumps(function))
        except Exception as error:  # only a stage that uses it need fail
            super().__init__(pickle.dumps(functools.partial(_refuse, name, str(error))))


def _refuse(name: str, reason: str, *_: Any) -> None:
    raise ValueError(f"the resolver {name!r} cannot be pickled ({reason}), so register it in the stage's setup")


def _registry(omegaconf: Any) -> dict[str, Any]:
    found: dict[str, Any] = omegaconf.basecontainer.BaseContainer._resolvers
    return found


def _read(omegaconf: Any) -> dict[str, _Resolver]:
    added = ((name, one) for name, one in _registry(omegaconf).items() if not name.startswith("oc."))
    return {name: one if isinstance(one, _Resolver) else _Registered(name, one) for name, one in added}


def _write(omegaconf: Any, resolvers: dict[str, _Resolver]) -> None:
    """A module that the worker imports later may register one of them again, which OmegaConf would refuse."""
    _registry(omegaconf).update(resolvers)
    register = omegaconf.OmegaConf.register_new_resolver

    def register_again(name: str, *args: Any, **kwargs: Any) -> None:
        if isinstance(_registry(omegaconf).get(name), _Resolver):
            del _registry(omegaconf)[name]
        register(name, *args, **kwargs)

    if register.__module__ != __name__:
        omegaconf.OmegaConf.register_new_resolver = staticmethod(register_again)


class OmegaConf(Library):
    name = "omegaconf"
    settings = {"resolvers": Setting(_read, _write, {})}
    needs_settings_to_unpickle = True  # a module's top level may use them

    def keyed(self, changed: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        resolvers = changed.get("resolvers", {}) if "OmegaConf" in names else {}
        return {name: one.function for name, one in resolvers.items()}

    def content_of(self, value: Any) -> Any:
        """A configuration counts by the values that it gives now, and not by its parent or how they are spelled."""
        omegaconf = sys.modules["omegaconf"]
        if not isinstance(value, omegaconf.Container):
            return NotImplemented
        if not isinstance(content := value._value(), dict | list):  # None, missing, or an interpolation
            return content
        keys = content if isinstance(content, dict) else range(len(content))
        return omegaconf.OmegaConf.get_type(value), {key: _resolved(value, key) for key in keys}


def _resolved(config: Any, key: Any) -> Any:
    try:
        return config[key]
    except Exception as error:  # the stage gets the same error, if it asks
        return "no value", type(error).__name__, config._get_node(key)._value()
