"""The one gateway to NVML. It hands out snapshots, and never turns a failure into an empty answer."""

import ctypes
import dataclasses
import glob
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pynvml

from . import deadline
from .readings import NO_MIG_INSTANCE, Device, Inventory, Reading, has_shrunk

ATTACH_SECONDS = 20.0  # without persistence mode, attaching a GPU takes seconds
QUERY_SECONDS = 5.0
DEVICE_FILES = ("/dev/nvidia[0-9]*", "/dev/dxg", "/dev/nvhost-gpu", "/dev/nvgpu")

_TRIES = 25
_KINDS = ("Compute", "Graphics", "MPSCompute")
_IDLE_BYTES = 16 << 20  # far below a context, so no list can have a process, and the reading cannot be torn
_NO_FIGURE = (1 << 64) - 1
_FAILURES = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, deadline.NoAnswerError, UnicodeDecodeError)
_MISSING = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_NO_DRIVER = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver is installed",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
}
_REMEDIES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "libnvidia-ml.so.1 is missing; in a container, add the 'utility' "
    "capability to NVIDIA_DRIVER_CAPABILITIES",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the driver was upgraded under a running kernel; reboot",
    pynvml.NVML_ERROR_NO_PERMISSION: "check this user's access to /dev/nvidia*",
    pynvml.NVML_ERROR_GPU_IS_LOST: "the GPU fell off the bus; it needs a reset or a reboot",
    pynvml.NVML_ERROR_UNKNOWN: "a container may have lost its access to the device; restart it",
}


class Nvml:
    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)  # NVML's state does not survive a fork

    def _forget(self) -> None:
        self._inits: list[None] = []  # one for each nvmlInit, which NVML counts
        self._inventory: Inventory | None = None
        self._handles: dict[str, list[Any]] = {}  # by `Device.memory_id`: each device that uses that memory

    def inventory(self) -> Inventory:
        """A scan without problems is kept until a reading fails."""
        if kept := self._inventory:
            return kept
        try:
            found = deadline.within(ATTACH_SECONDS, self._scan)
        except _FAILURES as error:
            absence = _NO_DRIVER.get(_code(error))
            if absence and not any(glob.glob(pattern) for pattern in DEVICE_FILES):
                return Inventory(absence=absence)
            return Inventory(problem=_explain(error))
        if not any(device.problem for device in found.devices):
            self._inventory = found
        return found

    def read(self, uuid: str) -> Reading:
        try:
            return deadline.within(QUERY_SECONDS, lambda: _read_untorn(self._handles_of(uuid)))
        except _FAILURES as error:
            self._inventory = None
            return Reading(error=_explain(error))

    def used(self, uuid: str) -> int | None:
        try:
            return (_memory(self._handles_of(uuid)[0]) or (None, None))[1]
        except _FAILURES:
            return None

    def version(self) -> str | None:
        try:
            return str(deadline.within(QUERY_SECONDS, pynvml.nvmlSystemGetDriverVersion))
        except _FAILURES:
            return None

    def close(self) -> None:
        count = len(self._inits)  # threads that start together each initialise it
        self._forget()
        for _ in range(count):
            pynvml.nvmlShutdown()

    def _initialise(self) -> None:
        if not self._inits:
            _ask(pynvml.nvmlInit)
            self._inits.append(None)

    def _handles_of(self, uuid: str) -> list[Any]:
        self._initialise()
        if uuid not in self._handles:
            self._handles[uuid] = [_ask(pynvml.nvmlDeviceGetHandleByUUID, uuid)]
        return self._handles[uuid]

    def _scan(self) -> Inventory:
        self._initialise()
        devices: list[Device] = []
        handles: dict[str, list[Any]] = {}
        for index in range(_ask(pynvml.nvmlDeviceGetCount)):
            try:
                for device, handle in _devices_of_board(index):
                    devices.append(device if device.problem else _measured(device, handle))
                    handles.setdefault(device.memory_id, []).append(handle)
            except pynvml.NVMLError as error:  # one barred or lost board must not hide the others
                devices.append(Device(f"GPU-unknown-{index}", index, "unknown", None, problem=_explain(error)))
        self._handles.update(handles)
        return Inventory(tuple(devices), absence="" if devices else "NVML lists no devices")


def _code(error: Exception) -> int | None:
    return getattr(error, "value", None)


def _explain(error: Exception) -> str:
    if isinstance(error, deadline.NoAnswerError):
        return str(error)
    remedy = _REMEDIES.get(_code(error))
    return f"NVML says '{error}'" + (f" ({remedy})" if remedy else "")


def _ask(query: Callable[..., Any], *args: Any) -> Any:
    try:
        return query(*args)
    finally:
        deadline.answered()


def _ask_optional(query: Callable[..., Any], *args: Any) -> Any:
    """The answer, or None from a device or driver that lacks this query."""
    try:
        return _ask(query, *args)
    except UnicodeDecodeError:  # under WSL, drivers 555.85 and 555.99 give a device's name as garbage
        return None
    except pynvml.NVMLError as error:
        if _code(error) in _MISSING:
            return None
        raise


# ---- Finding devices ----


def _devices_of_board(index: int) -> list[tuple[Device, Any]]:
    handle = _ask(pynvml.nvmlDeviceGetHandleByIndex, index)
    mode = _ask_optional(pynvml.nvmlDeviceGetComputeMode, handle)
    board = Device(
        uuid=_ask(pynvml.nvmlDeviceGetUUID, handle),
        index=index,
        name=_ask_optional(pynvml.nvmlDeviceGetName, handle) or "unknown",
        capacity=None,
        exclusive=mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
    )
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        return [(dataclasses.replace(board, problem="its compute mode is 'prohibited' (see `nvidia-smi -c`)"), handle)]
    mig = _ask_optional(pynvml.nvmlDeviceGetMigMode, handle)
    if not mig or mig[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [(board, handle)]
    unusable = dataclasses.replace(board, problem=NO_MIG_INSTANCE)
    return _mig_instances(board, handle) or [(unusable, handle)]


def _mig_instances(board: Device, handle: Any) -> list[tuple[Device, Any]]:
    found = []
    first_in: dict[int, str] = {}  # the compute instances of one GPU instance share its memory
    for slot in range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle)):
        try:
            instance = _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot)
        except pynvml.NVMLError as error:
            if _code(error) in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_NO_PERMISSION):
                continue  # an empty slot, or another container's instance
            raise
        gi = _ask(pynvml.nvmlDeviceGetGpuInstanceId, instance)
        ci = _ask(pynvml.nvmlDeviceGetComputeInstanceId, instance)
        uuid, alias = _ask(pynvml.nvmlDeviceGetUUID, instance), f"MIG-{board.uuid}/{gi}/{ci}"
        device = dataclasses.replace(board, uuid=uuid, alias=alias, parent=board.uuid, shares=first_in.get(gi))
        first_in.setdefault(gi, uuid)
        found.append((device, instance))
    return found


def _measured(device: Device, handle: Any) -> Device:
    try:
        memory = _memory(handle)
        if memory is None and _process_lists([handle]).entries is None:
            return dataclasses.replace(device, problem="NVML gives neither its memory nor its processes")
    except pynvml.NVMLError as error:
        return dataclasses.replace(device, problem=_explain(error))
    return dataclasses.replace(device, capacity=memory[0] if memory else None)


# ---- Reading a device ----


def _memory(handle: Any) -> tuple[int, int] | None:
    """Capacity and use, or None on a device with no total.

    Only `total`, `free` and `reserved` are read: the two versions disagree about `used`.
    """
    try:
        memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
        capacity = memory.total - memory.reserved
    except pynvml.NVMLError:  # version 2 is missing from old drivers, and fails in WSL
        memory = _ask_optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
        capacity = memory.total if memory else 0
    return (capacity, max(0, capacity - memory.free)) if capacity else None


def _rows(handle: Any, kind: str) -> list[tuple[int, int]]:
    """The ID and bytes of each process in one list. pynvml knows only one length of record, so this reads them."""
    library, name = pynvml.nvmlLib, f"nvmlDeviceGet{kind}RunningProcesses"
    query = getattr(library, f"{name}_v3", None) or getattr(library, f"{name}_v2", None)
    if query is None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    count = ctypes.c_uint(16)
    for _ in range(_TRIES):
        count.value *= 2
        words = (ctypes.c_uint64 * (4 * count.value))()
        if (code := _ask(query, handle, ctypes.byref(count), words)) != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
            break
    if code:
        raise pynvml.NVMLError(code)
    length = 4 if count.value > 1 and _has_long_records(library) else 3
    return [(words[at] & 0xFFFFFFFF, words[at + 1]) for at in range(0, length * count.value, length)]


def _has_long_records(library: Any) -> bool:
    """Drivers 535.43 to 535.86 add a field to each process record. Only they have this pair of answers."""
    has_confidential_computing = hasattr(library, "nvmlDeviceGetConfComputeMemSizeInfo")
    return has_confidential_computing and not hasattr(library, "nvmlDeviceGetRunningProcessDetailList")


class _Lists(NamedTuple):
    entries: dict[int, int | None] | None  # the three lists merged by ID, or None if the compute list is refused
    compute: frozenset[int] = frozenset()
    mps_clients: frozenset[int] = frozenset()


def _process_lists(handles: Sequence[Any], kinds: Sequence[str] = _KINDS) -> _Lists:
    rows: dict[str, list[tuple[int, int]]] = {kind: [] for kind in _KINDS}
    for kind in kinds:
        try:
            rows[kind] = [row for handle in handles for row in _rows(handle, kind)]
        except pynvml.NVMLError as error:
            if _code(error) not in (*_MISSING, pynvml.NVML_ERROR_NO_PERMISSION):
                raise
            if kind == "Compute":
                return _Lists(None)
    entries: dict[int, int | None] = {}
    for listed, size in (row for found in rows.values() for row in found):
        # No context is free, so 0 bytes means that the driver could not look the figure up.
        entries[listed] = max(entries.get(listed) or 0, 0 if size == _NO_FIGURE else size) or None
    return _Lists(entries, frozenset(dict(rows["Compute"])), frozenset(dict(rows["MPSCompute"])))


def _read_untorn(handles: Sequence[Any]) -> Reading:
    first = _memory(handles[0])
    if first and first[1] <= _IDLE_BYTES and _process_lists(handles, ["Compute"]).entries == {}:
        return Reading(used=first[1], entries={})
    after = _process_lists(handles)
    torn = False
    for _ in range(_TRIES):
        before, first = after, _memory(handles[0])
        second, after = _memory(handles[0]), _process_lists(handles)
        if before == after and first == second:
            return Reading(used=first[1] if first else None, torn=torn, **after._asdict())
        torn |= has_shrunk(before.entries, after.entries)
    return Reading(error="the device's memory changed during every reading", torn=True)
