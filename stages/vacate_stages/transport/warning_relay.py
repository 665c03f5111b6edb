"""Give a worker the caller's warning filters, and show its warnings in the caller.

Categories cross by name, so that neither side imports a library for the sake of the other's.
"""

import builtins
import contextlib
import functools
import io
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from .. import reach, users_code
from ..messages import Warned
from . import pickling

Name = tuple[str, str]  # a class's module and qualified name
Filters = list[tuple[Any, ...]]

_before_imports = list(warnings.filters)
_registries: dict[str, dict[Any, Any]] = {}  # what the caller has shown already, by file


def snapshot() -> Filters:
    return [
        (action, text, _name_of(kind), module, line)
        for action, text, category, module, line in warnings.filters
        for kind in (category if isinstance(category, tuple) else [category])
    ]


def _name_of(category: type) -> Name:
    return vars(category).get("stands_for") or (category.__module__, category.__qualname__)


class _ByName(type):
    stands_for: Name

    def __subclasscheck__(cls, category: type) -> bool:
        module, name = cls.stands_for
        # A class that came by value has only the last part of its name, and may have been moved to __main__.
        return any(
            one.__name__ == name.rpartition(".")[2] and one.__module__ in (module, "__main__")
            for one in category.__mro__
        )


def _matcher(name: Name) -> Any:
    built_in = getattr(builtins, name[1], None) if name[0] == "builtins" else None
    return built_in or _ByName(name[1], (Warning,), {"stands_for": name})


def _find(name: Name) -> Any:
    found: Any = sys.modules.get(name[0])
    for part in name[1].split("."):
        found = reach.vars_of(found).get(part)
    return found if isinstance(found, type) and issubclass(found, Warning) else None


class Forwarder:
    """The worker's side."""

    def __init__(self, send: Callable[[Warned], bool]) -> None:
        self._send, self._usual = send, warnings.showwarning
        self._callers: list[Any] = []
        warnings.showwarning = self._show

    def apply(self, filters: Filters) -> None:
        """Filters that this process's imports have added stay in front, unless the caller has them too."""
        own = [one for one in warnings.filters if one not in self._callers and one not in _before_imports]
        own = [one for one in own if isinstance(one[2], tuple) or (*one[:2], _name_of(one[2]), *one[3:]) not in filters]
        self._callers = [(action, text, _matcher(name), module, line) for action, text, name, module, line in filters]
        warnings.resetwarnings()
        warnings.filters += [*own, *self._callers]  # type: ignore[operator]

    def _show(self, message: Any, category: type[Warning], filename: str, lineno: int, *more: Any, **how: Any) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_filename == filename)
        module = next((frame.f_globals.get("__name__") for frame in frames), None)
        pickled = None
        with contextlib.suppress(Exception):
            if users_code.is_users_definition(category):
                pickling.ResultPickler(file := io.BytesIO()).dump(message)
                pickled = file.getvalue()
        names = [_name_of(one) for one in category.__mro__ if issubclass(one, Warning)]
        if not self._send(Warned(str(message), names, pickled, filename, lineno, module)):
            self._usual(message, category, filename, lineno, *more, **how)


def deliver(warned: Warned) -> None:
    """The caller's filters see it again, so that a warning of many calls is shown once."""
    message: Any = warned.text
    category = _category(tuple(warned.categories))
    with contextlib.suppress(Exception):
        category = type(message := pickle.loads(warned.pickled or b""))
    place = warned.filename, warned.line
    module = warned.module or warned.filename.removesuffix(".py")  # Python drops one whose module is None
    with contextlib.suppress(Exception):
        try:
            warnings.warn_explicit(message, category, *place, module, _registries.setdefault(place[0], {}))
        except Exception:  # the stage's own filter has let it pass, or the category takes more than a text
            warnings.showwarning(message, category, *place)


def _category(names: tuple[Name, ...]) -> type[Warning]:
    found: type[Warning] = _find(names[0]) or _stand_in(names[0], next(filter(None, map(_find, names))))
    return found


@functools.lru_cache(maxsize=256)
def _stand_in(name: Name, base: type) -> Any:
    return type(name[1], (base,), {"__module__": name[0]})
