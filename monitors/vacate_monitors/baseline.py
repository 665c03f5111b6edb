"""One device's account in the form that is stored, so that another process can finish the verification."""

from typing import Literal

import msgspec

from .account import Account


class DeviceBaseline(msgspec.Struct):
    format: Literal[2]
    uuid: str
    boot: str | None
    account: Account
    ended: bool  # the account has had a sample from after the tree's death
