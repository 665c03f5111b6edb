"""The result of a Transform job: paths and counts, which unpickle without TensorFlow."""

import io
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..._store import summaries

_labels: dict[str, set[str]] = {}  # by transform_dir, those that `dataset` has been asked for in this process


@dataclass(frozen=True)
class Transformed:
    transform_dir: str  # for tft.TFTransformOutput
    files: dict[str, list[str]]  # each split's TFRecord or Parquet files, in the order of its rows
    rows: dict[str, int]
    batch_size: int  # the rows per batch that the job got through with
    _feature_spec: bytes = field(repr=False)  # pickled; reading it from transform_dir would change tf.keras

    def table(self, split: str = "train") -> Any:
        """A split as an Arrow table, in RAM. It needs no TensorFlow."""
        from . import tables

        if _are_parquet(files := self._files_of(split)):
            return tables.read_parquet(files)
        return tables.read_records(files, tables.stored_features(self.transform_dir))

    @property
    def vocabularies(self) -> dict[str, list[Any]]:
        """The tokens in the order of their indices, under each vocab_filename or else the input column's name."""
        from . import vocabularies

        self._check_kept()
        found = vocabularies.vocabularies_in(self.transform_dir)
        return {name: vocabularies.tokens_of(one, self.transform_dir) for name, one in found.items()}

    @property
    def learned(self) -> dict[str, dict[str, Any]] | None:
        """What the analysers found, as in ``learned["distance"]["mean"]``. None if vacate has no record of that."""
        self._check_kept()
        summary = summaries.stored_in(self.transform_dir)
        return summary.by_column() if summary and summary.vocabularies is not None else None

    def dataset(self, split: str = "train", batch_size: int = 256, label: str | None = None) -> Any:
        """One pass over a split as a tf.data.Dataset: batches of dicts, or of (features, label) pairs."""
        files, spec = self._files_of(split), self._features(label)
        _labels.setdefault(self.transform_dir, set()).update([label] if label else [])
        import tensorflow as tf

        def parse(records: Any) -> Any:
            features = tf.io.parse_example(records, spec)
            return features if label is None else ({k: v for k, v in features.items() if k != label}, features[label])

        records = (
            _parquet_as_records(files, self.transform_dir)
            if _are_parquet(files)
            else tf.data.TFRecordDataset(tf.constant(files, tf.string))
        )
        return records.batch(batch_size).map(tf.autograph.experimental.do_not_convert(parse)).prefetch(2)

    def export(self, model: Any, path: str | os.PathLike[str], label: str | None = None) -> Path:
        """Save `model` with the transform in front, as a SavedModel that takes raw rows. Call it in a stage.

        `label` is kept from a model that does not name its inputs. By default it is the one given to `dataset`.
        """
        self._features(label)
        if not callable(model):
            raise TypeError(f"export needs a model, or a function of the dict of features, not {model!r}")
        from . import export

        export.export(
            self.transform_dir, model, os.fspath(path), {label} if label else _labels.get(self.transform_dir, ())
        )
        return Path(path)

    def _repr_html_(self) -> str:
        return (summaries.stored_in(self.transform_dir) or summaries.Summary(rows=self.rows)).html()

    def _check_kept(self) -> None:
        if not Path(self.transform_dir).is_dir():
            raise FileNotFoundError(f"{self.transform_dir} has been removed; run the transform again")

    def _files_of(self, split: str) -> list[str]:
        if split not in self.files:
            raise KeyError(f"there is no split {split!r}; the splits are {', '.join(map(repr, self.files))}")
        self._check_kept()
        return self.files[split]

    def _features(self, label: str | None) -> Any:
        self._check_kept()
        spec = pickle.loads(self._feature_spec)
        if label is not None and label not in spec:
            raise KeyError(f"there is no feature {label!r} to be the label; the features are {', '.join(sorted(spec))}")
        return spec


def _are_parquet(files: list[str]) -> bool:
    return bool(files) and files[0].endswith(".parquet")


def _parquet_as_records(files: list[str], transform_dir: str) -> Any:
    """Parsed as records, the rows give the very tensors that TFRecords would."""
    import tensorflow as tf
    from tfx_bsl.coders import example_coder

    from . import tables

    def batches() -> Iterator[list[bytes]]:
        features, encoder = tables.stored_features(transform_dir), example_coder.RecordBatchToExamplesEncoder()
        for table in tables.row_groups(files):
            yield from (encoder.encode(tables.flat(batch, features)) for batch in table.to_batches(4096))

    return tf.data.Dataset.from_generator(batches, output_signature=tf.TensorSpec([None], tf.string)).unbatch()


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
