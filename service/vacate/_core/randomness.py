"""Lend the caller's random generators to workers, so that no two of them draw the same numbers.

Each library's global generator is lent to every job, and a generator object to the jobs that hold it.
"""

import os
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from vacate_stages.inheritance import generators
from vacate_stages.inheritance.generators import Generators, Key, Start
from vacate_stages.messages import Inherited


@dataclass
class _Borrowers:
    """The loans of one generator that overlap in time."""

    open: int = 0
    so_far: int = 0
    has_drawn_beside: bool = False  # one that came after the first


class _Lender:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.lock, self.borrowers = threading.Lock(), dict[Key, _Borrowers]()


_lender = _Lender()


class Loan:
    """For one call. The worker goes on from each generator's state, and the caller from where the worker stopped.

    A call that begins while another has the generator gets a stream of its own.
    """

    def __init__(self) -> None:
        self._lent: dict[Key, tuple[Any, _Borrowers]] = {}
        self._first: dict[Key, Start] = {}
        self._latest: dict[Key, Start] = {}
        self._globals = generators.global_ones()
        self.lend({})

    def lend(self, wanted: Generators) -> dict[Key, Start]:
        """Where a job starts with these generator objects, and with the global generators."""
        wanted = {**self._globals, **wanted}
        with _lender.lock:
            states = {key: generators.state_of(wanted[key]) for key in wanted.keys() - self._lent.keys()}
            for key, state in states.items():  # all are read first, since one may be a part of another
                self._borrow(key, wanted[key], state)
        return {key: self._latest.get(key, self._first[key]) for key in wanted}

    def given_to(self, inherited: Inherited, wanted: Generators) -> Inherited:
        return inherited._replace(generators=self.lend(wanted), wants_states=True)

    def _borrow(self, key: Key, generator: Any, state: bytes) -> None:
        borrowers = _lender.borrowers.setdefault(key, _Borrowers())
        self._first[key] = generators.seed_from(state, borrowers.so_far) if borrowers.so_far else state
        self._lent[key] = generator, borrowers
        borrowers.open, borrowers.so_far = borrowers.open + 1, borrowers.so_far + 1
        # An object is lent to be drawn from, so other threads must not repeat its numbers meanwhile.
        if key not in self._globals and borrowers.so_far == 1:
            generators.start(generator, generators.seed_from(state, "meanwhile"))

    def note(self, states: Mapping[Key, Start]) -> None:
        self._latest |= states

    def start_again(self) -> None:
        """Go back to the first states, so that another try draws the same numbers."""
        self._latest.clear()

    def move_on(self, keys: Collection[Key] | None = None) -> None:
        """Take it that these have been drawn from, though nobody knows how far. By default, the global ones."""
        for key in self._lent.keys() & (self._globals if keys is None else keys):
            self._latest[key] = generators.seed_from(self._latest.get(key, self._first[key]), "afterwards")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with _lender.lock:
            while self._lent:
                self._give_back(*self._lent.popitem())

    def _give_back(self, key: Key, lent: tuple[Any, _Borrowers]) -> None:
        generator, borrowers = lent
        if isinstance(self._first[key], int):
            borrowers.has_drawn_beside |= key in self._latest
        elif key in self._latest or key not in self._globals:
            generators.start(generator, self._latest.get(key, self._first[key]))
        borrowers.open -= 1
        if not borrowers.open:
            _lender.borrowers.pop(key, None)
            if borrowers.has_drawn_beside:  # or else the next calls would get the same streams
                generators.start(generator, generators.seed_from(generators.state_of(generator), "afterwards"))


class Streams:
    """For a map or a graph, whose jobs may run side by side.

    The first job to claim a generator object gets its state. Every other job, and every job for a global generator,
    gets a stream that depends only on that state and on the job's place. At the end the caller's generator moves on to
    yet another, unless it is a global one from which nothing was drawn.
    """

    def __init__(self) -> None:
        self.drawn: set[str] = set()  # the libraries from whose global generators a job has drawn
        self._claims: dict[Key, tuple[Any, bytes, object]] = {}
        self._loan = Loan()
        self._seeds = {key: generators.seed_from(start, "streams") for key, start in self._loan.lend({}).items()}

    def claim(self, wanted: Generators, place: object) -> None:
        for key in wanted.keys() - self._claims.keys():
            self._claims.setdefault(key, (wanted[key], generators.state_of(wanted[key]), place))

    def starts(self, wanted: Generators, place: object) -> dict[Key, int]:
        """The seeds for the global generators, and for the objects that another job has claimed."""
        self.claim(wanted, place)
        claims, offset = ((key, *self._claims[key][1:]) for key in wanted), generators.seed_from(b"", place)
        seeds = {key: generators.seed_from(state, place) for key, state, first in claims if first != place}
        return seeds | {key: seed ^ offset for key, seed in self._seeds.items()}

    def close(self) -> None:
        for generator, state, _ in self._claims.values():
            generators.start(generator, generators.seed_from(state, "afterwards"))
        with self._loan:
            self._loan.move_on(self.drawn)
