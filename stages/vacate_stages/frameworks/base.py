"""What vacate needs to know about a GPU framework. Nothing here may import one."""

import os
from collections.abc import Collection, MutableMapping, Sequence
from types import ModuleType
from typing import Any

from ..limits.caps import LEAST_ALLOWANCE, Cap, measured


class RefusedError(Exception):
    """A value would bring the GPU into the caller. The text says what to do instead."""


class Framework:
    name = ""  # its top-level module
    capped_module = ""  # the module that `apply_caps` needs

    def configure(self, env: MutableMapping[str, str], caps: Sequence[Cap]) -> None:
        """Set the variables for growth, and for `caps` if there are any."""

    def apply_caps(self, module: ModuleType) -> None:
        """Called once `capped_module` is imported. It must not initialise CUDA.

        By default it sets the variables again, if the device's context turns out to need more room than they left.
        """
        caps = list(measured().values())
        if any(cap.allowance > LEAST_ALLOWANCE for cap in caps):
            self.configure(os.environ, caps)

    def watch_start(self, module: ModuleType) -> None:
        """Called once `capped_module` is imported, in a stage that has a GPU. It must not initialise CUDA."""

    def is_out_of_memory(self, kinds: Collection[str], text: str) -> bool:
        """`kinds` names the error's class and its bases, each as package.Class."""
        return False

    def may_fit_in_one_piece(self, text: str) -> bool:
        """After that error: whether its pool may have had enough free, scattered over the pieces that it grew in."""
        return False

    def reseed(self) -> None:
        """Give a fork random numbers of its own, if it would repeat the template's."""

    def started(self) -> bool:
        """Whether it has run something, after which a fork of this process is unsafe."""
        return False

    def release_cache(self) -> None:
        """Give back memory that its allocator keeps for reuse. It must not initialise CUDA."""

    def writer_types(self) -> list[type]:
        """Its file objects that lose data unless they are closed."""
        return []

    def to_host(self, value: Any) -> Any:
        """A stand-in for `value` that needs no GPU, or NotImplemented if it needs none itself."""
        return NotImplemented
