"""Fail if any modules import each other in a circle, also through imports inside functions or only for types."""

import graphlib

import grimp

graph = grimp.build_graph("vacate", "vacate_stages", "vacate_monitors", cache_dir=None)
try:
    graphlib.TopologicalSorter({one: graph.find_modules_directly_imported_by(one) for one in graph.modules}).prepare()
except graphlib.CycleError as error:
    raise SystemExit(f"These modules import each other in a circle: {' -> '.join(reversed(error.args[1]))}") from None
