"""All that rests on TFX's internals: who is running an executor, and their connection to ML Metadata.

An executor is told neither, so they are found in the frames of TFX's compiler and launchers.
"""

import sys
import traceback
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ml_metadata.proto import metadata_store_pb2
from tfx.dsl.compiler import compiler
from tfx.orchestration import data_types_utils
from tfx.orchestration.launcher import base_component_launcher
from tfx.orchestration.portable import launcher
from tfx.orchestration.portable.mlmd import execution_lib
from tfx.proto.orchestration import execution_result_pb2

from .._errors import StageError
from .._report import Report, Status

_UNKNOWN = 2  # gRPC's status code
_CONTEXT_TYPE = "vacate_report"


def _frame_of(*kinds: type) -> dict[str, Any]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if isinstance(frame.f_locals.get("self"), kinds):
            return frame.f_locals
    raise StageError(
        "an isolated component needs TFX 1.21's LocalDagRunner, BeamDagRunner or InteractiveContext. Use one of those"
    )


def refuse_kubeflow(asking: FrameType) -> None:
    """Its compiler would otherwise only say that our executor "is not importable"."""
    if str(asking.f_globals.get("__name__")).startswith("tfx.orchestration.kubeflow."):
        raise StageError(
            "an isolated component cannot run on Kubeflow or Vertex AI, and needs no isolation there: each component "
            "has a pod of its own, whose end frees its GPU. Leave out vacate.tfx.isolate for this runner."
        )


def attach_to_compiled_node(text: str) -> tuple[str, str]:
    """Gives the names of the pipeline and the node that are being compiled.

    The text goes into a field that TFX no longer uses, which is neither in its cache key nor in ML Metadata.
    """
    names = _frame_of(compiler.Compiler)
    names["node"].executor.python_class_executor_spec.class_path = text
    return names["pipeline_ctx"].pipeline_info.pipeline_name, names["tfx_node"].id


@dataclass(frozen=True)
class Launch:
    pipeline: str
    run: str
    node: str
    upstream: list[str]
    connection: Any
    execution_id: int
    interactive: bool

    def record(self, report: Report) -> None:
        """Write the verdict and the peaks to ML Metadata. A figure that is unknown is left out."""
        fields = report.to_dict()
        names = "status", "verdict", "evidence", "gpu_peak_bytes", "gpu_held_bytes", "host_peak_bytes"
        with self.connection as metadata:
            store = metadata.store
            (execution,) = store.get_executions_by_id([self.execution_id])
            # InteractiveContext's cache compares whole executions, so one with our figures would never match again.
            holder = self._new_context(store) if self.interactive else execution
            for name in (name for name in names if fields[name] is not None):
                data_types_utils.set_metadata_value(holder.custom_properties[f"vacate_{name}"], fields[name])
            if report.status is not Status.SUCCEEDED:
                result = execution_result_pb2.ExecutionResult(code=_UNKNOWN, result_message=report.error or "")
                execution_lib.set_execution_result(result, execution)
                execution.last_known_state = metadata_store_pb2.Execution.FAILED
            store.put_execution(execution, [], [holder] if self.interactive else [])

    def _new_context(self, store: Any) -> Any:
        kind = store.put_context_type(metadata_store_pb2.ContextType(name=_CONTEXT_TYPE))
        return metadata_store_pb2.Context(type_id=kind, name=f"execution {self.execution_id}")


def attached_to(context: Any) -> str:
    node = context.pipeline_node
    return node.executor.python_class_executor_spec.class_path if node else ""


def current(context: Any) -> Launch:
    owner = _frame_of(launcher.Launcher, base_component_launcher.BaseComponentLauncher)["self"]
    execution = int(context._unique_id)
    if isinstance(owner, launcher.Launcher):
        node = context.pipeline_node
        names = context.pipeline_info.id, context.pipeline_run_id, node.node_info.id, list(node.upstream_nodes)
        return Launch(*names, owner._mlmd_connection, execution, interactive=False)
    producers = [getattr(channel, "producer_component_id", None) for channel in owner._input_dict.values()]
    names = owner._pipeline_info.pipeline_name, "", owner._component_info.component_id, list(filter(None, producers))
    return Launch(*names, owner._metadata_connection, execution, interactive=True)
