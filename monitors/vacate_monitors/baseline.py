"""What must be true of one device for a stage's memory to count as back, in a form that can be stored."""

import msgspec

from .steps import Account
from .verdict import CgroupUse, Facts, Leftovers
from .views import View


class DeviceBaseline(msgspec.Struct):
    """All that another process needs in order to finish a verification.

    The first release reads these from lease files too. It ignores new fields here, and refuses them in `Facts`.
    """

    uuid: str
    boot: str | None
    facts: Facts = msgspec.field(name="history")
    earlier: list[int]  # IDs that were in the process list before the start
    ours: list[int]
    leftovers: Leftovers | None = None
    account: Account | None = None  # without one, it is judged by levels
    entries: list[tuple[int, int]] = []  # the IDs and sizes that were or may have been ours at the account's last step
    cgroup: CgroupUse | None = None
    view: View | None = None
    ground: int | None = None  # the level before this stage and every sibling that it started beside
