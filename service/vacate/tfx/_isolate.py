"""Put our executor in place of a component's own.

TFX's runners import executors again by class path, and its cache key covers the whole executor
spec. So the spec names only our class and the real executor, and the options go beside it in the compiled node.
"""

import copy
import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar, Unpack

from tfx.dsl.components.base import base_beam_executor, base_component, base_executor, base_node, executor_spec
from tfx.orchestration import pipeline

from .._core.running import preloads
from .._options import StageOptions
from .._store.files import to_json
from . import _executor, _launchers
from ._executor import IsolatedExecutor, Plan

T = TypeVar("T")


def isolate(
    pipeline_or_component: T, /, *, workspace: str | os.PathLike[str] | None = None, **options: Unpack[StageOptions]
) -> T:
    """Isolate a component's executor, or every executor of a pipeline, and return what was given.

    A component's own options win over its pipeline's. Reports are kept in `workspace` (".vacate").
    """
    given: dict[str, Any] = {**options, **({} if workspace is None else {"workspace": Path(workspace).absolute()})}
    whole = isinstance(pipeline_or_component, pipeline.Pipeline)
    plans: list[tuple[Any, Plan]] = []
    for component in _components(pipeline_or_component) if whole else [pipeline_or_component]:
        plan = _plan_of(component)
        changes: dict[str, Any] = {"inherited": plan.inherited | given} if whole else {"own": plan.own | given}
        plans.append((component, plan := dataclasses.replace(plan, **changes)))
        plan.options()  # so that a bad option is refused before anything has changed
    for component, plan in plans:
        component.executor_spec = _spec_for(component.executor_spec, plan)
    preloads.warm_up([plan.settled().spec(plan.executor, component.id) for component, plan in plans[:1]])
    return pipeline_or_component


def _components(parent: Any) -> Iterator[Any]:
    for node in parent.components:
        if isinstance(node, pipeline.Pipeline):
            yield from _components(node)
        elif getattr(node.executor_spec, "executor_class", None) is not base_executor.EmptyExecutor:
            yield node


def _plan_of(component: Any) -> Plan:
    if not isinstance(component, base_node.BaseNode):
        raise TypeError(f"isolate takes a TFX pipeline or an instance of a component, not {component!r}")
    spec = component.executor_spec
    if not isinstance(component, base_component.BaseComponent):
        raise TypeError(f"{component.id} cannot be isolated, since it has no executor. Leave it as it is.")
    if isinstance(spec, _Isolating):
        plan: Plan = spec.executor_class.plan
        return plan
    if type(spec) not in (executor_spec.ExecutorClassSpec, executor_spec.BeamExecutorSpec):
        raise TypeError(
            f"{component.id} cannot be isolated: its executor is a {type(spec).__name__}, not a Python class. "
            "Isolate the other components one by one."
        )
    return Plan(spec.executor_class, spec.class_path)


def _spec_for(old: Any, plan: Plan) -> Any:
    new: Any = object.__new__(_BeamSpec if isinstance(old, executor_spec.BeamExecutorSpec) else _ClassSpec)
    vars(new).update({name: copy.copy(value) for name, value in vars(old).items()})
    # InteractiveContext uses this class itself, and looks at its bases to choose the kind of context.
    bases = (
        IsolatedExecutor,
        *filter(lambda base: issubclass(plan.executor, base), [base_beam_executor.BaseBeamExecutor]),
    )
    vars(new)["executor_class"] = type(plan.executor.__name__, bases, {"plan": plan})
    new._class_path = f"{IsolatedExecutor.__module__}.{IsolatedExecutor.__name__}"
    new.extra_flags = [*_executor.without_our_flag(old.extra_flags), f"{_executor.FLAG}{plan.class_path}"]
    return new


class _Isolating:
    @property
    def executor_class(self) -> Any:
        _launchers.refuse_kubeflow(sys._getframe(1))
        return vars(self)["executor_class"]

    def encode(self, component_spec: Any = None) -> Any:
        plan = self.executor_class.plan
        names = _launchers.attach_to_compiled_node(to_json(plan.settled()))
        _executor.classes[(*names, plan.class_path)] = plan.executor
        return super().encode(component_spec)  # type: ignore[misc]

    def __deepcopy__(self, _: object) -> Any:
        return _spec_for(self, self.executor_class.plan)


class _ClassSpec(_Isolating, executor_spec.ExecutorClassSpec):  # type: ignore[misc]
    pass


class _BeamSpec(_Isolating, executor_spec.BeamExecutorSpec):  # type: ignore[misc]
    pass
