"""absl's flags. A worker never runs the script that defines and parses them."""

import importlib
import sys
from collections.abc import Collection, Mapping
from typing import Any

from .. import users_code
from .base import Library, Setting


def _read(flags: Any) -> dict[str, Any] | None:
    """The values of the user's own flags, and of any that were set."""
    known = flags.FLAGS
    if not known.is_parsed():
        return None
    own = {
        flag.name
        for module, defined in known.flags_by_module_dict().items()
        if module not in sys.modules or users_code.is_users(sys.modules[module])  # a script goes by its path
        for flag in defined
    }
    every = (known[name] for name in sorted(known))
    return {flag.name: flag.value for flag in every if flag.name in own or not flag.using_default_value}


def _write(flags: Any, values: dict[str, Any] | None) -> None:
    known = flags.FLAGS
    known.unparse_flags()
    for name, value in (values or {}).items():
        if name not in known:  # a later definition of it leaves this one in place
            known[name] = flags.Flag(flags.ArgumentParser(), None, name, None, "", allow_override=True)
        known[name].value, known[name].using_default_value = value, False
    if values is not None:
        known.mark_as_parsed()


def _global_flags() -> Any:
    return importlib.import_module("absl.flags").FLAGS


class Flags(Library):
    name = "absl.flags"
    settings = {"values": Setting(_read, _write, None)}

    def keyed(self, changed: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        return dict(changed) if any(name in names for name in ("FLAGS", "FlagValues", "FlagHolder")) else {}

    def reduce(self, value: Any) -> Any:
        return (_global_flags, ()) if value is getattr(sys.modules.get(self.name), "FLAGS", None) else NotImplemented
