"""What a function reaches: the one walk through users' code, which runs none of it.

Preloading, modules' data, learned budgets, warm workers' keys, resume keys and messages about pickling all ask here.
"""

import collections
import contextlib
import dis
import functools
import importlib.util
import itertools
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from . import users_code

ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})
DYNAMIC = frozenset({"getattr", "globals", "vars", "eval", "exec", "__dict__", "import_module", "__import__"})
EVALUATING = frozenset({"eval", "evaluate", "execute", "from_query", "query", "sql"})  # they look up names in a text
_WORD = re.compile(r"(@?)\b([^\W\d]\w*)")
_TABLES = ("numpy", "pandas", "polars", "pyarrow")
_FILLING = ("setdefault", "update", "append", "add")
_TABLE, _SAMPLE = 1000, 10  # of a container with more members than the first, only so many are followed


class References(NamedTuple):
    """What a piece of code mentions, with the functions and classes that it defines."""

    globals: list[str]
    imports: list[tuple[int, str]]  # the number of leading dots, and the module
    names: frozenset[str]  # of globals, attributes and modules alike
    texts: frozenset[str]
    sets_globals: frozenset[str]
    sets_attributes: frozenset[str]
    sets_keys: frozenset[tuple[str]]  # that it spells out, each in a tuple of one
    sets_closures: frozenset[str]
    sets_items: bool
    suffixes: frozenset[str]  # the texts that it puts after a computed one


class Assigning(NamedTuple):
    function: str
    sets: frozenset[str | tuple[str]]
    mentions: frozenset[str]


def walk(roots: Iterable[Any], leads_to: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """Each of the `roots`, and all that they lead to, once."""
    todo, seen = list(roots), {}
    while todo:
        if id(value := todo.pop()) not in seen:
            seen[id(value)] = value  # so that its id is not reused
            yield value
            todo += leads_to(value)


def parts(value: Any) -> list[Any]:
    return [part for _, part in named_parts(value)]


def named_parts(value: Any) -> Iterator[tuple[str, Any]]:
    """What calling it may use, each with the text that would follow its own name. Libraries' code is not entered."""
    kind = type(value)
    if issubclass(kind, functools.partial):
        yield ".func", value.func
        yield from ((f".args[{at}]", one) for at, one in enumerate(value.args))
        yield from ((f".keywords[{name!r}]", one) for name, one in value.keywords.items())
    elif kind is MethodType:
        yield from ((".__self__", value.__self__), (".__func__", value.__func__), (".__class__", type(value.__self__)))
    elif kind in (staticmethod, classmethod):
        yield ".__func__", value.__func__
    elif kind is FunctionType:
        yield from _parts_of_function(value)
    elif not issubclass(kind, type):
        yield ".__class__", kind
    elif users_code.is_users_definition(value):
        yield from ((f".__bases__[{at}]", one) for at, one in enumerate(value.__bases__))
        yield from ((f".{name}", one) for name, one in vars(value).items())
    # A stage, a tf.function or a cached function.
    if callable(value) and (wrapped := vars_of(value).get("__wrapped__")) is not None:
        yield ".__wrapped__", wrapped


def _parts_of_function(function: FunctionType) -> Iterator[tuple[str, Any]]:
    yield from ((f" -> its variable {name}", one) for name, one in closure_of(function).items())
    if users_code.is_users_definition(function):
        namespace = function.__globals__
        used = globals_of(function)
        yield from ((f" -> its global {name}", namespace[name]) for name in used if name in namespace)
        yield from ((f".__defaults__[{at}]", one) for at, one in enumerate(function.__defaults__ or ()))
        yield from ((f".__kwdefaults__[{name!r}]", one) for name, one in (function.__kwdefaults__ or {}).items())


def closure_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


def vars_of(value: object) -> dict[str, Any]:
    """An object's own attributes."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def attributes_of(value: object) -> dict[str, Any]:
    """The same, with those that it has in slots."""
    found = vars_of(value)
    for base in () if issubclass(type(value), type) else type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            with contextlib.suppress(AttributeError):
                found |= {name: slot.__get__(value)} if type(slot) is MemberDescriptorType else {}
    return found


def nested_code(code: CodeType) -> Iterator[CodeType]:
    todo = [code]
    while todo:
        yield (code := todo.pop())
        todo += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


@functools.lru_cache(maxsize=1024)
def references(code: CodeType) -> References:
    used, imports = set(), set()
    stores: dict[str, set[str]] = {"STORE_GLOBAL": set(), "STORE_ATTR": set(), "STORE_DEREF": set()}
    keys: set[tuple[str]] = set()
    sets_items = False
    names: set[str] = set()
    texts: set[str] = set()
    suffixes: set[str] = set()
    for part in nested_code(code):
        names.update(part.co_names)
        texts.update(one for one in part.co_consts if type(one) is str)
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval != "__name__":
                used.add(step.argval)
            elif step.opname in stores:
                stores[step.opname].add(step.argval)
            elif step.opname == "IMPORT_NAME":
                imports.add((steps[at - 2].argval, step.argval))
            elif step.opname == "LOAD_CONST" and type(step.argval) is str:
                is_added = steps[at + 1].opname == "BINARY_OP" and steps[at + 1].argrepr == "+"
                suffixes.update([step.argval] if is_added or steps[at - 1].opname.startswith("FORMAT_") else [])
            if step.opname == "STORE_SUBSCR":
                sets_items = True
                keys.update([(steps[at - 1].argval,)] if steps[at - 1].opname == "LOAD_CONST" else [])
    return References(
        globals=sorted(used),
        imports=sorted(imports),
        names=frozenset(names),
        texts=frozenset(texts),
        sets_globals=frozenset(stores["STORE_GLOBAL"]),
        sets_attributes=frozenset(stores["STORE_ATTR"]),
        sets_keys=frozenset(keys),
        sets_closures=frozenset(stores["STORE_DEREF"].intersection(code.co_freevars)),
        sets_items=sets_items or not names.isdisjoint(_FILLING),
        suffixes=frozenset(suffixes),
    )


def globals_of(function: FunctionType) -> list[str]:
    """The names of the globals that it may read."""
    return [*references(function.__code__).globals, *globals_in_texts(function)]


def globals_in_texts(function: FunctionType) -> list[str]:
    """The globals that only its texts name, as in `frame.query("a > @LEAST")` or `sql("select * from orders")`."""
    found, namespace = references(function.__code__), function.__globals__
    if found.names.isdisjoint(EVALUATING):
        return []
    texts = [*found.texts, *(text for name in found.globals if type(text := namespace.get(name)) is str)]
    return sorted(named_in(texts, namespace).difference(found.globals))


def named_in(texts: Iterable[str], namespace: Mapping[str, Any]) -> set[str]:
    """A word without an @ counts only if it names a number, a text, an array or a table, which can all travel."""
    words = (word for text in texts for word in _WORD.findall(text) if word[1] in namespace)
    kinds = ((mark, name, type(namespace[name])) for mark, name in words)
    return {name for mark, name, kind in kinds if mark or kind in ATOMS or kind.__module__.startswith(_TABLES)}


class Reached:
    """The variables of the user's modules and classes that some code may read, by way of any data or import.

    Any attribute that the code mentions may be looked up on any module or class within its reach.
    """

    def __init__(self, roots: Iterable[Any], whole: Iterable[ModuleType] = ()) -> None:
        """Of the modules in `whole`, every variable counts."""
        self.names: set[str] = set()  # that the code mentions, and of the classes of the objects that it reaches
        self.texts: set[str] = set()
        self.suffixes: set[str] = set()
        # Functions that assign globals, by their module, and those that assign attributes or items, by None.
        self.assigning: dict[str | None, list[Assigning]] = collections.defaultdict(list)
        self.filled: set[str] = set()  # all that is mentioned by functions that put items into containers
        self.assigns_closures = False
        self.imported_late: list[ModuleType] = []  # inside a function
        self._found: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._owners: list[Any] = []
        self._whole, seen = set(map(id, whole)), dict[int, Any]()
        while roots := [one for one in roots if id(one) not in seen and type(one) not in ATOMS]:
            for one in walk(roots, lambda value: [part for part in self._leads_to(value) if id(part) not in seen]):
                seen[id(one)] = one
            roots = [value for owner in self._owners for value in self._attributes_of(owner)]

    @property
    def variables(self) -> Collection[tuple[Any, str, Any]]:
        """Each with its module, class or function, its name and its value."""
        return self._found.values()

    def _note(self, owner: Any, name: str, value: Any) -> Any:
        self._found[id(owner), name] = owner, name, value
        return value

    def _attributes_of(self, owner: Any) -> list[Any]:
        own = dict(vars(owner))
        names = own.keys() if id(owner) in self._whole else own.keys() & self.names
        return [self._note(owner, name, own[name]) for name in names if not str(name).startswith("__")]

    def _leads_to(self, value: Any) -> list[Any]:
        kind = type(value)
        self.names.add(kind.__name__)
        if issubclass(kind, ModuleType):
            self._owners += [value] * (users_code.is_users(value) and value.__name__ != "__main__")
            return []
        found = parts(value)
        if kind is FunctionType:
            found += self._through_function(value, found) if users_code.is_users_definition(value) else ()
            found += self._through_attributes(value)
        elif issubclass(kind, type):
            self._owners += [value] * users_code.is_users_definition(value)
        elif kind is property:
            found += value.fget, value.fset
        elif kind is functools.cached_property:
            found.append(value.func)
        elif issubclass(kind, dict | list | tuple | set | frozenset):
            base: Any = next(one for one in (dict, list, tuple, set, frozenset) if issubclass(kind, one))
            members = dict.values(value) if base is dict else base.__iter__(value)
            found += itertools.islice(members, _SAMPLE if base.__len__(value) > _TABLE else None)
        if kind is not FunctionType and not issubclass(kind, type) and users_code.is_users_definition(kind):
            found += attributes_of(value).values()
        return [one for one in found if type(one) not in ATOMS]

    def _through_attributes(self, function: FunctionType) -> list[Any]:
        """A function may have attributes, such as the registry of singledispatch, to which any module adds."""
        if type(registry := vars(function).get("registry")) is MappingProxyType:
            homes = (sys.modules.get(str(getattr(one, "__module__", None))) for one in registry.values())
            self.imported_late += [home for home in homes if home and users_code.is_users(home)]
            return list(registry.values())
        if vars(function) and "__wrapped__" not in vars(function) and users_code.is_users_definition(function):
            self._owners.append(function)
        return []

    def _through_function(self, function: FunctionType, direct: list[Any]) -> list[ModuleType]:
        """Notes the variables that it names, and gives the user's modules that it imports."""
        found, namespace = references(function.__code__), function.__globals__
        self.names |= found.names | (found.texts if found.names & DYNAMIC else frozenset())
        self.texts |= found.texts
        self.suffixes |= found.suffixes
        self.filled |= found.names if found.sets_items else frozenset()
        self.assigns_closures |= bool(found.sets_closures or (found.sets_items and function.__closure__))
        if found.sets_globals:
            self.assigning[str(namespace.get("__name__"))].append(
                Assigning(function.__name__, found.sets_globals, found.names)
            )
        if (parts := found.sets_attributes | found.sets_keys) and function.__name__ not in (
            "__init__",
            "__post_init__",
        ):
            self.assigning[None].append(Assigning(function.__name__, parts, found.names))
        imported = [module for level, name in found.imports for module in _modules_of(level, name, namespace)]
        if not found.names.isdisjoint(("import_module", "__import__")):
            imported += [module for name in found.texts for module in _modules_of(0, name, namespace)]
        self.imported_late += imported
        if (
            (home := sys.modules.get(namespace.get("__name__", "")))
            and vars_of(home).get("__spec__")
            and vars(home) is namespace
        ):
            for name in filter(namespace.__contains__, globals_of(function)):
                self._note(home, name, namespace[name])
            defaults = {
                "__defaults__": function.__defaults__ or (),
                "__kwdefaults__": (function.__kwdefaults__ or {}).values(),
            }
            for name in (name for name, values in defaults.items() if not ATOMS.issuperset(map(type, values))):
                self._note(function, name, getattr(function, name))
            if found.names & {"globals", "eval", "exec"}:
                imported = [*imported, home]
        if found.names & DYNAMIC:
            self._whole.update(id(one) for one in (*direct, *imported) if issubclass(type(one), ModuleType | type))
        return imported


def _modules_of(level: int, name: str, namespace: dict[str, Any]) -> list[ModuleType]:
    """The user's modules that an import statement would find already imported."""
    with contextlib.suppress(ImportError):
        name = importlib.util.resolve_name("." * level + name, namespace.get("__package__"))
    candidates = (sys.modules.get(one) for one in (name, name.partition(".")[0]))
    return [module for module in candidates if module is not None and users_code.is_users(module)]
