"""gpu_memory="auto": the budget that one worker gets, and what its end teaches. docs/budgets.md has the rules."""

import contextlib
import hashlib
import math
import os
import uuid
from collections.abc import Mapping, Sequence
from typing import Literal

from vacate_monitors.drivers.readings import Device
from vacate_monitors.units import MiB
from vacate_stages.limits import oom_detection

from ..._leases.lease import capacity
from ..._store import peaks
from ..request import Request
from ..spec import Outgrown, StageSpec

RECENT = 10
_MARGIN, _LEAST_MARGIN, _STEP = 1.15, 256 * MiB, 16 * MiB
_LEAST_SECOND_TRY = 1024 * MiB


def with_margin(peak: int) -> int:
    return math.ceil(max(peak * _MARGIN, peak + _LEAST_MARGIN) / _STEP) * _STEP


def budget_for(recent: Sequence[int], outgrown: Sequence[Outgrown]) -> int | None:
    """The budget that these recent peaks call for. None means that the stage gets the whole device."""
    if len(outgrown) > 1 or not (recent or outgrown):
        return None
    more = [max(2 * one.budget, with_margin(one.peak or 0), _LEAST_SECOND_TRY) for one in outgrown]
    return max([with_margin(max(recent, default=0)), *more])


def lesson(peak: int, recent: Sequence[int], capped_at: int | None, outgrown: Sequence[Outgrown]) -> int:
    """The figure to remember after a success."""
    if not outgrown:  # an allocator may fill whatever it is given, so a peak under a cap never raises the budget
        return min(peak, max(recent)) if capped_at and recent else peak
    too_small = max(one.budget for one in outgrown)
    # It can need more than it is seen to hold: for a spike between two samples, or for a stage inside it.
    return peak if with_margin(peak) > too_small else int(2 * too_small / _MARGIN)


class Learner:
    """Gives one worker its learned budget, and stores what that worker's end teaches."""

    def __init__(self, spec: StageSpec, first: Request) -> None:
        self._spec, self._code = spec, first.code
        self._note_file = f"{first.folder}/note-{uuid.uuid4().hex}"
        self._basis: dict[str, list[int]] = {}  # the peaks from which each device's budget came
        # What cannot be run again, such as a session's calls, has no cap, and its lease grows where there is room.
        self.grows_in_place = not spec.is_repeatable

    def budget_on(self, device: Device) -> int | None:
        recent = self._basis[device.memory_id] = _possible(peaks.read(self._key(device)), device)
        return budget_for(recent, self._spec.outgrown)

    def variables(self, *, learned: bool) -> dict[str, str]:
        return {oom_detection.NOTE_FILE: self._note_file} | ({oom_detection.LEARNED: "1"} if learned else {})

    def record_peak(
        self,
        devices: Sequence[Device],
        learned: Mapping[str, int],
        peak: int | None,
        *,
        how: Literal["worked", "short", "failed"],
        did_work: bool,
        has_doubtful_children: bool,
    ) -> Outgrown | None:
        """Remember what a worker's end teaches. `learned` has its learned budgets; gives that, if it was too small."""
        spec, notes = self._spec, oom_detection.notes_in(self._note_file)
        with contextlib.suppress(OSError):
            os.unlink(self._note_file)
        if learned and (how == "short" or (how == "failed" and "out of memory" in notes)):
            outgrown = Outgrown(min(learned.values()), peak)
            if spec.service.has_separate_calls or self.grows_in_place:  # there may be no further try to learn from
                self._learn(devices, max(peak or 0, outgrown.budget), {})
            return None if spec.uses_up_input else outgrown
        if how != "worked" or "failed" in notes:
            # A child may have died of the budget without saying so.
            for key, device in self._models(devices).items() if learned and has_doubtful_children else ():
                peaks.change(key, spec.name, device.name, lambda _: [])
        elif did_work and peak is not None:
            self._learn(devices, peak, learned if spec.caps_frameworks and not self.grows_in_place else {})
        return None

    def _learn(self, devices: Sequence[Device], peak: int, caps: Mapping[str, int]) -> None:
        for key, device in self._models(devices).items():
            found = lesson(peak, self._basis[device.memory_id], caps.get(device.memory_id), self._spec.outgrown)
            self._add(key, device, min(found, capacity(device)))

    def _add(self, key: str, device: Device, peak: int) -> None:
        peaks.change(key, self._spec.name, device.name, lambda old: [*_possible(old, device), peak][-RECENT:])

    def _models(self, devices: Sequence[Device]) -> dict[str, Device]:
        return {self._key(device): device for device in devices}

    def _key(self, device: Device) -> str:
        options, gibibytes = self._spec.options, round(capacity(device) / (1024 * MiB))
        parts = self._code, options.version, options.gpus, device.name, gibibytes
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _possible(recent: list[int], device: Device) -> list[int]:
    return recent if max(recent, default=0) <= 2 * capacity(device) else []
