"""`vacate stack ID`: where a running stage of one's own is now."""

from typing import Annotated

import typer

from vacate_monitors import processes
from vacate_stages.locating import stacks
from vacate_stages.process import reaper

from .._leases.table import Table
from .._text import plain
from .finding import own_stage
from .terminal import FAILED, stop


def command(id: Annotated[str, typer.Argument(metavar="ID", help="From `vacate status`, or its start.")]) -> None:
    """Show where each thread of a running stage is, and leave the stage running."""
    lease = own_stage(Table(), id)
    if not lease.worker or lease.state != "running":
        stop(f"{lease.describe()} has no worker, since it is {lease.state}.", FAILED)
    if not (worker := processes.find(lease.worker.pid)) or worker.started != lease.worker.started:
        stop(f"the worker of {lease.describe()} has ended, or is in another container. Run this beside it.", FAILED)
    dumps = stacks.collect(processes.descendants(worker.parent), reaper.send, runs_on=True)
    if not (text := stacks.describe(dumps, worker.pid)):
        stop(f"{lease.describe()} is between calls, is suspended, or runs no Python.", FAILED)
    print(plain(f"The innermost call comes first.\n{text}", one_line=False))
