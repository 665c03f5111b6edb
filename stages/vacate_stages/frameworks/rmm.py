"""RMM, the allocator behind cuDF and cuML: it has no cap by variable, so only the watchdog enforces a budget."""

import re
from collections.abc import Collection

from .base import Framework

_OUT_OF_MEMORY = re.compile(
    r"std::bad_alloc: out_of_memory|Maximum pool size exceeded|cudaErrorMemoryAllocation|RMM_ERROR_OUT_OF_MEMORY"
)


class Rmm(Framework):
    name = "rmm"

    def is_out_of_memory(self, kinds: Collection[str], text: str) -> bool:
        # It raises Python's own MemoryError, or a RuntimeError when cuDF or PyTorch passes the failure on.
        builtin = "builtins.MemoryError" in kinds or "builtins.RuntimeError" in kinds
        return builtin and bool(_OUT_OF_MEMORY.search(text))
