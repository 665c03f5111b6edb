"""JAX: growth and its cap are both variables, read when its backend starts."""

import os
import re
import sys
from collections.abc import Collection, MutableMapping, Sequence
from typing import Any

from ..limits.caps import CAPS, Cap, measured, preallocates
from .base import Framework


class Jax(Framework):
    name = capped_module = "jax"

    def configure(self, env: MutableMapping[str, str], caps: Sequence[Cap]) -> None:
        env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true" if preallocates(env) else "false"
        if caps:
            # Every release reads the older name, and having both is an error.
            env.pop("XLA_CLIENT_MEM_FRACTION", None)
            env["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{min(cap.pool / cap.capacity for cap in caps):.6f}"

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

    def to_host(self, value: Any) -> Any:
        jax = sys.modules["jax"]
        if not isinstance(value, jax.Array):
            return NotImplemented
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        return sys.modules["numpy"].array(value)  # a copy, since JAX's own view is read-only
