"""How much GPU memory and RAM this process holds now, read quickly enough to ask after a line of code."""

import os
import resource
from collections.abc import Sequence

from vacate_monitors import drivers, processes

_PAGE = resource.getpagesize()


class GpuLevel:
    """The process's own size in the driver's list. Where the list lacks that, the rise of the whole device."""

    def __init__(self, devices: Sequence[str]) -> None:
        self._driver, self._devices = drivers.system(), devices
        self._first = self._totals = [self._driver.used(one) for one in devices]
        self._level: int | None = 0 if devices else None

    def read(self) -> int | None:
        """None if there is no GPU, and from the first failed reading on."""
        totals = [self._driver.used(one) for one in self._devices]
        if self._level is not None and (totals != self._totals or None in totals):
            readings = [self._driver.read(one) for one in self._devices]
            if not any(one.torn for one in readings):
                own = sum((one.entries or {}).get(os.getpid()) or 0 for one in readings)
                self._level = None if any(one.error for one in readings) else own or self._rise(totals)
                self._totals = totals
        return self._level

    def _rise(self, totals: Sequence[int | None]) -> int | None:
        if not ((use := processes.cuda_use(os.getpid())) and use.context):
            self._first = list(totals)
            return 0
        if None in (*totals, *self._first):
            return None
        return max(0, sum(filter(None, totals)) - sum(filter(None, self._first)))


def ram() -> tuple[int, int]:
    """What it holds now, and the most that it ever has. Mapped files do not count."""
    resident, files = (int(pages) * _PAGE for pages in processes.read_file("self", "statm").split()[1:3])
    return resident - files, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10) - files
