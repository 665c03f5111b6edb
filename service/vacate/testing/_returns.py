"""In a worker: what is held at the moment when each of the user's functions returns, with its variables still alive.

A peak says nothing of a leak that stays below an earlier one. This does, and it looks inside frameworks' pools too.
"""

import sys
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any

from vacate_stages import frameworks
from vacate_stages.locating import levels
from vacate_stages.process.jobs import run_to_the_end
from vacate_stages.reads.ignored import is_users_code

Held = dict[str, int | None]  # by kind of memory


def held_at_returns(function: Callable[[int], object], size: int, devices: Sequence[str]) -> dict[str, Held]:
    """Only for the functions that return just once, since only then is that the same moment at any size."""
    gpu, (ram, _) = levels.GpuLevel(devices), levels.ram()
    seen: dict[CodeType, Held | None] = {}

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "return":
            is_first = frame.f_code not in seen and is_users_code(frame.f_globals, frame.f_code.co_filename)
            seen[frame.f_code] = read() if is_first else None

    def read() -> Held:
        in_pools = sum(use.now for use in frameworks.pool_uses().values())
        return {"GPU": gpu.read(), "A framework's GPU": in_pools, "Host": max(0, levels.ram()[0] - ram)}

    sys.setprofile(note)
    try:
        run_to_the_end(function(size))
    finally:
        sys.setprofile(None)
    return {f"{code.co_qualname} ({code.co_filename}:{code.co_firstlineno})": one for code, one in seen.items() if one}
