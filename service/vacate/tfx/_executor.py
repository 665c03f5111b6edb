"""The executor that TFX calls. It runs the real one as a stage, and returns only after verified release."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
from tfx.dsl.components.base import base_executor
from tfx.dsl.io import fileio
from tfx.utils import import_utils

from vacate_stages.frameworks import beam as embedded
from vacate_stages.messages import Sealed

from .._core import direct
from .._core.spec import StageSpec
from .._core.worker_exit import WorkerExit
from .._errors import StageError
from .._options import Options
from .._store.files import from_json
from .._store.journal import Journal
from .._store.workspace import Workspace
from . import _launchers

FLAG = "--vacate_executor="

Artifacts = dict[str, list[Any]]


@dataclass(frozen=True)
class Plan:
    executor: type
    class_path: str
    own: dict[str, Any] = dataclasses.field(default_factory=dict)
    inherited: dict[str, Any] = dataclasses.field(default_factory=dict)

    def options(self) -> Options:
        given = {name: value for name, value in (self.inherited | self.own).items() if name != "workspace"}
        options = Options().changed(given)
        return dataclasses.replace(options, preload=("tfx", *(options.preload or ())))

    def settled(self) -> "Settings":
        return Settings(1, self.options(), str((self.inherited | self.own).get("workspace", ".vacate")))


class Settings(msgspec.Struct):
    """What travels in a compiled pipeline."""

    format: Literal[1]
    options: Options
    workspace: str

    def spec(self, executor: type, node: str, pipeline: str = "") -> StageSpec:
        return StageSpec(_execute, self.options.name or node, self.options, code=(pipeline, node, executor))


# Those of a notebook cannot be imported. They go by the names of the pipeline, the node and the class.
classes: dict[tuple[str, ...], type] = {}


def without_our_flag(flags: Iterable[str] | None) -> list[str]:
    return [flag for flag in flags or () if not flag.startswith(FLAG)]


class IsolatedExecutor(base_executor.BaseExecutor):  # type: ignore[misc]
    plan: Plan | None = None

    def __init__(self, context: Any = None) -> None:
        self._context = context  # what a Beam executor does at this point belongs in the worker

    def Do(self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: dict[str, Any]) -> Any:
        launch = _launchers.current(self._context)
        executor, settings = (self.plan.executor, self.plan.settled()) if self.plan else self._compiled(launch)
        options, journal = settings.options, _journal(Path(settings.workspace).absolute(), launch.pipeline, launch.run)
        self._context.extra_flags = without_our_flag(self._context.extra_flags)

        folders = [one.uri for artifacts in output_dict.values() for one in artifacts if options.retries]
        fresh = [folder for folder in folders if fileio.isdir(folder) and not fileio.listdir(folder)]
        arguments = executor, self._context, input_dict, output_dict, exec_properties, fresh
        outcome = direct.call(
            settings.spec(executor, launch.node, launch.pipeline), arguments, {}, _Artifacts(output_dict)
        )
        journal.keep_by_name(launch.node, launch.upstream, outcome.report, outcome.timeline)
        launch.record(outcome.report)
        returned, outputs, properties = outcome.result().value
        exec_properties.update(properties)
        for key, artifacts in outputs.items():
            # InteractiveContext's channels hold these very objects.
            for position, (ours, theirs) in enumerate(zip(output_dict.get(key, ()), artifacts, strict=False)):
                vars(ours).update(vars(theirs))
                artifacts[position] = ours
            output_dict.setdefault(key, [])[:] = artifacts
        return returned

    def _compiled(self, launch: _launchers.Launch) -> tuple[type, Settings]:
        settings = from_json(_launchers.attached_to(self._context).encode(), Settings)
        paths = [flag.removeprefix(FLAG) for flag in self._context.extra_flags or () if flag.startswith(FLAG)]
        if settings is None or not paths:
            raise StageError(f"{launch.node} was compiled by another release of vacate. Compile the pipeline again.")
        known = classes.get((launch.pipeline, launch.node, paths[0]))
        return known or import_utils.import_class_by_path(paths[0]), settings


@functools.lru_cache(maxsize=64)
def _journal(workspace: Path, pipeline: str, _run: str) -> Journal:
    return Journal(Workspace(workspace), [pipeline])


class _Artifacts(direct.DropWithheld):
    """The destination of a component's outputs. TFX itself publishes them, once the executor returns."""

    def __init__(self, outputs: Artifacts) -> None:
        self._outputs = outputs

    def withhold(self, sealed: Sealed, ended: WorkerExit) -> Sequence[str]:
        """TFX removes a failed execution's folders, and fails if they are missing."""
        kept = []
        for artifact in (one for artifacts in self._outputs.values() for one in artifacts):
            if not artifact.is_external and fileio.exists(artifact.uri):
                kept.append(f"{artifact.uri.rstrip('/')}-withheld")
                fileio.rename(artifact.uri, kept[-1], overwrite=True)
                fileio.makedirs(artifact.uri)
        return kept


def _execute(
    executor: type, context: Any, inputs: Artifacts, outputs: Artifacts, properties: dict[str, Any], fresh: list[str]
) -> Any:
    for folder in filter(fileio.listdir, fresh):  # an attempt that crashed has written there
        fileio.rmtree(folder)
        fileio.makedirs(folder)

    def work() -> Any:
        return executor(context).Do(inputs, outputs, properties), outputs, properties

    uses_processes = embedded.prepare(getattr(context, "beam_pipeline_args", None) or ())
    return embedded.run_watched(work) if uses_processes else work()
