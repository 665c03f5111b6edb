"""Hugging Face's datasets: whether it caches, and the files that last only as long as their process."""

import sys
from typing import Any

from .base import Library, Setting


def _switch(name: str) -> Setting:
    return Setting(
        lambda datasets: getattr(datasets, f"is_{name}_enabled")(),
        lambda datasets, on: getattr(datasets, f"{'enable' if on else 'disable'}_{name}")(),
        True,
    )


class Datasets(Library):
    name = "datasets"
    prefixes = ("HF_DATASETS_",)
    settings = {"caching": _switch("caching"), "progress_bar": _switch("progress_bar")}
    unkeyed = ("progress_bar",)

    def reduce_result(self, value: Any) -> Any:
        """A table usually travels as its file's path. Without caching, that file goes when the worker ends."""
        temporary = getattr(sys.modules.get("datasets.fingerprint"), "_TEMP_DIR_FOR_TEMP_CACHE_FILES", None)
        if temporary and type(value).__name__ == "MemoryMappedTable" and value.path.startswith(f"{temporary.name}/"):
            return sys.modules["datasets.table"].InMemoryTable, (value.table,)
        return NotImplemented
