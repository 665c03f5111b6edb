"""Take a map to its end: feed its items to the workers, and then pass all their values through the gate at once."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vacate_monitors.verdict import Judgement, Verdict
from vacate_stages import reach
from vacate_stages.messages import Inherited
from vacate_stages.transport import values

from ..._errors import StageError, VacateError
from ..._leases import devices, history
from ..._report import Report, Seconds, Status
from .. import direct, request, scheduler_signals
from ..admission.deadlocks import DeadlockGuard
from ..cancel import Cancel, Level
from ..context import RunContext
from ..gate import Destination, Gate, Outcome
from ..randomness import Streams
from ..request import Request
from ..running import diagnosis
from ..spec import StageSpec
from ..worker_exit import WorkerExit, worst_of
from .item_queue import POLL_SECONDS, Item, ItemQueue
from .progress import Progress
from .results import Results
from .streams import Reader, UpstreamFailed
from .workers import Workers, report_of

_ENDLESS = (itertools.repeat, itertools.count, itertools.cycle)
_NO_WORKER = Judgement(Verdict.NO_GPU, "no GPU was used or checked, since there were no items")


@dataclass(frozen=True)
class MapOptions:
    concurrency: int | None
    return_exceptions: bool
    batch_size: int | None = None
    lazy: bool = False
    keep_going: bool = False  # a failed item fails the map only once the others are done


def call(
    spec: StageSpec,
    iterables: Sequence[Iterable[Any]],
    kwargs: Mapping[str, Any],
    options: MapOptions,
    context: RunContext,
) -> Outcome:
    """A map that is called directly."""
    home = direct.new_home(spec)
    with contextlib.closing(direct.new_scratch(spec)) as scratch, contextlib.closing(Streams()) as streams:
        inherited = request.inherit(spec)._replace(generators=streams.starts({}, ""))
        first = Request.write(spec, loading(spec, kwargs), inherited, scratch.path, home / "files", temporary=True)
        context = dataclasses.replace(context, on_queued=scratch.guard)
        with context.cancel.deferring_signals(), contextlib.closing(Results(scratch.path, temporary=True)) as results:
            outcome = MapRun(spec, first, options, results, direct.SaveWithheld(home), context, streams).take(iterables)
        sealed = outcome.published and outcome.published._replace(lazy=options.lazy)
        return dataclasses.replace(outcome, published=sealed).opened()


def loading(spec: StageSpec, kwargs: Mapping[str, Any]) -> request.Call:
    """A worker's first job. Its value is what each item is given to."""
    return functools.partial, (spec.function,), kwargs


class MapRun:
    """One run of a map. The thread that calls `take` reads the items, and gets any failure as an outcome."""

    def __init__(
        self,
        spec: StageSpec,
        first: Request,
        options: MapOptions,
        results: Results,
        destination: Destination,
        context: RunContext,
        streams: Streams,
        place: str = "",
    ) -> None:
        """`place` tells this map from others that share the `streams`."""
        self._streams, self._place = streams, place
        streams.claim(first.generators, place)
        spec = dataclasses.replace(spec, one_to_a_gpu=options.concurrency is None)
        self._spec, self._first, self._results, self._outer = spec, first, results, context
        self._gate, self._cancel = Gate(spec.options, destination), Cancel(context.cancel)
        self._gate.files_elsewhere = results.recalled_files
        self._most = options.concurrency or _one_for_each_gpu(spec, context)
        self._items = ItemQueue(self._most, self._cancel, may_send_ahead=self._most == 1 and not spec.options.timeout)
        self._progress = Progress(context.emit, None)
        context = dataclasses.replace(context, cancel=self._cancel, progress=lambda: self._progress.latest)
        self._workers = Workers(
            spec, self._items, results, self._gate, context, options.return_exceptions, options.keep_going
        )
        self._readers: list[Reader] = []
        self._batch_size = options.batch_size
        self._batch: dict[int, tuple[Any, ...]] = {}  # the items that wait for it to fill, by index
        self._unsent = 0  # items that could not be pickled
        self._read_all, self._lenient = False, options.return_exceptions

    def take(self, iterables: Sequence[Iterable[Any]]) -> Outcome:
        pin = DeadlockGuard(self._workers.leases)
        try:
            self._progress.total = next((len(one) for one in iterables if isinstance(one, Sized)), None)
            self._readers, unfinished = [one for one in iterables if isinstance(one, Reader)], None
            try:
                self._feed(_side_by_side(self._spec, iterables))
            except UpstreamFailed as error:  # the items that it has are still finished, for the next run to reuse
                unfinished = error
            for reader in self._readers:
                reader.close()
            pin.close()
            self._items.close()
            for thread in self._workers.threads:
                while thread.is_alive():
                    thread.join(POLL_SECONDS)
                    self._tell()
            self._tell(last=True)
            if unfinished:
                raise unfinished
        except BaseException as error:
            self._workers.stop(error)
        finally:
            pin.close()
            for thread in self._workers.threads:
                while thread.is_alive():
                    thread.join(POLL_SECONDS)  # a signal that another thread takes would not wake us
        return self._outcome()

    def _feed(self, items: Iterator[tuple[Any, ...]]) -> None:
        index, signals, stream = 0, self._outer.cancel, self._results.stream
        while not self._cancel.level:
            self._tell()
            if not self._batch and (not self._items.has_room() or (stream and not stream.has_room_for(index))):
                continue
            if self._readers and not all(one.is_ready() for one in self._readers):
                continue
            try:
                signals.lets_signals_through = self._first.temporary
                item = next(items, None)
            finally:
                signals.lets_signals_through = False
            if item is None:
                self._send_batch()
                self._progress.total, self._read_all = index, True
                return
            if self._results.recall(index, item):
                self._progress.reused += 1
                if not reach.ATOMS.issuperset(map(type, item)):  # a later item must not repeat its numbers
                    self._streams.claim(values.survey(item).generators, (self._place, index))
            elif self._batch_size:
                self._batch[index] = item
                if len(self._batch) == self._batch_size:
                    self._send_batch()
            else:
                self._send([index], item)
            index += 1
        self._workers.stop(None)

    def _send_batch(self) -> None:
        batch, self._batch = self._batch, {}
        if batch:
            self._send(list(batch), tuple(map(list, zip(*batch.values(), strict=True))))

    def _send(self, rows: list[int], item: tuple[Any, ...]) -> None:
        """With `batch_size`, the `item` has a list for each argument."""
        spec, first, index = self._spec, self._first, rows[0]
        path = Path(f"{first.inputs}-item-{index}")
        try:
            written = request.write(
                spec, (None, item, {}), path, index, borrow=first.temporary, called=spec.function, placed=first.placed
            )
        except StageError as error:
            if len(rows) > 1:  # so that only the row that cannot be pickled fails
                for half in (slice(len(rows) // 2), slice(len(rows) // 2, None)):
                    self._send(rows[half], tuple(one[half] for one in item))
                return
            self._unsent += 1
            return self._workers.fail_item(index, error)
        starts = self._streams.starts({**first.generators, **written.pickler.generators}, (self._place, index))
        part = slice(0, len(rows)) if self._batch_size else None
        self._items.add(Item(rows, written.request, spec.options.retries, Inherited(None, starts), part))
        if len(self._workers.threads) < min(self._most, self._items.added - self._items.finished):
            libraries = request.all_libraries(first.libraries, written.libraries(None))
            self._workers.add(dataclasses.replace(first, libraries=libraries))

    def _tell(self, *, last: bool = False) -> None:
        for reader in self._readers if self._progress.total is None else ():
            self._progress.total = self._progress.total or reader.stream.total
        if self._results.stream:
            self._results.stream.total = self._progress.total
        self._progress.failed = self._workers.failed_items
        self._progress.tell(self._items.finished_rows + self._unsent, last=last)

    def _outcome(self) -> Outcome:
        spec, workers = self._spec, self._workers
        workers.settle()
        self._streams.drawn.update(*(one.drawn for one in workers.endings))
        error, whole = workers.failure, self._read_all and self._items.finished == self._items.added
        if error is None and not whole and self._cancel.level is Level.DRAIN:
            error = self._cancel.interruption or scheduler_signals.terminated()
        if not workers.endings and (error or not whole):
            skipped = Outcome(Report(stage=spec.name, status=Status.SKIPPED, kind="map"))
            return Outcome.never_ran(spec.name, error, "map") if error else skipped
        ending = self._together()
        if error is None and not whole and self._gate.lets_through(ending.judgement):
            error = self._cancel.interruption or InterruptedError(f"{spec.who} was stopped")
        try:
            sealed = (
                self._results.seal(return_exceptions=self._lenient)
                if whole and error is None
                else self._results.unfinished()
            )
        except OSError as cause:
            sealed, error = None, diagnosis.of_system(spec, "finished, but its outputs could not be stored", cause)
        if workers.failed_items and error is None and (path := self._gate.publish_to):
            self._gate.publish_to = None
            text = f"{workers.failed_items} of the items of {spec.who} failed, so {path} keeps its last version."
            ending = dataclasses.replace(ending, warnings=[*ending.warnings, text])
        outcome = self._gate.decide(dataclasses.replace(ending, sealed=sealed, error=error))
        if workers.failed_item is not None and not isinstance(error, VacateError):
            text = f"{outcome.report.error} (item {workers.failed_item})"
            outcome = dataclasses.replace(outcome, report=dataclasses.replace(outcome.report, error=text))
        withheld = outcome.report.status is Status.WITHHELD
        each = [dataclasses.replace(one, report=report_of(one, withheld)) for one in workers.endings]
        for one in each:
            history.add(one.report, is_final=not one.is_left_to_next)
        return dataclasses.replace(outcome, workers=each, timeline=None)

    def _together(self) -> WorkerExit:
        """The map as one stage, from its first worker's wait to its last one's verdict."""
        endings, files = sorted(self._workers.endings, key=lambda one: not one.lost), self._first.output_dir
        nothing = Report(
            stage=self._spec.name, status=Status.SUCCEEDED, verdict=Verdict.NO_GPU, evidence=_NO_WORKER.sentence
        )
        ending = worst_of(
            [*self._results.earlier_endings(), *endings] or [WorkerExit(nothing, _NO_WORKER, [])],
            "after one of its workers, ",
        )
        seconds = Seconds()
        if spans := [(one.timeline["began"], one.report.seconds) for one in endings if one.timeline]:
            (began, first), last = min(spans, key=lambda span: span[0]), spans[-1][1]
            length = max(at + sum(filter(None, phases.values())) for at, phases in spans) - began
            run = length - sum(filter(None, (first.queued, first.start, last.teardown, last.release)))
            seconds = Seconds(first.queued, first.start, max(0.0, run), last.teardown, last.release)
        report = dataclasses.replace(
            ending.report,
            status=Status.REUSED if self._progress.reused and not endings else Status.SUCCEEDED,
            seconds=seconds,
            output_dir=files if os.path.isdir(files) else None,
            kind="map",
            calls=self._items.finished_rows + self._unsent + self._progress.reused,
        )
        return dataclasses.replace(ending, report=report)


def _side_by_side(spec: StageSpec, iterables: Sequence[Iterable[Any]]) -> Iterator[tuple[Any, ...]]:
    """The items, or an error if one iterable ends before another. One that repeats for ever fits any length."""
    end = object()
    iterators = [iter(one) for one in iterables]
    finite = [at for at, one in enumerate(iterators) if not isinstance(one, _ENDLESS) or operator.length_hint(one)]
    for index in itertools.count():
        item = tuple(next(one, end) for one in iterators)
        if not any(one is end for one in item):
            yield item
        elif all(item[at] is end for at in finite):
            return
        else:
            raise ValueError(
                f"the map of {spec.who} was given an iterable that ended after {index} items, and another that has "
                "more. Make them equally long, or put what every item shares in kwargs."
            )


def _one_for_each_gpu(spec: StageSpec, context: RunContext) -> int:
    with contextlib.suppress(VacateError):  # the first worker meets it again, and reports it
        if context.executor:
            return context.executor.workers_for(spec)
        choice = devices.choose(context.driver, spec.who, spec.options, spec.options.environment())
        return max(1, len({device.memory_id for device in choice.devices}) // max(1, spec.options.gpus))
    return 1
