"""publish_to: make a folder appear at the user's path, whole and at once.

A record beside the path lists what vacate has put there, and nothing else is ever replaced.
"""

import contextlib
import ctypes
import fcntl
import glob
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

import msgspec

from vacate_stages.process.descriptors import Private

from .._errors import WorkspaceError
from . import scratch, syncing
from .files import from_json, write_json

Listing = dict[str, tuple[int, int]]  # size and modification time, by path within the folder

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class _Record(msgspec.Struct):
    format: Literal[1]
    versions: list[Listing]  # two during a change, so that a crash in between leaves either one known
    source: list[str] = []  # the folders that the last version is a copy of. Each is written once, by one attempt.


def check(path: str) -> None:
    """Raises WorkspaceError unless a folder can be published there."""
    target = Path(os.path.realpath(path))
    try:
        with _locked(target.parent) if target.parent.is_dir() else contextlib.nullcontext():
            _refuse_what_is_not_ours(target)
        above = next(one for one in target.parents if one.exists())
        if not (above.is_dir() and os.access(above, os.W_OK)):
            raise PermissionError(f"{above} is no folder that can be written")
    except OSError as error:
        raise WorkspaceError(f"publish_to={path!r} cannot be used: {error}. Choose another path.") from None


def publish(parts: Mapping[str, Path], path: str) -> None:
    """`parts` are folders, by their place within the result. Raises OSError, and then the last version stays."""
    target = Path(os.path.realpath(path))
    source = sorted(f"{place} {folder}" for place, folder in parts.items())
    if not any(map(_listing, parts.values())):
        raise FileNotFoundError("it wrote nothing under vacate.output_dir()")
    target.parent.mkdir(parents=True, exist_ok=True)
    with _locked(target.parent):
        present, record = _refuse_what_is_not_ours(target), _read_record(target)
        if record and record.source == source and record.versions == [present]:  # a reused result, which is there
            return
        for abandoned in target.parent.glob(f".{glob.escape(target.name)}.vacate-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        draft = target.with_name(f".{target.name}.vacate-{uuid.uuid4().hex[:12]}")
        try:
            for place, folder in parts.items():
                _copy(folder, draft / place, target)
            syncing.sync_all([draft])
            write_json(_record_of(target), _Record(1, [present, new := _listing(draft)]), durable=True)
            _swap(draft, target)
            with contextlib.suppress(OSError):  # it is published by now, so this must not say otherwise
                syncing.sync(target.parent)
                write_json(_record_of(target), _Record(1, [new], source), durable=True)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _refuse_what_is_not_ours(target: Path) -> Listing:
    if not os.path.lexists(target):
        return {}
    if not target.is_dir() or os.path.ismount(target):
        raise FileExistsError(f"{target} is {'a mount point' if target.is_dir() else 'a file'}, and cannot be replaced")
    record, present = _read_record(target), _listing(target)
    known = [pair for version in (record.versions if record else ()) for pair in version.items()]
    if foreign := sorted(present.items() - known):
        raise FileExistsError(f"{target / foreign[0][0]} is not as vacate published it, and would be lost")
    return present


def _read_record(target: Path) -> _Record | None:
    with contextlib.suppress(FileNotFoundError):
        return from_json(_record_of(target).read_bytes(), _Record)
    return None


def _record_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.vacate.json")


def _listing(folder: Path) -> Listing:
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (os.path.join(parent, name) for name in (*files, *folders)):
            if os.path.islink(path):
                found[os.path.relpath(path, folder)] = 0, 0
            elif not os.path.isdir(path):
                found[os.path.relpath(path, folder)] = (status := os.stat(path)).st_size, status.st_mtime_ns
    return found


def _copy(folder: Path, draft: Path, target: Path) -> None:
    """Copy a folder's files. Hard links would let a later stage's write change the published version."""
    shutil.copytree(folder, draft, symlinks=True, dirs_exist_ok=True)
    folder = folder.resolve()
    for name in (name for name in _listing(folder) if (folder / name).is_symlink()):
        link, to = draft / name, Path(os.path.realpath(folder / name))
        link.unlink()
        if to.is_relative_to(folder):
            link.symlink_to(os.path.relpath(to, (folder / name).parent))
        elif to.is_relative_to(target) or any(map(_will_be_removed, to.parents)):
            (shutil.copytree if to.is_dir() else shutil.copy2)(to, link)
        else:
            link.symlink_to(to)


def _will_be_removed(folder: Path) -> bool:
    """Whether it is a call's temporary folder, or a workspace's folder of attempts or checkpoints."""
    in_a_workspace = folder.name in ("attempts", "checkpoints") and folder.with_name("workspace.json").exists()
    return in_a_workspace or folder.name.startswith(scratch.PREFIX)


def _swap(draft: Path, target: Path) -> None:
    """Put the draft at the target's path. If there was an old version, it is at the draft's path afterwards."""
    if not target.exists():
        return os.rename(draft, target)
    exchange = getattr(ctypes.CDLL(None), "renameat2", lambda *_: -1)
    if exchange(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE):
        # NFS and some others cannot exchange two folders. There the path is absent for an instant, and never partial.
        os.rename(target, old := draft.with_name(f"{draft.name}-old"))
        try:
            os.rename(draft, target)
        except OSError:
            os.rename(old, target)
            raise
        os.rename(old, draft)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with contextlib.closing(Private(lambda: os.open(folder, os.O_RDONLY))) as lock:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(lock.fd, fcntl.LOCK_EX)
        yield
