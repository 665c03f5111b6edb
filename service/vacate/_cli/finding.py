"""Find the stage that a command's ID stands for."""

import os

from .._errors import WorkspaceError
from .._leases.records import LeaseRecord
from .._leases.table import Table
from .terminal import FAILED, stop

_SHORTEST_ID = 4


def own_stage(table: Table, given: str) -> LeaseRecord:
    start = given.strip().lower()
    try:
        found = [one for one in table.observe() if one.id.startswith(start) and len(start) >= _SHORTEST_ID]
    except (WorkspaceError, OSError) as error:
        stop(str(error), FAILED)
    if len(found) != 1:
        stop(f"{len(found) or 'no'} running or waiting stages have the id {start!r}. Copy one from `vacate status`.")
    (lease,) = found
    if lease.uid != os.getuid():
        stop(f"{lease.describe()} is another user's, and only they can do that.", FAILED)
    if not lease.alive:
        stop("that stage's caller has died, and its processes with it. The next stage clears its lease.", FAILED)
    if lease.reservation and lease.devices:
        stop(f"{lease.describe()} is work in that process itself, so there is no stage.", FAILED)
    return lease
