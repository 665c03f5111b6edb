"""What a stage knows of one device, in the form that is stored, so that another process can finish the verification."""

from typing import Literal

import msgspec

from .account import Account
from .book import Book


class DeviceBaseline(msgspec.Struct):
    format: Literal[3]
    uuid: str
    boot: str | None
    account: Account
    book: Book  # the stage's own copy
    ended: bool  # both have had a sample from after the tree's death
    is_apart: bool = True  # the shared book lacks some of what the copy has
