"""TensorFlow Transform as a stage: files in, TFRecords or Parquet and the transform graph out.

Importing this loads no framework. The whole job, its construction included, runs in the worker.
"""

from ._result.transformed import Transformed
from ._stage import transform

__all__ = ["Transformed", "transform"]

Transformed.__module__ = __name__
