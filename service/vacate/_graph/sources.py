"""Fingerprint the parts of the user's source files that a name depends on.

A worker imports modules from disk, which may be newer than what the caller has loaded, and may
import some that the caller never has. So these are read as text, and nothing is run.
"""

import ast
import collections
import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from vacate_stages import users_code
from vacate_stages.reach import DYNAMIC

EVERYTHING = "*"
_MOST_STATEMENTS = 5000


@dataclass(frozen=True)
class _Statement:
    text: str
    binds: frozenset[str]
    reads: frozenset[str]
    attributes: frozenset[str]
    imports: tuple[tuple[str, str | None], ...]  # a module, and the name taken from it if any
    literal: str | None  # the value that it assigns, if that is spelled out
    is_import: bool


class Reader:
    """Fingerprints the names that one piece of code uses, in a time that is bounded by the size of its modules.

    Each gets a fingerprint of its own, until that has taken too long. All later ones then share one.
    """

    def __init__(self) -> None:
        self._statements_read = 0
        self._rest = _Closure()
        self.statements: dict[str, set[str]] = collections.defaultdict(set)  # by the names that they bind

    def digest(self, module: str, names: Iterable[str], attributes: Iterable[str] = ()) -> str:
        """A fingerprint of `names` in `module`, and of what they use there and in the user's other modules."""
        closure = _Closure() if self._statements_read <= _MOST_STATEMENTS else self._rest
        closure.asked.update((module, name) for name in names)
        closure.dotted.update(attributes)
        if closure is self._rest:
            return ""
        digest = closure.digest()
        self._statements_read += len(closure.parts)
        for name, text in closure.bound:
            self.statements[name].add(text)
        return digest

    def digest_of_the_rest(self) -> str:
        rest, self._rest = self._rest, _Closure()
        return rest.digest() if rest.asked else ""


class _Closure:
    def __init__(self) -> None:
        self.asked: set[tuple[str, str]] = set()
        self.dotted: set[str] = set()  # any of these may be looked up on any module that is in reach
        self.parts: set[str] = set()
        self.bound: set[tuple[str, str]] = set()  # each name that a statement among the parts defines, with its text
        self._in_reach: set[str] = set()
        self._module = functools.cache(_Module)

    def digest(self) -> str:
        done: set[tuple[str, str]] = set()
        while todo := (self.asked | set(self._looked_up())) - done:
            done |= todo
            for module, name in todo:
                self._follow(module, name)
        return hashlib.sha256("\n".join(sorted(self.parts)).encode(errors="backslashreplace")).hexdigest()

    def _looked_up(self) -> Iterator[tuple[str, str]]:
        return ((one, name) for one in self._in_reach for name in self._module(one).may_have(self.dotted))

    def _follow(self, module: str, name: str) -> None:
        found = self._module(module)
        if not found.is_users:
            self.parts.update([stamp(module, [name])] if found.exists else ())
            return
        if name in found.entries and _locate(f"{module}.{name}"):
            self._in_reach.add(f"{module}.{name}")
        for statement in found.statements if name == EVERYTHING else (*found.binding[name], *found.binding[EVERYTHING]):
            self.parts.add(statement.text)
            self.bound.update((f"{module}.{one}", statement.text) for one in statement.binds if not statement.is_import)
            self.dotted |= statement.attributes
            if DYNAMIC & (statement.reads | statement.attributes):
                self.dotted.add(EVERYTHING)
            if {"globals", "eval", "exec"} & statement.reads:
                self.asked.add((module, EVERYTHING))
            self.asked.update((module, read) for read in statement.reads)
            for source, taken in statement.imports:
                self.asked.add((source, name if taken == EVERYTHING else taken or ""))
                self._in_reach.update([source] if taken is None else [])


class _Module:
    def __init__(self, name: str) -> None:
        self._name, spec = name, _locate(name)
        self.exists, self.is_users = spec is not None, spec is not None and _is_users_source(spec)
        self.statements = _statements(spec) if spec and self.is_users else ()
        self.binding: dict[str, list[_Statement]] = collections.defaultdict(list)
        for statement in self.statements:
            for bound in statement.binds:
                self.binding[bound].append(statement)
        folders = filter(os.path.isdir, spec.submodule_search_locations or ()) if spec and self.is_users else ()
        self.entries = {entry.partition(".")[0] for folder in folders for entry in os.listdir(folder)}

    def may_have(self, names: set[str]) -> Iterable[str]:
        """Those of the names for which a look at this module can add to a fingerprint."""
        if self.binding.get(EVERYTHING) or self._name in users_code.OURS:
            return names
        if not self.is_users:
            return [""] if names else []
        return names & {EVERYTHING, *self.binding, *self.entries}


def stamp(module: str, names: Iterable[str] = ()) -> str:
    """Changes when an installed package is installed again. `names` may be looked up in the module."""
    top, _, below = module.partition(".")
    if top in users_code.OURS:
        return top + _revisions([below.partition(".")[0]] if below else names)
    spec = None if top in sys.stdlib_module_names else _locate(top)
    if spec is None or not spec.origin or not os.path.isfile(spec.origin):
        return top
    status = os.stat(spec.origin)
    return f"{top} {status.st_size} {status.st_mtime_ns}"


def _revisions(packages: Iterable[str]) -> str:
    """A new release of vacate leaves keys alone, except for stages that use a package whose results have changed.

    Such a package has a file with the revision of its results. The first release's is 1, and is in no key.
    """
    found = ((name, _revision_of(name)) for name in sorted(packages) if name.isidentifier())
    return "".join(f" {name} {revision}" for name, revision in found if revision != "1")


@functools.cache
def _revision_of(package: str) -> str:
    path = Path(__file__).parent.parent / package / "RESULTS_REVISION"
    return path.read_text().strip() if path.is_file() else "1"


def is_as_written(module: str, name: str, value: object) -> bool:
    """Whether the module's file gives the name this very literal, so that its fingerprint covers the value."""
    spec = _locate(module)
    binding = [one for one in _statements(spec) if name in one.binds] if spec and _is_users_source(spec) else []
    return len(binding) == 1 and binding[0].literal is not None and binding[0].literal == ascii(value)


def _literal_in(node: ast.stmt) -> str | None:
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            return ascii(ast.literal_eval(node.value))
    return None


def forget_locations() -> None:
    _locate.cache_clear()


@functools.cache
def _locate(module: str) -> importlib.machinery.ModuleSpec | None:
    package, _, _ = module.rpartition(".")
    if not package:
        spec: importlib.machinery.ModuleSpec | None = users_code.find_spec(module) if module else None
        return spec
    parent = _locate(package)
    if parent is None or not _is_users_source(parent):
        return parent
    folders = list(parent.submodule_search_locations or ())
    # By its last part alone, since the finder would look for a namespace package's parent in sys.modules.
    found = importlib.machinery.PathFinder.find_spec(module.rpartition(".")[2], folders) if folders else None
    if found is None:
        return None
    spec = importlib.machinery.ModuleSpec(module, None, origin=found.origin)
    if found.submodule_search_locations is not None:
        spec.submodule_search_locations = [os.path.join(folder, found.name) for folder in folders]
    return spec


def _is_users_source(spec: importlib.machinery.ModuleSpec) -> bool:
    return not users_code.is_library(spec.name) and (spec.origin is None or spec.origin.endswith(".py"))


def _statements(spec: importlib.machinery.ModuleSpec) -> tuple[_Statement, ...]:
    if not spec.origin:
        return ()
    status = os.stat(spec.origin)
    return _parse(spec.name, spec.parent or "", spec.origin, status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=512)
def _parse(module: str, package: str, path: str, _size: int, _changed: int) -> tuple[_Statement, ...]:
    with open(path, "rb") as file:
        tree = ast.parse(file.read(), path)
    found: list[_Statement] = []
    installed: frozenset[str] = frozenset()
    for node in tree.body:
        if isinstance(node, ast.If) and "__name__ == '__main__'" in ast.unparse(node.test):
            continue
        if isinstance(node, ast.FunctionDef):  # a stage's options, its budget for one, do not change its result
            node.decorator_list = [one for one in node.decorator_list if not _is_stage_decorator(one)]
        for part in _one_name_each(node):
            binds = frozenset(_bound_by(part))
            if not isinstance(part, ast.Import | ast.ImportFrom):  # @tf.function does not change `tf`
                binds -= installed - set(_rebound_by(part))
            elif _imports_installed(part):
                installed |= binds
            order = sum(not binds.isdisjoint(earlier.binds) for earlier in found)
            found.append(_statement(f"{module} {order} {ast.dump(part)}", part, binds, package))
    return tuple(found)


def _imports_installed(node: ast.Import | ast.ImportFrom) -> bool:
    return isinstance(node, ast.Import) and users_code.is_library(node.names[0].name)


def _rebound_by(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    return [one.id for one in ast.walk(node) if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)]


def _is_stage_decorator(node: ast.expr) -> bool:
    return ast.unparse(node.func if isinstance(node, ast.Call) else node) in ("stage", "vacate.stage")


def _one_name_each(node: ast.stmt) -> list[ast.stmt]:
    """`from helpers import a, b` must not tie users of `a` to `b`."""
    if isinstance(node, ast.ImportFrom):
        return [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]
    return [ast.Import([alias]) for alias in node.names] if isinstance(node, ast.Import) else [node]


def _statement(text: str, node: ast.stmt, binds: frozenset[str], package: str) -> _Statement:
    reads, attributes = set(), set()
    imports: list[tuple[str, str | None]] = []
    for part in ast.walk(node):
        if isinstance(part, ast.Name):
            reads.add(part.id)
        elif isinstance(part, ast.Attribute):
            attributes.add(part.attr)
        elif isinstance(part, ast.Import):
            imports += [(name, None) for alias in part.names for name in (alias.name, alias.name.partition(".")[0])]
        elif isinstance(part, ast.ImportFrom):
            source = importlib.util.resolve_name("." * part.level + (part.module or ""), package)
            imports += [(source, alias.name) for alias in part.names]
    if isinstance(node, ast.FunctionDef) and not any(isinstance(one, ast.Global) for one in ast.walk(node)):
        reads -= _locals_of(node)
    return _Statement(
        text,
        binds,
        frozenset(reads),
        frozenset(attributes),
        tuple(imports),
        _literal_in(node),
        isinstance(node, ast.Import | ast.ImportFrom),
    )


def _locals_of(function: ast.FunctionDef) -> set[str]:
    parameters = {one.arg for one in ast.walk(function.args) if isinstance(one, ast.arg)}
    assigned = [target for one in function.body if isinstance(one, ast.Assign) for target in one.targets]
    outside = (one for part in (function.args, *function.decorator_list) for one in ast.walk(part))
    local = parameters | {one.id for one in assigned if isinstance(one, ast.Name)}
    return local - {one.id for one in outside if isinstance(one, ast.Name)}


def _bound_by(node: ast.AST) -> Iterator[str]:
    """The top-level names that a statement sets or may change."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
        yield from (name for one in node.decorator_list for name in _receiver(one))  # as in @registry.add
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        yield from _root(node)
    else:
        if isinstance(node, ast.Expr):  # as in SETTINGS.update(...)
            yield from _receiver(node.value)
        for child in ast.iter_child_nodes(node):
            yield from _bound_by(child)


def _receiver(node: ast.expr) -> list[str]:
    node = node.func if isinstance(node, ast.Call) else node
    return _root(node) if isinstance(node, ast.Attribute) else []


def _root(node: ast.expr) -> list[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return [node.id] if isinstance(node, ast.Name) else []
