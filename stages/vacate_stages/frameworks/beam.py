"""Beam's embedded runner inside a worker: its processes share the budget, and their death is noticed.

Unlike the other files here, this one imports its library, so only front ends that use Beam import it.
"""

import contextlib
import os
import queue
import re
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import grpc
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions

from vacate_monitors.units import format_size

from .. import users_code
from ..limits import environment
from ..preload import libraries
from ..transport.failures import ReportedError

T = TypeVar("T")

_TICK_SECONDS = 1.0


def prepare(beam_args: Sequence[str]) -> bool:
    """Call it before any pipeline is built. True if these flags make Beam start processes."""
    keep_servers_on_loopback()
    direct = PipelineOptions(list(beam_args)).view_as(DirectOptions)
    if direct.direct_running_mode != "multi_processing":
        return False
    # This process builds the graphs, and so has a context and a pool as well.
    count = 1 + (direct.direct_num_workers or os.cpu_count() or 1)
    if (share := environment.share(count)) and share.budget <= share.allowance:
        raise ReportedError(
            "no_room",
            f"has {format_size(share.budget)} of its gpu_memory for each of Beam's {count} processes, which leaves "
            "no room beside a CUDA context. Raise gpu_memory, or use fewer workers",
        )
    ours = [entry for entry in (*sys.path, *libraries.our_roots()) if not users_code.is_pythons_folder(entry)]
    os.environ["PYTHONPATH"] = os.pathsep.join([os.environ["PYTHONPATH"], *map(os.path.abspath, ours)])
    return True


def run_watched(work: Callable[[], T], tick: Callable[[], None] = lambda: None) -> T:
    """Run `work` on a thread, and raise as soon as one of Beam's processes dies."""
    news: queue.SimpleQueue[list[T] | BaseException] = queue.SimpleQueue()
    usual_hook = threading.excepthook

    def run() -> None:
        try:
            news.put([work()])
        except BaseException as error:
            news.put(error)

    def hook(failure: threading.ExceptHookArgs) -> None:
        # Beam raises this in the thread that waits for the process, and the pipeline then hangs for ever.
        if found := re.match(r"Worker subprocess exited with return code (-?\d+)", str(failure.exc_value)):
            news.put(ReportedError("exited", f"failed, since one of Beam's worker processes {_death(int(found[1]))}"))
        else:
            usual_hook(failure)

    threading.excepthook = hook
    threading.Thread(target=run, name="beam", daemon=True).start()
    try:
        while True:
            with contextlib.suppress(queue.Empty):
                if isinstance(ending := news.get(timeout=_TICK_SECONDS), BaseException):
                    raise ending
                return ending[0]
            tick()
    finally:
        threading.excepthook = usual_hook


def _death(code: int) -> str:
    number = -code if code < 0 else code - 128  # the shell in between reports a signal as 128 + its number
    if 0 < number < signal.SIGRTMIN - 2:
        return f"was killed by {signal.Signals(number).name}"
    return f"exited with code {code}"


def keep_servers_on_loopback() -> None:
    """The embedded runner's servers have no authentication, and would listen on every interface."""
    make = grpc.server

    def server(*args: Any, **kwargs: Any) -> Any:
        made = make(*args, **kwargs)
        listen = made.add_insecure_port
        made.add_insecure_port = lambda address: listen(address.replace("[::]:", "localhost:"))
        return made

    grpc.server = server
