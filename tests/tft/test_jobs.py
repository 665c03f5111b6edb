"""Whole Transform jobs: splits, applying a transform again, several workers, and running out of memory."""

import os
import pickle
from pathlib import Path

import pytest

import jobs
import simgpu
import vacate
from simgpu import GiB
from support import python
from vacate.tft import transform

pytestmark = pytest.mark.xdist_group("tensorflow")
columns_of = vacate.stage(jobs.columns_of, gpus=0)


def test_only_the_first_split_is_analysed_and_the_transform_applies_to_new_data(tmp_path):
    for number in range(2):
        jobs.write_rows(f"train-{number}.csv", seed=number)
    Path("eval.csv").write_text("word;x;id\nnew;1000;7\nc;5;8\n")
    events = []
    node = transform.bind(jobs.preprocessing_fn, {"train": "train-*.csv", "eval": "eval.csv"}, batch_size=64)
    first, again = vacate.run([node, transform.bind(node, "eval.csv")], on_event=events.append).value

    held_out = columns_of(first, "eval")
    assert (first.rows, held_out["word"], held_out["id"]) == ({"train": 600, "eval": 2}, [-1, 0], [7, 8])
    assert held_out["x"][0] > 400 and columns_of(again) == held_out
    assert columns_of(first)["id"] == [*range(300), *range(300)]
    assert "transformed 602 of 602 rows" in [event.message for event in events]

    def use(data):
        import tensorflow_transform as tft

        features, labels = next(iter(data.dataset("eval", label="id")))
        return (
            sorted(features),
            labels,
            tft.TFTransformOutput(data.transform_dir).transformed_feature_spec().keys() == {*features, "id"},
        )

    names, labels, agrees = vacate.stage(use)(first)
    assert (names, labels.tolist(), agrees) == (["bucket", "word", "x"], [7, 8], True)
    Path("stored").write_bytes(pickle.dumps(first))
    assert (
        python("import pickle, sys; pickle.load(open('stored', 'rb')); print('tensorflow' in sys.modules)") == "False\n"
    )


def test_workers_share_one_budget_and_give_the_same_rows(gpu):
    path = jobs.write_rows("rows.csv", count=70_000)
    result = transform.options(gpu_memory="6GiB").with_report(noting_the_cap, path, workers=2)
    assert len({event.pid for event in gpu.events("context")}) >= 3 and result.report.gpu_peak_bytes <= 6 * GiB
    assert Path("cap").read_text().split(":")[1] == str(2 * GiB)
    assert columns_of(result.value)["id"] == list(range(70_000)) and gpu.used() == 0


def noting_the_cap(inputs):
    import tensorflow as tf
    import tensorflow_transform as tft

    Path("cap").write_text(os.environ["VACATE_GPU_CAPS"])
    with tf.device("/CPU:0"):
        return {"id": tf.identity(inputs["id"]), "x": tft.scale_to_0_1(inputs["x"])}


def test_when_a_worker_process_dies_the_stage_fails_with_the_cause(tmp_path):
    def preprocessing_fn(inputs):
        return {"id": inputs["id"]}

    killer = "import os, sys\nif 'apache_beam.runners.worker.sdk_worker_main' in sys.orig_argv: os.kill(os.getpid(), 9)"
    (tmp_path / "sitecustomize.py").write_text(killer)

    def with_killer():
        os.environ["PYTHONPATH"] += f":{tmp_path}"
        return transform.__wrapped__(preprocessing_fn, jobs.write_rows("rows.csv"), workers=2)

    with pytest.raises(vacate.StageCrashedError, match="worker processes was killed by SIGKILL"):
        vacate.stage(with_killer, preload=["tensorflow_transform.beam"], timeout=120)()


def hungry(inputs):
    """Needs 1 MiB on the GPU for each row of a batch."""
    import tensorflow as tf

    with tf.device("/CPU:0"):
        shape = tf.stack([tf.size(inputs["id"]), 1 << 18])
    with tf.device("/GPU:0"):
        block = tf.random.uniform(shape)
    with tf.control_dependencies([block]), tf.device("/CPU:0"):
        return {"id": tf.identity(inputs["id"])}


def test_when_a_batch_does_not_fit_a_fresh_worker_tries_a_smaller_one(gpu, caplog):
    result = transform.options(gpu_memory="2GiB").with_report(hungry, jobs.write_rows("rows.csv", count=4096))
    assert (result.value.batch_size, result.value.rows) == (1024, {"train": 4096})
    assert "trying again with batches of 1024 rows" in caplog.text
    assert len(gpu.events("context")) == 3  # one for each try, and one to measure what a context costs


def test_a_profile_names_the_phases(gpu):
    def preprocessing_fn(inputs):
        simgpu.allocate("1GiB")  # it is traced while the data is analysed
        return jobs.preprocessing_fn(inputs)

    jobs.write_rows("train.csv")
    lines = transform.options(profile=True).with_report(preprocessing_fn, "train.csv").report.lines
    assert (lines[0].file, lines[0].function) == ("", "analysing") and lines[0].gpu_bytes >= GiB
    assert {one.place for one in lines} - {"transforming"} == {"reading", "analysing"}  # so few rows may take none
