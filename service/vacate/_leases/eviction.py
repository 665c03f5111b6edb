"""Files by which a warm worker gives way without its caller's help, since that may be busy or suspended.

A waiter makes the first, which the worker watches for. The supervisor makes the second once the tree is
dead. If the caller does not then verify the memory, the waiter does, and leaves its verdict in the third.
A map is asked to leave by the first alone, and its caller sees to the rest.
"""

import contextlib
import os
import time
from pathlib import Path
from typing import Literal

import msgspec

from vacate_monitors.verdict import Judgement, Verdict

from .._errors import WorkspaceError
from .._store.files import from_json, write_json
from . import runtime
from .records import LeaseRecord

_FOLDER = "warm"


class _Stored(msgspec.Struct):
    format: Literal[1]
    verdict: Verdict
    evidence: str
    held: int | None


class EvictionFiles:
    def __init__(self, root: Path, lease: str) -> None:
        self._root, self._lease_file = root, root / "leases" / f"{lease}.json"
        self.asked, self.ended, self._verdict = (
            root / _FOLDER / f"{lease}.{one}" for one in ("asked", "ended", "json")
        )

    def prepare(self) -> None:
        with contextlib.suppress(WorkspaceError):
            runtime.subfolder(_FOLDER, self._root)

    def ask(self) -> None:
        self.prepare()
        with contextlib.suppress(OSError):
            self.asked.touch()
        self._remove_if_over()

    def is_asked(self) -> bool:
        return os.access(self.asked, os.F_OK)

    def show_attention(self) -> None:
        """Tell waiters that the caller itself is verifying."""
        with contextlib.suppress(OSError):
            os.utime(self.ended)

    def read_into(self, record: LeaseRecord) -> None:
        record.asked = self.is_asked()
        with contextlib.suppress(OSError):
            record.dead_for = max(0.0, time.time() - self.ended.stat().st_mtime)

    def leave_verdict(self, judgement: Judgement) -> None:
        self.prepare()
        with contextlib.suppress(OSError):  # then the lease stays, and is verified again
            write_json(self._verdict, _Stored(1, judgement.verdict, judgement.evidence, judgement.held), mode=0o644)
        self._remove_if_over()

    def _remove_if_over(self) -> None:
        """A holder removes its lease and then these files, so it has missed any that came later."""
        if not self._lease_file.exists():
            self.remove()

    def verdict(self) -> Judgement | None:
        with contextlib.suppress(OSError):
            if stored := from_json(self._verdict.read_bytes(), _Stored):
                return Judgement(stored.verdict, stored.evidence, stored.held, final=True)
        return None

    def remove(self) -> None:
        for path in (self.asked, self.ended, self._verdict):
            with contextlib.suppress(OSError):
                path.unlink()
