"""Bring one step of a graph to its end: reuse what is stored, or run it, and shelve the outputs."""

import contextlib
import dataclasses
import functools
import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vacate_monitors import drivers
from vacate_stages.messages import VALUE_FILE
from vacate_stages.reads import states
from vacate_stages.transport import values

from .._core.context import Executor, RunContext
from .._core.gate import Outcome
from .._core.maps import mapping
from .._core.maps.streams import Reader, Stream
from .._core.request import Call, Request, all_libraries
from .._core.running import retry_loop
from .._core.spec import StageSpec
from .._errors import StageError
from .._events import ALSO_AN_EVENT, log
from .._nodes import BoundCall, Node, keys_of, whole_of
from .._report import Status
from .._store.checkpoints import Checkpoint
from .._store.scratch import Scratch
from .._store.workspace import REFERS_FILE, SHELVES, GraphRun, Manifest
from . import draws, overlap, reads
from .constants import Constants
from .destination import WorkspaceDestination, as_published, can_be_judged, exit_in, reuse
from .graph import Graph, Step, with_values
from .inheritance import Inheritance
from .keys import Key, Keys
from .maps import MapTask


@dataclass(frozen=True)
class Task:
    attempt: str
    note: str  # for the user: what is reused, or why not
    work: Callable[[RunContext], Outcome]


class Tasks:
    def __init__(
        self,
        graph: Graph,
        run: GraphRun,
        resume: bool,
        keep_going: bool,
        driver: drivers.Driver,
        executor: Executor | None,
    ) -> None:
        self.executor, self.syncs = executor, run.syncs
        self.published: dict[Node[Any], Outcome] = {}
        self._run, self._workspace, self._resume, self.driver = run, run.workspace, resume, driver
        self.streams: dict[Step, Stream] = {}  # of the running steps that maps may read as they go
        self.unloadable: set[Node[Any]] = set()  # reused results that have failed to open
        self._discarded: set[Node[Any]] = set()
        manifests = [manifest for _, manifest in run.workspace.manifests()] if resume else []
        self._earlier = {manifest.slot: manifest.parts for manifest in manifests}
        self._latest_attempts = {manifest.slot: manifest.attempt for manifest in manifests}
        self._shelved, self._keep_going = {manifest.attempt for manifest in manifests}, keep_going
        self._inheritance = Inheritance(graph)
        self._graph, self._keys = graph, Keys(graph, run.workspace.root, self._inheritance.settings)
        self._scratch = Scratch()  # arguments can hold credentials, so they stay out of the workspace
        self._scratch.guard()
        self._constants = Constants(
            {} if executor else graph.shared, self._scratch.path / "constants"
        )  # no node sees those

    def close(self) -> None:
        for sealed in filter(None, (one.published for one in self.published.values())):
            self._inheritance.streams.drawn.update(draws.of(sealed.folder))
        self._inheritance.close()
        self._scratch.close()

    def note_unloadable_inputs(self, step: Step, error: BaseException) -> bool:
        """Whether the step has failed for want of a stored result, which can be computed again."""
        for source in (one for one in step.inputs if one.node in self.published):
            if isinstance(error, StageError) and f"{values.CANNOT_OPEN} {self._path_of(source)}:" in str(error):
                self._note_unloadable(source.node)
        return any(source.node in self.unloadable for source in step.inputs)

    def _note_unloadable(self, node: Node[Any]) -> None:
        if self.published[node].report.status is Status.REUSED and node not in self._discarded:
            self.unloadable.add(node)

    def discard_unloadable(self) -> list[Step]:
        """Mark the stored results that could not be loaded, so that they are not reused."""
        nodes, self.unloadable = self.unloadable, set()
        self._discarded |= nodes
        return [self._graph.steps[node] for node in nodes]

    def prepare(self, step: Step) -> Task:
        """Call it in the user's thread, since it reads the user's objects."""
        if step.call.map:
            return self._prepare_map(step)
        spec, args, kwargs, _ = step.call
        key = self._key(step)
        destination, note = WorkspaceDestination(self._run, step.slot, key, spec.options.environment()), ""
        if self._resume:
            stored = self._find(step, key)
            if not isinstance(stored, str):
                attempt = stored[1].attempt
                log.info("vacate: stage %r is reused from %s", step.name, self._workspace.folder(attempt))
                return Task(attempt, "reusing its stored result", functools.partial(reuse, *stored, destination))
            note = f"not reused: {stored}"
            level = logging.WARNING if step.slot in self._earlier else logging.INFO
            log.log(level, "vacate: %s is %s", spec.who, note, extra=ALSO_AN_EVENT)
        request = self._new_attempt(step, key, (spec.function, args, kwargs))
        if self._open_stream(
            step, request.folder, limit_file := request.inputs.with_name(f"{request.inputs.name}-limit")
        ):
            request = dataclasses.replace(request, limit_file=str(limit_file))
        return Task(
            request.folder.name,
            note,
            functools.partial(
                self._with_checkpoint, spec, key, request, functools.partial(_compute, spec, destination)
            ),
        )

    def _prepare_map(self, step: Step) -> Task:
        """Its key leaves out the items and where they come from, since each of them has a key of its own."""
        spec, iterables, kwargs, options = step.call
        assert options
        shared: list[Node[Any]] = []
        with_values([one for one in kwargs.values() if not self._graph.is_constant(one)], shared.append, parts=False)
        sources = [self._graph.steps[node] for node in dict.fromkeys(shared)]
        key = self._key(
            dataclasses.replace(step, node=Node(call := BoundCall(spec, (), kwargs)), call=call, inputs=sources)
        )
        key = key.for_map(step.slot)
        note, earlier = "", self._earlier.get(step.slot, key.parts)
        if self._resume and (key.doubt or key.differs_from(earlier)):
            note = f"not reused: {key.why_not(earlier)}"
            log.warning("vacate: stage %r is %s", step.name, note, extra=ALSO_AN_EVENT)
        request = self._new_attempt(step, key, mapping.loading(spec, kwargs))

        unfinished = {one.node: self.streams[one] for one in step.inputs if one.node not in self.published}
        readers = {
            at: Reader(unfinished[one]) for at, one in enumerate(iterables) if type(one) is Node and one in unfinished
        }

        def items() -> list[Any]:
            return [
                readers.get(at) or (one if self._graph.is_constant(one) else with_values(one, self.value_of))
                for at, one in enumerate(iterables)
            ]

        options = dataclasses.replace(options, keep_going=self._keep_going)
        task = MapTask(
            spec,
            options,
            WorkspaceDestination(self._run, step.slot, key, spec.options.environment()),
            self._keys,
            self._shelved if self._resume and step.node not in self._discarded else None,
            self._inheritance.streams,
            self._open_stream(step, request.folder),
        )

        def work(context: RunContext) -> Outcome:
            try:
                return self._with_checkpoint(spec, key, request, functools.partial(task.run, items), context)
            finally:
                for reader in readers.values():
                    reader.close()

        return Task(request.folder.name, note, work)

    def _open_stream(self, step: Step, folder: Path, limit_file: Path | None = None) -> Stream | None:
        # A network file system need not show another node's writes before their file is closed.
        if not self.executor and any(overlap.may_read_early(self._graph, one, step) for one in step.consumers):
            self.streams[step] = Stream(folder, limit_file)
        return self.streams.get(step)

    def can_begin(self, step: Step) -> bool:
        """Whether each of its inputs is published, or can be read as it goes."""
        waited_for = (one for one in step.inputs if one.node not in self.published)
        return all(one in self.streams and overlap.may_read_early(self._graph, step, one) for one in waited_for)

    def end_stream(self, step: Step) -> None:
        """Call it once the step has ended, and has been added to `published` if it has a result."""
        if stream := self.streams.pop(step, None):
            if step.node in self.published:
                stream.whole = functools.partial(self.value_of, step.node)
            else:
                stream.has_failed = True

    def _with_checkpoint(
        self,
        spec: StageSpec,
        key: Key,
        request: Request,
        work: Callable[[Request, RunContext], Outcome],
        context: RunContext,
    ) -> Outcome:
        checkpoint, finished = Checkpoint(self._workspace, None if key.doubt else key.id, resume=self._resume), False
        try:
            if reason := reads.take_over(checkpoint, request.folder, spec.options.environment()):
                log.warning("vacate: %s starts without its checkpoint, since %s", spec.who, reason)
            outcome = work(
                dataclasses.replace(request, checkpoint=checkpoint.folder, keep_open=(checkpoint.lock.fd,)), context
            )
            finished = outcome.published is not None or outcome.report.status is Status.WITHHELD
            if finished and checkpoint.folder.exists():  # it goes only once the result would outlive a power cut
                finished = self.syncs.wait() is None
            return outcome
        finally:
            checkpoint.close(finished=finished)
            for path in request.inputs.parent.glob(f"{request.inputs.name}*"):
                path.unlink(missing_ok=True)

    def value_of(self, node: Node[Any]) -> Any:
        try:
            return self.published[node].read()
        except StageError as error:
            if not isinstance(error.__cause__, MemoryError):  # computing it again would not help
                self._note_unloadable(node)
            raise

    def _path_of(self, step: Step) -> Path:
        sealed = self.published[step.node].published
        assert sealed
        return Path(sealed.path)

    def _key(self, step: Step) -> Key:
        upstream = [self._path_of(source).parent.name for source in step.inputs]
        return self._keys.of(step, upstream, [self._run.subjects.get(attempt, attempt) for attempt in upstream])

    def _new_attempt(self, step: Step, key: Key, call: Call) -> Request:
        folder = self._workspace.folder(self._run.new_attempt(step.name, key.refers))
        try:
            request = self._write_request(step, call, folder)
            return dataclasses.replace(
                request, watching=reads.watch(folder, key.texts, key.suffixes), feeds_a_map=overlap.feeds_a_map(step)
            )
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _find(self, step: Step, key: Key) -> tuple[StageSpec, Manifest] | str:
        """The stored result with the spec to judge it by, or the reason why there is none."""
        reason = key.why_not(self._earlier.get(step.slot, key.parts))
        if step.node in self._discarded:
            return "its stored result no longer loads"
        for shelf in SHELVES:
            if manifest := self._workspace.read(self._workspace.manifest_path(shelf, key.id), Manifest):
                self._run.claim([manifest.attempt, *key.refers])
                spec = as_published(step.call.spec) if shelf == "published" else step.call.spec
                log_path = self._workspace.folder(manifest.attempt) / states.FILE
                others = (
                    self._workspace.folder(attempt) / states.FILE
                    for other in self._graph.steps.values()
                    if other is not step and (attempt := self._latest_attempts.get(other.slot))
                )
                if self._workspace.may_be_lost(manifest):
                    reason = "its stored outputs were not yet on the disk when their run or their machine stopped"
                elif not self._workspace.is_whole(manifest):
                    reason = "its stored outputs are missing, changed or moved"
                elif changed := reads.Changes(log_path, spec.options.environment(), others=others).reason:
                    reason = changed
                elif not can_be_judged(exit_in(manifest), spec.options, self.driver):
                    reason = "its release was never verified, and cannot be now"
                else:
                    return spec, manifest
        return reason

    def _write_request(self, step: Step, call: Call, folder: Path) -> Request:
        inputs = {
            one.node: ("lazy result" if one.call.map and one.call.map.lazy else "result", str(self._path_of(one)))
            for one in step.inputs
            if one.node in self.published
        }
        found: list[frozenset[str] | None] = []

        def outside(value: object) -> tuple[Any, ...] | None:
            if type(value) is Node:
                whole = inputs.get(whole_of(value))
                return (*whole, keys_of(value), repr(value)) if whole and keys_of(value) else whole
            if stored := self._constants.find(value):
                found.append(stored.libraries)
                return "constant", str(stored.path)
            return None

        how = {"outside": outside} if inputs or self._constants.any() else {}  # it is called for every object
        inherited, held = self._inheritance.of(step), self._inheritance.held_by(step)
        request = Request.write(
            step.call.spec,
            call,
            inherited,
            folder,
            folder / "files",
            temporary=False,
            inputs=self._scratch.path / folder.name,
            code=held.code,
            **how,
        )
        return dataclasses.replace(
            request,
            libraries=all_libraries(request.libraries, *found),
            generators={**request.generators, **held.generators},
        )


def _compute(spec: StageSpec, destination: WorkspaceDestination, request: Request, context: RunContext) -> Outcome:
    outcome = retry_loop.run_once(spec, request, destination, context)
    with contextlib.suppress(OSError):
        reads.settle(request.folder, destination.env)  # for its checkpoint's sake, if it has failed
    if outcome.report.status in (Status.FAILED, Status.SKIPPED):  # only the files that it wrote can be of use
        with contextlib.suppress(OSError):
            for name in (VALUE_FILE, REFERS_FILE, states.FILE):
                values.remove(request.folder / name)
            os.rmdir(request.folder)
    return outcome
