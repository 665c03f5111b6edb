"""The `transform` stage. Stored resume keys name `_transform` in this module, so it stays here."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._options import Options
from .._stage import Stage
from ._request import checked
from ._transformed import Transformed

PathLike = str | os.PathLike[str]
Files = PathLike | Sequence[PathLike]


def _transform(
    preprocessing_fn: Callable[..., Any] | Transformed | PathLike,
    inputs: Files | Mapping[str, Files],
    *,
    feature_spec: Any = None,
    columns: Sequence[str] | None = None,
    separator: str | None = None,
    batch_size: int | None = None,
    workers: int = 1,
    beam_args: Sequence[str] = (),
) -> Transformed:
    """Analyse the first split of `inputs` with `preprocessing_fn`, and transform every split.

    In place of the function, an earlier `Transformed` or its `transform_dir` is applied as it is.
    """
    request = checked(preprocessing_fn, inputs, feature_spec, columns, separator, batch_size, workers, beam_args)
    try:
        import tensorflow_transform.beam  # noqa: F401
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"vacate.tft needs {error.name}; install vacate with its 'tft' extra") from None
    from . import _job

    return _job.run(request)


transform = Stage(_transform, Options(name="transform"))
transform.__name__ = transform.__qualname__ = "transform"  # type: ignore[attr-defined]
