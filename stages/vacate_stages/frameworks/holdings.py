"""What this process holds on a GPU, whichever library took it, and the experiments that show where it is listed.

It uses CUDA only where the process has a context already.
"""

import contextlib
import ctypes
import re
import time
from collections.abc import Callable, Iterator

from . import cuda

_PAGE = 2 << 20
_SPARE = 1 << 30  # an experiment takes nothing from a device that has less than this free
_COUNTING_SECONDS = 0.25
_MEMORY_TYPE, _IS_MANAGED, _DEVICE_ORDINAL = 2, 8, 9  # attributes of a pointer
_ON_DEVICE = 2
_RELAXED_CAPTURE = 2
_MAY_BE_DEVICE_MEMORY = re.compile(rb"(?m)^(\w+)-(\w+) \S+ \S+ \S+ \S+ *(?:/dev/(?:nvidia|zero|dxg).*)?$")


class Holdings:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def do(self, verb: str, device: str, size: int) -> int | None:
        """None if it cannot be done. `device` is a UUID with no prefix."""
        if verb in ("give_back", "keep"):
            self._undo = self._undo if verb == "give_back" else []
            self.close()
            return 1
        if (library := cuda.library()) is None:
            return None  # what the monitor saw is a graphics library, which cannot be asked
        ordinal = next((one for one in range(_device_count(library)) if cuda.uuid_of(one) == device), None)
        if ordinal is None:
            return 0
        if verb == "count":
            return _count(library, ordinal)
        with _in_context(library, ordinal) as found:
            if verb == "is_there":
                return int(found or bool(_count(library, ordinal)))
            if not found or cuda.free_bytes(library) < _SPARE:
                return None
            return self._take(library, ordinal, size) if verb == "take" else self._add_context(library, ordinal)

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _take(self, library: cuda.Library, ordinal: int, size: int) -> int | None:
        def free() -> None:
            with _in_context(library, ordinal):
                library.cuMemFree_v2(address)

        address = ctypes.c_uint64()
        if library.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)):
            return None
        self._undo.append(free)
        return 1

    def _add_context(self, library: cuda.Library, ordinal: int) -> int | None:
        context = ctypes.c_void_p()
        if library.cuCtxCreate_v2(ctypes.byref(context), 0, ordinal):
            return None
        library.cuCtxPopCurrent_v2(None)
        self._undo.append(lambda: library.cuCtxDestroy_v2(context))
        return 1


def _device_count(library: cuda.Library) -> int:
    count = ctypes.c_int()
    return 0 if library.cuDeviceGetCount(ctypes.byref(count)) else count.value


@contextlib.contextmanager
def _in_context(library: cuda.Library, ordinal: int) -> Iterator[bool]:
    """Says whether the process has a context there. If so, it is current, and a graph's capture is not disturbed."""
    current, primary, mode = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_int(_RELAXED_CAPTURE)
    with contextlib.ExitStack() as undo:
        found = not library.cuCtxGetDevice(ctypes.byref(current)) and current.value == ordinal
        has_primary = not found and ordinal in cuda.active_contexts()
        if has_primary and not library.cuDevicePrimaryCtxRetain(ctypes.byref(primary), ordinal):
            undo.callback(library.cuDevicePrimaryCtxRelease_v2, ordinal)
            if found := not library.cuCtxPushCurrent_v2(primary):
                undo.callback(library.cuCtxPopCurrent_v2, None)
        if found and (exchange := getattr(library, "cuThreadExchangeStreamCaptureMode", None)):
            exchange(ctypes.byref(mode))
            undo.callback(exchange, ctypes.byref(mode))
        yield found


def _count(library: cuda.Library, ordinal: int) -> int:
    """The least that its allocations take. Device memory has addresses in the process, and the driver knows each."""

    def attribute(which: int, address: int) -> int | None:
        value.value = 0
        return None if library.cuPointerGetAttribute(pointer, which, ctypes.c_uint64(address)) else value.value

    value = ctypes.c_uint()
    pointer, pages, until = ctypes.byref(value), 0, time.monotonic() + _COUNTING_SECONDS
    only_one = _device_count(library) == 1 or cuda.active_contexts() == [ordinal]
    with open("/proc/self/maps", "rb") as file:
        regions = [(int(start, 16), int(end, 16)) for start, end in _MAY_BE_DEVICE_MEMORY.findall(file.read())]
    for start, end in sorted(regions, key=lambda region: region[1] - region[0]):
        for address in range(start, end, _PAGE) if end - start >= _PAGE else ():
            if attribute(_MEMORY_TYPE, address) == _ON_DEVICE and not attribute(_IS_MANAGED, address):
                pages += only_one or attribute(_DEVICE_ORDINAL, address) == ordinal
            if time.monotonic() > until:
                return pages * _PAGE
    return pages * _PAGE
