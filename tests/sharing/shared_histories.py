"""Generated histories of a device that stages share: shared_histories.py COUNT prints the rule's error rates.

Two to four lanes each run one stage after another. Memory comes back up to 5 s late, and in a quarter of the histories
it does so in four steps. One stage in five each is killed, uses the GPU from a child, or uses managed memory, and one
in fifty leaks. Each stage reads the device on its own schedule, so changes that fall between two readings merge.
On a busy machine readings come late, and more of them merge.
"""

import collections
import heapq
import itertools
import math
import random
import sys

import histories
from histories import FOREIGN, MiB
from vacate_monitors.samples import TOLERANCE, Count, CudaUse, Sample
from vacate_monitors.traces import Replay

STRANGERS = ("none", "still", "moving")
LAST_START, TIMEOUT = 3.0, 15.0
CONTEXT = 300 * MiB


class Stage:
    def __init__(self, pid, now, chance, twins, short):
        self.pid, self.size = pid, 1324 * MiB if twins else histories.size(chance, 400, 3000)
        self.how = chance.choice(["returns", "returns", "is managed", "is killed", "has a child"])
        self.returns_itself = self.how in ("returns", "is managed")
        self.managed = self.size - CONTEXT if self.how == "is managed" else 0
        self.born, self.leaks = now + chance.uniform(0.002, 0.02), chance.random() < 0.02
        self.returns = self.born + (chance.uniform(0.005, 0.06) if short else chance.uniform(0.1, 1.5))
        self.dies = math.inf if self.returns_itself else self.returns  # the process that has the memory
        self.last_look = now


class SharedHistory:
    def __init__(self, seed, view, strangers):
        self.chance = chance = random.Random(seed)
        self.view, self.stages, self.found = view, [], collections.Counter()
        self.lag = chance.choice([0, 0, 0.03, chance.uniform(0.01, 2), chance.uniform(2, 5)])
        self.steps, self.twins, self.short = chance.choice([1, 1, 1, 4]), chance.random() < 0.7, chance.random() < 0.5
        self.starts = [chance.uniform(0, 0.3) for _ in range(chance.randint(2, 4))]
        still = [histories.Program(-1, math.inf, chance.choice([1324, 3000]) * MiB, [])]
        moving = histories.strangers(random.Random(-seed), LAST_START + TIMEOUT + 2)
        self.strangers = {"none": [], "still": still, "moving": moving}[strangers]
        self.rules, self.busy = Replay(), chance.choice([0, 0.005, 0.05])

    def held(self, stage, at):
        """The ground truth."""
        if at < stage.dies or stage.leaks:
            return stage.size * (at >= stage.born)
        steps_done = min(self.steps, int((at - stage.dies) * self.steps / self.lag)) if self.lag else self.steps
        return stage.size * (self.steps - steps_done) // self.steps

    def sample(self, stage, at, *, is_last_look=False, is_dead=False):
        theirs = {2 * FOREIGN + n: held for n, one in enumerate(self.strangers) if (held := one.holds(at))}
        alive = {one.pid: one.size - one.managed for one in self.stages if one.born <= at < one.dies}
        entries = {
            "own": alive,
            "host_pids": {FOREIGN + pid: size for pid, size in alive.items()},
            "no_sizes": dict.fromkeys(alive),
            "nothing": {},
        }[self.view]
        ended, stage.last_look = stage.last_look < stage.dies <= at, at
        counts = is_last_look and stage.returns_itself and self.view in ("no_sizes", "nothing")
        return Sample(
            at,
            used=sum(theirs.values()) + sum(self.held(one, at) for one in self.stages),
            entries=entries,
            ours={pid: pid for pid in entries if pid == stage.pid},
            outsiders=frozenset(entries.keys() & alive.keys() - {stage.pid}),
            processes={stage.pid: CudaUse(context=True, managed=stage.managed)} if stage.pid in alive else {},
            ending=ended or is_dead,
            unseen=ended and not stage.returns_itself,
            count=Count(stage.pid, stage.size - stage.managed) if counts else None,
        )

    def read(self, stage, at, **how):
        return self.rules.add(stage.pid, self.sample(stage, at, **how))

    def later(self, now, seconds):
        return now + seconds + self.busy * self.chance.expovariate(1)

    def lane(self, now):
        """Yields the time of each of its readings, before it takes that."""
        while now < LAST_START:
            yield now
            self.stages.append(stage := Stage(len(self.stages) + 1, now, self.chance, self.twins, self.short))
            self.read(stage, began := now)
            while (now := self.later(now, min(0.1, max(0.02, (now - began) / 2)))) < stage.returns:
                yield now
                self.read(stage, now)
            now = stage.returns
            if stage.how != "is killed":
                yield (now := self.later(now, self.chance.uniform(0.0005, 0.005)))
                self.read(stage, now, is_last_look=True)
                stage.dies = min(stage.dies, now := now + 0.002)
            yield (death := (now := self.later(now, self.chance.uniform(0.0005, 0.005))))
            judgement = self.read(stage, now, is_dead=True)
            while not judgement.clear and now < death + TIMEOUT:
                yield (now := self.later(now, min(max(0.005, 0.02 * (now - death)), 0.05)))
                judgement = self.read(stage, now)
            self.rules.end(stage.pid, now)
            self.count(stage, now, judgement.clear)

    def count(self, stage, now, is_released):
        self.found["stages"] += 1
        if is_released and self.held(stage, now) > TOLERANCE:
            self.found["misses"] += 1
        elif not (is_released or stage.leaks):
            self.found["beside a leak" if any(one.leaks for one in self.stages) else "false alarms"] += 1

    def run(self):
        for _ in heapq.merge(*map(self.lane, self.starts)):
            pass
        return self.found


def rates(count, view, strangers):
    return sum((SharedHistory(seed, view, strangers).run() for seed in range(count)), collections.Counter())


if __name__ == "__main__":
    for view, strangers in itertools.product(histories.VIEWS, STRANGERS):
        print(f"{view}, unlisted strangers {strangers}:", dict(rates(int(sys.argv[1]), view, strangers)), flush=True)
