"""Outputs of every shape equal plain Transform's, and an exported model gives the trainer's own predictions."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import jobs
import vacate
from support import python
from tables import parquet, save
from vacate.tft import transform

pytestmark = pytest.mark.xdist_group("tensorflow")

ROWS = {"x": [1.5, -2.0, 7.0], "text": ["to be", "", "be or not"], "codes": [[1, 2], [], [3]]}


def scattered(inputs):
    import tensorflow as tf

    rows = tf.range(tf.shape(inputs["x"], tf.int64)[0])
    return tf.SparseTensor(tf.stack([rows, 10 * (rows + 1)], 1), inputs["x"], [tf.size(rows, tf.int64), 40])


def every_shape(inputs):
    import tensorflow as tf
    import tensorflow_transform as tft

    words, true_sparse = tf.strings.split(inputs["text"]), scattered(inputs)
    tft.experimental.annotate_sparse_output_shape(true_sparse, [40])
    tft.experimental.annotate_true_sparse_output(true_sparse)
    return {
        "dense": tft.scale_to_0_1(inputs["x"]),
        "matrix": tf.tile(inputs["x"][:, None, None], [1, 2, 2]),
        "varlen": tft.compute_and_apply_vocabulary(inputs["codes"]),
        "sparse": true_sparse,
        "ragged": tft.compute_and_apply_vocabulary(words),
        "twice ragged": tf.strings.bytes_split(words),
        "pairs": words.with_values(tf.stack([words.values] * 2, 1)),
        "bytes": inputs["text"] + b"\xff",
    }


def as_lists(batch):
    import tensorflow as tf

    def plain(one):
        if isinstance(one, tf.SparseTensor):
            return one.indices.numpy().tolist(), one.values.numpy().tolist()
        return one.to_list() if isinstance(one, tf.RaggedTensor) else one.numpy().tolist()

    return {name: plain(one) for name, one in batch.items()}


@vacate.stage
def by_plain_transform(function):
    import apache_beam as beam
    import tensorflow as tf
    import tensorflow_transform as tft
    import tensorflow_transform.beam as tft_beam

    spec = {"x": tf.io.FixedLenFeature([], tf.float32), "text": tf.io.FixedLenFeature([], tf.string)}
    metadata = tft.DatasetMetadata.from_feature_spec(spec | {"codes": tf.io.VarLenFeature(tf.int64)})
    rows = [dict(zip(ROWS, cells, strict=True)) for cells in zip(*ROWS.values(), strict=True)]
    with tft_beam.Context("plain", desired_batch_size=10), beam.Pipeline("FnApiRunner") as pipeline:
        data = pipeline | beam.Create(rows, reshuffle=False), metadata
        done, learned = data | tft_beam.AnalyzeAndTransformDataset(function)
        learned | tft_beam.WriteTransformFn("learned")
        done | tft_beam.EncodeTransformedDataset() | beam.io.WriteToTFRecord("records", shard_name_template="")
    (records,) = tf.data.TFRecordDataset("records").batch(10)
    return as_lists(tf.io.parse_example(records, tft.TFTransformOutput("learned").transformed_feature_spec()))


def test_dense_sparse_and_ragged_outputs_equal_plain_transforms_in_either_format():
    data = transform(every_shape, parquet(**ROWS))
    again = transform(data, "rows.parquet", output="parquet")
    found = vacate.stage(lambda: [as_lists(next(iter(one.dataset()))) for one in (data, again)])()
    assert found[0] == found[1] == by_plain_transform(every_shape)
    assert found[0]["sparse"][0] == [[0, 10], [1, 20], [2, 30]] and found[0]["twice ragged"][0][1] == [b"b", b"e"]

    assert data.table().equals(again.table())
    assert again.table().to_pylist()[0] == {
        "bytes": b"to be\xff",
        "dense": pytest.approx(3.5 / 9),
        "matrix": [[1.5, 1.5], [1.5, 1.5]],
        "pairs": [["to", "to"], ["be", "be"]],
        "ragged": [1, 0],
        "sparse$sparse_indices_0": [10],
        "sparse$sparse_values": [1.5],
        "twice ragged": [["t", "o"], ["b", "e"]],
        "varlen": [2, 1],
    }
    assert data.vocabularies == again.vocabularies == {"codes": [3, 2, 1], "text": ["be", "to", "or", "not"]}
    Path("stored").write_bytes(pickle.dumps([data, again]))
    use = "[(one.table(), one.vocabularies, one._repr_html_()) for one in pickle.load(open('stored', 'rb'))]"
    assert python(f"import pickle, sys; {use}; print('tensorflow' in sys.modules)") == "False\n"


def test_sparse_indices_that_would_be_lost_give_plain_transforms_error():
    def losing(inputs):
        return {"sparse": scattered(inputs)}

    with pytest.raises(Exception, match="non-zero starting value indices for feature sparse"):
        by_plain_transform(losing)
    with pytest.raises(Exception, match=r"(?s)non-zero starting value indices.*annotate_true_sparse_output"):
        transform(losing, parquet(**ROWS))


def test_a_transform_reads_new_rows_as_it_read_the_analysed_ones():
    import pyarrow as pa

    def kept(inputs):
        return {"id": inputs["id"] + 0, "at": inputs["at"] + ""}

    table = {"id": [123456789, None], "at": pa.array([0, 0], pa.timestamp("ms")), "deep": [[[1]]] * 2}
    first = transform(kept, parquet(**table), fill={"id": -1})
    columns_of = vacate.stage(jobs.columns_of)
    assert columns_of(transform(first, "rows.parquet")) == {"id": [123456789, -1], "at": [b"1970-01-01 00:00:00"] * 2}
    Path(first.transform_dir, "vacate.json").write_text(json.dumps({"format": 1, "text_gaps": [""]}))  # as released
    again = transform(first, parquet(**table | {"id": [1, 2], "deep": ["", ""]}))
    assert columns_of(again)["at"] == [b"1970-01-01 00:00:00.000"] * 2


RAW = {"Size (m)": [1.5, float("nan"), 4.0], "user.city": ["Oslo", "Rome", ""], "n": [1, 2, 3]}


def features(inputs):
    import tensorflow as tf
    import tensorflow_transform as tft

    return {
        "size": tft.scale_to_z_score(inputs["Size (m)"]),
        "city": tft.compute_and_apply_vocabulary(inputs["user.city"], num_oov_buckets=1),
        "n": tf.cast(inputs["n"], tf.float32),
        "spare": inputs["spare"] + 1,
        "label": tf.strings.to_number(tf.strings.substr(inputs["label"], 1, 1)),
    }


def functional(tf):
    keras = tf.keras
    inputs = {
        name: keras.Input((), name=name, dtype="int64" if name == "city" else None) for name in ("size", "city", "n")
    }
    columns = [keras.layers.Reshape((1,))(inputs[name]) for name in ("size", "n")]
    joined = keras.layers.Concatenate()([*columns, keras.layers.Embedding(9, 2)(inputs["city"])])
    return keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Dropout(0.5)(joined)))


def keras_2(tf):
    import tensorflow_transform  # noqa: F401

    assert tf.keras.Model.__module__.startswith("tf_keras")
    return functional(tf)


def subclass(tf):
    class Model(tf.keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = tf.keras.layers.Dense(1)

        def call(self, given):
            return self.dense(
                tf.stack([tf.cast(given[name], "float32") for name in sorted(given) if name != "spare"], 1)
            )

    return Model()


@vacate.stage
def train(data, make, wrapped):
    import tensorflow as tf

    model, kind = make(tf), tf.keras.Model
    batches = data.dataset(label="label").map(lambda row, label: ({k: row[k] for k in row if k != "spare"}, label))
    model.compile("adam", "mse")
    model.fit(batches, verbose=0)
    path = data.export(
        (lambda row: model({k: row[k] for k in row if k != "spare"})) if wrapped else model,
        vacate.output_dir() / "model",
    )
    assert tf.keras.Model is kind
    return path, model.predict(batches, verbose=0)


@vacate.stage
def score(path):
    import tensorflow as tf

    loaded, examples = tf.saved_model.load(path), []
    for size, city, number in zip(*RAW.values(), strict=True):
        row = (example := tf.train.Example()).features.feature
        row["n"].int64_list.value.append(number)
        row["Size (m)"].float_list.value.append(size) if size == size else None
        row["user.city"].bytes_list.value.append(city.encode()) if city else None
        examples.append(example.SerializeToString())
    names = {"Size (m)": "Size__m_", "user.city": "user_city", "n": "n"}
    columns = {names[name]: tf.constant(cells, tf.int64 if name == "n" else None) for name, cells in RAW.items()}
    answers = [loaded.serve(RAW), loaded.signatures["serving_default"](**columns)]
    return [
        one["output_0"] for one in (*answers, loaded.signatures["serving_examples"](examples=tf.constant(examples)))
    ]


def test_an_exported_model_scores_raw_rows_as_the_trainer_did():
    path = save("Size (m),user.city,n,spare,label\n1.5,Oslo,1,0,y1\n,Rome,2,0,y0\n4,,3,0,y1\n")
    data = transform(features, path, fill={"Size (m)": 2.0, "user.city": "Oslo"}, output="parquet")
    for make, wrapped in ((functional, False), (keras_2, False), (subclass, False), (functional, True)):
        saved, expected = train(data, make, wrapped)
        assert len(np.unique(expected)) == 3
        for found in score(saved):
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)

    def misnamed():
        import keras

        data.export(keras.Sequential([keras.Input((2,), name="pair"), keras.layers.Dense(1)]), "model")

    with pytest.raises(ValueError, match=r"the input 'pair', and the transform's features are city, label"):
        vacate.stage(misnamed)()


def test_a_function_around_a_model_with_a_table_exports_and_a_sparse_column_has_named_parts():
    def counted(inputs):
        import tensorflow as tf

        return {"text": inputs["text"] + "", "total": tf.reduce_sum(tf.sparse.to_dense(inputs["codes"]), 1)}

    @vacate.stage
    def serve(data):
        import tensorflow as tf

        model = tf.keras.Sequential(
            [tf.keras.Input((), dtype="string"), tf.keras.layers.StringLookup(vocabulary=["b"])]
        )
        loaded = tf.saved_model.load(data.export(lambda row: model(row["text"]) + row["total"], "model"))
        codes = {"codes_indices": [[0, 0]], "codes_values": [7], "codes_dense_shape": [1, 1]}
        parts = {name: tf.constant(one, tf.int64) for name, one in codes.items()}
        return loaded.signatures["serving_default"](text=tf.constant(["b"]), **parts)["output_0"]

    assert serve(transform(counted, parquet(**ROWS))).tolist() == [8]
