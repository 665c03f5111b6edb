"""Watch the devices that a stage was not given, by the same rule as its own.

They are usually busy with other people's work, so a process of the stage counts on one only if the driver lists it
there, if its environment offers it other devices, or if the device was idle and unleased.
"""

import threading
import time
from collections.abc import Callable, Collection, Mapping

from . import processes
from .bookkeeper import SharedBook
from .drivers import Driver
from .family import Endings, Family
from .samples import TOLERANCE, Count
from .watch import DeviceWatch, UnreadableError

_PATIENCE = 1.0  # a driver that takes longer to read takes longer still to give a process a context
_SECONDS_BETWEEN_LOOKS = 1.0  # while no process ends


class OtherGpus:
    def __init__(
        self,
        driver: Driver,
        *,
        title: str,
        given: Collection[str],
        names: Collection[str],
        leased: Callable[[str], bool],
        book_of: Callable[[str], SharedBook],
    ) -> None:
        """Make it just before the stage starts. `given` has its devices' UUIDs, and `names` their names for CUDA."""
        self.watches: list[DeviceWatch] = []
        self.used: list[DeviceWatch] = []  # those on which the stage has, or may have, held memory
        self.worker_contexts: Collection[str] = ()  # UUIDs with no prefix
        self._driver, self._given, self._names, self._leased = driver, given, {*names, "", "-1"}, leased
        self._title, self._book_of = title, book_of
        self._unconfined: set[int] = set()
        self._problem: str | None = None
        self._had_cuda = False
        self._due = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        self._reader: threading.Thread | None = None
        if given:
            self._read_baselines()
        else:  # a stage that needs no GPU must not wait for a driver that hangs
            self._reader = threading.Thread(target=self._read_baselines, name="vacate-other-gpus", daemon=True)
            self._reader.start()
            self._reader.join(_PATIENCE)

    def _read_baselines(self) -> None:
        inventory, watches = self._driver.inventory(), []
        self._problem = inventory.problem
        for device in (one for one in inventory.devices if not (one.shares or one.uuid in self._given)):
            try:
                if device.problem:
                    raise UnreadableError(f"{device.label}: {device.problem}")
                watches.append(DeviceWatch.begin(self._driver, device, self._title, None))
            except UnreadableError as error:
                self._problem = str(error)
        self.watches = watches

    @property
    def problem(self) -> str | None:
        """Why a device that the tree may well have used could not be watched."""
        still_reading = "NVML has not answered" if self._reader and self._reader.is_alive() else None
        return (self._problem or still_reading) if self._had_cuda else None

    @property
    def are_unwatched(self) -> bool:
        return bool(self._problem or (self._reader and self._reader.is_alive()))

    def due(self, *, at_once: bool) -> list[DeviceWatch]:
        """The devices to read now."""
        if not at_once and time.monotonic() < self._due:
            return self.used
        self._due = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        return self.watches

    def enter(
        self,
        watches: list[DeviceWatch],
        family: Family,
        endings: Endings,
        elsewhere: Callable[[DeviceWatch], frozenset[int]],
        counts: Mapping[str, Count],
        *,
        uses_own: bool,
        dead: bool,
    ) -> None:
        """Add their readings to their accounts. `uses_own`: the stage has memory on a device that it was given."""
        if not (self.watches or self.are_unwatched):
            return
        unconfined_ended = bool(self._unconfined & endings.pids)
        self._unconfined = {one.pid for one in family.alive if self._is_unconfined(one.pid)}
        self._had_cuda |= bool(self._unconfined & family.cuda.keys())
        for watch in watches:
            account, level = watch.account, watch.account.level
            was_idle = level is not None and account.base <= TOLERANCE and not account.entries.sizes
            rose = level is not None and (watch.reading.used or 0) > level + TOLERANCE
            # A program can change its own environment, which /proc does not show.
            anyone = watch in self.used or (was_idle and rose and not self._leased(watch.uuid))
            pids = self._unconfined | account.unsized.running
            pids |= {one.pid for one in family.alive if anyone and not (uses_own or one.forked)}
            pids |= {family.worker} if watch.uuid[4:] in self.worker_contexts else set()
            watch.enter(
                None if dead else family.includes,
                processes={pid: use for pid, use in family.cuda.items() if pid in pids},
                elsewhere=elsewhere(watch),
                ending=endings.any,
                unseen=endings.unseen and (unconfined_ended or anyone),
                count=counts.get(watch.uuid),
            )
            if watch not in self.used and self._is_used(watch):
                self.used.append(watch)
                watch.keeper.shared = self._book_of(watch.uuid)

    def _is_used(self, watch: DeviceWatch) -> bool:
        account = watch.account
        if account.entries.ours or watch.still_out > TOLERANCE or watch.uuid[4:] in self.worker_contexts:
            return True
        unknown = bool(account.error) and not watch.reading.torn
        return bool(account.entries.candidates) or (
            bool(account.unsized.pids) and (unknown or (account.rise or 0) > TOLERANCE)
        )

    def _is_unconfined(self, pid: int) -> bool:
        value = processes.starting_variable(pid, "CUDA_VISIBLE_DEVICES")
        if value is None:  # which is also what a process shows on its way out
            return pid in self._unconfined or "VmRSS" in processes.status(pid)
        return not set(value.split(",")) <= self._names
