"""Arrange the template's memory so that its forks start and end quickly."""

import contextlib
import ctypes
import gc
import re

from vacate_monitors import processes

_MADV_COLLAPSE = 25
_ANONYMOUS = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) rw-p \S+ \S+ 0 +(?:\[heap\])?$", re.MULTILINE)


def settle() -> None:
    gc.freeze()  # a worker's collections then skip the libraries, and leave their pages shared
    gc.enable()
    libc = ctypes.CDLL(None)
    with contextlib.suppress(AttributeError):  # only glibc has it
        libc.malloc_trim(0)  # or each fork would tidy the heap, and copy its pages in doing so
    # A fork and its exit take time for each page, so huge ones are cheaper. Kernels before 6.1 just refuse.
    for start, end in _ANONYMOUS.findall(processes.read_file("self", "maps")):
        libc.madvise(ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(int(end, 16) - int(start, 16)), _MADV_COLLAPSE)
