"""Sample a running stage's devices and its whole process tree, as often as 1% of a core allows."""

import math
import time
from collections.abc import Mapping, Sequence

from .family import Endings, Family
from .host import HostWatch
from .other_gpus import OtherGpus
from .samples import Count
from .watch import DeviceWatch

_FIRST_INTERVAL = 0.02
_USUAL_INTERVAL = 0.1
_LONGEST_INTERVAL = 0.5
_CPU_SHARE = 0.006
# Beside a stranger that moves, a child's death must be seen at once, or the two changes are taken for one.
_SHORTEST_GLANCE = 0.002
_GLANCE_SHARE, _GLANCE_SHARE_WHILE_YOUNG = 0.03, 0.25
_YOUNG_SECONDS = 5.0  # after a child's birth or end
_MOST_PASSES = 4


class Sampler:
    def __init__(self, family: Family, given: Sequence[DeviceWatch], others: OtherGpus, host: HostWatch) -> None:
        self.family, self.given, self.others, self.host = family, given, others, host
        self._carried = Endings()  # from a sample during which the tree never stood still
        self.last_unseen_end = -math.inf  # of a process that may have held GPU memory
        self._family_changed = -math.inf
        self._glance_cost = 0.0
        self._began = time.monotonic()
        self.due = self._began + _FIRST_INTERVAL

    @property
    def gpus(self) -> list[DeviceWatch]:
        """The devices that the stage gets its verdict on."""
        return [*self.given, *self.others.used]

    def sample(self) -> None:
        began, cpu = time.monotonic(), time.process_time()
        self.look()
        self.host.sample(self.family.alive)
        now = time.monotonic()
        cost = min(time.process_time() - cpu, now - began)
        settled = max(_USUAL_INTERVAL, min(cost / _CPU_SHARE, _LONGEST_INTERVAL))
        # A young stage is sampled more often; a slow driver is left alone for as long as it took.
        self.due = now + max(min(settled, (now - self._began) / 2), _FIRST_INTERVAL, now - began)

    @property
    def restless(self) -> bool:
        return any(gpu.restless for gpu in self.gpus)

    def seconds_to_next_glance(self) -> float:
        """A glance is a `look` between two samples."""
        young = time.monotonic() - self._family_changed < _YOUNG_SECONDS
        if not (self.restless and (young or self.family.cuda.keys() - {self.family.worker})):
            return math.inf
        return max(_SHORTEST_GLANCE, self._glance_cost / (_GLANCE_SHARE_WHILE_YOUNG if young else _GLANCE_SHARE))

    def look(self, *, thorough: bool = False, counts: Mapping[str, Count] = {}) -> None:
        """Add a sample to each device's account. A `thorough` one leaves out nothing for the sake of speed."""
        began, family, endings = time.monotonic(), self.family, self._carried
        others, stale, changed = self.others.due(at_once=thorough or family.has_free_children), thorough, False
        stale |= self.others.are_unwatched and family.has_free_children
        # Devices and processes are read in turn until the processes are the same before and after.
        for _ in range(_MOST_PASSES):
            stale |= any([watch.read() for watch in (*self.given, *others)])  # noqa: C419 - each must be read
            pids = {one.pid for one in family.alive}
            moved = family.read_mappings(of_all=stale)
            latest = family.scan()
            born = any(one.pid not in pids for one in family.alive)
            endings, changed = endings.and_then(latest), changed or stale
            if born or latest.is_new:
                self._family_changed = began
            moved |= born or latest.is_new
            if not moved:
                break
            others, stale = self.others.due(at_once=True), born and (stale or self.others.are_unwatched)
        if family.is_orphaned:  # the look after its death answers for all that happens until then
            self._carried = endings
            return
        self._carried = latest if moved else Endings()
        self._enter(others, endings, counts)
        if not changed:
            self._glance_cost = time.monotonic() - began

    def look_after_death(self) -> None:
        endings = self._carried.and_then(self.family.scan(dead=True))
        others = self.others.watches if endings.unseen or self.family.had_children else self.others.used
        for watch in (*self.given, *others):
            watch.read()
        self._enter(others, endings, {}, dead=True)

    def _enter(
        self, others: list[DeviceWatch], endings: Endings, counts: Mapping[str, Count], *, dead: bool = False
    ) -> None:
        if endings.unseen:
            self.last_unseen_end = time.monotonic()
        for watch in self.given:
            watch.enter(
                None if dead else self.family.includes,
                processes=self.family.cuda,
                elsewhere=self._listed_beside(watch),
                ending=endings.any,
                unseen=endings.unseen,
                count=counts.get(watch.uuid),
            )
        uses_own = any(one.account.entries.sized() or one.account.rise for one in self.given)
        self.others.enter(others, self.family, endings, self._listed_beside, counts, uses_own=uses_own, dead=dead)

    def _listed_beside(self, watch: DeviceWatch) -> frozenset[int]:
        """A process that the driver lists on one device would be listed on any other that it uses."""
        return frozenset(pid for other in self.gpus if other is not watch for pid in other.account.entries.sized())
