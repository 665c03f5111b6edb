"""The committed file of accepted peaks, kept apart for each model of GPU and for the CPU."""

import fcntl
import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import pytest

from .._store.files import Versioned, write_json

FORMAT = 1

Peaks = dict[str, int | None]  # "gpu_peak_mib" and "host_peak_mib"
Machines = dict[str, dict[str, Peaks]]


class _Stored(msgspec.Struct):
    format: int
    machines: Machines


def path_of(config: pytest.Config) -> Path:
    return config.rootpath / str(config.getini("vacate_baseline"))


def read(path: Path) -> Machines:
    return _read(path, path.stat().st_ctime_ns) if path.exists() else {}


@functools.lru_cache(maxsize=1)
def _read(path: Path, _changed: int) -> Machines:
    try:
        content = json.loads(path.read_bytes())
        if (stored := msgspec.convert(content, Versioned)).format == FORMAT:
            return msgspec.convert(content, _Stored).machines
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise ValueError(
            f"{path} is not a sound baseline ({error}). Restore it from version control, "
            "or delete it and run with --vacate-update-baseline"
        ) from None
    raise ValueError(f"{path} has format {stored.format!r}, and this vacate reads format {FORMAT}. Upgrade vacate")


def update(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Merge these tests' peaks into the file. Other tests' and other machines' figures stay."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        _read.cache_clear()
        machines = read(path)
        for row in rows:
            machines.setdefault(row["machine"], {})[row["test"]] = row["peaks"]
        write_json(path, _Stored(FORMAT, machines), readable=True)
    finally:
        os.close(folder)
