"""TensorFlow: growth by variable, and a cap written into its configuration as it starts.

The public cap API would make the user's own ``set_memory_growth`` raise, and calling it
initialises CUDA. So the cap goes in at the last moment, through one private method. If a
release renames that, growth and the watchdog still hold.
"""

import copy
import math
import operator
import os
import random
import re
import sys
import warnings
from collections.abc import Collection, MutableMapping, Sequence
from types import ModuleType
from typing import Any

from ..limits.caps import CAPS, Cap, for_ordinal, measured, preallocates
from .base import Framework, GeneratorKind, PoolUse, RefusedError, Setting, by_functions

_CONTEXT = "tensorflow.python.eager.context"
_OUT_OF_MEMORY = re.compile(
    r"OOM when allocating|failed to allocate memory|[Oo]ut of memory|OUT_OF_MEMORY|Dst tensor is not initialized"
)
_REQUEST = re.compile(r"allocating tensor with shape ?\[([\d,]*)\] and type (\w+) on \S*(GPU:\d+)")
_LIBRARIES = ("cudart", "cublas", "cublasLt", "cufft", "cusolver", "cusparse", "cudnn")
_SAVE_IT = "Save it under vacate.output_dir() and return the path"


def _of_context(field: str, setter: str, default: Any = None) -> Setting:
    """The public getters of these would look for devices."""

    def write(tf: Any, value: Any) -> None:
        operator.attrgetter(setter)(tf.config)(value)

    return Setting(lambda tf: copy.copy(getattr(sys.modules[_CONTEXT]._context, field, default)), write, default)


def _set_determinism(tf: Any, enabled: bool) -> None:
    sys.modules["tensorflow.python.util._pywrap_determinism"].enable(enabled)


def _numpy_behavior(tf: Any) -> tuple[bool, str] | None:
    ops, dtypes = (sys.modules[f"tensorflow.python.{name}"] for name in ("framework.ops", "ops.numpy_ops.np_dtypes"))
    return (
        (dtypes.is_prefer_float32(), ops.get_dtype_conversion_mode().name.lower()) if ops._numpy_style_slicing else None
    )


def _random_state(tf: Any) -> tuple[Any, Any] | None:
    context = getattr(sys.modules.get(_CONTEXT), "_context", None)
    return (context._seed, context._rng.getstate()) if context and context._seed is not None else None


def _set_random_state(tf: Any, state: tuple[Any, Any] | None) -> None:
    context = sys.modules[_CONTEXT].context()
    if state is None or state[1] == random.Random(int(state[0])).getstate():  # set_seed has just been called
        context._set_global_seed(state and state[0])
    else:
        context._seed, context._rng = state[0], random.Random()
        context._rng.setstate(state[1])


def _seed(tf: Any, seed: int) -> None:
    """set_seed would also make every traced function repeat the last job's numbers."""
    context = sys.modules[_CONTEXT].context()
    context._seed, context._rng = seed, random.Random(seed)


class TensorFlow(Framework):
    name = "tensorflow"
    capped_module = _CONTEXT
    prefixes = ("TF_",)
    settings = {
        "op_determinism": Setting(
            lambda tf: sys.modules["tensorflow.python.framework.config"].is_op_determinism_enabled(),
            _set_determinism,
            False,
        ),
        "tensor_float_32": by_functions(
            "config.experimental.tensor_float_32_execution_enabled",
            "config.experimental.enable_tensor_float_32_execution",
            True,
        ),
        "run_functions_eagerly": by_functions("config.functions_run_eagerly", "config.run_functions_eagerly", False),
        "numpy_behavior": Setting(
            _numpy_behavior,
            lambda tf, how: how and tf.experimental.numpy.experimental_enable_numpy_behavior(*how),
            None,
        ),
        "jit": _of_context("_optimizer_jit", "optimizer.set_jit"),
        "optimizer": _of_context("_optimizer_experimental_options", "optimizer.set_experimental_options", {}),
        "soft_placement": _of_context("_soft_device_placement", "set_soft_device_placement"),
        "intra_op_threads": _of_context("_intra_op_parallelism_threads", "threading.set_intra_op_parallelism_threads"),
        "inter_op_threads": _of_context("_inter_op_parallelism_threads", "threading.set_inter_op_parallelism_threads"),
    }
    unkeyed = ("intra_op_threads", "inter_op_threads")
    global_generator = GeneratorKind(_random_state, _set_random_state, _seed)
    needs_settings_to_unpickle = True  # a tensor among the arguments starts it, and then its threads are fixed

    def uses_global_generator(self, module: Any) -> bool:
        """Without a seed, each of its random operations seeds itself."""
        return _random_state(module) is not None

    def configure(self, env: MutableMapping[str, str], caps: Sequence[Cap]) -> None:
        env["TF_FORCE_GPU_ALLOW_GROWTH"] = "false" if preallocates(env) else "true"  # "1" and "True" are ignored

    def apply_caps(self, module: ModuleType) -> None:
        compute = getattr(module.Context, "_compute_gpu_options", None)
        if compute is None:
            warnings.warn("vacate cannot cap this TensorFlow; only the watchdog enforces gpu_memory", stacklevel=1)
        else:
            module.Context._compute_gpu_options = lambda context: _capped(compute(context))

    def watch_start(self, module: ModuleType) -> None:
        if (find_devices := getattr(module.Context, "_initialize_physical_devices", None)) is None:
            return

        def find_and_check(context: Any, *args: Any, **kwargs: Any) -> None:
            is_first = context._physical_devices is None
            find_devices(context, *args, **kwargs)
            if is_first and not any(one.device_type == "GPU" for one in context._physical_devices):
                _warn_of_missing_libraries()

        module.Context._initialize_physical_devices = find_and_check

    def is_out_of_memory(self, kinds: Collection[str], text: str) -> bool:
        # ResourceExhaustedError alone is not enough: a full disk raises it too.
        # Transform and Beam wrap the error in others, and keep only its text.
        quoted = "{{function_node" in text or "{{node" in text or "Graph execution error" in text
        return ("tensorflow.OpError" in kinds or quoted) and bool(_OUT_OF_MEMORY.search(text))

    def may_fit_in_one_piece(self, text: str) -> bool:
        if CAPS not in os.environ or preallocates(os.environ):
            return False
        if not self.started() or not (asked := _REQUEST.search(text)):
            return True
        tf = sys.modules["tensorflow"]
        item = getattr(tf, {"float": "float32"}.get(asked[2], asked[2]), tf.int8).size
        size = item * math.prod(map(int, filter(None, asked[1].split(","))))
        # What was in use at the failure is not known, but the failed frames still hold most of it.
        held = tf.config.experimental.get_memory_info(asked[3])["current"]
        return bool(held + size <= max(cap.pool for cap in measured().values()))

    def started(self) -> bool:
        context = getattr(sys.modules.get(_CONTEXT), "_context", None)
        return getattr(context, "_context_handle", None) is not None

    def pool_uses(self) -> list[PoolUse]:
        books = map(sys.modules["tensorflow"].config.experimental.get_memory_info, self._gpus())
        return [PoolUse(one["current"], one["peak"]) for one in books]

    def forget_peaks(self) -> None:
        for name in self._gpus():
            sys.modules["tensorflow"].config.experimental.reset_memory_stats(name)

    def _gpus(self) -> list[str]:
        """Their short names, such as GPU:0."""
        found = sys.modules["tensorflow"].config.list_logical_devices("GPU") if self.started() else ()
        return [device.name.removeprefix("/device:") for device in found]

    def writer_types(self) -> list[type]:
        places = {"tensorflow.python.lib.io.tf_record": "TFRecordWriter", "tensorflow.python.lib.io.file_io": "FileIO"}
        return [getattr(sys.modules[module], name) for module, name in places.items() if module in sys.modules]

    def to_host(self, value: Any) -> Any:
        tf = sys.modules["tensorflow"]
        if isinstance(value, tf.Variable):
            raise RefusedError(f"a tf.Variable would start TensorFlow in the caller. {_SAVE_IT}, or return .numpy()")
        if isinstance(value, tf.data.Dataset):
            raise RefusedError(f"a tf.data.Dataset would start TensorFlow in the caller. {_SAVE_IT}")
        if isinstance(value, tf.Tensor) and hasattr(value, "numpy"):
            return value.numpy()
        if isinstance(value, tf.SparseTensor):
            return tf.compat.v1.SparseTensorValue(value.indices, value.values, value.dense_shape)
        if isinstance(value, tf.RaggedTensor):
            return tf.compat.v1.ragged.RaggedTensorValue(self.to_host(value.values), value.row_splits.numpy())
        return NotImplemented


def _warn_of_missing_libraries() -> None:
    """TensorFlow goes on with the CPU, and says so only in a line that TF_CPP_MIN_LOG_LEVEL usually hides."""
    is_for_gpus = sys.modules["tensorflow.python.platform.build_info"].build_info.get("is_cuda_build")
    if not is_for_gpus or os.environ.get("CUDA_VISIBLE_DEVICES", "") in ("", "-1"):
        return
    with open("/proc/self/maps", errors="replace") as maps:
        loaded = maps.read()
    missing = [f"lib{name}" for name in _LIBRARIES if f"/lib{name}.so" not in loaded]
    cause = f"it could not load {', '.join(missing)}" if missing else "it found no device that it can use"
    warnings.warn(
        f"vacate: this stage was given a GPU, but TensorFlow runs on the CPU, since {cause}. Install "
        "tensorflow[and-cuda], and add the folder of each missing library to LD_LIBRARY_PATH "
        "(TensorFlow 2.21 overlooks site-packages/nvidia/cusolver/lib). For the CPU, give the stage gpus=0.",
        RuntimeWarning,
        stacklevel=1,
    )


def _capped(options: Any) -> Any:
    devices = options.experimental.virtual_devices
    for position, ordinal in enumerate(filter(None, options.visible_device_list.split(","))):
        if (cap := for_ordinal(int(ordinal))) is None:
            continue
        limits = (devices[position] if position < len(devices) else devices.add()).memory_limit_mb
        most, asked = cap.pool >> 20, sum(limits)
        # The user's own logical devices keep their proportions within the cap.
        limits[:] = [limit * min(1, most / asked) for limit in limits] if asked else [most]
    return options
