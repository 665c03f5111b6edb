"""A remote runner's SDK processes are outside the stage's tree, where no budget or verdict can cover them.

So their TensorFlow gets no GPU, unless their environment asks for growth, and with that for a GPU.
"""

import contextlib
import os
from typing import Any

import apache_beam as beam
import tensorflow as tf

from vacate_stages.messages import OUTPUT_VARIABLE


def keep_off_the_gpu(pipeline: Any) -> None:
    """Any function of the pipeline may be the first that a process unpickles, so each carries the instruction.

    Beam's own `beam_plugins` would not do, since the processes of an external worker pool never import them.
    """

    class Visitor(beam.pipeline.PipelineVisitor):  # type: ignore[misc]
        def visit_transform(self, applied: Any) -> None:
            function: Any = getattr(applied.transform, "fn", None)
            if isinstance(function, beam.DoFn | beam.CombineFn):
                function.__dict__ = {"_vacate": _Instruction(), **function.__dict__}

        enter_composite_transform = visit_transform

    pipeline.visit(Visitor())


class _Instruction:
    def __reduce__(self) -> tuple[Any, ...]:
        return _follow, ()


def _follow() -> _Instruction:
    if OUTPUT_VARIABLE not in os.environ and os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") != "true":
        with contextlib.suppress(RuntimeError):  # it has started already, for another job
            tf.config.set_visible_devices([], "GPU")
    return _Instruction()
