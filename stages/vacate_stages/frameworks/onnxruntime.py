"""ONNX Runtime: its cap is an option of each session, so only the watchdog enforces a budget."""

import re
from collections.abc import Collection

from .base import Framework

_OUT_OF_MEMORY = re.compile(
    r"Failed to allocate memory for requested buffer|Available memory of \d+ is smaller than requested"
    r"|CUDA failure 2\b|_STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation"
)


class OnnxRuntime(Framework):
    name = "onnxruntime"

    def is_out_of_memory(self, kinds: Collection[str], text: str) -> bool:
        # With I/O binding, and while a session is made, it raises a plain RuntimeError.
        return "onnxruntime" in text.lower() and bool(_OUT_OF_MEMORY.search(text))
