"""Stages that try a driver in each of the ways that verdicts depend on. `vacate doctor --record` runs them."""

import ctypes
import os
import signal
import time
from collections.abc import Callable
from typing import Any

from vacate_monitors.units import GiB, MiB

from .probe import PROBE_BYTES, call_cuda, take

CAP_BUDGET = 2 * GiB
_BLOCK = 64 * MiB
_SECONDS_ALIVE = 0.5  # long enough for several samples


def clean_exit() -> None:
    take(PROBE_BYTES)
    time.sleep(_SECONDS_ALIVE)


def kill() -> None:
    clean_exit()
    signal.raise_signal(signal.SIGKILL)


def child() -> None:
    _in_a_fork(clean_exit)
    time.sleep(_SECONDS_ALIVE)


def lag() -> None:
    """A child dies, and a fork of it keeps its memory for a while. The driver then has memory with no live owner."""

    def leave_a_holder() -> None:
        clean_exit()
        if os.fork() == 0:
            time.sleep(_SECONDS_ALIVE)

    _in_a_fork(leave_a_holder)
    time.sleep(2 * _SECONDS_ALIVE)


def managed_memory() -> None:
    take(PROBE_BYTES)
    address, size = ctypes.c_uint64(), ctypes.c_size_t(PROBE_BYTES)
    call_cuda("cuMemAllocManaged", ctypes.byref(address), size, 1)
    time.sleep(_SECONDS_ALIVE)
    call_cuda("cuMemPrefetchAsync", address, size, 0, None)
    call_cuda("cuCtxSynchronize")
    time.sleep(_SECONDS_ALIVE)


def _in_a_fork(work: Callable[[], None]) -> None:
    if (pid := os.fork()) == 0:
        code = 1
        try:
            work()
            code = 0
        finally:
            os._exit(code)
    if os.waitpid(pid, 0)[1]:
        raise RuntimeError("a child could not take GPU memory")


def fill(framework: str) -> bool:
    """Ask for more than `CAP_BUDGET`, which the framework's cap must refuse. False if it sees no GPU."""
    blocks = []
    for _ in range(2 * CAP_BUDGET // _BLOCK):
        if (block := ONES[framework](_BLOCK // 4)) is None:
            return False
        blocks.append(block)
    return True


def _with_torch(count: int) -> Any:
    import torch

    return torch.ones(count, device="cuda") if torch.cuda.is_available() else None


def _with_jax(count: int) -> Any:
    import jax

    return jax.numpy.ones(count).block_until_ready() if jax.default_backend() == "gpu" else None


def _with_cupy(count: int) -> Any:
    import cupy

    return cupy.ones(count, "float32")


def _with_tensorflow(count: int) -> Any:
    import tensorflow as tf

    return tf.ones([count]) if tf.config.list_physical_devices("GPU") else None


# Each makes that many float32 ones on the GPU, or gives None if this build of its framework sees none.
ONES = {"torch": _with_torch, "jax": _with_jax, "cupy": _with_cupy, "tensorflow": _with_tensorflow}
