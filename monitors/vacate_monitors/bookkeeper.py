"""Enter one stage's samples in the book that it shares with the other stages on a GPU.

The stage keeps a copy of the book as it last saw it, and puts that back if the shared book is lost or damaged. If the
shared book cannot be written or lacks the stage, the stage goes on with its copy until it waits for nothing there.
"""

import contextlib
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from .book import Book
from .members import Note
from .samples import Sample

_TRIES = 50


class SharedBook(Protocol):
    """Where the book that all stages use is kept. `read` and `replace` may raise OSError."""

    @property
    def page_number(self) -> int:
        """How many times the book has been replaced."""

    def read(self) -> Book | None:
        """None if there is no sound book."""

    def has_other_users(self) -> bool:
        """Whether other stages may be on the GPU, by some other source than the book."""

    def replace(self, book: Book) -> bool:
        """False if another stage has replaced what `read` last gave."""


class Bookkeeper:
    def __init__(self, stage: str, book: Book, shared: SharedBook | None, *, is_apart: bool = True) -> None:
        self.book, self.shared = book, shared
        self.is_apart = is_apart  # its own copy has samples that the shared book lacks
        self.position = 0  # sorts the samples of all stages as the book took them
        self._stage = stage

    def enter(self, sample: Sample, note: Note, began: float, read_again: Callable[[], Sample]) -> Sample:
        """Gives the sample as it was entered. Its reading `began` at that time."""
        own = self.book
        with contextlib.suppress(OSError):
            for _ in range(_TRIES if self.shared else 0):
                assert self.shared
                stored = self.shared.read()
                if (book := self._to_go_on_with(stored, sample, note)) is None:
                    break
                if began < book.changed_at and not book.agrees_with(sample.again or sample):
                    if (again := read_again()).level is None:
                        break
                    began, sample = book.changed_at, replace(sample, again=again)
                    continue
                is_same = (book := book.after(sample, note)) == stored
                if is_same or self.shared.replace(book):
                    self.book, self.is_apart, self.position = book, False, 2 * self.shared.page_number + is_same
                    return sample
        note = note._replace(is_partial=bool(self.shared and self.shared.has_other_users()))
        self.book, self.is_apart = own.after(sample := replace(sample, again=None), note), True
        return sample

    def _to_go_on_with(self, stored: Book | None, sample: Sample, note: Note) -> Book | None:
        """The shared book with this stage in it. None if only its own copy knows what it waits for."""
        stage = self._stage
        if stored and stage in stored.members and not self.is_apart:
            return stored
        if stage not in self.book.members:  # this is its first sample
            return stored or self.book
        own = self.book.copy_for(stage)
        if stored is None:
            return own
        later = self.book.after(sample, note._replace(is_partial=True))
        return (
            None
            if later.awaited_by(stage) or later.may_hide(stage)
            else replace(stored, members=stored.members | own.members)
        )

    def leave(self, at: float) -> None:
        """Take the stage out of the shared book, once it has its verdict. Its own copy stays as it is."""
        with contextlib.suppress(OSError):
            for _ in range(_TRIES):
                if not (self.shared and (book := self.shared.read()) and self._stage in book.members):
                    return
                if self.shared.replace(book.without(self._stage, at)):
                    return
