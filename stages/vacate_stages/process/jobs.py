"""Run one job in a worker: load its request, call it to its very end, and store its value."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

from .. import reach
from ..inheritance import borrowing, generators, placing, settings
from ..messages import CHECKPOINT_VARIABLE, OUTPUT_VARIABLE, Failure, Job, Sealed
from ..reads import handed_on, recording
from ..transport import failures, spool, values
from ..transport.pickle_errors import TransportError
from .batches import Batches


class Jobs:
    """What a worker keeps from one job to the next."""

    def __init__(
        self,
        after_loading: Callable[[], None],
        watch_writing: Callable[[Job], Callable[[list[str]], bool]] | None = None,
    ) -> None:
        """`watch_writing` gives a function that says whether a job's files are complete so far."""
        self._watch_writing = watch_writing
        self.noter: recording.Noter | None = None  # in a graph
        self.handed_on = handed_on.HandedOn()
        self.namespaces: dict[int, dict[str, Any]] = {}  # the globals of functions that came by value
        self._after_loading, self._pid = after_loading, os.getpid()
        self.history: list[Job] = []  # the one whose value is kept, if there is one, and the current one
        self.is_repeatable = True  # no other job can have changed the kept value for this one
        self.generator_states: dict[generators.Key, bytes] = {}  # as the last job has left them
        self.placer, self.borrower = placing.Placer(), borrowing.Borrower()
        self._settings_receiver = settings.SettingsReceiver()
        self._kept: Any = None
        self._kept_generators: frozenset[generators.Key] = frozenset()
        self._has_called = False  # the kept value, or one of its methods
        self._cwd: str | None = None
        self._output_dir = ""
        self._modules = 0
        self._batches = Batches()
        self._spool: spool.Writer | None = None
        self._runner: Any = None  # one event loop for all jobs, since a cached client belongs to its loop

    def run(self, job: Job) -> Sealed | Failure:
        try:
            return self._run(job)
        except TransportError as error:
            return failures.describe_transport(error)
        except BaseException as error:
            if os.getpid() != self._pid:
                os._exit(error.code or 0 if isinstance(error, SystemExit) and not isinstance(error.code, str) else 1)
            return failures.describe(error)
        finally:
            self.generator_states = self.borrower.finish()
            generators.forget_copies(but=self._kept_generators)

    def mentions(self, name: str) -> bool:
        """Whether the code of the value that the worker keeps mentions that name."""
        reached = reach.Reached([self._kept])
        return name in reached.names or name in reached.texts

    def load(self, job: Job) -> values.Loaded:
        """Open its request, and make this process like the caller's."""
        self._settings_receiver.before_loading(job.inherited)
        loaded = values.load_request(job.request)
        if loaded.data:
            self.placer.apply(loaded.data)
        self._settings_receiver.after_loading(undo_imports=len(self.history) <= 1)
        self.borrower.start(job.inherited)
        return loaded

    def close(self) -> None:
        self._kept = None
        if self._runner:
            self._runner.close()

    def _run(self, job: Job) -> Sealed:
        if job.output_dir != self._output_dir:
            os.environ[OUTPUT_VARIABLE] = self._output_dir = job.output_dir
            os.environ[CHECKPOINT_VARIABLE] = job.checkpoint_dir
        self.is_repeatable = job.own_output or not self._has_called
        self.history[1:] = [job]
        if job.own_output and self._cwd:  # an earlier job may have left it, or it may have been replaced
            with contextlib.suppress(OSError):
                os.chdir(self._cwd)
        (function, args, kwargs), setup, _, namespaces = self.load(job)
        if job.result_to == "worker" or job.last:  # those of a passing argument would only pile up
            self.namespaces.update({id(one): one for one in namespaces})
        if len(sys.modules) != self._modules:
            self._after_loading()
            self._modules = len(sys.modules)
        if job.result_to == "worker":
            self._kept_generators = frozenset(generators.copies())
        if setup and inspect.iscoroutine(prepared := setup()):
            self._await(prepared)
        self.placer.check()
        if self.noter and job.item is None:
            self.noter.note_given((args, kwargs))
        target = function if callable(function) else self._target(function)
        if job.batch:
            rows = self._batches.run(functools.partial(self._to_its_end, target), [one[job.batch] for one in args])
            return self._store_items(job, rows)
        value = target(*args, **kwargs)
        if inspect.iscoroutine(value):
            value = self._await(value)
        self._leave_if_forked()
        if job.result_to == "worker":
            self._kept = value
            with contextlib.suppress(OSError):
                self._cwd = os.getcwd()
            return Sealed("")
        if job.result_to == "nobody":
            run_to_the_end(value)
            return Sealed("")
        if inspect.isgenerator(value) or inspect.isasyncgen(value):
            return self._store_yielded(job, (self._note_value(job, one) for one in self._produced(value)))
        if job.item is not None:
            return self._store_items(job, [value])
        self._note_value(job._replace(feeds_a_map=False), value)  # a whole list has no earlier and later values
        self.handed_on.show()
        temporary = job.result_to == "caller"
        return Sealed(job.result, temporary, values.dump_result(value, Path(job.result), temporary=temporary))

    def _to_its_end(self, function: Callable[..., Any], *args: Any) -> Any:
        value = function(*args)
        value = self._await(value) if inspect.iscoroutine(value) else value
        self._leave_if_forked()
        return list(self._produced(value)) if inspect.isgenerator(value) or inspect.isasyncgen(value) else value

    def _note_value(self, job: Job, value: Any) -> Any:
        if self.noter and not (value is None or type(value) in (int, float, bool)):
            self.noter.note_returned(value)
        if job.feeds_a_map:
            self.handed_on.add(value)
        return value

    def _target(self, name: tuple[str, str] | None) -> Any:
        """What a request means when it has no function: the kept value, or one of its methods or attributes."""
        self._has_called |= name is None or name[0] == "call"
        if name is None:
            return self._kept
        if name[0] == "call":
            return getattr(self._kept, name[1])
        return lambda: (True, None) if callable(found := getattr(self._kept, name[1])) else (False, found)

    def _store_items(self, job: Job, items: list[Any]) -> Sealed:
        for value in items:
            self._note_value(job, value)
        self.handed_on.show()
        return self._add_to_spool(job, items)

    def _add_to_spool(self, job: Job, items: list[Any]) -> Sealed:
        self._spool = self._spool or spool.Writer(Path(job.result))
        return Sealed(job.result, locations=list(map(self._spool.add, items)))

    def _store_yielded(self, job: Job, produced: Iterator[Any]) -> Sealed:
        if job.result_to != "spool":
            spool.dump_all(produced, Path(job.result), self._pace(job))
            return Sealed(job.result, job.result_to == "caller")
        spool.dump_all(produced, draft := Path(f"{job.result}-yielded"))
        try:
            return self._add_to_spool(job, [values.load_result(draft)])
        finally:
            values.remove(draft)

    def _pace(self, job: Job) -> spool.Pace | None:
        if not (self._watch_writing and job.limit_file):
            return None
        is_complete = self._watch_writing(job)
        return spool.Pace(job.limit_file, lambda: is_complete(self.handed_on.waiting()) and self.handed_on.show())

    def _produced(self, generator: Any) -> Iterator[Any]:
        yield from generator if inspect.isgenerator(generator) else self._stepping(generator)
        self._leave_if_forked()

    def _stepping(self, generator: AsyncGenerator[Any, Any]) -> Iterator[Any]:
        end = object()
        while (value := self._await(anext(generator, end))) is not end:
            yield value

    def _await(self, awaitable: Awaitable[Any]) -> Any:
        import asyncio

        async def wait() -> Any:
            return await awaitable

        self._runner = self._runner or asyncio.Runner()
        return self._runner.run(wait())

    def _leave_if_forked(self) -> None:
        if os.getpid() != self._pid:  # a fork made by the stage has run past the end of its function
            os._exit(0)


def run_to_the_end(value: Any) -> Any:
    """What a worker would make of a function's return value, in this process."""
    jobs = Jobs(lambda: None)
    with contextlib.closing(jobs):
        return jobs._to_its_end(lambda: value)
