"""Tell apart the nodes of one stage: by their keys in a dict, or else by a short argument, or else by their order."""

import collections
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .._nodes import BoundCall, Node

_LONGEST = 40

Calls = Mapping[Node[Any], BoundCall]


def of(calls: Calls, keys: Mapping[Node[Any], Any]) -> dict[Node[Any], str]:
    """A label for each node that shares its stage's name with another."""
    named: dict[str, list[Node[Any]]] = collections.defaultdict(list)
    for node, call in calls.items():
        named[call.spec.name].append(node)
    labels: dict[Node[Any], str] = {}
    for name, nodes in ((name, nodes) for name, nodes in named.items() if len(nodes) > 1):
        marks = _distinct([one for one in nodes if one in keys], keys.get) or {}
        rest = [one for one in nodes if one not in marks]
        for read in _arguments(calls, rest):
            if (found := _distinct(rest, read)) and not {*found.values()} & {*marks.values()}:
                marks |= found
                break
        labels |= {one: f"{name}[{marks.get(one, f'#{at}')}]" for at, one in enumerate(nodes)}
    return labels


def _arguments(calls: Calls, nodes: Sequence[Node[Any]]) -> Iterator[Callable[[Node[Any]], Any]]:
    for first in (calls[node] for node in nodes[:1]):
        for name in (*range(len(first.args)), *first.kwargs):
            yield lambda node, name=name: (dict(enumerate(calls[node].args)) | calls[node].kwargs).get(name)  # type: ignore[misc]


def _distinct(nodes: Sequence[Node[Any]], read: Callable[[Node[Any]], Any]) -> dict[Node[Any], str] | None:
    marks = {}
    for node in nodes:
        if (mark := _short(read(node))) is None:
            return None
        marks[node] = mark
    return marks if len({*marks.values()}) == len(marks) else None


def _short(value: Any) -> str | None:
    if isinstance(value, tuple) and len(value) <= 4 and None not in (parts := list(map(_short, value))):
        text = ", ".join(filter(None, parts))
    elif isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        if "://" in text:  # its user, password and query may be secret
            text = os.path.basename(text.partition("://")[2].partition("?")[0].rpartition("@")[2])
        text = text if len(text) <= _LONGEST else os.path.basename(text)
    elif isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**_LONGEST):
        text = str(value)
    else:
        return None
    return text if 0 < len(text) <= _LONGEST and text.isprintable() else None
