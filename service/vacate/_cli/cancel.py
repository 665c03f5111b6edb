"""`vacate cancel ID`: end a running or waiting stage of one's own."""

import time
from typing import Annotated

import typer

from .._errors import WorkspaceError
from .._leases import cancelling
from .._leases.records import LeaseRecord
from .._leases.table import Table, UnknownError
from .._text import plain
from .finding import own_stage
from .terminal import FAILED, stop

_POLL_SECONDS, _PATIENCE_SECONDS = 0.05, 30.0


def command(id: Annotated[str, typer.Argument(metavar="ID", help="From `vacate status`, or its start.")]) -> None:
    """End a stage, with the usual teardown and verdict. Its caller lives on, and gets StageCancelledError."""
    table = Table()
    lease = own_stage(table, id)
    try:
        cancelling.ask(table.root, lease.id)
        _wait_for_its_end(table, lease)
    except (WorkspaceError, OSError) as error:
        stop(str(error), FAILED)
    cancelling.withdraw(table.root, lease.id)
    print(plain(f"{lease.describe()} has ended. `vacate status` says whether its memory is back."))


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
