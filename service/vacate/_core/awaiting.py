"""Run a blocking call for a coroutine, so that the event loop stays free and cancellation waits for the verdict."""

import contextlib
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future

from .._events import log
from .cancel import Cancel, Level
from .gate import Outcome


async def finished(call: Callable[[Cancel], Outcome]) -> Outcome:
    import asyncio

    cancel, future = Cancel(), Future[Outcome]()

    def run() -> None:
        try:
            future.set_result(call(cancel))
        except BaseException as error:
            future.set_exception(error)

    # Not the loop's executor: stages that wait for a GPU would take all its threads.
    threading.Thread(target=contextvars.copy_context().run, args=[run], name="vacate-aio").start()
    done = asyncio.wrap_future(future)
    try:
        await asyncio.wait([done])
    except GeneratorExit:  # the loop is gone, so the thread ends the stage by itself
        cancel.raise_to(Level.STOP)
        raise
    except BaseException as cancelled:
        cancel.raise_to(Level.STOP)
        while not done.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([done])
        if not done.exception() and (unreleased := done.result().unreleased):
            cancelled.add_note(unreleased)
            log.warning("vacate: %s", unreleased)  # nobody reads a CancelledError
        raise
    return done.result()
