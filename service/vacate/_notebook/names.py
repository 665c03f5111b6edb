"""Find the names that a cell needs from its notebook: those that it may read before it has set them."""

import ast
import copy
import re
import symtable
from collections.abc import Iterable, Mapping
from typing import Any

from vacate_stages import reach

_IDENTIFIER = re.compile(r"(?<![\w.])[^\W\d]\w*")
_EXPANDED = re.compile(r"\$([^\W\d]\w*)|\{(.*?)\}")  # in a shell command or a magic's line
_IN_A_QUERY = re.compile(r"(?<!\w)@([^\W\d]\w*)")  # as pandas has them
_RUN_CODE = ("time", "timeit", "prun", "capture")  # magics whose argument is Python
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def needed_by(cell: ast.Module) -> set[str]:
    """`cell` is as IPython has transformed it, with its magics as calls."""
    needs = _Needs()
    bound = needs.follow(cell.body, set())
    return needs.now | (needs.later - bound)


def imported_by(cell: ast.Module) -> set[str]:
    aliases = (one for one in ast.walk(cell) if isinstance(one, ast.alias))
    return {one.asname or one.name.partition(".")[0] for one in aliases}


def in_queries(cell: ast.Module, namespace: Mapping[str, Any]) -> set[str]:
    """The tables and values that only its texts name, as in `duckdb.sql("select * from orders")`."""
    nodes = list(ast.walk(cell))
    if reach.EVALUATING.isdisjoint(getattr(one, "attr", None) or getattr(one, "id", None) for one in nodes):
        return set()
    values = (one.value if isinstance(one, ast.Constant) else namespace.get(getattr(one, "id", "")) for one in nodes)
    return reach.named_in((one for one in values if type(one) is str), namespace)


class _Needs:
    def __init__(self) -> None:
        self.now: set[str] = set()
        self.later: set[str] = set()  # read by functions, which may be called after the cell has set them
        self._waiting: dict[str, set[str]] = {}  # the same, by function, until its name is used

    def follow(self, statements: Iterable[ast.stmt], bound: set[str]) -> set[str]:
        """Gives the names that are sure to be set afterwards."""
        for one in statements:
            bound = self._statement(one, bound)
        return bound

    def _statement(self, one: ast.stmt, bound: set[str]) -> set[str]:
        if isinstance(one, ast.If):
            self._read(one.test, bound)
            return self.follow(one.body, bound) & self.follow(one.orelse, bound)
        if isinstance(one, ast.For | ast.AsyncFor | ast.While):
            self._read(one.test if isinstance(one, ast.While) else one.iter, bound)
            self.follow(one.body, bound if isinstance(one, ast.While) else self._assign(one.target, bound))
            self.follow(one.orelse, bound)
            return bound
        if isinstance(one, ast.With | ast.AsyncWith):
            for item in one.items:
                self._read(item.context_expr, bound)
                bound = self._assign(item.optional_vars, bound) if item.optional_vars else bound
            return self.follow(one.body, bound)
        if isinstance(one, ast.Try):
            ends = [self.follow([*one.body, *one.orelse], bound)]
            for handler in one.handlers:
                self._read(handler.type or ast.Constant(None), bound)
                ends.append(self.follow(handler.body, bound | {handler.name or ""}))
            return set.intersection(*ends) | self.follow(one.finalbody, bound)
        self._read(one, bound)
        if isinstance(one, ast.Assign | ast.AnnAssign) and one.value:
            return self._assign(ast.Tuple(one.targets if isinstance(one, ast.Assign) else [one.target]), bound)
        if isinstance(one, ast.Import | ast.ImportFrom):
            return bound | imported_by(ast.Module([one], []))
        return bound | {one.name} if isinstance(one, _DEFINITIONS) else bound

    def _assign(self, target: ast.expr, bound: set[str]) -> set[str]:
        names = [one for one in ast.walk(target) if isinstance(one, ast.Name)]
        self.now |= {one.id for one in names if isinstance(one.ctx, ast.Load)} - bound
        return bound | {one.id for one in names if isinstance(one.ctx, ast.Store)}

    def _read(self, node: ast.AST, bound: set[str]) -> None:
        table = symtable.symtable(ast.unparse(_AsGenerators().visit(copy.deepcopy(node))), "<cell>", "exec")
        names = {one.get_name() for one in table.get_symbols() if one.is_referenced()} | _in_texts(node)
        changed = [one.target for one in ast.walk(node) if isinstance(one, ast.AugAssign)]
        changed += [target for one in ast.walk(node) if isinstance(one, ast.Delete) for target in one.targets]  # type: ignore[misc]
        inner = _globals_within(table)
        if isinstance(node, _DEFINITIONS[:2]) and not node.decorator_list:
            self._waiting[node.name] = inner
            self.later |= inner
        else:
            names |= inner | {one.id for one in changed if isinstance(one, ast.Name)}
        while called := names & self._waiting.keys():
            names = names.union(*map(self._waiting.pop, called))
        self.now |= names - bound - ({node.name} if isinstance(node, ast.ClassDef) else set())


class _AsGenerators(ast.NodeTransformer):
    """From Python 3.12 on, the symbol table gives other comprehensions no scope of their own."""

    def visit(self, node: ast.AST) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node, ast.DictComp):
            return ast.GeneratorExp(ast.Tuple([node.key, node.value]), node.generators)
        return ast.GeneratorExp(node.elt, node.generators) if isinstance(node, ast.ListComp | ast.SetComp) else node


def _globals_within(table: symtable.SymbolTable) -> set[str]:
    found: set[str] = set()
    for child in table.get_children():
        used = (one for one in child.get_symbols() if one.is_referenced() or one.is_declared_global())
        found |= {one.get_name() for one in used if one.is_global() or child.get_type() == "class"}
        found |= _globals_within(child)
    return found


def _in_texts(node: ast.AST) -> set[str]:
    texts = [one.value for one in ast.walk(node) if isinstance(one, ast.Constant) and isinstance(one.value, str)]
    found = set(_IN_A_QUERY.findall(" ".join(texts)))
    for call in (one for one in ast.walk(node) if isinstance(one, ast.Call)):
        if ast.unparse(call.func).startswith("get_ipython()."):
            texts = [str(one.value) for one in call.args if isinstance(one, ast.Constant)]
            code = texts[1:] if texts and texts[0] in _RUN_CODE else map(" ".join, _EXPANDED.findall(" ".join(texts)))
            found.update(_IDENTIFIER.findall(" ".join(code)))
    return found
