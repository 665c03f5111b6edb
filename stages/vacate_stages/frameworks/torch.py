"""PyTorch: it grows by itself, and takes its cap by API once CUDA starts."""

import re
import sys
import threading
import time
from collections.abc import Collection
from types import ModuleType
from typing import Any

from ..limits.caps import for_ordinal
from .base import Framework

_POLL_SECONDS = 0.01
_OUT_OF_MEMORY = re.compile(r"CUDA (error: )?out of memory|CU(BLAS|DNN|SPARSE|SOLVER)_STATUS_ALLOC_FAILED")


class Torch(Framework):
    name = "torch"
    capped_module = "torch"

    def apply_caps(self, module: ModuleType) -> None:
        # The variable for this is new, and older releases reject keys that they do not know.
        def cap_devices() -> None:
            if module.cuda.device_count() == 1:
                _cap(module.cuda, 0)
            else:
                threading.Thread(target=_cap_each_once_used, args=(module.cuda,), daemon=True).start()

        module.cuda._lazy_call(cap_devices)

    def reseed(self) -> None:
        sys.modules["torch"].default_generator.seed()

    def is_out_of_memory(self, kinds: Collection[str], text: str) -> bool:
        return "torch.OutOfMemoryError" in kinds or (
            "builtins.RuntimeError" in kinds and bool(_OUT_OF_MEMORY.search(text))
        )

    def release_cache(self) -> None:
        sys.modules["torch"].cuda.empty_cache()

    def to_host(self, value: Any) -> Any:
        torch = sys.modules["torch"]
        # A Parameter pickles its data as a plain tensor, which then comes through here.
        if not isinstance(value, torch.Tensor) or isinstance(value, torch.nn.Parameter):
            return NotImplemented
        if value.device.type in ("cpu", "meta"):
            return NotImplemented
        return value.detach().cpu().requires_grad_(value.requires_grad)


def _cap(torch_cuda: Any, ordinal: int) -> None:
    if cap := for_ordinal(ordinal):
        total = torch_cuda.get_device_properties(ordinal).total_memory
        torch_cuda.set_per_process_memory_fraction(min(1.0, cap.pool / total), ordinal)


def _cap_each_once_used(torch_cuda: Any) -> None:
    """In some releases, capping a device makes a context on it, and makes it the thread's current device.

    So this runs on a thread of its own, and caps a device only once PyTorch's own books show memory there.
    """
    uncapped = set(range(torch_cuda.device_count()))
    while uncapped:
        for ordinal in [one for one in uncapped if torch_cuda.memory_reserved(one)]:
            _cap(torch_cuda, ordinal)
            uncapped.remove(ordinal)
        time.sleep(_POLL_SECONDS)
