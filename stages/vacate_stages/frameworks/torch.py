"""PyTorch: it grows by itself, and takes its cap by API once CUDA starts."""

import contextlib
import ctypes
import os
import pickle
import re
import sys
import threading
import time
import zlib
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any, NamedTuple

from ..limits.caps import for_ordinal
from .base import Framework, GeneratorKind, PoolUse, Setting, by_attribute, by_functions

_POLL_SECONDS = 0.01
_ADDRESS = re.compile(r"0x[0-9a-f]+")
_OUT_OF_MEMORY = re.compile(r"CUDA (error: )?out of memory|CU(BLAS|DNN|SPARSE|SOLVER)_STATUS_ALLOC_FAILED")
_PRECISIONS = {
    "fp32_precision": by_attribute("backends.fp32_precision", "none"),
    "cudnn.fp32_precision": by_attribute("backends.cudnn.fp32_precision", "none"),
    "matmul.fp32_precision": by_attribute("backends.cuda.matmul.fp32_precision", "none"),
    "conv.fp32_precision": by_attribute("backends.cudnn.conv.fp32_precision", "tf32"),
    "rnn.fp32_precision": by_attribute("backends.cudnn.rnn.fp32_precision", "tf32"),
}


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


def _older_switch(switch: Setting, may_be_set: Callable[[Any], bool]) -> Setting:
    """One of the two ways to choose TF32 that came before `fp32_precision`, and that also write to that.

    Reading one warns in PyTorch 2.9, and raises an error once `fp32_precision` contradicts it.
    """

    def read(torch: Any) -> Any:
        with contextlib.suppress(RuntimeError):
            if not hasattr(torch.backends, "fp32_precision") or may_be_set(torch.backends):
                return switch.read(torch)
        return switch.default

    def write(torch: Any, value: Any) -> None:
        newer = {one: one.read(torch) for one in _PRECISIONS.values() if hasattr(torch.backends, "fp32_precision")}
        switch.write(torch, value)
        for one, earlier in newer.items():
            if one.read(torch) != earlier:
                one.write(torch, earlier)

    return Setting(read, write, switch.default)


def _set_threads(torch: Any, value: tuple[int, str | None]) -> None:
    if value[1] == os.environ.get("OMP_NUM_THREADS"):  # or else the stage's env has chosen
        torch.set_num_threads(value[0])


def _state_of(generator: Any) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())


def _set_state(generator: Any, state: bytes) -> None:
    torch = sys.modules["torch"]
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8).cpu())


class _CudaState(NamedTuple):
    """The state of CUDA's generators. Until CUDA starts, it waits in the place of PyTorch's own call to seed them."""

    seed: int
    offset: int  # how far the numbers of that seed have been used

    def __call__(self) -> None:
        for generator in sys.modules["torch"].cuda.default_generators:
            generator.manual_seed(self.seed)
            generator.set_offset(self.offset)


def _cuda_state(torch: Any) -> _CudaState:
    """It does not start CUDA."""
    if all_devices := torch.cuda.is_initialized() and torch.cuda.default_generators:
        return _CudaState(all_devices[0].initial_seed(), max(one.get_offset() for one in all_devices))
    waiting = (torch.cuda._lazy_seed_tracker.manual_seed_all_cb or [None])[0]
    return waiting if isinstance(waiting, _CudaState) else _CudaState(torch.initial_seed(), 0)


def _set_cuda_state(torch: Any, state: _CudaState) -> None:
    if torch.cuda.is_initialized():
        state()
    else:
        torch.cuda._lazy_seed_tracker.queue_seed_all(state, [])


def _set_global_state(torch: Any, state: tuple[bytes, int, int]) -> None:
    _set_state(torch.default_generator, state[0])
    _set_cuda_state(torch, _CudaState(*state[1:]))


def _seed_global(torch: Any, seed: int) -> None:
    """It is much quicker than torch.manual_seed, which notes a traceback for each kind of device."""
    torch.default_generator.manual_seed(seed)
    _set_cuda_state(torch, _CudaState(seed, 0))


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
        "matmul_precision": _older_switch(
            by_functions("get_float32_matmul_precision", "set_float32_matmul_precision", "highest"),
            lambda backends: backends.cuda.matmul.fp32_precision == "tf32",
        ),
        "cudnn.allow_tf32": _older_switch(
            by_attribute("backends.cudnn.allow_tf32", True),
            lambda backends: "tf32" not in (backends.cudnn.conv.fp32_precision, backends.cudnn.rnn.fp32_precision),
        ),
        **_PRECISIONS,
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
    global_generator = GeneratorKind(
        lambda torch: (_state_of(torch.default_generator), *_cuda_state(torch)), _set_global_state, _seed_global
    )

    def uses_global_generator(self, module: Any) -> bool:
        return isinstance(module.cuda._lazy_seed_tracker.call_order, list)

    def generator_kinds(self, module: Any) -> dict[type, GeneratorKind]:
        return {module.Generator: GeneratorKind(_state_of, _set_state, module.Generator.manual_seed)}

    def is_plain(self, value: Any) -> bool:
        torch = sys.modules["torch"]
        is_constant = type(value) is torch.Tensor and value.is_cpu and not value.requires_grad
        return is_constant or type(value) in (torch.dtype, torch.device, torch.Size)

    def content_of(self, value: Any) -> Any:
        """PyTorch's own pickles have the address of each storage."""
        torch = sys.modules["torch"]
        if isinstance(value, torch.storage.TypedStorage | torch.UntypedStorage):
            storage = getattr(value, "_untyped_storage", value).cpu()
            return str(getattr(value, "dtype", "")), ctypes.string_at(storage.data_ptr(), storage.nbytes())
        is_ordinary = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
        if not is_ordinary or value.is_quantized or value.is_meta or value.is_nested:
            return NotImplemented
        data = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
        about = type(value).__name__, str(value.dtype), tuple(value.shape), str(value.device), value.requires_grad
        return about, pickle.PickleBuffer(data.numpy()), vars(value)

    def outline(self, module: Any, value: Any) -> str | None:
        """PyTorch counts the writes to each tensor, so this reads no weights."""
        if not issubclass(type(value), getattr(getattr(module, "nn", None), "Module", ())):
            return None
        writes = sum(one._version for one in value.parameters() if not one.is_inference())
        layers = zlib.crc32(_ADDRESS.sub("", repr(value)).encode())
        return f"a {type(value).__name__} ({layers:08x}) with {writes} writes to its weights"

    def modes_of(self, module: Any, model: Any) -> list[bool]:
        return [one.training for one in model.modules()]

    def set_modes(self, module: Any, model: Any, modes: list[bool]) -> None:
        for one, training in zip(model.modules(), modes, strict=True):
            one.training = training

    def apply_caps(self, module: ModuleType) -> None:
        # The variable for this is new, and older releases reject keys that they do not know.
        def cap_devices() -> None:
            needs_no_context = module.__version__ >= "2.10" and module.cuda.get_allocator_backend() == "native"
            if needs_no_context or module.cuda.device_count() == 1:
                for ordinal in range(module.cuda.device_count()):
                    _cap(module.cuda, ordinal)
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

    def pool_uses(self) -> list[PoolUse]:
        cuda = sys.modules["torch"].cuda
        devices = range(cuda.is_initialized() and cuda.device_count())
        books = (cuda.memory_stats_as_nested_dict(one)["allocated_bytes"]["all"] for one in devices)
        return [PoolUse(one["current"], one["peak"]) for one in books]

    def by_itself(self, row: Any) -> Any:
        return row.detach().clone() if isinstance(row, sys.modules["torch"].Tensor) else row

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
    """Before PyTorch 2.10, and with cudaMallocAsync, capping a device makes a context on it and makes it current.

    So this runs on a thread of its own, and caps a device only once PyTorch's own books show memory there.
    """
    uncapped = set(range(torch_cuda.device_count()))
    while uncapped:
        for ordinal in [one for one in uncapped if torch_cuda.memory_reserved(one)]:
            _cap(torch_cuda, ordinal)
            uncapped.remove(ordinal)
        time.sleep(_POLL_SECONDS)
