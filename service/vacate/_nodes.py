"""Nodes: stages that are bound to their arguments, for `vacate.run`."""

import operator
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from ._core.maps.mapping import MapOptions
from ._core.spec import StageSpec

T = TypeVar("T")


class BoundCall(NamedTuple):
    spec: StageSpec
    args: tuple[Any, ...]  # for a map, its iterables
    kwargs: dict[str, Any]
    map: MapOptions | None = None


class Node(Generic[T]):
    """A stage with its arguments, which it holds by reference. Nothing runs until `vacate.run`."""

    __slots__ = ("_call", "_keys", "_whole")

    def __init__(self, call: BoundCall, whole: "Node[Any] | None" = None, keys: tuple[Any, ...] = ()) -> None:
        self._call, self._whole, self._keys = call, whole, keys

    def __getitem__(self, key: Any) -> "Node[Any]":
        """A node for that part of the value. It runs nothing, and copies nothing."""
        key = operator.index(key) if hasattr(key, "__index__") and not isinstance(key, int) else key
        if not _is_plain(key):
            raise TypeError(f"a node takes a string, a number, a slice or a tuple of those as its key, not {key!r}")
        return Node(self._call, whole_of(self), (*self._keys, key))

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self!r} has no length until it has run; take its parts as node[0], node[1] and so on")

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} has no value here. A node can be given only to vacate.run or to bind, "
            "by itself or inside lists, tuples and dicts"
        )

    def __repr__(self) -> str:
        return f"<vacate.Node {self._call.spec.name!r}{''.join(f'[{key!r}]' for key in self._keys)}>"


def call_of(node: Node[Any]) -> BoundCall:
    """The call behind a node, for vacate's own packages. An attribute would look public to users."""
    return node._call


def whole_of(node: Node[Any]) -> Node[Any]:
    """The node that runs: `node` itself, or the one that it is a part of."""
    return node._whole or node


def keys_of(node: Node[Any]) -> tuple[Any, ...]:
    return node._keys


def _is_plain(key: Any) -> bool:
    if isinstance(key, tuple | slice):
        return all(map(_is_plain, key if isinstance(key, tuple) else (key.start, key.stop, key.step)))
    return key is None or key is ... or isinstance(key, str | bytes | int | float)
