"""The magic itself: read its line, send the cell with the names that it uses, and put the results in the notebook."""

import ast
import re
import shlex
import sys
import traceback
from collections.abc import Callable
from types import FunctionType
from typing import Any

from IPython.core import magic, magic_arguments
from IPython.core.error import UsageError
from IPython.display import display

from .._core import direct
from .._core.spec import StageSpec
from .._options import Options
from . import cell, names

_EARLIER = "_vacate_earlier"  # the notebook's dict of the values that such cells have replaced
_THE_SHELLS_OWN = {"get_ipython", "exit", "quit", "open"}
_FLAGS: dict[str, Callable[[str], Any]] = dict.fromkeys(("gpus", "retries", "priority"), int)
_FLAGS |= dict.fromkeys(("timeout", "release_timeout", "queue_timeout"), float)
_FLAGS |= dict.fromkeys(("gpu_memory", "host_memory", "on_unreleased", "gpu_ids", "name", "publish_to"), str)


def install(shell: Any) -> None:
    cells = _Cells(shell)

    def vacate(line: str, text: str) -> Any:
        """Run the cell as a stage: %%vacate NAME, NAME --gpu-memory 8GiB

        The names on this line come back, once the cell's processes are dead and their GPU memory is free.
        The flags are those of `vacate exec`.
        """
        return cells.run(line, text)

    shell.register_magic_function(magic.no_var_expand(vacate), "cell")


class _Cells:
    def __init__(self, shell: Any) -> None:
        self._shell, self._stayed = shell, dict[str, int]()  # each with the number of its cell
        usual = shell.showtraceback

        def showtraceback(*args: Any, **kwargs: Any) -> Any:
            error = args[0][1] if args and args[0] else sys.exception()
            self._explain(error)
            if isinstance(error, SyntaxError) and (lines := vars(error).get("_render_traceback_")):
                return shell._showtraceback(type(error), error, lines())  # IPython does not ask this kind
            return usual(*args, **kwargs)

        shell.showtraceback = showtraceback

    def run(self, line: str, text: str) -> Any:
        try:
            return self._run(line, text)
        except Exception as error:
            _show_the_cells_traceback(error)
            raise

    def _run(self, line: str, text: str) -> Any:
        shell, namespace = self._shell, self._shell.user_ns
        wanted, options = _parsed(shell.var_expand(line))
        for name in (one for one in wanted if one not in namespace and not re.search(rf"\b{one}\b|import \*", text)):
            raise UsageError(f"the %%vacate line asks for {name!r}, and the cell never mentions it")
        blank_lines = len(text.splitlines()) - len(text.lstrip().splitlines())
        source = "#\n" * (1 + blank_lines) + shell.transform_cell(text)
        number = len(shell.history_manager.input_hist_raw) - 1
        tree = ast.parse(source, f"Cell In[{number}]")
        used = names.needed_by(ast.Module([*tree.body, *ast.parse("; ".join(wanted)).body], []))
        used |= names.in_queries(tree, namespace)
        own = {name for name in _THE_SHELLS_OWN if namespace.get(name) is shell.user_ns_hidden.get(name)}
        given = {name: namespace[name] for name in sorted(used - own) if name in namespace}
        sent = cell.Cell(source, number, wanted, shell.colors, shell.compile.flags, _outline(tree, namespace))
        spec = StageSpec(cell.run, options.name or f"cell {number}", options, code=(text,))
        result = direct.call(spec, (sent,), given).result()
        ran: cell.Ran = result.value
        if options.profile:
            display(result.report.lines)  # type: ignore[no-untyped-call]
        changed = {id(given[name]): one for name, one in ran.values.items() if name not in wanted}
        namespace.update({name: changed[id(one)] for name, one in namespace.items() if id(one) in changed} | ran.values)
        # In any other cell they would have been replaced, so an earlier value must not pass for the new one.
        imported = names.imported_by(tree) & namespace.keys() & ran.stayed.keys()
        same = {name for name in imported if cell.origin(namespace[name]) == ran.stayed[name]}
        for name in ran.stayed.keys() - same:
            self._stayed[name] = number
            if name in namespace:
                namespace.setdefault(_EARLIER, {})[name] = namespace.pop(name)
        return ran.shown and _Formatted(ran.shown)

    def _explain(self, error: BaseException | None) -> None:
        found = re.fullmatch(r"name '(\w+)' is not defined", str(error)) if isinstance(error, NameError) else None
        if error and found and (name := found[1]) in self._stayed:
            text = (
                f"{error}: it stayed behind in the stage of cell [{self._stayed[name]}]. "
                f"To get it, add it to that cell's first line, as in `%%vacate {name}`."
            )
            if name in self._shell.user_ns.get(_EARLIER, ()):
                text += f" Its value from before that cell is {_EARLIER}[{name!r}]."
            error.args = (text,)
            getattr(error, cell.TRACEBACK, []).append(text)


class _Formatted:
    """Stands for a cell's last expression, whose value stays behind."""

    def __init__(self, shown: tuple[dict[str, Any], dict[str, Any]]) -> None:
        self._shown = shown

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> Any:
        return self._shown

    def __repr__(self) -> str:
        return str(self._shown[0].get("text/plain", ""))


def _parsed(line: str) -> tuple[list[str], Options]:
    parser = magic_arguments.MagicArgumentParser("%%vacate")  # type: ignore[no-untyped-call]
    parser.add_argument("names", nargs="*")
    parser.add_argument("--env", action="append")
    for flag in ("--require-gpu", "--profile"):
        parser.add_argument(flag, action="store_true")
    for option, kind in _FLAGS.items():
        parser.add_argument(f"--{option.replace('_', '-')}", type=kind)
    try:
        given = vars(parser.parse_intermixed_args(shlex.split(line, comments=True)))
        wanted = " ".join(given.pop("names") or ()).replace(",", " ").split()
        for name in (one for one in wanted if not one.isidentifier()):
            raise ValueError(f"{name!r} is not a variable's name; write options as in --gpu-memory 8GiB")
        if any("=" not in entry for entry in given["env"] or ()):
            raise ValueError("--env takes NAME=VALUE")
        given["env"] = dict(entry.split("=", 1) for entry in given["env"] or ())
        return wanted, Options().changed({option: value for option, value in given.items() if value is not None})
    except (TypeError, ValueError) as error:
        raise UsageError(f"%%vacate: {error}") from None


def _outline(tree: ast.Module, namespace: dict[str, Any]) -> Callable[[], None]:
    """Texts count too, since a cell that sets a variable such as KERAS_BACKEND must get its imports fresh."""
    lines = [f"import {one.name}" for node in ast.walk(tree) if isinstance(node, ast.Import) for one in node.names]
    lines += [f"import {one.module}" for one in ast.walk(tree) if isinstance(one, ast.ImportFrom) and one.module]
    texts = [one.value for one in ast.walk(tree) if isinstance(one, ast.Constant) and str(one.value).isupper()]
    code = compile("\n".join(["import IPython", *lines, *(f"text = {one!r}" for one in texts)]), "<cell>", "exec")
    return FunctionType(code, namespace)


def _show_the_cells_traceback(error: Exception) -> None:
    """In place of vacate's own frames. IPython asks an exception for this."""
    lines = getattr(error, cell.TRACEBACK, None) or getattr(error.__cause__, cell.TRACEBACK, [])
    summary = traceback.TracebackException(type(error), error, None)
    summary.__notes__ = []
    own = [] if hasattr(error, cell.TRACEBACK) else ["".join(summary.format_exception_only()).rstrip()]
    notes = [note for note in getattr(error, "__notes__", ()) if "this was raised by" not in note]
    vars(error)["_render_traceback_"] = lambda: [*lines, *own, *notes]
