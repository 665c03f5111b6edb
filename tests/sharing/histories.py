"""Generated histories of one device, for the pure rule: histories.py COUNT prints its error rates.

A history has a worker, perhaps a child, strangers that the driver does not list, a lag and perhaps a leak. It is
read as the monitor would read it, so changes that fall between two readings merge.
"""

import collections
import itertools
import math
import random
import sys

from vacate_monitors.attribution import Observation
from vacate_monitors.drivers.readings import Reading
from vacate_monitors.steps import TOLERANCE, Account
from vacate_monitors.tracking import Tracker
from vacate_monitors.unplaced import TreeLook
from vacate_monitors.verdict import Evidence, Facts, judge

MiB = 1 << 20
SLOW, FAST, TIMEOUT = 0.1, 0.002, 5.0  # seconds between readings, and for the release
CONTEXT = 300 * MiB
WORKER, CHILD = 1, 2


def size(chance, least, most):
    return 2 * MiB * chance.randint(least // 2, most // 2)


def stranger(chance, end):
    """What it holds at the start, and its changes as pairs of time and bytes."""
    kind, step = chance.choice(["still", "grows", "shrinks", "wobbles", "jobs"]), chance.choice([10, 20, 50, 100])
    if kind == "still":
        return size(chance, 300, 8000), []
    if kind in ("grows", "shrinks"):  # by 100 MiB a second
        first, sign = chance.uniform(0, step / 100), 1 if kind == "grows" else -1
        return 2000 * MiB, [(first + n * step / 100, sign * step * MiB) for n in range(int(end * 100 / step))]
    if kind == "wobbles":
        levels = [size(chance, 0, 300) for _ in range(int(end * 5))]
        times = sorted(chance.uniform(0, end) for _ in levels[1:])
        return CONTEXT + levels[0], [(at, b - a) for at, (a, b) in zip(times, itertools.pairwise(levels), strict=True)]
    held, changes = 0, []
    for _ in range(int(end) + 1):
        job, arrives = CONTEXT + chance.choice([1024 * MiB, size(chance, 64, 2048)]), chance.uniform(-1, end)
        if (leaves := arrives + chance.uniform(0.2, 2)) > 0:
            held += job * (arrives < 0)
            changes += [(arrives, job)] * (arrives >= 0) + [(leaves, -job)]
    return held, changes


class History:
    def __init__(self, seed, listed):
        self.chance = chance = random.Random(seed)
        self.listed, self.death = listed, chance.uniform(0.3, 3)
        self.lag, self.bookkeeping = chance.choice([0, 0, chance.uniform(0.01, 2)]), chance.choice([0, 8 * MiB])
        self.sizes = {WORKER: CONTEXT + chance.choice([1024 * MiB, size(chance, 64, 4096)])}
        self.lives = {WORKER: (chance.uniform(0, 0.2), self.death)}
        if listed and chance.random() < 0.3:
            self.sizes[CHILD] = CONTEXT + size(chance, 64, 2048)
            self.lives[CHILD] = tuple(sorted(chance.uniform(0, self.death) for _ in "ab"))
        self.leaker = chance.choice([*self.sizes]) if chance.random() < 0.3 else None
        self.leak = chance.choice([256 * MiB, math.inf])
        strangers = [stranger(chance, self.death + TIMEOUT) for _ in range(chance.choice([0, 1, 1, 1, 2]))]
        self.strangers_start = sum(held for held, _ in strangers)
        self.changes = sorted(change for _, changes in strangers for change in changes)

    def ours(self, at):
        """The ground truth: what each of our processes holds, alive or dead."""
        return {
            pid: self.sizes[pid] + self.bookkeeping
            if at < dies + self.lag
            else min(self.sizes[pid], self.leak) * (pid == self.leaker)
            for pid, (born, dies) in self.lives.items()
            if at >= born
        }

    def observe(self, at):
        used = self.strangers_start + sum(change for when, change in self.changes if when <= at)
        alive = {pid: self.sizes[pid] for pid, (born, dies) in self.lives.items() if born <= at < dies and self.listed}
        return Observation(Reading(used + sum(self.ours(at).values()), alive), ours=alive, at=at)

    def times(self):
        """The readings that matter: the first after each change, and some in between."""
        events = [when for when, _ in self.changes]
        events += [at for born, dies in self.lives.values() for at in (born, dies, dies + self.lag)]
        last_look, end = self.death - FAST, self.death + TIMEOUT
        periods = ((at, FAST if CHILD in self.sizes or at > last_look else SLOW) for at in events if at < end)
        times = {
            min(math.ceil(at / period) * period + 1e-6, last_look if at <= last_look else end) for at, period in periods
        }
        return sorted({*times, last_look, *(self.death + 0.5 * n + FAST for n in range(int(2 * TIMEOUT)))})

    def run(self):
        """What was still held when each rule said `released`, or None if it never did: by steps, and by levels."""
        start = self.observe(0).unowned
        tracker, facts = Tracker(Account(start, start)), Facts("GPU 0", start, start, self.listed, self.listed, True)
        account, held = tracker.account, {}
        tracker.unplaced.hid_memory_earlier = not self.listed
        for before, at in itertools.pairwise([0, *self.times()]):
            now = self.observe(at)
            child_ended = CHILD in self.lives and before < self.lives[CHILD][1] <= at
            if at > self.death:
                tracker.note_death()
            tracker.follow(now, {pid: pid for pid in now.ours}, TreeLook((), child_ended))
            if at < self.death:
                facts.floor = min(facts.floor, now.unlisted)
            if at == self.death - FAST:
                facts.level_with_context = now.unowned
                self._last_words(account, tracker, at)
            for rule, evidence in (("steps", Evidence(account)), ("levels", None)) if at > self.death else ():
                if rule not in held and judge(facts, now, None, evidence).clear:
                    held[rule] = sum(self.ours(at).values())
            if len(held) == 2:
                break
        return held.get("steps"), held.get("levels")

    def _last_words(self, account, tracker, at):
        own = self.sizes[WORKER]
        mistakable = account.needs_signature(own, listed=self.listed)
        signature = self.chance.choice(account.signatures(own) or [0]) if mistakable else 0
        self.sizes[WORKER] += signature
        if self.listed:
            tracker.follow(self.observe(at), {WORKER: WORKER}, TreeLook((), False))
        elif signature or not mistakable:
            account.take_its_word(own, signature)


def rates(count, listed):
    found = collections.Counter()
    for seed in range(count):
        history = History(seed, listed)
        steps, levels = history.run()
        found["leaks" if history.leaker else "clean"] += 1
        for rule, held in (("steps", steps), ("levels", levels)):
            found[rule, "false alarms"] += held is None and not history.leaker
            found[rule, "missed"] += (held or 0) > TOLERANCE
        found["missed by steps alone"] += (steps or 0) > TOLERANCE >= (levels or 0)
    return found


if __name__ == "__main__":
    for listed in (True, False):
        print("Entries with sizes" if listed else "No entries", dict(rates(int(sys.argv[1]), listed)))
