"""Run a cell in a worker, in an IPython shell of the worker's own."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from vacate_stages.inheritance import generators
from vacate_stages.transport import digests, displays, pickling

TRACEBACK = "_vacate_traceback"  # the attribute of the cell's exception that has IPython's lines for it


@dataclass(frozen=True)
class Cell:
    source: str  # as IPython has transformed it, with each line at its number in the notebook
    number: int
    wanted: list[str]
    colors: str
    compiler_flags: int  # for imports from __future__
    # Never called. It has the cell's imports, for preloading, and the globals that the notebook's functions share.
    outline: Callable[[], None]


class Ran(NamedTuple):
    values: dict[str, Any]  # those that were wanted, and those whose objects the cell has changed in place
    stayed: dict[str, str | None]  # the other names that the cell has set or changed, each with its value's `origin`
    shown: tuple[dict[str, Any], dict[str, Any]] | None  # its last expression, as IPython formats it


def run(cell: Cell, /, **given: Any) -> Ran:
    namespace, shell = cell.outline.__globals__, displays.shell()
    namespace.update({name: one for name, one in shell.user_ns.items() if name not in namespace} | given)
    shell.user_module, shell.user_ns = shell.prepare_user_module(None, namespace)
    sys.modules["__main__"] = shell.user_module  # where pickle and a pool look for the cell's functions
    before, lines, last = dict(namespace), list[str](), list[Any]()
    shell.execution_count, shell.colors = cell.number, cell.colors
    shell.compile.flags = cell.compiler_flags
    states = {name: _state(one) for name, one in given.items() if name not in cell.wanted}
    shell._showtraceback = lambda kind, error, formatted: lines.__setitem__(slice(None), formatted)
    shell.display_trap.hook = last.append
    result = shell.run_cell(cell.source, store_history=True)
    if (error := result.error_before_exec or result.error_in_exec) is not None:
        vars(error)[TRACEBACK] = lines
        raise error
    for name in (one for one in cell.wanted if one not in namespace):
        raise NameError(f"the %%vacate line asks for {name!r}, and the cell has not set it")
    new = {name: one for name, one in namespace.items() if before.get(name, before) is not one}
    stayed = {name: origin(one) for name, one in new.items() if name not in (*cell.wanted, *shell.user_ns_hidden)}
    changed = [
        name
        for name, state in states.items()
        if state and namespace.get(name) is given[name] and state != _state(given[name])
    ]
    returning = [*cell.wanted, *(name for name in changed if pickling.can_pickle(given[name], pickling.ResultPickler))]
    stayed |= {name: None for name in changed if name not in returning}
    is_shown = last and last[-1] is not None and not shell.displayhook.semicolon_at_end_of_expression(cell.source)
    shown = shell.display_formatter.format(last[-1]) if is_shown else None
    return Ran({name: namespace[name] for name in returning}, stayed, shown)


def origin(value: Any) -> str | None:
    """The full name of a module, a class or a function."""
    is_named = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__name__', '')}" if is_named else None


def _state(value: Any) -> bytes | None:
    """A random generator's is passed back in any case."""
    if origin(value) or generators.kind_of(value):
        return None
    try:
        return digests.of(value)
    except Exception:
        return b"it can no longer be pickled"
