"""A framework's share of a stage's budget, and how it is written in the environment."""

import contextlib
import os
from collections.abc import Mapping
from typing import NamedTuple

DEVICES = "VACATE_DEVICES"
CAPS = "VACATE_GPU_CAPS"
CONTEXT_PROBE = "VACATE_CONTEXT_PROBE"
PREALLOCATE = "VACATE_PREALLOCATE"

# The budget counts the CUDA context, and the kernels and library handles that load later. A framework's cap does not.
LEAST_ALLOWANCE = 512 << 20
_ROOM_FOR_KERNELS = 200 << 20
_PROBE_SECONDS = 60
_FRACTION_WITHOUT_BUDGET = 0.9  # about what vLLM takes by itself; it refuses to start if less than its share is free


class Cap(NamedTuple):
    budget: int
    capacity: int  # the device's
    context: int | None = None  # the size of a bare context on the device; 0 if it could not be measured

    @property
    def allowance(self) -> int:
        return max(LEAST_ALLOWANCE, (self.context or 0) + _ROOM_FOR_KERNELS)

    @property
    def pool(self) -> int:
        """What a framework's allocator may hold. A very small budget still leaves it something."""
        return max(self.budget - self.allowance, self.budget // 8, 2 << 20)


def encode(caps: Mapping[str, Cap]) -> str:
    return ",".join(":".join([entry, *(str(one) for one in cap if one is not None)]) for entry, cap in caps.items())


def measured() -> dict[str, Cap]:
    """This process's caps, by entry of CUDA_VISIBLE_DEVICES. A context of unknown size is measured first."""
    entries = (text.split(":") for text in os.environ.get(CAPS, "").split(",") if text)
    caps = {entry: Cap(*map(int, figures)) for entry, *figures in entries}
    if unknown := [entry for entry, cap in caps.items() if cap.context is None]:
        caps.update({entry: caps[entry]._replace(context=_measure_context(entry)) for entry in unknown})
        os.environ[CAPS] = encode(caps)
    return caps


def _measure_context(entry: str) -> int:
    import shlex  # here, since every Python that a stage starts imports this module
    import subprocess

    command = [*shlex.split(os.environ.get(CONTEXT_PROBE, "")), entry]
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        return int(subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=_PROBE_SECONDS))
    return 0


def for_ordinal(ordinal: int) -> Cap | None:
    caps, visible = measured(), os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    smallest = min(caps.values(), key=lambda cap: cap.pool, default=None)
    return caps.get(visible[ordinal] if ordinal < len(visible) else "", smallest)


def fraction() -> float:
    """The share of each of its GPUs that a program may take for itself."""
    return min((cap.pool / cap.capacity for cap in measured().values()), default=_FRACTION_WITHOUT_BUDGET)


def preallocates(env: Mapping[str, str]) -> bool:
    """Whether frameworks take their whole pool at once, so that none of it is lost between pieces."""
    return CAPS in env and env.get(PREALLOCATE) == "1"
