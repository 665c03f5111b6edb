"""Ask a stage's own processes what the driver does not say: which entry is theirs, and how much they hold."""

import contextlib
import random
import time
from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from .attribution import total
from .drivers import Driver
from .processes import Process
from .steps import PAGE, TOLERANCE, Account
from .watch import DeviceWatch

Verb = Literal["is_there", "count", "take", "add_context", "give_back", "keep"]

_MARKS = range(3 * PAGE, 16 * PAGE, PAGE)
_TRIES = 3
_MOST_AT_ONCE = 8
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_chance = random.SystemRandom()  # the user's seed must neither decide it nor be disturbed


class Conversation(Protocol):
    def __call__(self, verb: Verb, size: int = 0) -> int | None:
        """None if the process cannot do that, or has stopped answering."""


class Witnesses(Protocol):
    """A way to reach the stage's processes. Devices go by the UUIDs that CUDA knows."""

    def call(self, process: Process, device: str) -> contextlib.AbstractContextManager[Conversation]:
        """What the process has taken during the block is given back, unless it is told to keep it."""

    def context_cost(self, device: str) -> int | None: ...

    def note_context_cost(self, device: str, size: int) -> None: ...


class Inquiry:
    def __init__(self, driver: Driver, witnesses: Witnesses, root: int) -> None:
        self._driver, self._witnesses, self._root = driver, witnesses, root
        self._next: dict[tuple[str, int], tuple[float, float]] = {}  # when to ask each again, and the pause until then
        self._failed_to_measure = 0

    def place(self, gpu: DeviceWatch, tree: Sequence[Process], *, urgent: bool) -> bool:
        """Find out where the processes stand that have CUDA loaded and no entry. True if one has answered."""
        unplaced, answered, now = gpu.tracker.unplaced, False, time.monotonic()
        wanted = [
            process
            for process in tree
            if process.pid in unplaced.pids
            and (process.pid not in unplaced.with_context or _candidates(gpu))
            and (urgent or now >= self._next.get((gpu.uuid, process.pid), (0, 0))[0])
        ]
        for process in wanted[:_MOST_AT_ONCE]:
            pause = self._next.get((gpu.uuid, process.pid), (0, _SHORTEST_PAUSE / 2))[1]
            with self._witnesses.call(process, gpu.cuda_uuid) as ask:
                there = ask("is_there")
                if there:
                    unplaced.place_on_device(process.pid)
                    gpu.observe(self._root)
                    if process.pid not in gpu.attribution.owners.values() and (entry := self._find_entry(gpu, ask)):
                        gpu.attribution.adopt(entry, process.pid)
                elif there == 0 and process.pid not in unplaced.with_context:
                    unplaced.clear(process.pid)
            answered |= there is not None
            pause = _SHORTEST_PAUSE if there == 0 else min(2 * pause, _LONGEST_PAUSE)
            self._next[gpu.uuid, process.pid] = time.monotonic() + pause, pause
        return answered

    def _find_entry(self, gpu: DeviceWatch, ask: Conversation) -> int | None:
        """The process takes and frees an unusual size. Exactly one entry must follow both."""
        for size in _chance.sample(_MARKS, _TRIES) if _candidates(gpu) else ():
            before = self._driver.read(gpu.uuid).entries or {}
            if not ask("take", size):
                return None
            during = self._driver.read(gpu.uuid).entries or {}
            ask("give_back")
            after = self._driver.read(gpu.uuid).entries or {}
            followed = [
                entry
                for entry, held in during.items()
                if held and all(abs(held - (other.get(entry) or 0) - size) <= PAGE for other in (before, after))
            ]
            if len(followed) == 1:
                return followed[0]
        return None

    def tally(self, gpu: DeviceWatch, tree: Sequence[Process]) -> None:
        """Note the least that the stage holds, by its entries and by its other processes' own word."""
        before, said = gpu.last, 0
        for process in [process for process in tree if process.pid in gpu.tracker.unplaced.with_context][
            :_MOST_AT_ONCE
        ]:
            with self._witnesses.call(process, gpu.cuda_uuid) as ask:
                if ask("is_there"):
                    said += (self._context_cost(gpu, ask) or 0) + (ask("count") or 0)
        still = self._driver.read(gpu.uuid).used == before.reading.used
        gpu.said, gpu.said_at_level = said + total(before.ours), before.reading.used if still else None

    def hear_last_words(self, gpu: DeviceWatch, worker: Process, *, alone: bool) -> None:
        """Make the fall at the worker's death one that can be recognised. `alone`: it has never had a child."""
        if (account := gpu.tracker.account) is None or gpu.last.unlisted != account.level:
            return
        entry = next((entry for entry, pid in gpu.attribution.owners.items() if pid == worker.pid), None)
        if size := gpu.last.ours.get(entry or 0):
            if account.needs_signature(size, listed=True) and not _only_leftovers(gpu, account.level):
                with self._witnesses.call(worker, gpu.cuda_uuid) as ask:
                    self._sign(account, ask, size)
        elif alone and account.basis == "levels" and worker.pid in gpu.tracker.unplaced.with_context:
            with self._witnesses.call(worker, gpu.cuda_uuid) as ask:
                context, pages = self._context_cost(gpu, ask), ask("count")
                if context and pages is not None:
                    gpu.said = size = context + pages
                    gpu.said_at_level = gpu.last.reading.used
                    if _only_leftovers(gpu, account.level - size):
                        return
                    if not account.needs_signature(size, listed=False):
                        account.take_its_word(size, 0)
                    elif signature := self._sign(account, ask, size):
                        account.take_its_word(size, signature)

    def sign_children(self, gpu: DeviceWatch, tree: Sequence[Process], worker: int, read: Callable[[], None]) -> None:
        """A child gives no warning of its end, so it gets its signature as soon as a stranger of its size appears.

        It may end as soon as it is let go, so its new size is `read` into the account while it still waits.
        """
        account, sizes = (
            gpu.tracker.account,
            {pid: gpu.last.ours.get(one) for one, pid in gpu.attribution.owners.items()},
        )
        for child in (process for process in tree if process.pid != worker and process.pid not in gpu.signatures):
            if account and (size := sizes.get(child.pid)) and account.has_rival(size):
                with self._witnesses.call(child, gpu.cuda_uuid) as ask:
                    gpu.signatures[child.pid] = self._sign(account, ask, size)
                    if gpu.signatures[child.pid]:
                        read()

    def _sign(self, account: Account, ask: Conversation, size: int) -> int:
        """A stranger could free just as much, so the worker adds an unusual amount to its own."""
        choices = account.signatures(size)
        return extra if choices and ask("take", extra := _chance.choice(choices)) and ask("keep") else 0

    def _context_cost(self, gpu: DeviceWatch, ask: Conversation) -> int | None:
        """If it is not known, the process makes a second context. The total must rise and fall alike, twice."""
        known = self._witnesses.context_cost(gpu.cuda_uuid)
        if known or self._failed_to_measure >= _TRIES:
            return known
        steps: list[int] = []
        for _ in range(2 * _TRIES):
            before = self._driver.read(gpu.uuid).used
            if not ask("add_context"):
                break
            during = self._driver.read(gpu.uuid).used
            ask("give_back")
            if before is not None and during and self._driver.read(gpu.uuid).used == before:
                if (step := during - before) > TOLERANCE and step in steps:
                    self._witnesses.note_context_cost(gpu.cuda_uuid, known := step)
                    break
                steps.append(step)
        self._failed_to_measure += known is None
        return known


def _only_leftovers(gpu: DeviceWatch, others: int) -> bool:
    """What earlier stages have left has a rule of its own."""
    return gpu.leftovers is not None and others <= sum(gpu.leftovers.amounts) + gpu.leftovers.floor + TOLERANCE


def _candidates(gpu: DeviceWatch) -> bool:
    """Whether an entry with a size has appeared since the start, and is not known to be ours."""
    entries = gpu.last.reading.entries or {}
    return any(size and entry not in gpu.attribution.earlier | gpu.attribution.ours for entry, size in entries.items())
