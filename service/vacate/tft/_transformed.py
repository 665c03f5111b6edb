"""The result of a Transform job: paths and counts, which unpickle without TensorFlow."""

import io
import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_labels: dict[str, set[str]] = {}  # by transform_dir, those that `dataset` has been asked for in this process


@dataclass(frozen=True)
class Transformed:
    transform_dir: str  # for tft.TFTransformOutput
    files: dict[str, list[str]]  # each split's TFRecord files, in the order of its rows
    rows: dict[str, int]
    batch_size: int  # the rows per batch that the job got through with
    _feature_spec: bytes = field(repr=False)  # pickled; reading it from transform_dir would change tf.keras

    def dataset(self, split: str = "train", batch_size: int = 256, label: str | None = None) -> Any:
        """One pass over a split as a tf.data.Dataset: batches of dicts, or of (features, label) pairs."""
        if split not in self.files:
            raise KeyError(f"there is no split {split!r}; the splits are {', '.join(map(repr, self.files))}")
        spec = self._features(label)
        _labels.setdefault(self.transform_dir, set()).update([label] if label else [])
        import tensorflow as tf

        def parse(records: Any) -> Any:
            features = tf.io.parse_example(records, spec)
            return features if label is None else ({k: v for k, v in features.items() if k != label}, features[label])

        records = tf.data.TFRecordDataset(tf.constant(self.files[split], tf.string))
        return records.batch(batch_size).map(tf.autograph.experimental.do_not_convert(parse)).prefetch(2)

    def export(self, model: Any, path: str | os.PathLike[str], label: str | None = None) -> Path:
        """Save `model` with the transform in front, as a SavedModel that takes raw rows. Call it in a stage.

        `label` is kept from a model that does not name its inputs. By default it is the one given to `dataset`.
        """
        self._features(label)
        if not callable(model):
            raise TypeError(f"export needs a model, or a function of the dict of features, not {model!r}")
        from . import _export

        _export.export(
            self.transform_dir, model, os.fspath(path), {label} if label else _labels.get(self.transform_dir, ())
        )
        return Path(path)

    def _features(self, label: str | None) -> Any:
        if not Path(self.transform_dir).is_dir():
            raise FileNotFoundError(f"{self.transform_dir} has been removed; run the transform again")
        spec = pickle.loads(self._feature_spec)
        if label is not None and label not in spec:
            raise KeyError(f"there is no feature {label!r} to be the label; the features are {', '.join(sorted(spec))}")
        return spec


def pickled(feature_spec: Any) -> bytes:
    """A ragged feature's partitions are of classes that pickle cannot find under their own names."""
    import tensorflow as tf

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type) and getattr(tf.io.RaggedFeature, name := value.__name__, None) is value:
                return getattr, (tf.io.RaggedFeature, name)
            return NotImplemented

    Pickler(file := io.BytesIO()).dump(feature_spec)
    return file.getvalue()
