"""Ask the CUDA driver about this process, without ever loading or initialising it."""

import contextlib
import ctypes
import os
import sys

_NOT_INITIALIZED = 3
_START_CUDA = "import ctypes; raise SystemExit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"


Library = ctypes.CDLL


def library() -> Library | None:
    with contextlib.suppress(OSError):
        return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
    return None


def loaded() -> bool:
    return library() is not None


def active_contexts() -> list[int]:
    """The ordinals of the devices on which this process has its primary context."""
    cuda, count = library(), ctypes.c_int()
    if cuda is None or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    flags, active = ctypes.c_uint(), ctypes.c_int()
    return [
        ordinal
        for ordinal in range(count.value)
        if cuda.cuDevicePrimaryCtxGetState(ordinal, ctypes.byref(flags), ctypes.byref(active)) == 0 and active.value
    ]


def free_bytes(cuda: Library) -> int:
    """On the device of this thread's context; 0 if it has none."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    return 0 if cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) else free.value


def uuid_of(ordinal: int) -> str:
    """A device's UUID, without the prefix that says whether it is a GPU or a MIG instance."""
    cuda, raw = library(), ctypes.create_string_buffer(16)
    if cuda is not None:
        (getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid)(raw, ordinal)
    digits = raw.raw.hex()
    return "-".join([digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]])


def initialised() -> bool:
    cuda = library()
    return cuda is not None and cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED


def usable_in_forks() -> bool:
    """False if this process has called cuInit, even in vain: its forks could never use a GPU."""
    if (cuda := library()) is None or initialised():
        return cuda is None
    # A cuInit that found no device is remembered too, and only another cuInit shows that. That takes time.
    if (pid := os.fork()) == 0:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os._exit(1 if cuda.cuInit(0) else 0)
    if os.waitpid(pid, 0)[1] == 0:
        return True
    # Where CUDA starts in no process at all, a fork has lost nothing.
    import subprocess

    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return subprocess.run([sys.executable, "-I", "-S", "-c", _START_CUDA], env=env).returncode != 0
