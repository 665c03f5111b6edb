"""Nodes: stages that are bound to their arguments, for `vacate.run`."""

from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from ._core.mapping import MapOptions
from ._core.spec import StageSpec

T = TypeVar("T")


class BoundCall(NamedTuple):
    spec: StageSpec
    args: tuple[Any, ...]  # for a map, its iterables
    kwargs: dict[str, Any]
    map: MapOptions | None = None


class Node(Generic[T]):
    """A stage with its arguments, which it holds by reference. Nothing runs until `vacate.run`."""

    __slots__ = ("_call",)

    def __init__(self, call: BoundCall) -> None:
        self._call = call

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} has no value here. A node can be given only to vacate.run or to bind, "
            "by itself or inside lists, tuples and dicts"
        )

    def __repr__(self) -> str:
        return f"<vacate.Node {self._call.spec.name!r}>"


def call_of(node: Node[Any]) -> BoundCall:
    """For vacate's own packages: an attribute would look public to users."""
    return node._call
