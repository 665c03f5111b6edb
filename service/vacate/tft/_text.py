"""Open a file however it was compressed, and read it as lines of text."""

import collections
import contextlib
import io
import itertools
import lzma
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import charset_normalizer
import fsspec.compression
import pyarrow as pa

from ._inputs import InputError

_SAMPLE_BYTES = 1 << 16
# The first that fits is taken. With more to choose from, or by the library's own ranking, short files come out garbled.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# What a capital with an accent and then a quotation mark, in Windows-1252, would be in UTF-8
_UNLIKELY = re.compile("[\ufffd\u0180-\u036f\u0680-\u07ff]")
_COMPRESSIONS = {b"\x1f\x8b\x08": "gzip", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
_COMPRESSIONS |= {b"BZh%d1AY&SY" % level: "bz2" for level in range(1, 10)} | {b"PK\x03\x04": "zip"}


class File(NamedTuple):
    path: str  # on this machine
    name: str  # for messages

    def compression(self) -> str | None:
        """By its content, since names are often wrong."""
        with open(self.path, "rb") as raw:
            head = raw.read(10)
        return next((kind for magic, kind in _COMPRESSIONS.items() if head.startswith(magic)), None)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        kind = self.compression()
        with open(self.path, "rb") as raw:
            try:
                if kind == "zip":
                    file: Any = self._only_member(zipfile.ZipFile(raw))
                elif kind in ("zstd", "lz4"):
                    file = io.BufferedReader(pa.CompressedInputStream(raw, kind))
                else:
                    file = fsspec.compression.compr[kind](raw, mode="rb")
                with file:
                    yield file
            except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
                raise InputError(f"{self.name} is truncated or damaged ({error}). Fetch or write it again.") from None

    def _only_member(self, archive: zipfile.ZipFile) -> IO[bytes]:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if "[Content_Types].xml" in names or "mimetype" in names:
            raise InputError(f"{self.name} is a spreadsheet. Save it as CSV.")
        if len(names) != 1:
            raise InputError(f"{self.name} holds {len(names)} files, not one. Unpack it, and name the files.")
        return archive.open(names[0])


class Text:
    def __init__(self, file: File, encoding: str | None) -> None:
        self.file, self.name = file, file.name
        possible = (
            ()
            if encoding
            else charset_normalizer.from_bytes(self._sample(), threshold=math.inf, cp_isolation=_ENCODINGS)
        )
        self.encoding = encoding or min((one.encoding for one in possible), key=_ENCODINGS.index, default="utf_8")
        self.is_guessed = self.encoding == "cp1252" and not encoding

    def _sample(self) -> bytes:
        """The first stretch that is not plain ASCII, in whole lines."""
        with self.file.open() as file:
            blocks = iter(lambda: file.read(_SAMPLE_BYTES) + file.readline(), b"")
            sample = next(itertools.filterfalse(bytes.isascii, blocks), b"")
            return sample + file.read(len(sample) % 2) if b"\0" in sample else sample  # UTF-16 has pairs of bytes

    def lines(self) -> Iterator[str]:
        number = 0
        with self.file.open() as file:
            try:
                for number, line in enumerate(io.TextIOWrapper(file, self.encoding, newline=""), 1):
                    if "\0" in line and number == 1:
                        raise InputError(
                            f"{self.name} is not CSV, JSON Lines, Parquet or TFRecord. If it is text, name its "
                            "encoding, as in encoding='utf-16-le'."
                        )
                    if self.is_guessed and _is_garbled(line):  # reading it as UTF-8 names the line that is not
                        collections.deque(Text(self.file, "utf_8").lines(), 0)
                    yield line.removeprefix("\ufeff") if number == 1 else line
            except UnicodeDecodeError as error:
                before = io.StringIO(error.object[: error.start].decode(error.encoding, "replace"), None).read()
                line_number = number + 1 + before.count("\n")
                raise InputError(
                    f"{self.name}, line {line_number}: this is not {self.encoding.upper().replace('_', '-')} "
                    f"({error.object[error.start : error.end]!r}). Mend the line, or give the file's encoding=."
                ) from None


def _is_garbled(line: str) -> bool:
    """Whether it is UTF-8 that has been read as Windows-1252."""
    return not line.isascii() and not _UNLIKELY.search(line.encode("cp1252").decode("utf-8", "replace"))
