"""Find out what a driver shows, and what a context costs, by taking some memory through CUDA's driver API."""

import contextlib
import ctypes
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from vacate_monitors import drivers, processes
from vacate_monitors.drivers.readings import Reading
from vacate_monitors.samples import TOLERANCE
from vacate_monitors.units import MiB
from vacate_monitors.views import View

from .frameworks import cuda
from .preload import libraries

PROBE_BYTES = 256 * MiB

_MEASURE = (
    "import os, sys; sys.path += sys.argv[1].split(os.pathsep); "
    "from vacate_stages import probe; probe.measure_context(*sys.argv[2:])"
)


@dataclass(frozen=True)
class Probe:
    rise: int | None  # of the device's total
    listed: bool
    size: int | None  # as the process list gives it
    others_listed: bool  # an entry appeared with it
    others_sized: bool = False

    @property
    def view(self) -> View:
        if self.size or self.others_sized:
            return View.OWN if self.size else View.HOST_PIDS
        return View.NO_SIZES if self.listed or self.others_listed else View.NOTHING

    @property
    def context(self) -> int:
        """What a bare CUDA context costs; 0 if the driver does not show it."""
        return max(0, (self.size or self.rise or 0) - PROBE_BYTES)


def take(size: int) -> None:
    """On the first visible device. The memory is held until the process ends."""
    context, address = ctypes.c_void_p(), ctypes.c_uint64()
    call_cuda("cuInit", 0)
    call_cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call_cuda("cuCtxSetCurrent", context)
    call_cuda("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))


def take_memory(memory_id: str) -> Probe:
    """A stage, to be run on that one device."""
    driver = drivers.system()
    before = driver.read(memory_id)
    take(PROBE_BYTES)
    after = driver.read(memory_id)
    ours, newcomers = _our_sizes(after), (after.entries or {}).keys() - (before.entries or {}).keys()
    rise = None if after.used is None or before.used is None else after.used - before.used
    sized = any((after.entries or {})[one] for one in newcomers)
    return Probe(rise, bool(ours), ours[0] if ours else None, bool(newcomers), sized)


class _StoredContext(msgspec.Struct):
    format: Literal[1]
    bytes: Annotated[int, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class ContextSizes:
    """The size of a bare context on each device, kept in a folder once it has been measured."""

    folder: Path

    def get(self, uuid: str) -> int | None:
        """None if it has not been measured, or its file is half written."""
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode((self.folder / f"{uuid}.json").read_bytes(), type=_StoredContext).bytes
        return None

    def note(self, uuid: str, size: int) -> None:
        with contextlib.suppress(OSError):
            (self.folder / f"{uuid}.json").write_bytes(msgspec.json.encode(_StoredContext(1, size)))

    def command(self) -> str:
        """A command that takes an entry of CUDA_VISIBLE_DEVICES, prints its context's size, and notes that here."""
        roots = os.pathsep.join(libraries.our_roots())
        return shlex.join([sys.executable, "-E", "-P", "-c", _MEASURE, roots, str(self.folder)])


def measure_context(folder: str, entry: str) -> None:
    """Runs inside the stage's tree, so its lease and its verdict cover this too."""
    os.environ["CUDA_VISIBLE_DEVICES"] = entry
    driver, context = drivers.system(), ctypes.c_void_p()
    call_cuda("cuInit", 0)
    (device,) = (one for one in driver.inventory().devices if one.uuid[4:] == cuda.uuid_of(0))
    before = driver.read(device.memory_id)
    call_cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    during = driver.read(device.memory_id)
    call_cuda("cuDevicePrimaryCtxRelease_v2", 0)
    size = next(iter(_our_sizes(during)), None) or _step(before, during, driver.read(device.memory_id))
    if size:
        ContextSizes(Path(folder)).note(device.uuid, size)
    print(size)


def _step(before: Reading, during: Reading, after: Reading) -> int:
    """The total's rise, if it fell again by as much. Otherwise somebody else's memory has moved too."""
    if before.used is None or during.used is None or after.used is None or abs(after.used - before.used) > TOLERANCE:
        return 0
    return max(0, during.used - before.used)


def _our_sizes(reading: Reading) -> list[int | None]:
    owners = ((processes.owner_of(listed), size) for listed, size in (reading.entries or {}).items())
    return [size for owner, size in owners if owner and owner.pid == os.getpid()]


def call_cuda(name: str, *arguments: object) -> None:
    if code := getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {code}")
