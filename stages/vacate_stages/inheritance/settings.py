"""Libraries' settings: read in the calling thread, and applied in the worker. Neither imports a library."""

import contextlib
import functools
import io
import pickle
import sys
from collections.abc import Collection, Mapping
from typing import Any

from ..frameworks import known
from ..frameworks.base import Library
from ..limits import hook
from ..messages import Inherited
from ..transport import pickling
from ..transport.pickle_errors import TransportError

Settings = Mapping[str, Mapping[str, Any]]  # for each imported library


def current() -> Settings:
    found = {}
    for library, module in known.imported():
        with contextlib.suppress(AttributeError):  # it is some other module of that name, or a stand-in in a test
            if now := library.read_settings(module):
                found[library.name] = now
    return found


def changed(name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a library's settings that differ from their defaults."""
    library, module = known.LIBRARIES[name], sys.modules[name]
    return {one: value for one, value in values.items() if not _same(value, library.default_of(module, one))}


def pickled(settings: Settings, env: Collection[str]) -> dict[str, bytes]:
    """Pickle each library's settings apart from the others, since unpickling them may import that library.

    If the stage's own `env` configures a library, the caller's defaults must not overrule that.
    """
    configured = {name for name in settings if any(map(known.LIBRARIES[name].reads_variable, env))}
    return {name: _dumps(name, changed(name, one) if name in configured else one) for name, one in settings.items()}


def _dumps(library: str, values: Mapping[str, Any]) -> bytes:
    try:
        pickling.Pickler(file := io.BytesIO()).dump(values)
    except Exception as error:
        raise TransportError(
            f"cannot be given the settings of {library} ({', '.join(changed(library, values))}), since one "
            f"cannot be pickled: {error}. Make that setting in the stage's setup function instead"
        ) from error
    return file.getvalue()


def for_resume_key(settings: Settings, names: Collection[str]) -> dict[str, dict[str, Any]]:
    """The settings on which the result of code that mentions these `names` may depend."""
    keyed = {name: known.LIBRARIES[name].keyed(changed(name, values), names) for name, values in settings.items()}
    return {name: values for name, values in keyed.items() if values}


def _same(one: Any, other: Any) -> bool:
    try:
        return one is other or bool(one == other)
    except Exception:  # an array has no single answer
        return False


class SettingsReceiver:
    """In a worker. A library gets its settings at once if it is imported, or else as soon as it is."""

    def __init__(self) -> None:
        self._wanted: Mapping[str, bytes] = {}
        self._awaited: set[str] = set()
        self._modules: dict[str, Any] = {}
        self._own: dict[str, dict[str, Any]] = {}  # each library's settings before any of the user's code ran
        self._applied: dict[str, tuple[bytes, dict[str, Any]]] = {}
        self._loading = False

    def before_loading(self, inherited: Inherited) -> None:
        self._loading = True
        self._wanted = self._wanted if inherited.settings is None else inherited.settings
        if new := self._wanted.keys() - self._awaited:
            self._awaited |= new
            hook.after_import({name: functools.partial(self._note_import, name) for name in new})
        for name in self._wanted.keys() & self._modules.keys():
            self._note_own(name)

    def after_loading(self, *, undo_imports: bool) -> None:
        """The user's modules have run their top level again, and the caller may have overruled that since."""
        self._loading = False
        for name in list(self._modules):
            self._apply(name, undo_imports=undo_imports)

    def _note_import(self, name: str, module: Any) -> None:
        self._modules[name] = module
        if name in self._wanted:
            self._note_own(name)
        if not self._loading:
            self._apply(name)

    def _note_own(self, name: str) -> None:
        library = known.LIBRARIES[name]
        if name not in self._own:
            self._own[name] = library.read_settings(self._modules[name])
        if library.needs_settings_to_unpickle:
            self._apply(name)

    def _apply(self, name: str, *, undo_imports: bool = False) -> None:
        """Only what the caller has changed since the last job is written, so what a stage sets for itself stays."""
        if name not in self._own:
            return
        library, module, wanted = known.LIBRARIES[name], self._modules[name], self._wanted.get(name, b"")
        earlier, before = self._applied.get(name, (b"", self._own[name]))
        if wanted != earlier or undo_imports:
            target = self._own[name] | (pickle.loads(wanted) if wanted else {})
            _write(library, module, library.read_settings(module) if undo_imports else before, target)
            self._applied[name] = wanted, target


def _write(library: Library, module: Any, before: Mapping[str, Any], target: Mapping[str, Any]) -> None:
    for name, value in target.items():
        if name not in before or not _same(before[name], value):
            library.write_setting(module, name, value)
