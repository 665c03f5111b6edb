"""Generated histories of one device, for the pure rule: histories.py COUNT prints its error rates.

A history has a worker, perhaps a child with CUDA and one without, strangers, a lag and perhaps a leak. It is sampled
as the monitor would sample it, so changes that fall between two readings merge.
"""

import collections
import itertools
import math
import random
import sys
from typing import NamedTuple

from vacate_monitors.samples import TOLERANCE, Count, CudaUse, Sample
from vacate_monitors.traces import Replay

MiB = 1 << 20
SLOW, FAST, TIMEOUT = 0.1, 0.002, 5.0  # seconds between readings, and for the release
CONTEXT = 300 * MiB
WORKER, CHILD, PLAIN_CHILD = 1, 2, 3
VIEWS = ("own", "host_pids", "no_sizes", "nothing")
FOREIGN = 1000  # what the host adds to a PID


class Program(NamedTuple):
    """A stranger."""

    born: float
    dies: float
    size: int
    changes: list  # pairs of time and bytes

    def holds(self, at):
        return self.size + sum(size for when, size in self.changes if when <= at) if self.born <= at < self.dies else 0


def size(chance, least, most):
    return 2 * MiB * chance.randint(least // 2, most // 2)


def strangers(chance, end):
    kind, step = chance.choice(["still", "grows", "shrinks", "wobbles", "jobs"]), chance.choice([10, 20, 50, 100])
    if kind == "still":
        return [Program(-1, math.inf, size(chance, 300, 8000), [])]
    if kind in ("grows", "shrinks"):  # by 100 MiB a second
        first, sign = chance.uniform(0, step / 100), 1 if kind == "grows" else -1
        changes = [(first + n * step / 100, sign * step * MiB) for n in range(int(end * 100 / step))]
        return [Program(-1, math.inf, 2000 * MiB, changes)]
    if kind == "wobbles":
        levels = [size(chance, 0, 300) for _ in range(int(end * 5))]
        times = sorted(chance.uniform(0, end) for _ in levels[1:])
        changes = [(at, b - a) for at, (a, b) in zip(times, itertools.pairwise(levels), strict=True)]
        return [Program(-1, math.inf, CONTEXT + levels[0], changes)]
    arrivals = [chance.uniform(-1, end) for _ in range(int(end) + 1)]
    sizes = (CONTEXT + chance.choice([1024 * MiB, size(chance, 64, 2048)]) for _ in arrivals)
    return [Program(at, at + chance.uniform(0.2, 2), job, []) for at, job in zip(arrivals, sizes, strict=True)]


class History:
    def __init__(self, seed, view):
        chance = random.Random(seed)
        self.view, self.death = view, chance.uniform(0.3, 3)
        self.lag, self.bookkeeping = chance.choice([0, 0, chance.uniform(0.01, 2)]), chance.choice([0, 8 * MiB])
        self.sizes = {WORKER: CONTEXT + chance.choice([1024 * MiB, size(chance, 64, 4096)])}
        self.lives = {WORKER: (chance.uniform(0.001, 0.2), self.death)}
        for child in (CHILD, PLAIN_CHILD):
            if chance.random() < 0.3:
                self.lives[child] = tuple(sorted(chance.uniform(0.001, self.death - 2 * FAST) for _ in "ab"))
        if CHILD in self.lives:
            self.sizes[CHILD] = CONTEXT + size(chance, 64, 2048)
        self.leaker = chance.choice([*self.sizes]) if chance.random() < 0.3 else None
        self.leak = chance.choice([256 * MiB, math.inf])
        count = chance.choice([0, 1, 1, 1, 2])
        self.strangers = [one for _ in range(count) for one in strangers(chance, self.death + TIMEOUT)]

    def ours(self, at):
        """The ground truth: what our processes hold, alive or dead."""
        return sum(
            size + self.bookkeeping
            if at < self.lives[pid][1] + self.lag
            else min(size, self.leak) * (pid == self.leaker)
            for pid, size in self.sizes.items()
            if at >= self.lives[pid][0]
        )

    def sample(self, before, at):
        theirs = {2 * FOREIGN + n: held for n, one in enumerate(self.strangers) if (held := one.holds(at))}
        alive = {pid: size for pid, size in self.sizes.items() if self.lives[pid][0] <= at < self.lives[pid][1]}
        ended = {pid for pid, (_, dies) in self.lives.items() if before < dies <= at}
        entries = {
            "own": alive,  # the strangers are in other containers
            "host_pids": {FOREIGN + pid: size for pid, size in alive.items()} | theirs,
            "no_sizes": dict.fromkeys([*alive, *theirs]),
            "nothing": {},
        }[self.view]
        is_last_look = at == self.death - FAST and self.view in ("no_sizes", "nothing")
        return Sample(
            at,
            used=sum(theirs.values()) + self.ours(at),
            entries=entries,
            ours={pid: pid for pid in alive if pid in entries},
            outsiders=frozenset(theirs if self.view == "no_sizes" else ()),
            processes=dict.fromkeys(alive, CudaUse(context=True)),
            ending=bool(ended),
            unseen=CHILD in ended,
            count=Count(WORKER, self.sizes[WORKER]) if is_last_look else None,
        )

    def times(self):
        """The readings that matter: the last before each change, the first after it, and some in between."""
        events = [at for one in self.strangers for at in (one.born, one.dies, *(when for when, _ in one.changes))]
        events += [at for born, dies in self.lives.values() for at in (born, dies, dies + self.lag)]
        last_look, end = self.death - FAST, self.death + TIMEOUT
        first_child = min((born for pid, (born, _) in self.lives.items() if pid != WORKER), default=end)
        times = {last_look, *(self.death + 0.5 * n + FAST for n in range(int(2 * TIMEOUT)))}
        for at in (at for at in events if 0 < at < end):
            period = FAST if at > min(last_look, math.ceil(first_child / SLOW) * SLOW) else SLOW
            after = min(math.ceil(at / period) * period + 1e-6, last_look if at <= last_look else end)
            times |= {after, max(1e-6, after - period)}
        return sorted(times)

    def run(self):
        """What was still held when the verdict was `released`, or None if it never was."""
        rules = Replay()
        rules.add(WORKER, self.sample(0, 0))
        for before, at in itertools.pairwise([0, *self.times()]):
            if rules.add(WORKER, self.sample(before, at)).clear and at > self.death:
                return self.ours(at)
        return None


def rates(count, view):
    found = collections.Counter()
    for seed in range(count):
        history = History(seed, view)
        held = history.run()
        found["leaks" if history.leaker else "clean"] += 1
        found["false alarms"] += held is None and not history.leaker
        found["misses"] += (held or 0) > TOLERANCE
    return found


if __name__ == "__main__":
    for view in VIEWS:
        print(view, dict(rates(int(sys.argv[1]), view)), flush=True)
