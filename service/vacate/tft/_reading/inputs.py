"""Find a job's inputs, on this machine or through fsspec. The caller imports this too, so it stays light."""

import contextlib
import glob
import itertools
import os
import re
import shutil
import urllib.parse
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

_BOOKKEEPING = re.compile(r"\.|_(SUCCESS|metadata|common_metadata|started_|committed_)")
_PARTITION = re.compile(r"([^=]+)=(.*)")
_PRIVATE_PARTS = re.compile(r"(?<=://)[^/\s@]*:[^/\s@]*@|\?[^\s'\"]*=[^\s'\"]*")  # a password, or a signed query
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_VERSIONS = ("ETag", "etag", "VersionId", "generation", "md5Hash", "Content-MD5", "Digest")
_COPY_BYTES = 1 << 20
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}


class InputError(ValueError):
    """An input cannot be read without guessing. The text names the place and the remedy."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args


@dataclass(frozen=True)
class Input:
    name: str  # for messages
    path: str = ""
    store: Any = None  # an fsspec file system, if it is not local
    frame: Any = None  # in place of a file
    partitions: dict[str, str | None] = field(default_factory=dict)  # from folders such as year=2026
    named_partitions: frozenset[str] = frozenset()  # those of them that the user's own path spells out


class Storage:
    """Finds and opens inputs through fsspec. No message shows anything of `options`, which may have credentials."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        self._options = dict(options or {})

    def find(self, split: str, given: Any) -> list[Input]:
        found: list[Input] = []
        for one in given if isinstance(given, list | tuple) else [given]:
            if isinstance(one, str | os.PathLike):
                with self._discreetly(text := os.fsdecode(one)):
                    found += self._files(split, text)
            elif is_frame(one):
                found.append(Input(f"the {type(one).__name__} of split {split!r}", frame=one))
            else:
                raise TypeError(
                    f"split {split!r} must be paths, globs, URLs, data frames or Arrow tables, not a "
                    f"{type(one).__name__}; make a frame of it, or save it as a file"
                )
        if not found:
            raise ValueError(f"split {split!r} names no files")
        return found

    @contextlib.contextmanager
    def local_copy(self, one: Input, draft: str) -> Iterator[str]:
        """Readers go through a file more than once, so a remote one is fetched first."""
        if one.store is None:
            yield one.path
            return
        with self._discreetly(one.name):
            _fetch(one.store, one.path, draft)
        try:
            yield draft
        finally:
            os.unlink(draft)

    def version(self, one: Input) -> str | None:
        """What the store itself changes whenever the file changes."""
        with self._discreetly(one.name):
            info = one.store.info(one.path)
        size = f"{info.get('size')}{' packed' * (info.get('contentEncoding') == 'gzip')}"  # 0.2.0 read those in part
        return next((f"{info[name]} {size}" for name in _VERSIONS if info.get(name)), None)

    def _files(self, split: str, text: str) -> list[Input]:
        import fsspec

        remote = is_remote(text)
        fresh = {"skip_instance_cache": True, "use_listings_cache": False}
        store, path = fsspec.url_to_fs(text, **self._options | fresh) if remote else (fsspec.filesystem("file"), text)
        if not remote:
            path = os.path.expanduser(_without_scheme(text))
        if _is_web(path) and not path.endswith("/") and "*" not in path.partition("?")[0]:
            matches = [path]  # to ask whether it is a folder would download it
        elif remote and _is_an_object(store, path):
            matches = [path]
        elif store.isdir(path):
            matches = list(_in_folder(store, path if remote else os.path.abspath(path), _public(text)))
        elif store.exists(path):
            matches = [path]
        else:
            listed: Any = store.glob(path, detail=True) if remote else glob.glob(path, recursive=True)
            files = (one for one in listed if (listed[one]["type"] == "file" if remote else not os.path.isdir(one)))
            named_parts = set(path.split("/")) - {"**"}
            matches = [
                one for one in files if os.path.basename(path)[:1] in "._" or not _is_bookkeeping(one, named_parts)
            ]
        if not matches:
            where = "" if remote else f" (looking from {os.getcwd()})"
            raise FileNotFoundError(f"no file matches {_public(text)!r}, for split {split!r}{where}")
        named = frozenset(part.partition("=")[0] for part in path.split("/") if not glob.has_magic(part))
        return [
            Input(
                _public(store.unstrip_protocol(one)) if remote else one,
                one,
                store if remote else None,
                None,
                _partitions(one),
                named,
            )
            for one in sorted(matches)
        ]

    @contextlib.contextmanager
    def _discreetly(self, address: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_remote(address) or isinstance(error, InputError):
                raise
            kind = type(error) if isinstance(error, OSError) and type(error).__module__ == "builtins" else OSError
            detail = _public(str(error))
            for secret in sorted(_texts_in(self._options), key=len, reverse=True):
                detail = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", detail)
            package = _PACKAGES.get(address.partition(":")[0], "the package for it")
            remedy = f"Install {package}" if isinstance(error, ImportError) else "Check the URL and storage_options"
            failure = kind(f"{_public(address)} cannot be read ({type(error).__name__}: {detail}). {remedy}.")
        else:
            return
        raise failure from None  # out here, it has no context that would show the original


def _fetch(store: Any, path: str, draft: str) -> None:
    if "gcs" in store.protocol:
        # An object with Content-Encoding: gzip is larger than GCS lists it. Only with headers of its own does gcsfs
        # fetch it in one request, and not in pieces up to the listed size.
        store.get_file(path, draft, headers={})
        return
    block_size = 0 if _is_web(path) else 8 * _COPY_BYTES
    with store.open(path, "rb", block_size=block_size) as remote, open(draft, "wb") as copy:
        shutil.copyfileobj(remote, copy, _COPY_BYTES)


def is_frame(value: Any) -> bool:
    polars_lazy = type(value).__name__ == "LazyFrame"
    return polars_lazy or any(hasattr(type(value), name) for name in ("__arrow_c_stream__", "__arrow_c_array__"))


def is_remote(text: str) -> bool:
    return "://" in text and not text.lower().startswith(("file://", "local://"))


def _is_an_object(store: Any, path: str) -> bool:
    """Asking this needs no right to list a bucket."""
    return not (_is_web(path) or glob.has_magic(path) or path.endswith("/")) and bool(store.isfile(path))


def _is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def _without_scheme(text: str) -> str:
    if "://" not in text:
        return text
    path = text.partition("://")[2].removeprefix("localhost")
    return path if os.path.exists(path) else urllib.parse.unquote(path)  # as Path.as_uri writes it


def _public(text: str) -> str:
    return _PRIVATE_PARTS.sub("", text) if "://" in text else text


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, Mapping | list | tuple):
        return [text for one in (value.values() if isinstance(value, Mapping) else value) for text in _texts_in(one)]
    return [value] if isinstance(value, str) and value else []


def _is_bookkeeping(path: str, named_parts: set[str]) -> bool:
    """Whether a wildcard has matched a writer's own file or folder, such as Spark's _temporary."""
    *folders, name = path.split("/")
    return bool(_BOOKKEEPING.match(name) or {"_temporary", "_spark_metadata"} & {*folders} - named_parts)


def _in_folder(store: Any, folder: str, shown: str) -> Iterator[str]:
    for entry in store.ls(folder, detail=True):
        path, name = entry["name"], os.path.basename(entry["name"].rstrip("/"))
        if name == "_delta_log":
            raise InputError(f"{shown} is a Delta table, whose files may hold deleted rows. Give it as an Arrow table.")
        if path.rstrip("/") == folder.rstrip("/") or (name.startswith(("_", ".")) and "=" not in name):
            continue  # names such as _SUCCESS are a writer's bookkeeping
        if entry["type"] != "directory":
            yield path
        elif _PARTITION.fullmatch(name):
            yield from _in_folder(store, path, shown)
        else:
            raise InputError(f"{shown} holds the folder {name}; name the files with a glob such as '**/*.csv'")


def _partitions(path: str) -> dict[str, str | None]:
    """The key=value folders just above a file."""
    folders = itertools.takewhile(bool, map(_PARTITION.fullmatch, reversed(path.partition("?")[0].split("/")[:-1])))
    pairs = [map(urllib.parse.unquote, found.groups()) for found in folders if found]
    return {key: None if value in ("", _NULL_PARTITION) else value for key, value in reversed(pairs)}
