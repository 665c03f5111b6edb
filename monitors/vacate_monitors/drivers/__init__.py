"""Where devices and readings come from. Code that needs them is given a `Driver`, and does not look for one."""

from typing import Protocol

from .nvml import Nvml
from .readings import Inventory, Reading


class Driver(Protocol):
    """A vendor's view of the machine. No method raises, and only `used` can hang: a failure is part of its answer."""

    def inventory(self) -> Inventory:
        """List the devices."""

    def read(self, uuid: str) -> Reading:
        """Take one consistent reading of a device's use and its process list."""

    def used(self, uuid: str) -> int | None:
        """A device's use alone, as quickly as can be. It is no evidence, and it hangs if the driver does."""

    def version(self) -> str | None: ...

    def close(self) -> None:
        """Let go of the driver, so that the next call starts afresh."""


_system = Nvml()


def system() -> Driver:
    """This machine's driver, for a front end to pass down. A process shares one, since attaching can take seconds."""
    return _system
