"""All that is known of each library, in one file for each. None of them is imported from here.

Every Python that a stage starts imports this module, so it lists only the GPU frameworks. `known` has the rest.
"""

import contextlib
import sys

from . import cuda, cupy, jax, onnxruntime, rmm, tensorflow, torch
from .base import Framework, PoolUse

FRAMEWORKS: tuple[Framework, ...] = (
    tensorflow.TensorFlow(),
    torch.Torch(),
    jax.Jax(),
    cupy.CuPy(),
    onnxruntime.OnnxRuntime(),
    rmm.Rmm(),
)


def in_use() -> list[Framework]:
    return [framework for framework in FRAMEWORKS if sys.modules.get(framework.name)]  # None blocks an import


def pool_uses() -> dict[tuple[str, int], PoolUse]:
    """By framework and device."""
    found: dict[tuple[str, int], PoolUse] = {}
    for framework in in_use() if cuda.initialised() else ():
        with contextlib.suppress(AttributeError):  # another thread is still importing it
            found |= {(framework.name, device): use for device, use in enumerate(framework.pool_uses())}
    return found


def out_of_memory_in(error: BaseException) -> Framework | None:
    """The framework that ran out of memory. By name and text, since perhaps only a child has imported it."""
    kinds = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(error).__mro__}
    return next((framework for framework in FRAMEWORKS if framework.is_out_of_memory(kinds, str(error))), None)
