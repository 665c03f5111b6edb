"""The resume key: everything that a stored result depends on. When in doubt, nothing matches."""

import collections
import dataclasses
import hashlib
import itertools
import marshal
import os
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from vacate_stages.inheritance import module_data, settings
from vacate_stages.inheritance.placing import Place, Uncopied
from vacate_stages.reach import Reached, vars_of
from vacate_stages.transport import values
from vacate_stages.users_code import is_users_file

from .._nodes import Node, keys_of, whole_of
from . import inputs, sources
from .fingerprint import CodeWalker, DoubtError, ShallowWalker, Walker, full_name
from .graph import Graph, Step

_NUMBERS = frozenset({int, float, bool, type(None)})
_DETAIL_LENGTH, _MOST_DETAILS, _MOST_NAMED = 8, 500, 4
_CHANGES = {
    "upstream": "a stage that it depends on ran again",
    "code": "its code, or a helper or constant that it uses, changed",
    "arguments": "its arguments changed",
    "files": "its input files changed",
    "data": "data that it uses in one of your modules changed",
    "settings": "a library's settings changed",
    "env": "its env changed",
    "version": "its version changed",
}


@dataclass(frozen=True)
class Key:
    id: str
    parts: dict[str, str]  # a digest for each of _CHANGES, and details such as "code helper" for messages alone
    refers: list[str]  # the attempts that its result may point into
    doubt: str | None = None
    subject: str = ""  # what was asked for. It stays the same when only code or input files change
    texts: Sequence[str] = ()  # the constants in its code
    suffixes: Collection[str] = ()  # those among them that follow a computed text

    def for_map(self, slot: str) -> "Key":
        """A map is known by its place in the graph, since maps of one function differ only in their items."""
        return (
            self
            if self.doubt
            else dataclasses.replace(self, id=_hash(["map", slot, _without_details(self.parts)])[:40])
        )

    def differs_from(self, earlier: Mapping[str, str]) -> bool:
        return _without_details(earlier) != _without_details(self.parts)

    def why_not(self, earlier: Mapping[str, str]) -> str:
        parts = (part for part in _CHANGES if earlier.get(part) != self.parts.get(part))
        changes = [_CHANGES[part] + self._which(part, earlier) for part in parts]
        return self.doubt or ", and ".join(changes) or "no result of it is stored"

    def _which(self, part: str, earlier: Mapping[str, str]) -> str:
        """The details that have changed. What is only new or gone is named only if nothing else has."""
        has_details = len(earlier) > len(_without_details(earlier))
        differing = {name for name, _ in earlier.items() ^ self.parts.items() if name.startswith(f"{part} ")}
        names = sorted(name.partition(" ")[2] for name in differing & earlier.keys() & self.parts.keys() or differing)
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        return f" ({', '.join(names[:_MOST_NAMED])}{more})" if names and has_details else ""


@dataclass(frozen=True)
class _Data:
    digest: str
    code: list[Any]
    files: str
    refers: set[str]
    doubt: str | None  # why its files have no fingerprint
    constants: Mapping[int, "_Data"]  # the arguments within it that were hashed by themselves, by their ids


class Keys:
    def __init__(self, graph: Graph, workspace: Path, now: settings.Settings) -> None:
        self._graph, self._workspace, self._settings = graph, workspace, now
        self._inherited: dict[tuple[int, ...], dict[str, str]] = {}
        self._inherited_details: dict[tuple[int, ...], dict[str, str]] = {}
        self._code_details: dict[int, dict[str, str]] = {}
        self._shared: dict[int, _Data] = {}
        self._code: dict[int, tuple[str, CodeWalker, Any]] = {}
        self._given_out: collections.Counter[str] = collections.Counter()
        self._numbers: dict[tuple[int, str], int] = {}  # a step may be keyed again
        self._spelled: dict[tuple[int, ...], tuple[list[str], set[str]]] = {}
        sources.forget_locations()

    def of(self, step: Step, upstream: list[str], subjects: Sequence[str] = ()) -> Key:
        """`upstream` names the attempt behind each of the step's inputs, and `subjects` are those of their keys."""
        spec, args, kwargs, _ = step.call
        function, options = spec.function, spec.options
        defaults = getattr(function, "__defaults__", None), getattr(function, "__kwdefaults__", None)
        try:
            versions: list[str] = []
            if for_key := vars_of(function).get("_for_resume_key"):  # it knows how to check its remote files
                args, kwargs, versions = for_key(args, kwargs, options.env)
            data = self._data([function, args, kwargs, defaults, *filter(None, [options.setup])], step)
            parts = {
                "upstream": _hash(upstream),
                "code": _hash([self._code_digest(one) for one in data.code]),
                "arguments": data.digest,
                "files": _hash([data.files, versions]) if versions else data.files,
                "env": _hash(sorted(options.env.items())),
                "version": _hash(options.version),
                **self._inherited_parts(data.code),
            }
            details = self._details(step, data)
        except Exception as error:
            doubt = str(error) if isinstance(error, DoubtError) else f"it could not be fingerprinted ({error!r})"
            return Key(unique := uuid.uuid4().hex, {}, upstream, doubt, unique)
        # Equal nodes of one graph each run, and may each give another result.
        alike = _hash([step.name, parts])
        number, names = self._number(step, alike), list(map(self._name_of, data.code))
        # A new version replaces an earlier one's result, so every version has the subject of none.
        asked = [step.name, names, data.digest, parts["env"], _hash(None), [*subjects]]
        subject = _hash([*asked, self._number(step, _hash(asked))])
        if data.doubt:
            return Key(uuid.uuid4().hex, {}, upstream, data.doubt, subject)
        refers, spelled = sorted({*upstream, *data.refers}), self._spelled[tuple(map(id, data.code))]
        return Key(_hash([alike, number])[:40], parts | details, refers, None, subject, *spelled)

    def _number(self, step: Step, among: str) -> int:
        if (step.index, among) not in self._numbers:
            self._given_out[among] += 1
            self._numbers[step.index, among] = self._given_out[among]
        return self._numbers[step.index, among]

    def _details(self, step: Step, data: _Data) -> dict[str, str]:
        """A short digest for each argument, function, constant and setting, by which a message can name it."""
        spec, args, kwargs, _ = step.call
        found = {f"env {name}": _hash(value) for name, value in spec.options.env.items()}
        for name, value in values.named_arguments(spec.function, args, kwargs).items():
            own = data.constants.get(id(value)) or self._data([value], step, data.constants)
            found |= {f"arguments {name}": own.digest, f"files {name}": own.files}
        for code in data.code:
            found |= self._details_of_code(code)
        found |= self._inherited_details[tuple(map(id, data.code))]
        return {name: digest[:_DETAIL_LENGTH] for name, digest in itertools.islice(found.items(), _MOST_DETAILS)}

    def _details_of_code(self, code: Any) -> dict[str, str]:
        if id(code) not in self._code_details:
            walker = self._code[id(code)][1]
            in_memory = {name: ShallowWalker().digest(value) for name, value in walker.used.items()}
            on_disk = {name: sorted(texts) for name, texts in walker.sources.statements.items()}
            names = sorted(in_memory.keys() | on_disk.keys())
            self._code_details[id(code)] = {
                f"code {one}": _hash([in_memory.get(one), on_disk.get(one)]) for one in names
            }
        return self._code_details[id(code)]

    def of_item(self, item: tuple[Any, ...]) -> tuple[bytes | None, set[str]]:
        """The key of a map's item within that map, or None if there is doubt, and the attempts that it points into."""
        if _NUMBERS.issuperset(map(type, item)):
            return hashlib.sha256(marshal.dumps(item, 2)).digest(), set()
        try:
            data = self._data(item, None)
            parts = data.digest, data.files, [self._code_digest(one) for one in data.code]
            if data.code and (more := self._inherited_parts(data.code).get("data")):
                parts = more + parts[0], *parts[1:]
        except Exception:
            return None, set()
        return None if data.doubt else bytes.fromhex(_hash(parts)), data.refers

    def _data(self, value: Any, step: Step | None, known: Mapping[int, _Data] = {}) -> _Data:
        positions = {source.node: position for position, source in enumerate(step.inputs)} if step else {}
        constants: list[_Data] = []
        by_id: dict[int, _Data] = {}
        # Each argument is hashed by itself, so that a key stays the same when another node comes to share one.
        given = [step.call.spec.function, *step.call.args, *step.call.kwargs.values()] if step else []
        arguments = {id(one) for one in given if self._graph.is_constant(one)}

        def stand_in(part: Any) -> str | None:
            if type(part) is Node and whole_of(part) in positions:
                return f"input {positions[whole_of(part)]}{''.join(f'[{key!r}]' for key in keys_of(part))}"
            if step is None or (id(part) not in self._graph.shared and id(part) not in arguments):
                return None
            constants.append(constant := known.get(id(part)) or self._shared.get(id(part)) or self._data(part, None))
            by_id[id(part)] = constant
            if id(part) in self._graph.shared:
                self._shared[id(part)] = constant
            return constant.digest

        walker = Walker(stand_in, (arguments, self._graph.shared) if step else ())
        digest = walker.digest(value)
        try:
            texts = walker.texts + [text for column in walker.columns for text in inputs.paths_in_column(column)]
            (files, refers), doubt = inputs.digest(texts, self._workspace), None
        except DoubtError as error:
            files, refers, doubt = "", set(), str(error)
        return _Data(
            digest,
            [*walker.code, *(one for constant in constants for one in constant.code)],
            _hash([files, *(constant.files for constant in constants)]),
            refers.union(*(constant.refers for constant in constants)),
            next(filter(None, [doubt, *(constant.doubt for constant in constants)]), None),
            by_id,
        )

    def _name_of(self, code: Any) -> tuple[str, str]:
        """An edit leaves a function's name as it is. A lambda or a closure has no name of its own, only its content."""
        name, file = getattr(code, "__qualname__", ""), getattr(getattr(code, "__code__", None), "co_filename", "")
        if "<" in name or getattr(code, "__closure__", None):
            return name, self._code_digest(code)
        return name, file if os.path.isfile(file) and is_users_file(file) else ""

    def _code_digest(self, code: Any) -> str:
        if id(code) not in self._code:
            walker = CodeWalker()
            self._code[id(code)] = walker.digest_with_sources(code), walker, code
        return self._code[id(code)][0]

    def _inherited_parts(self, code: list[Any]) -> dict[str, str]:
        """What the worker takes over from the caller, as far as the code's own digests leave it out."""
        if (ids := tuple(map(id, code))) not in self._inherited:
            reached = Reached(code, whole=[one for one in code if isinstance(one, ModuleType)])
            covered = set[Any]().union(*(self._code[number][1].covered for number in ids))
            places = list(filter(_may_differ, module_data.find(reached).places))
            data = [
                (module, path, value)
                for module, path, value in places
                if (module, path[0]) not in covered and not sources.is_as_written(module, str(path[0]), value)
            ]
            (walker := Walker()).digest([value for module, path, value in places if (module, path[0]) not in covered])
            constants = (text for number in ids for text in self._code[number][1].texts)
            self._spelled[ids] = list({*constants, *walker.texts, *reached.texts}), reached.suffixes
            keyed = settings.for_resume_key(self._settings, reached.names)
            found = {"data": data, "settings": keyed}
            self._inherited[ids] = {
                part: CodeWalker().digest_with_sources(value) for part, value in found.items() if value
            }
            named: dict[str, list[Any]] = collections.defaultdict(list)
            for module, path, value in data:
                named[f"data {full_name(module, str(path[0]))}"].append(value)
            for library, changed in keyed.items():
                named |= {f"settings {library}.{name}": [value] for name, value in changed.items()}
            self._inherited_details[ids] = {name: ShallowWalker().digest(value) for name, value in named.items()}
        return self._inherited[ids]


def _without_details(parts: Mapping[str, str]) -> dict[str, str]:
    return {part: digest for part, digest in parts.items() if part in _CHANGES}


def _may_differ(place: Place) -> bool:
    """Of what is not copied, only code, a dict's keys and a model's modes can be other than the source makes them."""
    return not isinstance(value := place.value, Uncopied) or (value.code, value.keys, value.modes) != (None,) * 3


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
