"""Map a value's buffers privately, and recognise them when they come back unchanged.

A write lands in this process's own copy of the page, and leaves the address as it was. So only
the bytes can tell whether a buffer still equals its file, and they are compared every time.
"""

import contextlib
import ctypes
import mmap
import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..process.descriptors import Private

MOST_FILES_KEPT_OPEN = 64
_WORTH_A_DESCRIPTOR = 4 << 20
_COMPARE_STEP = 64 << 20
_DROP_STEP = 4 << 20
_MAP_NORESERVE = 0x4000

# Python's own mmap keeps a descriptor for every mapping, and a thousand results would use them all up.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


@dataclass(eq=False)
class Mapping:
    address: int
    size: int
    identity: tuple[int, int]
    path: str
    kept: Private | None = None  # keeps the file within reach after its name is removed
    never_written: bool = False

    def holds_unchanged(self, address: int, size: int) -> bool:
        try:
            with open(self.path, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if (status.st_dev, status.st_ino) != self.identity or status.st_size != self.size:
                    return False
                steps = () if self.never_written else range(address, address + size, _COMPARE_STEP)
                return all(self._same(file.fileno(), at, min(_COMPARE_STEP, address + size - at)) for at in steps)
        except OSError:
            return False

    def _same(self, fd: int, address: int, size: int) -> bool:
        skip = (address - self.address) % mmap.PAGESIZE
        original = _map(fd, size + skip, mmap.PROT_READ, mmap.MAP_SHARED, address - self.address - skip)
        try:
            return not _libc.memcmp(address, original + skip, size)
        finally:
            _libc.munmap(original, size + skip)

    def link(self, target: Path, borrow: bool) -> bool:
        """Give the file a second name. With `borrow`, one that works only while its owner keeps it open."""
        with contextlib.suppress(OSError):
            os.link(self.path, target, src_dir_fd=-1, follow_symlinks=True)  # the dir_fd selects linkat
            return True
        # Other processes can open our descriptors only if /proc shows them as our user's.
        if not borrow or os.stat("/proc/self/fd").st_uid != os.geteuid():
            return False
        with contextlib.suppress(OSError):
            borrowed = self.kept is None and os.path.islink(self.path)
            os.symlink(os.readlink(self.path) if borrowed else self.path, target)
            return True
        return False


_mapped: dict[int, Mapping] = {}


def map_file(path: Path, keep_open: bool) -> memoryview:
    """A writable view of the file, whose writes are private. It lives as long as any slice of it."""
    file = Private(lambda: os.open(path, os.O_RDONLY))
    try:
        status = os.fstat(file.fd)
        address = _map(file.fd, status.st_size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except OSError:
        file.close()
        raise
    mapping = Mapping(address, status.st_size, (status.st_dev, status.st_ino), str(path))
    worth_it = keep_open and mapping.size >= _WORTH_A_DESCRIPTOR
    if worth_it and sum(one.kept is not None for one in list(_mapped.values())) < MOST_FILES_KEPT_OPEN:
        mapping.kept, mapping.path = file, f"/proc/{os.getpid()}/fd/{file.fd}"
    else:
        file.close()
    if mapping.kept or not keep_open:
        _mapped[address] = mapping
    owner: Any = (ctypes.c_char * mapping.size).from_address(address)
    owner.mapping = mapping
    weakref.finalize(owner, _unmap, mapping).atexit = False
    return memoryview(owner).cast("B")


def note_never_written(view: memoryview) -> None:
    """If the view is a whole mapped file, passing it on then needs no comparison."""
    if (mapping := getattr(view.obj, "mapping", None)) and view.nbytes == mapping.size:
        mapping.never_written = True


def drop_pages(view: memoryview, start: int, end: int) -> None:
    """Take a part that has been read, and never written, out of this process's resident memory."""
    if hasattr(view.obj, "mapping") and end // _DROP_STEP > start // _DROP_STEP:
        address = _address_of(view)
        first = -(address + start // _DROP_STEP * _DROP_STEP) // mmap.PAGESIZE * -mmap.PAGESIZE
        _libc.madvise(first, max(0, address + end - first) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_DONTNEED)


def find(buffer: memoryview) -> tuple[Mapping, int] | None:
    """The mapping and offset of `buffer`, if it is a part of a mapped file that is still unchanged."""
    if not _mapped:
        return None
    address = _address_of(buffer)
    for mapping in list(_mapped.values()):
        if mapping.address <= address and address + buffer.nbytes <= mapping.address + mapping.size:
            return (mapping, address - mapping.address) if mapping.holds_unchanged(address, buffer.nbytes) else None
    return None


def _address_of(buffer: memoryview) -> int:
    # ctypes takes only writable buffers, and Arrow's are not. A Py_buffer starts with the address.
    view = (ctypes.c_void_p * 16)()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(buffer), view, 0)
    address = view[0] or 0
    ctypes.pythonapi.PyBuffer_Release(view)
    return address


def _map(fd: int, size: int, protection: int, flags: int, offset: int = 0) -> int:
    address: int = _libc.mmap(None, size, protection, flags, fd, offset)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def _unmap(mapping: Mapping) -> None:
    _mapped.pop(mapping.address, None)
    if mapping.kept:
        mapping.kept.close()
    _libc.munmap(mapping.address, mapping.size)
