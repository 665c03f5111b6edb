"""PyTorch: it grows by itself, and takes its cap by API once CUDA starts."""

import os
import re
import sys
import threading
import time
from collections.abc import Collection
from types import ModuleType
from typing import Any

from ..limits.caps import for_ordinal
from .base import Framework, GeneratorKind, Setting, by_attribute, by_functions

_POLL_SECONDS = 0.01
_OUT_OF_MEMORY = re.compile(r"CUDA (error: )?out of memory|CU(BLAS|DNN|SPARSE|SOLVER)_STATUS_ALLOC_FAILED")


def _default_device(torch: Any) -> str:
    """get_default_device would start CUDA."""
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((str(mode.device) for mode in modes if type(mode).__name__ == "DeviceContext"), "cpu")


def _autocast(device: str) -> Setting:
    def write(torch: Any, dtype: Any) -> None:
        torch.set_autocast_enabled(device, dtype is not None)
        if dtype is not None:
            torch.set_autocast_dtype(device, dtype)
            torch.set_autocast_cache_enabled(False)  # only the end of a `with` block would clear it

    return Setting(
        lambda torch: torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None, write, None
    )


def _inference_mode() -> Setting:
    entered: list[Any] = []

    def write(torch: Any, enabled: bool) -> None:
        if entered:
            entered.pop().__exit__(None, None, None)
        if enabled:
            entered.append(torch.inference_mode())
            entered[0].__enter__()

    return Setting(lambda torch: torch.is_inference_mode_enabled(), write, False)


def _set_threads(torch: Any, value: tuple[int, str | None]) -> None:
    if value[1] == os.environ.get("OMP_NUM_THREADS"):  # or else the stage's env has chosen
        torch.set_num_threads(value[0])


class Torch(Framework):
    name = "torch"
    capped_module = "torch"
    settings = {
        "default_dtype": Setting(
            lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
            lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
            "float32",
        ),
        "default_device": Setting(
            _default_device, lambda torch, name: torch.set_default_device(None if name == "cpu" else name), "cpu"
        ),
        "deterministic": by_functions("get_deterministic_debug_mode", "set_deterministic_debug_mode", 0),
        "matmul_precision": by_functions("get_float32_matmul_precision", "set_float32_matmul_precision", "highest"),
        "cudnn.allow_tf32": by_attribute("backends.cudnn.allow_tf32", True),
        "fp32_precision": by_attribute("backends.fp32_precision", "none"),
        "matmul.fp32_precision": by_attribute("backends.cuda.matmul.fp32_precision", "none"),
        "conv.fp32_precision": by_attribute("backends.cudnn.conv.fp32_precision", "tf32"),
        "cudnn.enabled": by_attribute("backends.cudnn.enabled", True),
        "cudnn.benchmark": by_attribute("backends.cudnn.benchmark", False),
        "cudnn.deterministic": by_attribute("backends.cudnn.deterministic", False),
        **{
            f"{kernel}_sdp": by_functions(
                f"backends.cuda.{kernel}_sdp_enabled", f"backends.cuda.enable_{kernel}_sdp", True
            )
            for kernel in ("flash", "mem_efficient", "math")
        },
        "inference_mode": _inference_mode(),  # it changes the next three, so it comes first
        "grad_enabled": by_functions("is_grad_enabled", "set_grad_enabled", True),
        "autocast.cpu": _autocast("cpu"),
        "autocast.cuda": _autocast("cuda"),
        "detect_anomaly": by_functions("is_anomaly_enabled", "set_anomaly_enabled", False),
        "threads": Setting(
            lambda torch: (torch.get_num_threads(), os.environ.get("OMP_NUM_THREADS")), _set_threads, None
        ),
    }
    unkeyed = ("threads",)

    def draw_seed(self, module: Any) -> int:
        return int(module.empty((), dtype=module.int64, device="cpu").random_(1 << 62))

    def seed(self, module: Any, seed: int) -> None:
        module.manual_seed(seed)

    def generator_kinds(self, module: Any) -> list[GeneratorKind]:
        def set_state(generator: Any, state: bytes) -> None:
            generator.set_state(module.frombuffer(bytearray(state), dtype=module.uint8).cpu())

        return [
            GeneratorKind(
                module.Generator, lambda one: bytes(one.get_state().tolist()), set_state, module.Generator.manual_seed
            )
        ]

    def is_plain(self, value: Any) -> bool:
        torch = sys.modules["torch"]
        is_constant = type(value) is torch.Tensor and value.is_cpu and not value.requires_grad
        return is_constant or type(value) in (torch.dtype, torch.device, torch.Size)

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
