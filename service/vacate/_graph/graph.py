"""Put a graph's nodes in order, without recursion and without copying anything.

A container is searched for nodes once, however many nodes it is bound to.
"""

import collections
import copy
import dataclasses
import gc
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from vacate_stages.transport.values import LARGE, part_of

from .._maps import ReadOnce
from .._nodes import BoundCall, Node, call_of, keys_of, whole_of
from . import labels

_CONTAINERS = (list, tuple, dict)
_MANY = 100
_SCALARS = frozenset({int, float, complex, bool, type(None)})


@dataclass(eq=False, slots=True)
class Step:
    node: Node[Any]
    call: BoundCall
    inputs: list["Step"]
    index: int
    slot: str  # the stage's name, and which of the nodes of that name this is
    consumers: list["Step"] = field(default_factory=list, repr=False)

    @property
    def name(self) -> str:
        return self.call.spec.name

    def __repr__(self) -> str:
        return f"<Step {self.slot}>"


class Graph:
    def __init__(self, target: Any, options: Mapping[str, Any] | None = None) -> None:
        """`options` replace those of every stage."""
        self.target, self._options = target, options
        self.steps: dict[Node[Any], Step] = {}  # each after its inputs
        self.shared: dict[int, Any] = {}  # by id, the constants that several nodes use
        self.plain: set[int] = set()  # the ids of long lists of nothing but numbers, texts and containers of them
        self._first_user: dict[int, object] = {}
        self._without_nodes: set[int] = set()
        self._named: collections.Counter[str] = collections.Counter()
        self._keys: dict[Node[Any], Any] = {}  # under which each node was first found in a dict
        self.finals = self._nodes_in([target], None)
        if not self.finals:
            given = (
                "a stage; call its .bind(...)" if hasattr(target, "bind") else f"a {type(target).__name__} with none"
            )
            raise TypeError(f"vacate.run needs a node, or a list or dict of nodes, and was given {given}")
        for final in self.finals:
            self._add(final)
        self._first_user.clear()
        for node, label in labels.of({node: step.call for node, step in self.steps.items()}, self._keys).items():
            call = self.steps[node].call
            self.steps[node].call = call._replace(spec=dataclasses.replace(call.spec, label=label))
        self._keys.clear()
        self._refuse_shared_paths()
        self._refuse_shared_iterators()

    def _refuse_shared_iterators(self) -> None:
        readers: dict[int, Step] = {}
        for step in (step for step in self.steps.values() if step.call.map):
            for source in (one.source for one in step.call.args if isinstance(one, ReadOnce) and one.source):
                if (first := readers.setdefault(source, step)) is not step:
                    raise ValueError(
                        f"{first.call.spec.who} and {step.call.spec.who} are bound to one iterator, so each would "
                        "get only some of its items. Make it a list, and bind that to both"
                    )

    def _refuse_shared_paths(self) -> None:
        publishers: dict[str, Step] = {}
        for step in self.steps.values():
            path = step.call.spec.options.publish_to
            if path and (first := publishers.setdefault(os.path.realpath(path), step)) is not step:
                raise ValueError(
                    f"{first.call.spec.who} and {step.call.spec.who} both have publish_to={path!r}; "
                    "give each a path of its own with .options(publish_to=...)"
                )

    def is_constant(self, argument: object) -> bool:
        return not isinstance(argument, (Node, *_CONTAINERS)) or id(argument) in self._without_nodes

    def _add(self, root: Node[Any]) -> None:
        path: dict[Node[Any], tuple[list[Node[Any]], Iterator[Node[Any]]]] = {}

        def enter(node: Node[Any]) -> None:
            if node in path:
                raise ValueError(
                    f"{node!r} depends on itself: a list or dict that was bound to it got that node later. "
                    "Arguments are held by reference, so bind a copy."
                )
            spec, args, kwargs, _ = call_of(node)
            inputs = self._nodes_in([spec.function, *args, *kwargs.values()], node)
            path[node] = inputs, iter(inputs)
            stack.append(node)

        stack: list[Node[Any]] = []
        if root not in self.steps:
            enter(root)
        while stack:
            inputs, unvisited = path[stack[-1]]
            if following := next((one for one in unvisited if one not in self.steps), None):
                enter(following)
                continue
            del path[node := stack.pop()]
            call = call_of(node)
            name = call.spec.name
            call = call._replace(spec=call.spec.with_options(**self._options)) if self._options else call
            step = Step(node, call, [self.steps[one] for one in inputs], len(self.steps), f"{name}#{self._named[name]}")
            self._named[name] += 1
            self.steps[node] = step
            for source in step.inputs:
                source.consumers.append(step)

    def _note_keys(self, container: dict[Any, Any]) -> None:
        for key, item in container.items():
            if type(item) is Node:
                self._keys.setdefault(whole_of(item), key)

    def _nodes_in(self, arguments: list[Any], user: object) -> list[Node[Any]]:
        nodes: dict[Node[Any], None] = {}
        owners: dict[int, list[int]] = {id(arguments): []}
        with_nodes: list[int] = []
        todo: collections.deque[Any] = collections.deque([arguments])
        while todo:
            container = todo.popleft()
            items = _items(container)
            inner = _containers_in_plain_data(items) if len(items) >= _MANY else None
            if inner is not None and self._without_nodes.isdisjoint(inner):
                self.plain.update([id(container)] if type(container) in (list, tuple) else ())
                self._without_nodes |= inner
                self._first_user.update(zip(inner, itertools.repeat(user)))
                continue
            if isinstance(container, dict):
                self._note_keys(container)
            for item in items:
                kind = type(item)
                if kind in _SCALARS or (kind in (str, bytes) and len(item) < LARGE):
                    continue
                if kind is Node:
                    nodes[whole_of(item)] = None
                    with_nodes.append(id(container))
                elif issubclass(kind, _CONTAINERS) and id(item) not in self._without_nodes:
                    if id(item) not in owners:
                        todo.append(item)
                    owners.setdefault(id(item), []).append(id(container))
                    self._first_user[id(item)] = user
                elif self._first_user.setdefault(id(item), user) is not user:
                    self.shared[id(item)] = item
        while with_nodes:
            with_nodes += owners.pop(with_nodes.pop(), ())
        owners.pop(id(arguments), None)
        self._without_nodes.update(owners)
        return list(nodes)


def _containers_in_plain_data(items: Collection[Any]) -> set[int] | None:
    """The ids of the containers among `items`, at any depth, or None unless all else is numbers and small texts.

    It works a whole level at a time, since a loop in Python over a million rows takes longer than pickling them.
    """
    found: set[int] = set()
    while items:
        kinds = set(map(type, items))
        if not kinds <= _SCALARS | {str, bytes, *_CONTAINERS}:
            return None
        if max(map(len, _of_kinds(items, kinds, {str, bytes})), default=0) >= LARGE:
            return None
        level = _of_kinds(items, kinds, {*_CONTAINERS})
        ids = set(map(id, level))
        if len(ids) < len(level) or not found.isdisjoint(ids):
            level = list({id(one): one for one in level if id(one) not in found}.values())
        found |= ids
        items = gc.get_referents(*level)
    return found


def _of_kinds(items: Collection[Any], kinds: set[type], wanted: set[type]) -> Collection[Any]:
    if kinds <= wanted or kinds.isdisjoint(wanted):
        return items if kinds <= wanted else ()
    return list(itertools.compress(items, map(wanted.__contains__, map(type, items))))


def _items(container: Any) -> Collection[Any]:
    return container.values() if isinstance(container, dict) else container


def with_values(target: Any, value_of: Callable[[Node[Any]], Any], parts: bool = True) -> Any:
    """`target` in its own shape, with each node replaced by its value."""
    if isinstance(target, Node):
        return part_of(value_of(whole_of(target)), keys_of(target) * parts, repr(target))
    if isinstance(target, dict):
        filled = copy.copy(target)
        filled.update({key: with_values(item, value_of, parts) for key, item in target.items()})
        return filled
    if isinstance(target, list | tuple):
        return getattr(type(target), "_make", type(target))([with_values(item, value_of, parts) for item in target])
    return target
