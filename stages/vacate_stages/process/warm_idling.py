"""A warm worker's own reasons to leave. It watches for them itself, since its caller may be too busy to."""

import os
import sys
import time

from .. import users_code
from ..messages import KeepWarm
from .channel import Channel, readable

_POLL_SECONDS = 0.01


class WarmIdling:
    def __init__(self, terms: KeepWarm) -> None:
        self._terms = terms
        self._sources: dict[str, int | None] = {}  # the user's modules that it has imported, with their files' times
        self._seen, self._noted_at = set(sys.modules), time.time_ns()

    def wait_for_job(self, channel: Channel) -> bool:
        """Wait for a job. False once it has idled too long, its room is wanted, or its code has changed on disk."""
        asked, until = self._terms.asked, time.monotonic() + self._terms.seconds
        while not (asked and os.path.exists(asked)) and (left := until - time.monotonic()) > 0:
            if readable([channel.fileno()], min(left, _POLL_SECONDS) if asked else left):
                return all(_modified(path) == then for path, then in self._sources.items())
        return False

    def note_sources(self) -> None:
        """After each job, note the files of the user's modules that it has imported."""
        if len(sys.modules) == len(self._seen):
            return
        now = dict(sys.modules)
        for name in now.keys() - self._seen:
            if users_code.is_users(now[name]) and isinstance(path := vars(now[name]).get("__file__"), str):
                modified = _modified(path)
                edited_since = modified is not None and self._noted_at < modified <= time.time_ns()
                self._sources[path] = None if edited_since else modified
        self._seen, self._noted_at = set(now), time.time_ns()


def _modified(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None
