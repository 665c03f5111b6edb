"""The `transform` stage. Stored resume keys name `_transform` in this module, so it stays here."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from .._options import Options
from .._stage import Stage
from ._keying import for_key
from ._reading.request import checked
from ._result.transformed import Transformed

PathLike = str | os.PathLike[str]


def _transform(
    preprocessing_fn: Callable[..., Any] | Transformed | PathLike,
    inputs: Any,
    *,
    feature_spec: Any = None,
    columns: Sequence[str] | None = None,
    separator: str | None = None,
    batch_size: int | None = None,
    workers: int = 1,
    beam_args: Sequence[str] = (),
    fill: Mapping[str, int | float | str] | None = None,
    types: Mapping[str, str] | None = None,
    encoding: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    skip_rows: int | None = None,
    skip_footer: int | None = None,
    split: Mapping[str, float] | None = None,
    split_by: str | Sequence[str] | None = None,
    output: Literal["tfrecord", "parquet"] = "tfrecord",
) -> Transformed:
    """Analyse the first split of `inputs` with `preprocessing_fn`, and transform every split.

    In place of the function, an earlier `Transformed` or its `transform_dir` is applied as it is.
    """
    arguments = dict(locals())
    try:
        import chardet  # noqa: F401
        import fsspec  # noqa: F401
        import tensorflow_transform.beam  # noqa: F401
        import xopen  # noqa: F401
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"vacate.tft needs {error.name}; install vacate with its 'tft' extra") from None
    from ._job import job

    return job.run(checked(**arguments))


_transform._for_resume_key = for_key  # type: ignore[attr-defined]
transform = Stage(_transform, Options(name="transform"))
transform.__name__ = transform.__qualname__ = "transform"  # type: ignore[attr-defined]
