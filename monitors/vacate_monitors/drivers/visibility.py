"""Work out which devices a value of CUDA_VISIBLE_DEVICES means, the way CUDA would."""

import functools
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence

from .readings import Device

# NVML cannot say how CUDA numbers the devices, and the caller must never initialise CUDA.
_PRINT_CUDA_ORDER = """
import ctypes, uuid
cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
if cuda.cuInit(0) == 0 and cuda.cuDeviceGetCount(ctypes.byref(count)) == 0:
    identify = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    for ordinal in range(count.value):
        if identify(raw, ordinal) == 0:
            print(uuid.UUID(bytes=raw.raw))
"""
_INDEX = re.compile(r"\s*\+?(\d+)")  # as strtol reads it: "1gpu" is 1


def hides_everything(env: Mapping[str, str]) -> bool:
    """Whether CUDA would see no device on any machine, as with "" and "-1"."""
    value = env.get("CUDA_VISIBLE_DEVICES")
    return value is not None and not _INDEX.match(value) and not value.lstrip().startswith(("GPU-", "MIG-"))


def visible(devices: Sequence[Device], env: Mapping[str, str], *, ordered: bool = False) -> list[Device]:
    """The devices that CUDA would offer under `env`; in CUDA's order if `ordered`."""
    value = env.get("CUDA_VISIBLE_DEVICES")
    if value is None:
        first = _in_cuda_order(devices, env) if ordered else []
        return first + [device for device in devices if device not in first]
    chosen: list[Device] = []
    for entry in value.split(","):
        device = _named(entry.strip(), devices, env)
        if device is None:  # an invalid entry hides itself and all that follow
            break
        if device in chosen:
            return []
        chosen.append(device)
    return chosen


def indices_are_certain(devices: Sequence[Device], env: Mapping[str, str]) -> bool:
    """Whether CUDA, counting along the PCI bus, gives every device the index that NVML does."""
    if any(device.parent or device.problem for device in devices):
        return False
    if len(devices) == 1:
        return devices[0].index == 0
    order = _ask_cuda(_relevant({**env, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}), tuple(devices))
    return dict(enumerate(order)) == {device.index: device.uuid[4:] for device in devices}


def _relevant(env: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    names = ("CUDA_DEVICE_ORDER", "CUDA_MPS_PIPE_DIRECTORY", "LD_LIBRARY_PATH")
    return tuple((name, env[name]) for name in names if name in env)


def _named(entry: str, devices: Sequence[Device], env: Mapping[str, str]) -> Device | None:
    if number := _INDEX.match(entry):
        order = _in_cuda_order(devices, env)
        return order[int(number[1])] if int(number[1]) < len(order) else None
    if len(entry) <= 4 or not entry.startswith(("GPU-", "MIG-")):
        return None
    matches = [device for device in devices if device.uuid.startswith(entry) or device.alias == entry]
    # A board in MIG mode stands for its first instance.
    matches = matches or [device for device in _boards(devices) if (device.parent or "").startswith(entry)]
    # A board that NVML cannot open has no UUID to compare, so it may be the one that is meant.
    matches = matches or [device for device in devices if device.uuid.startswith("GPU-unknown")][:1]
    return matches[0] if len(matches) == 1 else None


def _boards(devices: Sequence[Device]) -> list[Device]:
    first: dict[int, Device] = {}
    for device in devices:
        first.setdefault(device.index, device)
    return list(first.values())


def _in_cuda_order(devices: Sequence[Device], env: Mapping[str, str]) -> list[Device]:
    boards = _boards(devices)
    if len(boards) < 2:
        return boards
    order = _ask_cuda(_relevant(env), tuple(devices))
    rank = {uuid: position for position, uuid in enumerate(order)}
    return sorted(boards, key=lambda board: rank.get(board.uuid[4:], rank.get((board.parent or "")[4:], len(rank))))


@functools.lru_cache(maxsize=16)
def _ask_cuda(variables: tuple[tuple[str, str], ...], _devices: tuple[Device, ...]) -> list[str]:
    """Bare UUIDs in CUDA's order; none if CUDA does not start, and then no order matters."""
    hidden = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
    env = {name: value for name, value in os.environ.items() if name not in hidden} | dict(variables)
    command = [sys.executable, "-I", "-S", "-c", _PRINT_CUDA_ORDER]
    try:
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60).stdout.split()
    except subprocess.TimeoutExpired:
        return []
