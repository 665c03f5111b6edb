"""Say which maps may start on a step's values before that step has ended."""

import inspect
from typing import Any

from .._nodes import Node, whole_of
from .graph import Graph, Step, with_values


def feeds_a_map(source: Step) -> bool:
    return any(reader.call.map and any(one is source.node for one in reader.call.args) for reader in source.consumers)


def may_read_early(graph: Graph, reader: Step, source: Step) -> bool:
    """The source must have no GPU, and the reader must use it for nothing but items."""
    if not (reader.call.map and _makes_values_one_by_one(source)):
        return False
    uses: list[Node[Any]] = []
    others = [one for one in reader.call.args if one is not source.node]
    with_values(
        [one for one in (*others, *reader.call.kwargs.values()) if not graph.is_constant(one)], uses.append, False
    )
    return source.node not in map(whole_of, uses)


def _makes_values_one_by_one(step: Step) -> bool:
    function, options = step.call.spec.function, step.call.spec.options
    if options.gpus or options.publish_to:
        return False
    # A second try may yield other values, and the wait for a reader would count towards a timeout.
    is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    return bool(step.call.map) or (is_generator and not (options.retries or options.timeout))
