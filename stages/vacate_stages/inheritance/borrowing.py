"""In a worker: start the generators that the caller has lent to a job, and find out which of them the job has used."""

import functools
from typing import Any

from ..frameworks import known
from ..limits import hook
from ..messages import Inherited
from . import generators
from .generators import Global, Key, Start


class Borrower:
    """A global generator is started once the job is loaded, or as soon as its library is imported after that."""

    def __init__(self) -> None:
        self.drawn: set[str] = set()  # the libraries whose global generators a map's or a graph's job has drawn from
        self._awaited: set[str] = set()
        self._globals: dict[Key, Global] = {}
        self._lent = Inherited()
        self._started: dict[Key, tuple[Any, Start]] = {}

    def start(self, lent: Inherited) -> None:
        if new := {key for key in lent.generators if isinstance(key, str)} - self._awaited:
            self._awaited |= new
            hook.after_import({name: functools.partial(self._note_import, name) for name in new})
        self._lent = lent
        for key, generator in {**self._globals, **generators.copies()}.items():
            self._start(key, generator)

    def finish(self) -> dict[Key, bytes]:
        """After the job. Gives the states that have changed, if the caller wants them."""
        started, self._started, lent, self._lent = self._started, {}, self._lent, Inherited()
        if lent.wants_states:
            states = {key: generators.state_of(generator) for key, (generator, _) in started.items()}
            return {key: state for key, state in states.items() if state != started[key][1]}
        for key, (generator, seed) in started.items():
            if isinstance(key, str) and key not in self.drawn and _has_drawn(generator, seed):
                self.drawn.add(key)
        return {}

    def _note_import(self, name: str, module: Any) -> None:
        if kind := known.LIBRARIES[name].global_generator:
            self._globals[name] = Global(kind, module)
            self._start(name, self._globals[name])

    def _start(self, key: Key, generator: Any) -> None:
        if (where := self._lent.generators.get(key)) is None:
            return
        if isinstance(where, int) or generators.state_of(generator) != where:
            generators.start(generator, where)
            for library, module in known.imported() if key == "random" else ():
                library.follow_pythons_random(module)
            where = generators.state_of(generator) if self._lent.wants_states else where
        self._started[key] = generator, where


def _has_drawn(generator: Global, seed: Start) -> bool:
    """This spoils the generator's state, which the next job does not need."""
    look = generator.kind.next_number or generator.kind.state_of
    seen = look(generator.module)
    generators.start(generator, seed)
    return bool(look(generator.module) != seen)
