"""A worker's own count of what it holds on a GPU, for drivers that do not say. It is never made during a job."""

import contextlib
import ctypes
import re
import time
from collections.abc import Iterator

from vacate_monitors.samples import TOLERANCE

from ..frameworks import cuda
from ..messages import Counted, CountRequest

_PAGE = 2 << 20
_SPARE = 1 << 30  # no second context is made on a device that has less than this free
_COUNTING_SECONDS = 0.25
_TRIES = 6
_MEMORY_TYPE, _IS_MANAGED, _DEVICE_ORDINAL = 2, 8, 9  # attributes of a pointer
_ON_DEVICE = 2
_MAY_BE_DEVICE_MEMORY = re.compile(rb"(?m)^(\w+)-(\w+) \S+ \S+ \S+ \S+ *(?:/dev/(?:nvidia|zero|dxg).*)?$")


def count(question: CountRequest) -> Counted:
    library = cuda.library()
    ordinal = next((one for one in cuda.active_contexts() if cuda.uuid_of(one) == question.device), None)
    if library is None or ordinal is None:
        return Counted(0, None)
    context = question.context or (_size_of_a_context(library, ordinal) if question.may_measure else None)
    return Counted(_pages(library, ordinal) * _PAGE, context)


def _size_of_a_context(library: cuda.Library, ordinal: int) -> int | None:
    """Make a second one and destroy it. Free memory must fall and rise alike, twice, or others have moved it too."""
    steps: list[int] = []
    with _in_primary_context(library, ordinal):
        for _ in range(_TRIES):
            before, second = cuda.free_bytes(library), ctypes.c_void_p()
            if before < _SPARE or library.cuCtxCreate_v2(ctypes.byref(second), 0, ordinal):
                break
            step = before - cuda.free_bytes(library)
            library.cuCtxDestroy_v2(second)
            if step > TOLERANCE and cuda.free_bytes(library) == before:
                if step in steps:
                    return step
                steps.append(step)
    return None


@contextlib.contextmanager
def _in_primary_context(library: cuda.Library, ordinal: int) -> Iterator[None]:
    primary = ctypes.c_void_p()
    with contextlib.ExitStack() as undo:
        if not library.cuDevicePrimaryCtxRetain(ctypes.byref(primary), ordinal):
            undo.callback(library.cuDevicePrimaryCtxRelease_v2, ordinal)
            if not library.cuCtxPushCurrent_v2(primary):
                undo.callback(library.cuCtxPopCurrent_v2, None)
        yield


def _pages(library: cuda.Library, ordinal: int) -> int:
    """The least that its allocations take. Device memory has addresses in the process, and the driver knows each."""

    def attribute(which: int, address: int) -> int | None:
        value.value = 0
        return None if library.cuPointerGetAttribute(pointer, which, ctypes.c_uint64(address)) else value.value

    value = ctypes.c_uint()
    pointer, pages, until = ctypes.byref(value), 0, time.monotonic() + _COUNTING_SECONDS
    only_one = cuda.active_contexts() == [ordinal]
    with open("/proc/self/maps", "rb") as file:
        regions = [(int(start, 16), int(end, 16)) for start, end in _MAY_BE_DEVICE_MEMORY.findall(file.read())]
    for start, end in sorted(regions, key=lambda region: region[1] - region[0]):
        for address in range(start, end, _PAGE) if end - start >= _PAGE else ():
            if attribute(_MEMORY_TYPE, address) == _ON_DEVICE and not attribute(_IS_MANAGED, address):
                pages += only_one or attribute(_DEVICE_ORDINAL, address) == ordinal
            if time.monotonic() > until:
                return pages
    return pages
