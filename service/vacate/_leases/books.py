"""Keep each GPU's book in the runtime folder, with no lock, so that a killed or suspended process stalls nobody.

A book's folder has its latest *page*, which is the whole book, and an empty *head* file that is named after that page.
A writer stores a new page and renames the head. If another writer was first, the old head is gone and the rename fails.
"""

import contextlib
import os
import re
import shutil
import time
import zlib
from typing import Literal

import msgspec

from vacate_monitors import processes
from vacate_monitors.book import Book

from .._errors import WorkspaceError
from . import runtime
from .lease import Siblings

_NO_PAGE = f"{0:012d}"
_FILE = re.compile(r"(\d{12}(?:-\w+-\w+)?)\.(head|json)")  # the page's number, a random part and a checksum
_LARGEST_PAGE = 1 << 20
_TRIES = 50
_UNUSED_SECONDS = 24 * 3600


class _Page(msgspec.Struct):
    format: Literal[1]
    boot: str | None
    book: Book


class BookFiles:
    """One reader's handle on a book. Each PID namespace has its own, since the driver shows it a list of its own."""

    def __init__(self, uuid: str, siblings: Siblings | None = None) -> None:
        self._uuid, self._siblings = uuid, siblings
        self._books, self._name = runtime.folder() / "books", f"{uuid}-{processes.pid_namespace()}"
        self._folder = f"{self._books}/{self._name}"
        self._page: str | None = None
        self._book: Book | None = None

    @property
    def page_number(self) -> int:
        return int((self._page or _NO_PAGE)[: len(_NO_PAGE)])

    def read(self) -> Book | None:
        """None if there is none yet, or it is damaged. Raises OSError if the folder cannot be used."""
        for _ in range(_TRIES):
            if self._page and os.access(self._path(self._page, "head"), os.F_OK):
                return self._book
            if page := self._find_latest():
                self._page, self._book = page, self._load(page)
        raise BlockingIOError("the book changes faster than it can be read")

    def has_other_users(self) -> bool:
        return self._siblings is not None and self._siblings.on([self._uuid]) != []

    def replace(self, book: Book) -> bool:
        """Put this in place of what `read` last gave. False if another has replaced that meanwhile."""
        assert self._page
        text = msgspec.json.encode(_Page(1, processes.boot_id(), book))
        page = f"{self.page_number + 1:012d}-{os.urandom(4).hex()}-{zlib.crc32(text):x}"
        spare = page
        try:
            with open(self._path(page, "json"), "xb") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(text)
            os.rename(self._path(self._page, "head"), self._path(page, "head"))
            spare, self._page, self._book = self._page, page, book
        except FileNotFoundError:
            return False
        finally:
            with contextlib.suppress(OSError):
                os.unlink(self._path(spare, "json"))
        return True

    def _find_latest(self) -> str | None:
        """Also removes what killed writers have left. None if the book has only just been begun."""
        try:
            files = [found for name in os.listdir(self._folder) if (found := _FILE.fullmatch(name))]
        except FileNotFoundError:
            files = []
        if (page := max((one[1] for one in files if one[2] == "head"), default=None)) is None:
            try:
                folder = runtime.subfolder(self._name, runtime.subfolder(self._books.name, self._books.parent))
            except WorkspaceError as error:
                raise OSError(error) from error
            (folder / f"{_NO_PAGE}.head").touch()
            self._remove_unused_books()
            return None
        for one in files:
            if one[1] != page and one[1][: len(_NO_PAGE)] <= page[: len(_NO_PAGE)]:
                with contextlib.suppress(OSError):
                    os.unlink(f"{self._folder}/{one[0]}")
        return page

    def _remove_unused_books(self) -> None:
        """Each container that shares the runtime folder leaves one."""
        for folder in self._books.iterdir():
            with contextlib.suppress(OSError):
                if time.time() - folder.lstat().st_mtime > _UNUSED_SECONDS:
                    shutil.rmtree(folder)

    def _load(self, page: str) -> Book | None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            with open(os.open(self._path(page, "json"), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                text = file.read(_LARGEST_PAGE) or b""
            if page.endswith(f"-{zlib.crc32(text):x}"):
                stored = msgspec.json.decode(text, type=_Page)
                return stored.book if stored.boot == processes.boot_id() else None
        return None

    def _path(self, page: str, suffix: str) -> str:
        return f"{self._folder}/{page}.{suffix}"
