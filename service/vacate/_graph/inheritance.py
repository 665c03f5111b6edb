"""What each step of a graph takes over from the caller. It does not depend on which steps run, or in what order."""

from typing import Any, NamedTuple

from vacate_stages import reach
from vacate_stages.inheritance import module_data, settings
from vacate_stages.inheritance.generators import Generators
from vacate_stages.messages import Inherited
from vacate_stages.transport import values

from .._core import request
from .._core.randomness import Streams
from .._nodes import Node
from .graph import Graph, Step


class Held(NamedTuple):
    """What a step's function and arguments hold."""

    code: list[Any]
    generators: Generators


class Inheritance:
    """What the steps of one run take over from the caller. Make it in the user's thread, and close it after the run."""

    def __init__(self, graph: Graph) -> None:
        self.settings = settings.current()
        self._graph, self._surveys = graph, dict[int, tuple[Held, Any]]()
        by_env = {frozenset(step.call.spec.options.env): step.call.spec for step in graph.steps.values()}
        self._by_env = {names: request.inherit(spec, self.settings) for names, spec in by_env.items()}
        held = {step.slot: self.held_by(step).generators for step in graph.steps.values()}
        self.streams = Streams()
        for slot, wanted in held.items():
            self.streams.claim(wanted, slot)

    def of(self, step: Step) -> Inherited:
        starts = self.streams.starts(self.held_by(step).generators, step.slot)
        return self._by_env[frozenset(step.call.spec.options.env)]._replace(generators=starts)

    def held_by(self, step: Step) -> Held:
        """A map's items are left out, since they are read only as it runs."""
        spec, args, kwargs, is_map = step.call
        given = [spec.function, spec.options.setup, *(() if is_map else args), *kwargs.values()]
        given = [one for one in given if type(one) not in (*reach.ATOMS, Node) and id(one) not in self._graph.plain]
        return _together(list(map(self._survey, given)))

    def _survey(self, value: Any) -> Held:
        """A constant that several steps share is looked through once."""
        if id(value) not in self._surveys:
            shared: list[Any] = []

            def leave_out(part: object) -> int | None:
                if id(part) in self._graph.shared and part is not value:
                    shared.append(part)
                    return 0
                return 0 if type(part) is Node else None

            self._surveys[id(value)] = Held([], {}), value  # two shared constants may hold each other
            met = values.survey(value, leave_out if self._graph.shared or not self._graph.is_constant(value) else None)
            places = module_data.find(reach.Reached(met.definitions)).places
            own = Held(met.definitions, {**met.generators, **(values.survey(places).generators if places else {})})
            self._surveys[id(value)] = _together([own, *map(self._survey, shared)]), value
        return self._surveys[id(value)][0]

    def close(self) -> None:
        self.streams.close()


def _together(parts: list[Held]) -> Held:
    code = {id(one): one for part in parts for one in part.code}
    return Held(list(code.values()), {number: one for part in parts for number, one in part.generators.items()})
