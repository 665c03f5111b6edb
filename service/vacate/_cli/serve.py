"""`vacate serve`: the node service."""

import contextlib
import signal
import sys
from typing import Annotated

import typer

from vacate_monitors import drivers

from .._leases import runtime
from .terminal import say, stop


def command(
    host: Annotated[str, typer.Option(help="The address to listen on. There is no authentication.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 9466,
) -> None:
    """Serve /metrics, /healthz and /v1/status for every vacate process that shares the runtime folder."""
    from .._machine.server import Server

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # as a container's first process, it has no default
    try:
        server = Server(host, port, drivers.system())
    except (OSError, UnicodeError) as error:
        stop(f"cannot listen on {host}, port {port}: {error}. Choose another --host or --port.")
    with server, contextlib.suppress(KeyboardInterrupt):
        address = f"[{host}]" if ":" in host else host
        say(f"vacate: serving {runtime.folder()} at http://{address}:{server.server_address[1]}")
        server.serve_forever()
