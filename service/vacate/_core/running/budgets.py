"""Keep a stage's peak on each GPU, and say when it has passed its budget. Memory that may be another's never has."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from vacate_monitors.samples import TOLERANCE, Count
from vacate_monitors.views import View
from vacate_monitors.watch import DeviceWatch

from ..._leases.lease import Siblings

_SECONDS_FOR_AN_ENTRY = 0.5  # by which a process's entry may come after its context, or leave before it
_SECONDS_FOR_A_DEATH = 2.0


@dataclass(frozen=True)
class Breach:
    option: str
    budget: int
    peak: int
    processes: int
    device: str | None = None  # its label
    basis: str = ""  # how the peak is known, if not from the driver's list


class _Arrivals:
    """The entries that came into a device's list about when the stage's own did."""

    def __init__(self) -> None:
        self.largest: dict[int, int] = {}
        self.beside_a_sibling = False
        self._last_seen: dict[int, float] = {}
        self._first_at: float | None = None

    def note(self, sizes: Mapping[int, int | None], candidates: set[int], earlier: Collection[int]) -> None:
        now = time.monotonic()
        self._first_at = now if self._first_at is None and candidates else self._first_at
        is_early = self._first_at is not None and now - self._first_at <= _SECONDS_FOR_AN_ENTRY
        for entry, size in sizes.items():
            if entry in self.largest or entry in candidates or (is_early and entry not in earlier):
                self.largest[entry], self._last_seen[entry] = max(self.largest.get(entry, 0), size or 0), now

    def has_one_within(self, budget: int) -> bool:
        """Whether an entry that is still listed, or has only just left, has never passed this budget."""
        recent = (one for one, at in self._last_seen.items() if time.monotonic() - at <= _SECONDS_FOR_A_DEATH)
        return any(self.largest[one] <= budget for one in recent)


class GpuBudgets:
    def __init__(self, budgets: Mapping[str, int], siblings: Siblings, devices: int) -> None:
        self._budgets, self._siblings = budgets, siblings
        # A context shows in /proc, but its device does not. So only with one device must a candidate there be ours.
        self._trusts_candidates = devices == 1
        self._peaks: dict[str, int] = {}  # the most that it has held for certain, without managed memory
        self._over_since: dict[str, float] = {}
        self._arrivals: dict[str, _Arrivals] = {}
        self._most_processes: dict[str, int] = {}
        self._shared: set[str] = set()  # devices whose rise may be partly a sibling's

    def review(self, watch: DeviceWatch, count: Count | None = None, *, paused: bool = False) -> Breach | None:
        """Update the stage's peak, and give any breach. A `paused` worker is not making or ending a context."""
        uuid, account, entries = watch.uuid, watch.account, watch.account.entries
        use, basis = max(entries.peak, self._among_candidates(watch, paused=paused)), ""
        if account.rise and self._is_ours_alone(watch):
            use, basis = (
                max(use, account.rise - account.managed),
                "the rise of a device that takes one process at a time",
            )
        elif count and count.size > use:
            use, basis = count.size, "by its own count"
        if (account.rise or count) and uuid not in self._shared and self._siblings.on([uuid]) != []:
            self._shared.add(uuid)  # unknown is not none
        if self._may_be_a_siblings(watch, use):
            use = 0
        peak = self._peaks[uuid] = max(self._peaks.get(uuid, 0), use)
        processes = len(entries.likely_ours()) or len(account.unsized.running)
        self._most_processes[uuid] = max(self._most_processes.get(uuid, 0), processes)
        if not (budget := self._budgets.get(uuid)) or peak <= budget:
            return None
        return Breach("gpu_memory", budget, peak, processes or self._most_processes[uuid] or 1, account.label, basis)

    def _among_candidates(self, watch: DeviceWatch, *, paused: bool) -> int:
        """While our own entry is missing for a moment, a neighbour's is the only candidate, and must not end us."""
        least = watch.account.entries.least() if self._trusts_candidates else 0
        if paused or least <= self._budgets.get(watch.uuid, least):
            self._over_since.pop(watch.uuid, None)
            return least
        now = time.monotonic()
        return least if now - self._over_since.setdefault(watch.uuid, now) >= _SECONDS_FOR_AN_ENTRY else 0

    def _may_be_a_siblings(self, watch: DeviceWatch, use: int) -> bool:
        """With the host's PIDs, siblings that start and end together can be taken for each other."""
        entries, budget = watch.account.entries, self._budgets.get(watch.uuid)
        if not budget or entries.listed or entries.view is View.OWN:
            return False
        arrivals = self._arrivals.setdefault(watch.uuid, _Arrivals())
        arrivals.note(entries.sizes, set(entries.candidates), watch.first_entries)
        if len(arrivals.largest) > 1 and not arrivals.beside_a_sibling:
            arrivals.beside_a_sibling = self._siblings.on([watch.uuid]) != []
        return use > budget and arrivals.beside_a_sibling and arrivals.has_one_within(budget)

    @staticmethod
    def _is_ours_alone(watch: DeviceWatch) -> bool:
        """In exclusive mode, no other CUDA process can be on a device while one of ours has a context there."""
        device, unsized = watch.device, watch.account.unsized
        has_context = any(unsized.pids[pid] for pid in unsized.running)
        return bool(device and device.exclusive and has_context and len(watch.reading.compute) <= 1)

    def most_processes(self, watch: DeviceWatch) -> int | None:
        return self._most_processes.get(watch.uuid) or None

    def peak_on(self, watch: DeviceWatch) -> int | None:
        account = watch.account
        known = max(self._peaks.get(watch.uuid, 0), account.entries.peak, account.peak_with_managed)
        if not (account.was_unsized or account.unsized.pids):
            return None if (account.entries.candidates or account.error) and not known else known
        if account.level is None or watch.uuid in self._shared:
            return None
        if abs(account.level - (account.rise or 0) - watch.still_out - account.start) > TOLERANCE:
            return None  # a stranger has moved, so the level's rise is not the stage's
        return known + account.highest_rise if account.entries.peak else max(known, account.highest_rise)

    def unenforced(self, watches: Sequence[DeviceWatch]) -> list[DeviceWatch]:
        """The devices on which the stage may have passed its budget unnoticed."""
        return [
            watch
            for watch in watches
            if watch.uuid in self._budgets
            and (watch.account.was_unsized or watch.account.unsized.pids)
            and watch.account.highest_rise > TOLERANCE
            and not (watch.device and watch.device.exclusive)
        ]
