"""Write a stage's limits into its environment, and apply them in a process that finds them there."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..frameworks import FRAMEWORKS
from . import caps, confinement, hook, oom_detection
from .caps import CAPS, CONTEXT_PROBE, DEVICES, Cap

LEASE = "VACATE_LEASE"
PROFILE = "VACATE_PROFILE"  # with profile=True: the file for the notes, and the UUIDs of the stage's devices
_NOT_INHERITED = DEVICES, CAPS, CONTEXT_PROBE, PROFILE, oom_detection.NOTE_FILE, oom_detection.LEARNED
PER_STAGE = frozenset({"CUDA_VISIBLE_DEVICES", LEASE, *_NOT_INHERITED})

_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


@dataclass(frozen=True)
class Limits:
    devices: Sequence[str] | None  # the entries of CUDA_VISIBLE_DEVICES; None leaves that as it is
    caps: Mapping[str, Cap] = field(default_factory=dict)  # by entry
    context_probe: str = ""  # a command line that measures a context, for a cap that does not know its size


def for_stage(base: Mapping[str, str], limits: Limits) -> dict[str, str]:
    env = _without_ours(base)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [_SITE, env.get("PYTHONPATH")]))
    if limits.devices is not None:
        env["CUDA_VISIBLE_DEVICES"] = env[DEVICES] = ",".join(limits.devices)
        env.setdefault("OLLAMA_VULKAN", "0")  # through Vulkan, Ollama would reach the GPUs that are hidden from CUDA
        if any(map(str.isdigit, limits.devices)):  # the order that programs which use indices set for themselves
            env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if limits.caps:
        env[CAPS], env[CONTEXT_PROBE] = caps.encode(limits.caps), limits.context_probe
    for framework in FRAMEWORKS:
        framework.configure(env, list(limits.caps.values()))
    return env


def for_template(base: Mapping[str, str]) -> dict[str, str]:
    """The environment for a template, with no GPU. It has no lease, so an import that wants a GPU must find none."""
    env = _without_ours(base)
    if path := env.get("PYTHONPATH"):
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
    env.pop("VACATE_READS", None)  # of a stage around this one; its workers take that up themselves
    return env | {"CUDA_VISIBLE_DEVICES": ""}


def _without_ours(base: Mapping[str, str]) -> dict[str, str]:
    env = {name: value for name, value in base.items() if name not in _NOT_INHERITED}
    if "PYTHONPATH" in env:
        env["PYTHONPATH"] = os.pathsep.join(entry for entry in env["PYTHONPATH"].split(os.pathsep) if entry != _SITE)
    return env


def install() -> None:
    """Apply the environment's limits to this process."""
    confinement.install()
    if LEASE in os.environ and os.environ.get(DEVICES):
        hook.after_import({one.capped_module: one.watch_start for one in FRAMEWORKS if one.capped_module})
    if oom_detection.can_get_more():
        oom_detection.install()
    if CAPS in os.environ:
        hook.after_import({one.capped_module: one.apply_caps for one in FRAMEWORKS if one.capped_module})


@functools.cache
def _undivided() -> dict[str, Cap]:
    """Kept, so that a worker's next job does not divide what is already a share."""
    return caps.measured()


def share(processes: int) -> Cap | None:
    """Divide the budget among this process and those that it starts. Returns the smallest share."""
    if oom_detection.can_get_more():  # a learned budget is the sum of unequal needs, and the watchdog keeps it
        return None
    shares = {entry: cap._replace(budget=cap.budget // processes) for entry, cap in _undivided().items()}
    if not shares:
        return None
    os.environ[CAPS] = caps.encode(shares)
    for framework in FRAMEWORKS:
        framework.configure(os.environ, list(shares.values()))
    return min(shares.values())
