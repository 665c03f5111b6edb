"""Find calls to Python inside a TensorFlow graph. Such a graph runs only in the process that has built it."""

from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from vacate_stages import reach

_CALLS = {"PyFunc": "tf.numpy_function", "PyFuncStateless": "tf.numpy_function", "EagerPyFunc": "tf.py_function"}
_REMEDY = "A saved graph cannot hold Python code. Use TensorFlow's own ops there, or compute that column beforehand."


def refuse_in_transform(loaded: Any, verb: str) -> None:
    """It takes Transform's SavedModelLoader."""
    refuse(loaded.structured_outputs, f"this transform cannot be {verb}, since its preprocessing_fn")


def refuse(outputs: dict[str, Any], subject: str) -> None:
    """`outputs` are tensors of one graph, by name."""
    tensors = {name: tf.nest.flatten(one, expand_composites=True) for name, one in outputs.items()}
    graph = next(iter(tensors.values()))[0].graph
    functions = {one.signature.name: one.node_def for one in graph.as_graph_def().library.function}

    def calls_behind(some: Iterable[Any], *, with_side_effects: bool) -> list[str]:
        ops = reach.walk(
            [one.op for one in some],
            lambda op: [*(one.op for one in op.inputs), *(op.control_inputs if with_side_effects else ())],
        )
        names = {name for op in ops for name in _names_in(op.node_def)}
        while inner := {name for one in names for node in functions.get(one, ()) for name in _names_in(node)} - names:
            names |= inner
        return sorted({_CALLS[name] for name in names & _CALLS.keys()})

    for name, some in sorted(tensors.items()):
        if calls := calls_behind(some, with_side_effects=False):
            raise ValueError(f"{subject} calls {' and '.join(calls)} for the output {name!r}. {_REMEDY}")
    if calls := calls_behind(tf.nest.flatten(tensors), with_side_effects=True):
        raise ValueError(f"{subject} calls {' and '.join(calls)}, although no output uses that. {_REMEDY}")


def _names_in(node: Any) -> Iterator[str]:
    """A node's kind of op, and the functions that it calls, as a loop does."""
    yield node.op
    for value in node.attr.values():
        yield from (function.name for function in (value.func, *value.list.func) if function.name)
