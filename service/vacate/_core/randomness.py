"""Share the caller's generator objects with workers, so that no two of them draw the same numbers."""

import itertools
import os
import threading
from collections.abc import Mapping
from typing import Any, Self

from vacate_stages.inheritance import generators
from vacate_stages.inheritance.generators import Generators


class _Turns:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.lock, self.numbers = threading.Lock(), itertools.count()


_turns = _Turns()


class Loan:
    """For one call. The worker goes on from each generator's state, and the caller from where the worker stopped.

    Meanwhile the caller's generator is on a stream of its own, for other threads and their calls.
    """

    def __init__(self) -> None:
        self._lent: dict[int, Any] = {}
        self._first: dict[int, bytes] = {}
        self._latest: dict[int, bytes] = {}

    def lend(self, wanted: Generators) -> dict[int, bytes]:
        """The states for a job to start from."""
        if new := {number: one for number, one in wanted.items() if number not in self._lent}:
            with _turns.lock:
                self._first |= {number: generators.state_of(one) for number, one in new.items()}
                self._lent |= new
                for number, one in new.items():
                    generators.start(one, generators.seed_from(self._first[number], next(_turns.numbers)))
        return {number: self._latest.get(number) or self._first[number] for number in wanted}

    def note(self, states: Mapping[int, bytes]) -> None:
        self._latest |= states

    def start_again(self) -> None:
        """Go back to the first states, so that another try draws the same numbers."""
        self._latest.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with _turns.lock:
            for number, one in self._lent.items():
                generators.start(one, self._latest.get(number) or self._first[number])


class Streams:
    """For a map or a graph, whose jobs may run side by side.

    The first job to claim a generator gets its state. Each other gets a stream that depends only on that state and on
    the job's place. At the end, the caller's generator moves on to yet another.
    """

    def __init__(self) -> None:
        self._claims: dict[int, tuple[Any, bytes, object]] = {}

    def claim(self, wanted: Generators, place: object) -> None:
        for number in wanted.keys() - self._claims.keys():
            self._claims.setdefault(number, (wanted[number], generators.state_of(wanted[number]), place))

    def starts(self, wanted: Generators, place: object) -> dict[int, int]:
        """The seeds for those that another has claimed."""
        self.claim(wanted, place)
        claims = ((number, *self._claims[number][1:]) for number in wanted)
        return {number: generators.seed_from(state, place) for number, state, first in claims if first != place}

    def close(self) -> None:
        for generator, state, _ in self._claims.values():
            generators.start(generator, generators.seed_from(state, "afterwards"))
