"""Read a file as lines of text, however it was compressed and encoded."""

import contextlib
import io
import itertools
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import chardet
import pyarrow as pa
import xopen

from .inputs import InputError

_SAMPLE_LINES, _LONGEST_SAMPLE_LINE = 2000, 1 << 14
# What editors and spreadsheets write. With DOS's and the old Mac's to choose from too, short files come out garbled.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", *(f"cp{number}" for number in range(1250, 1259))]
_ENCODINGS += ["cp874", "cp932", "cp949", "big5", "euc-jp", "gb18030", "koi8-r"]
_RIVAL_SHARES = {None: 0.6, "Windows-1252": 0.25}  # of the best one's confidence; less for by far the commonest


class File(NamedTuple):
    path: str  # on this machine
    name: str  # for messages

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with open(self.path, "rb") as raw:
            try:
                if raw.peek(4).startswith(b"PK\x03\x04"):
                    file: Any = self._only_member(zipfile.ZipFile(raw))
                elif self.name.lower().endswith(".lz4"):
                    file = io.BufferedReader(pa.CompressedInputStream(raw, "lz4"))
                else:
                    file = xopen.xopen(raw, "rb", threads=0)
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
        self.name, self._file = file.name, file
        self.encoding = encoding or self._detected()

    def _detected(self) -> str:
        with self._file.open() as file:  # lines of plain ASCII would only drown the others
            lines = itertools.filterfalse(bytes.isascii, iter(lambda: file.readline(_LONGEST_SAMPLE_LINE), b""))
            sample = b"".join(itertools.islice(lines, _SAMPLE_LINES))
        found = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_ENCODINGS)
        best, *rivals = (
            one["encoding"] or "utf-8"
            for one in found
            if one["confidence"] >= found[0]["confidence"] * _RIVAL_SHARES.get(one["encoding"], _RIVAL_SHARES[None])
        )
        as_utf8 = sample.decode(errors="replace")
        # chardet takes UTF-8 with one stray byte for Windows-1252, and is as sure as of any file that really is.
        if not best.upper().startswith("UTF") and 2 * as_utf8.count("\ufffd") <= sum(one > "~" for one in as_utf8):
            return "utf-8"
        for rival in rivals:
            readings = (sample.decode(name, "replace").splitlines() for name in (best, rival))
            for one, other in (pair for pair in zip(*readings, strict=False) if pair[0] != pair[1]):
                raise InputError(
                    f"{self.name} is not UTF-8, and may say {one[:80]!r} or {other[:80]!r}. Give "
                    f"encoding={best!r} for the first, encoding={rival!r} for the second, or save it as UTF-8."
                )
        return best

    def lines(self) -> Iterator[str]:
        number = 0
        with self._file.open() as file:
            try:
                for number, line in enumerate(io.TextIOWrapper(file, self.encoding, newline=""), 1):
                    if number == 1 and "\0" in line:
                        raise InputError(
                            f"{self.name} is not CSV, JSON Lines, Parquet or TFRecord. If it is text, name its "
                            "encoding, as in encoding='utf-16-le'."
                        )
                    yield line.removeprefix("\ufeff") if number == 1 else line
            except UnicodeDecodeError as error:
                before = io.StringIO(error.object[: error.start].decode(error.encoding, "replace"), None).read()
                line_number = number + 1 + before.count("\n")
                raise InputError(
                    f"{self.name}, line {line_number}: this is not {self.encoding.upper().replace('_', '-')} "
                    f"({error.object[error.start : error.end]!r}). Mend the line, or give the file's encoding=."
                ) from None
