"""`vacate cancel ID`: end a running or waiting stage of one's own."""

import os
import time
from typing import Annotated

import typer

from .._errors import WorkspaceError
from .._leases import cancelling
from .._leases.records import LeaseRecord
from .._leases.table import Table, UnknownError
from .._text import plain
from .terminal import FAILED, stop

_POLL_SECONDS, _PATIENCE_SECONDS = 0.05, 30.0
_SHORTEST_ID = 4


def command(id: Annotated[str, typer.Argument(metavar="ID", help="From `vacate status`, or its start.")]) -> None:
    """End a stage, with the usual teardown and verdict. Its caller lives on, and gets StageCancelledError."""
    table = Table()
    try:
        lease = _find(table, id.strip().lower())
        cancelling.ask(table.root, lease.id)
        _wait_for_its_end(table, lease)
    except (WorkspaceError, OSError) as error:
        stop(str(error), FAILED)
    cancelling.withdraw(table.root, lease.id)
    print(plain(f"{lease.describe()} has ended. `vacate status` says whether its memory is back."))


def _find(table: Table, start: str) -> LeaseRecord:
    found = [one for one in table.observe() if one.id.startswith(start) and len(start) >= _SHORTEST_ID]
    if len(found) != 1:
        stop(f"{len(found) or 'no'} running or waiting stages have the id {start!r}. Copy one from `vacate status`.")
    (lease,) = found
    if lease.uid != os.getuid():
        stop(f"{lease.describe()} is another user's, and only they can cancel it.", FAILED)
    if not lease.alive:
        stop("that stage's caller has died, and its processes with it. The next stage clears its lease.", FAILED)
    if lease.reservation and lease.devices:
        stop(f"{lease.describe()} is work in that process itself, so there is no stage to end.", FAILED)
    return lease


def _wait_for_its_end(table: Table, lease: LeaseRecord) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            now = next((one for one in table.snapshot() if one.id == lease.id and one.alive), None)
        except UnknownError:
            now = lease
        if now is None:
            return
        if now.state != "verifying" and time.monotonic() > deadline:
            stop(
                f"{lease.describe()} has not ended yet. If its caller is suspended, it will once that goes on.", FAILED
            )
        time.sleep(_POLL_SECONDS)
