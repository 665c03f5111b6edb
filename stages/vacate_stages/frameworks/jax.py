"""JAX: growth and its cap are both variables, read when its backend starts."""

import contextlib
import os
import re
import sys
from collections.abc import Collection, MutableMapping, Sequence
from typing import Any

from ..limits.caps import CAPS, Cap, measured, preallocates
from .base import Framework, PoolUse

_FRACTIONS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
# JAX keeps no record of its defaults. Its choice of platform is left out, since a caller may only be avoiding the GPU.
_DEFAULTS = {
    "jax_enable_x64": False,
    "jax_default_matmul_precision": None,
    "jax_default_prng_impl": "threefry2x32",
    "jax_threefry_partitionable": True,
    "jax_random_seed_offset": 0,
    "jax_numpy_rank_promotion": "allow",
    "jax_numpy_dtype_promotion": "standard",
    "jax_debug_nans": False,
    "jax_debug_infs": False,
    "jax_debug_key_reuse": False,
    "jax_disable_jit": False,
    "jax_check_tracer_leaks": False,
    "jax_num_cpu_devices": -1,
    "jax_log_compiles": False,
    "jax_compilation_cache_dir": None,
}


class Jax(Framework):
    name = capped_module = "jax"
    unkeyed = ("jax_log_compiles", "jax_compilation_cache_dir")
    needs_settings_to_unpickle = True  # without jax_enable_x64, an argument would lose half its bits

    def read_settings(self, module: Any) -> dict[str, Any]:
        values = module.config.values
        return {name: getattr(values[name], "value", values[name]) for name in _DEFAULTS if name in values}

    def default_of(self, module: Any, name: str) -> Any:
        return _DEFAULTS[name]

    def write_setting(self, module: Any, name: str, value: Any) -> None:
        module.config.update(name, value)

    def configure(self, env: MutableMapping[str, str], caps: Sequence[Cap]) -> None:
        env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true" if preallocates(env) else "false"
        if caps:
            # Every release reads the older name, and having both is an error.
            env.pop("XLA_CLIENT_MEM_FRACTION", None)
            env["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{min(cap.pool / cap.capacity for cap in caps):.6f}"

    def mind_variable(self, env: MutableMapping[str, str], name: str) -> None:
        """Keep only the stage's own name for the memory fraction, with the lower of its value and the cap."""
        if name in _FRACTIONS and name in env:
            env.pop(_FRACTIONS[name == _FRACTIONS[0]], None)
            most = f"{min(cap.pool / cap.capacity for cap in measured().values()):.6f}"
            with contextlib.suppress(ValueError):  # JAX says what is wrong with it
                if float(env[name] or "inf") > float(most):
                    env[name] = most

    def may_fit_in_one_piece(self, text: str) -> bool:
        if CAPS not in os.environ or preallocates(os.environ):
            return False
        asked = re.search(r"allocat\w+ (\d+) bytes", text)
        return not asked or int(asked[1]) <= max(cap.pool for cap in measured().values())

    def is_out_of_memory(self, kinds: Collection[str], text: str) -> bool:
        ours = any(kind.endswith((".XlaRuntimeError", ".JaxRuntimeError")) for kind in kinds)
        # From its C++ dispatch, JAX raises the same status as a plain ValueError.
        return text.startswith("RESOURCE_EXHAUSTED") and (ours or "out of memory" in text.lower())

    def started(self) -> bool:
        return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))

    def pool_uses(self) -> list[PoolUse]:
        backend = sys.modules["jax"]._src.xla_bridge._backends.get("cuda")
        books = (device.memory_stats() or {} for device in (backend.local_devices() if backend else ()))
        names = "bytes_in_use", "peak_bytes_in_use", "bytes_limit"
        return [PoolUse(*(one.get(name, 0) for name in names)) for one in books]

    def to_host(self, value: Any) -> Any:
        jax = sys.modules["jax"]
        if not isinstance(value, jax.Array):
            return NotImplemented
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        return sys.modules["numpy"].array(value)  # a copy, since JAX's own view is read-only
