"""The caller's side of profile=True: a file in RAM, to which the tree's Python processes add their notes."""

import os
from collections.abc import Iterable
from typing import Any

import msgspec

from vacate_stages.limits.environment import PROFILE
from vacate_stages.locating.line_profile import Note
from vacate_stages.process.descriptors import Private, in_memory

from ..._lines import MOST_SHOWN, Line, Lines


class Profile:
    def __init__(self) -> None:
        self.lines = Lines()
        self._file, self._position = Private(lambda: in_memory("vacate-profile")), 0
        self._times: dict[tuple[str, int, str], float] = {}  # when each line last grew

    def variables(self, devices: Iterable[str]) -> dict[str, str]:
        return {PROFILE: " ".join([f"/proc/{os.getpid()}/fd/{self._file.fd}", *devices])}

    def read_on(self) -> None:
        new = os.pread(self._file.fd, os.fstat(self._file.fd).st_size, self._position)
        self._position += (whole := new.rfind(b"\n") + 1)
        notes = msgspec.json.Decoder(Note).decode_lines(new[:whole])
        self._times |= {one.place: one.time for one in notes}
        self.lines = Lines.merged([*self.lines, *(Line(*one.place, one.gpu_bytes, one.host_bytes) for one in notes)])

    def for_timeline(self) -> list[dict[str, Any]]:
        return [
            {"time": self._times[one.file, one.line, one.function], "place": one.place, "gpu_bytes": one.gpu_bytes}
            for one in self.lines[:MOST_SHOWN]
        ]

    def close(self) -> None:
        self.read_on()
        self._file.close()
