"""Inside a Ray task or actor, a stage's default is what Ray has allotted to that. This never imports Ray."""

import math
import sys

from ..._options import Size
from ..spec import StageSpec


def within_allotment(spec: StageSpec) -> StageSpec:
    if (gpus := _allotted_gpus()) is None:
        return spec
    options = spec.options
    if not (options.has_own_gpus or (options.require_gpu and not gpus)):
        # A map has a worker for each of its GPUs.
        spec = spec.with_options(gpus=min(math.ceil(gpus), 1) if spec.service.has_items else math.ceil(gpus))
    if 0 < gpus < 1 and options.gpu_memory is None and not options.learns_budget:
        spec = spec.with_options(gpu_memory=Size(gpus, is_share=True))
    return spec


def _allotted_gpus() -> float | None:
    ray = sys.modules.get("ray")
    if not (ray and hasattr(ray, "get_runtime_context") and ray.is_initialized()):
        return None
    context = ray.get_runtime_context()
    return float(context.get_assigned_resources().get("GPU", 0)) if context.worker.mode == ray.WORKER_MODE else None
