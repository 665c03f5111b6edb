"""Run a map as a step of a graph, and reuse its finished items one by one."""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from vacate_monitors.baseline import DeviceBaseline
from vacate_monitors.verdict import Judgement, Verdict
from vacate_stages.messages import VALUE_FILE, Sealed
from vacate_stages.reads import states
from vacate_stages.transport import spool, values

from .._core.cancel import Level
from .._core.context import RunContext
from .._core.gate import Gate, Outcome
from .._core.maps import mapping
from .._core.maps.results import Results
from .._core.maps.streams import Stream
from .._core.randomness import Streams
from .._core.request import Request
from .._core.spec import StageSpec
from .._core.worker_exit import WorkerExit
from .._maps import check_iterables
from .._report import Report, Status, report_from_dict
from .._store import items
from .._store.workspace import FORMAT, MAP_FILE, Manifest
from . import draws, reads
from .destination import WorkspaceDestination, as_published, can_be_judged, reuse, verified_again
from .keys import Key, Keys

_POLL_SECONDS = 0.02


@dataclasses.dataclass(frozen=True)
class MapTask:
    spec: StageSpec
    options: mapping.MapOptions
    destination: WorkspaceDestination
    keys: Keys
    shelved: set[str] | None  # the attempts that had a manifest when the run began; None unless it resumes
    streams: Streams
    stream: Stream | None  # by which other maps read its values as they come

    def run(self, read_iterables: Callable[[], list[Any]], request: Request, context: RunContext) -> Outcome:
        spec, folder = self.spec, request.folder
        with contextlib.closing(_RememberedResults(folder, self)) as results:
            try:
                check_iterables(spec, iterables := read_iterables())
                if self.shelved is not None and (held := results.find_earlier(spec, context, self.shelved)):
                    return Gate(spec.options, results).decide(held)
                request = dataclasses.replace(request, keep_open=(*request.keep_open, results.log.lock.fd))
                run = mapping.MapRun(
                    spec, request, self.options, results, results, context, self.streams, self.destination.slot
                )
                outcome = run.take(iterables)
                if not (results.same and outcome.published):
                    return outcome
                return reuse(
                    as_published(spec).with_options(publish_to=None), results.same, results.destination(), context
                )
            finally:
                if results.computed and not results.shelved:
                    with contextlib.suppress(OSError):
                        reads.settle(folder, self.destination.env)
                        results.log.sync()
                if not (results.computed or results.shelved or os.path.isdir(request.output_dir)):
                    shutil.rmtree(folder, ignore_errors=True)


@dataclasses.dataclass
class _Earlier:
    """An earlier attempt at the same map."""

    folder: Path
    endings: dict[int, WorkerExit]  # of the workers whose items may be used
    spools: dict[int, tuple[int, int]] = dataclasses.field(default_factory=dict)  # our number for each, and its size


class _RememberedResults(Results):
    """It is also the map's destination, since the key of the whole is known only once all items have been read."""

    next_step = WorkspaceDestination.next_step

    def __init__(self, folder: Path, task: MapTask) -> None:
        super().__init__(folder, temporary=False, stream=task.stream)
        destination, keys, self._is_batched = task.destination, task.keys, task.options.batch_size is not None
        self.log = items.ItemLog(folder, items.Header(FORMAT, destination.key.id, time.time()))
        self.computed = self.shelved = False
        self.same: Manifest | None = None  # a published result that stands for this one
        self._destination, self._keys, self._run = destination, keys, destination.run
        self._all_keys = hashlib.sha256(destination.key.id.encode())
        self._all_items = hashlib.sha256()
        self._refers = set(destination.key.refers)
        self._unfinished: dict[int, bytes | None] = {}  # the keys of the items that are being computed
        self._stored: dict[bytes, list[tuple[_Earlier, items.Line]]] = {}  # the next to be used comes last
        self._used: dict[tuple[Path, int], WorkerExit] = {}  # by attempt and worker
        self._recalled_jobs: set[tuple[Path, int]] = set()  # the rows of a batch share one folder
        self._origins = 0
        self._earlier_keys: dict[Path, set[bytes]] = {}  # of the items that each earlier attempt computed
        self._own_keys: set[bytes] = set()  # those of ours that an earlier attempt had
        self._all_recalled = True

    def find_earlier(self, spec: StageSpec, context: RunContext, shelved: set[str]) -> WorkerExit | None:
        """Read the earlier attempts, and verify the workers that had no verdict. Gives one that is still not clear."""
        gate, superseded = Gate(spec.options, self), False
        attempts = items.attempts_of(self._run.workspace, self._destination.key.id, self.folder.name)
        # Of two overlapping runs, the one whose result stands comes first, so that its dependants keep their keys.
        for folder, header in sorted(attempts, key=lambda one: one[1].finished and one[0].name not in shelved):
            with contextlib.suppress(FileNotFoundError):  # `vacate gc` has just removed it
                if items.is_running(folder):
                    continue
                while items.has_live_workers(folder):  # their caller was killed, so they are being ended
                    if context.cancel.level >= Level.STOP:
                        return None
                    time.sleep(_POLL_SECONDS)
                earlier, lines = _Earlier(folder, {}), list(items.lines_in(folder, header))
                self._earlier_keys[folder] = keys = {line.key for line in lines}
                self._stored |= {key: [] for key in keys - self._stored.keys()}
                changes = reads.Changes(folder / states.FILE, self._destination.env)
                by_worker = itertools.pairwise(sorted(lines, key=lambda line: line.worker))
                in_order = all(one.index <= later.index for one, later in by_worker if one.worker == later.worker)
                lines = [line for line in lines if not changes.reach(line.worker, line.index, in_order=in_order)]
                useful = {line.worker for line in lines}
                for note in items.workers_in(folder).values():
                    if note.worker in useful and (note.waived or not (superseded and note.baselines)):
                        if (ending := _ending_of(note, folder, spec, context)) and not gate.lets_through(
                            ending.judgement
                        ):
                            return dataclasses.replace(ending, sealed=Sealed(str(folder / VALUE_FILE)))
                        earlier.endings |= {note.worker: ending} if ending else {}
                for line in sorted(lines, key=lambda line: line.index):
                    if line.worker in earlier.endings:
                        self._stored.setdefault(line.key, []).append((earlier, line))
                superseded |= header.finished
        for choices in self._stored.values():
            choices.reverse()
        return None

    def recall(self, index: int, item: tuple[Any, ...]) -> bool:
        key, refers = self._keys.of_item(item)
        if key and self._is_batched:  # the function then gets a list, and may well give another value
            key = hashlib.sha256(b"in a batch" + key).digest()
        key = key and key[: items.KEY_BYTES]
        for digest in (self._all_keys, self._all_items):
            digest.update(key or os.urandom(items.KEY_BYTES))
        self._refer_to(refers)
        choices = self._stored.get(key or b"", [])
        if key and key in self._stored:
            self._own_keys.add(key)
        while choices:  # equal items each have a value of their own
            if self._take_over(index, *choices.pop()):
                return True
        self._unfinished[index], self._all_recalled = key, False
        return False

    def _take_over(self, index: int, earlier: _Earlier, line: items.Line) -> bool:
        try:
            if line.files != items.NO_FILES and line.files != items.state_of(f"{earlier.folder}/files/{line.index}"):
                return False
            if line.spool not in earlier.spools:
                path = values.part(earlier.folder / VALUE_FILE, spool.FIRST_SPOOL_PART + line.spool)
                if path.exists():
                    self._refer_to({earlier.folder.name})  # from here on, `vacate gc` leaves it alone
                    draws.note(self.folder, draws.of(earlier.folder))
                with path.open("rb") as file:
                    sound = file.read(len(spool.HEADER)) == spool.HEADER
                earlier.spools[line.spool] = (self.new_spool(path), path.stat().st_size) if sound else (0, 0)
        except FileNotFoundError:
            return False
        number, size = earlier.spools[line.spool]
        if line.offset + line.length > size:
            return False
        self.place(index, number, (line.offset, line.length))
        if line.files != items.NO_FILES and (earlier.folder, line.index) not in self._recalled_jobs:
            self._recalled_jobs.add((earlier.folder, line.index))
            self.recalled_files[str(index)] = earlier.folder / "files" / str(line.index)
        self._used[earlier.folder, line.worker] = earlier.endings[line.worker]
        self._note_origin(index, earlier.folder, line.index)
        return True

    def _note_origin(self, index: int, attempt: Path, index_there: int) -> None:
        origin = hashlib.blake2b(f"{index} {attempt.name} {index_there}".encode(), digest_size=7)
        with self._lock:
            self._origins ^= int.from_bytes(origin.digest())

    def _refer_to(self, attempts: set[str]) -> None:
        if new := attempts - self._refers:
            self._refers |= new
            self._run.claim(sorted(new))
            self._run.note_refers(self.folder.name, sorted(self._refers))

    def checkpoint_name(self, index: int) -> str:
        return f"{index}-{(self._unfinished[index] or self.folder.name.encode()).hex()}"

    def earlier_endings(self) -> Sequence[WorkerExit]:
        return list(self._used.values())

    def worker_started(self, worker: int, baselines: list[DeviceBaseline]) -> None:
        items.note_worker(self.folder, items.WorkerNote(worker, baselines))

    def item_done(self, index: int, job: int, worker: int, number: int, location: spool.Location) -> None:
        self.place(index, number, location)
        self._note_origin(index, self.folder, job)
        self.computed = True
        if key := self._unfinished[index]:
            self.log.add(items.Line(key, items.state_of(f"{self.folder}/files/{job}"), job, *location, number, worker))

    def take_back(self, index: int, job: int) -> None:
        self._note_origin(index, self.folder, job)  # a second time undoes the first

    def forget(self, index: int) -> None:
        self._unfinished.pop(index, None)

    def worker_ended(self, worker: int, ending: WorkerExit, *, spoiled: bool) -> None:
        draws.note(self.folder, ending.drawn)
        baselines = [] if ending.judgement.clear else ending.baselines
        items.note_worker(
            self.folder, items.WorkerNote(worker, baselines, ending.report.to_dict(), ending.judgement, spoiled)
        )

    def destination(self) -> WorkspaceDestination:
        key = self._destination.key
        subject = hashlib.sha256(key.subject.encode() + self._all_items.digest()).hexdigest()
        return dataclasses.replace(
            self._destination, key=Key(self._all_keys.hexdigest()[:40], key.parts, key.refers, None, subject)
        )

    def publish(self, sealed: Sealed, ended: WorkerExit) -> None:
        workspace, destination = self._run.workspace, self.destination()
        workspace.manifest_path("withheld", self._destination.key.id).unlink(missing_ok=True)
        for folder in {self.folder, *(folder for folder, _ in self._used)} if ended.baselines else ():
            for note in items.workers_in(folder).values():
                if note.baselines and (folder == self.folder or (folder, note.worker) in self._used):
                    items.note_worker(folder, msgspec.structs.replace(note, waived=True))
        # Keeping the earlier result keeps the keys of the stages that depend on it.
        if self._all_recalled and (
            same := workspace.read(workspace.manifest_path("published", destination.key.id), Manifest)
        ):
            self._run.claim([same.attempt])
            header = workspace.read(workspace.folder(same.attempt) / MAP_FILE, items.Header)
            if header and header.origins == self._origins and workspace.is_whole(same):
                self.same = same
                return
        self.log.finish(self._origins, [one.name for one, keys in self._earlier_keys.items() if keys <= self._own_keys])
        destination.publish(sealed, ended)
        self.shelved = True

    def withhold(self, sealed: Sealed, ended: WorkerExit) -> Sequence[Path]:
        self._run.claim([sealed.folder.name])
        return self._destination.withhold(sealed, ended)

    def close(self) -> None:
        super().close()
        self.log.close()


def _ending_of(note: items.WorkerNote, folder: Path, spec: StageSpec, context: RunContext) -> WorkerExit | None:
    """How a stored worker ended, verified again if need be. None if its items must be computed again."""
    judgement = note.judgement or Judgement(Verdict.NO_GPU, "no GPU was used or checked")
    if note.report:
        report = report_from_dict(note.report)
    else:  # its caller was killed
        devices, evidence = tuple(one.uuid for one in note.baselines), judgement.sentence
        report = Report(
            stage=spec.name,
            status=Status.REUSED,
            verdict=Verdict.NO_GPU,
            evidence=evidence,
            devices=devices,
            kind="map",
        )
    spec, stored = as_published(spec) if note.waived else spec, WorkerExit(report, judgement, note.baselines)
    if note.spoiled or not can_be_judged(stored, spec.options, context.driver):
        return None
    ending = verified_again(spec, stored, context)
    if note.baselines and ending.judgement.clear:
        items.note_worker(folder, items.WorkerNote(note.worker, [], ending.report.to_dict(), ending.judgement))
    return dataclasses.replace(ending, judgement=dataclasses.replace(ending.judgement, waived=note.waived))
