"""CuPy: it grows by itself, and reads its cap from a variable when a device's pool is made."""

import sys
from collections.abc import Collection, MutableMapping, Sequence
from typing import Any

from ..limits.caps import Cap
from . import cuda
from .base import Framework, PoolUse


class CuPy(Framework):
    name = capped_module = "cupy"

    def configure(self, env: MutableMapping[str, str], caps: Sequence[Cap]) -> None:
        if caps:
            env["CUPY_GPU_MEMORY_LIMIT"] = str(min(cap.pool for cap in caps))

    def is_out_of_memory(self, kinds: Collection[str], text: str) -> bool:
        from_cupy = any(kind.startswith(("cupy.", "cupy_backends.")) for kind in kinds)
        return from_cupy and ("cupy.OutOfMemoryError" in kinds or "out of memory" in text.lower())

    def release_cache(self) -> None:
        sys.modules["cupy"].get_default_memory_pool().free_all_blocks()

    def pool_uses(self) -> list[PoolUse]:
        return [PoolUse(sys.modules["cupy"].get_default_memory_pool().used_bytes())] if cuda.active_contexts() else []

    def to_host(self, value: Any) -> Any:
        return value.get() if isinstance(value, sys.modules["cupy"].ndarray) else NotImplemented
