"""Fingerprint the files behind arguments that name a file, a folder or a glob, also as a URL."""

import contextlib
import glob
import hashlib
import operator
import os
import re
import stat
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vacate_stages.reads.states import MOST_FILES, journals_of, of_journal

from .fingerprint import DoubtError

_LONGEST_PATH = 4096
_FEW_TEXTS = 50  # for which asking the file system costs less than listing folders
_SAMPLED = 1000
_SETTING = re.compile(r"[\w.+-]+=(.+)")  # as in --input=rows.csv
_HEAD_LENGTHS = (2, 4, 8)
_MAGIC = re.compile(r"[*?[]")
_WILDCARDS = re.compile(r"\[.*\]|[*?[]")
_LOCAL = re.compile(r"(?:file|local):(?://(?:localhost)?)?(?=/)|(?:file|local)://|sqlite:///", re.IGNORECASE)
_REMOTE = re.compile(
    r"(gs|gcs|s3[an]?|r2|oss|cos|(web)?hdfs|viewfs|abfss?|wasbs?|adl|azfs|az|dbfs|hf|s?ftp|smb)://", re.IGNORECASE
)
_ADDRESS = re.compile(f"{_LOCAL.pattern}|{_REMOTE.pattern}", re.IGNORECASE)


def digest(texts: Sequence[str], workspace: Path) -> tuple[str, set[str]]:
    """The files' fingerprint, and the attempts in `workspace` that any of them lie in.

    A file's change time is covered, which no program can set back, so contents need not be read.
    """
    hashed, count, folders = hashlib.sha256(), 0, set()
    texts = [*texts, *(found[1] for text in texts if "=" in text and (found := _SETTING.fullmatch(text)))]
    todo = sorted({os.path.abspath(path) for text in _plausible(texts) for path in _matches(text)})
    named = set(todo)
    attempts = f"{workspace / 'attempts'}{os.sep}"
    referred = {path.removeprefix(attempts).partition(os.sep)[0] for path in todo if path.startswith(attempts)}
    while todo:
        path = todo.pop()
        if (count := count + 1) > MOST_FILES:
            raise DoubtError(f"its arguments name more than {MOST_FILES:,} files, too many to check")
        try:
            status = os.stat(path)
            if not stat.S_ISDIR(status.st_mode):
                hashed.update(repr((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
                for journal in filter(None, map(of_journal, journals_of(path))) if path in named else ():
                    hashed.update(journal.encode())
            elif (status.st_dev, status.st_ino) not in folders and path != str(workspace):
                folders.add((status.st_dev, status.st_ino))
                todo += [os.path.join(path, name) for name in sorted(os.listdir(path)) if name != "__pycache__"]
        except OSError:
            hashed.update(repr(path).encode())
    return hashed.hexdigest(), referred


def local_paths(texts: Sequence[str]) -> Iterator[str]:
    """The texts that name a local file or folder, with each glob expanded. A relative path stays relative."""
    for text in _plausible(texts):
        with contextlib.suppress(DoubtError):
            yield from _matches(text) if "." in text or "/" in text or not _MAGIC.search(text) else ()


def paths_in_column(column: Any) -> list[str]:
    """The texts of a NumPy or Arrow array, if one of an even sample of them names a file."""
    is_numpy = hasattr(column, "ravel")
    cells = column.ravel() if is_numpy else column

    def texts(some: Any) -> list[str]:
        found = some.tolist() if is_numpy else some.to_pylist()
        return [os.fsdecode(one) for one in found if isinstance(one, str | bytes)]

    sample = texts(cells[:: max(1, len(cells) // _SAMPLED)])
    return texts(cells) if any(map(_REMOTE.match, sample)) or any(local_paths(sample)) else []


def _plausible(texts: Sequence[str]) -> set[str]:
    """Leave out, without asking the file system about each, the texts that cannot name a file."""
    if len(texts) <= _FEW_TEXTS:
        return set(texts)
    try:
        here, root = _Listing("."), _Listing("/")
    except OSError:
        return set(texts)
    found = {text for text in texts if ":" in text and ("::" in text or _ADDRESS.search(text))}
    for length in _HEAD_LENGTHS:  # most texts fail on their first letters, and few of those are different
        head_of = operator.itemgetter(slice(length))
        heads = {head for head in set(map(head_of, texts)) if (root if head[:1] == "/" else here).may_start(head)}
        texts = [text for text in texts if text[:length] in heads] if heads else ()
    return found | {text for text in texts if (root if text[:1] == "/" else here).may_hold(text)}


class _Listing:
    """A folder's names. Letter case is ignored, since some file systems do so."""

    def __init__(self, folder: str) -> None:
        self._names = {name.casefold() for name in (*os.listdir(folder), ".", "..")}
        self._heads = {name[:length] for name in self._names for length in range(_HEAD_LENGTHS[-1] + 1)}
        self._joined = "/".join(self._names)

    def may_start(self, head: str) -> bool:
        literal = _MAGIC.split(_first_name(head))[0]
        return head.startswith("~") or literal[: _HEAD_LENGTHS[-1]] in self._heads

    def may_hold(self, path: str) -> bool:
        if path.startswith("~") or (name := _first_name(path)) in self._names:
            return True
        return bool(_MAGIC.search(name)) and all(part in self._joined for part in _WILDCARDS.split(name))


def _first_name(path: str) -> str:
    return path.lstrip("/").partition("/")[0].casefold()


def _matches(text: str) -> list[str]:
    address = text.rpartition("::")[2]  # fsspec puts archives and caches before the address, as in zip://a::file://b
    if _REMOTE.match(address):
        raise DoubtError("it reads remote files, which cannot be checked for changes")
    if scheme := _LOCAL.match(address):  # some readers decode a URL's escapes, and others do not
        path = address[scheme.end() :]
        return [found for one in {path, urllib.parse.unquote(path)} for found in _files_at(one)]
    return _files_at(text) or (_files_at(address) if address != text else [])


def _files_at(text: str) -> list[str]:
    # Slashes alone are a separator, not a wish to read the whole machine.
    if not text.strip("/*") or len(text) > _LONGEST_PATH or "\0" in text or "\n" in text:
        return glob.glob(text) if text == "*" else []
    try:
        if os.path.lexists(path := os.path.expanduser(text)):
            return [path]
        return glob.glob(path, recursive=True) if _MAGIC.search(path) else []
    except (ValueError, re.error):
        return []
