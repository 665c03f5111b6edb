"""No row is lost, no transform is saved that cannot run again, and a bad day stops before the trainer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import vacate
from support import ROOT, cli, stored_bytes
from tables import save
from vacate.tft import transform

pytestmark = pytest.mark.xdist_group("tensorflow")
ROWS = "x,y\n" + "".join(f"{number},1\n" for number in range(60))


@pytest.mark.parametrize(
    ("outputs", "complaint"),
    [
        (lambda x: {"x": x[:1]}, "gave 1 row for a batch of 60"),
        (lambda x: {"x": x[x > 100]}, "gave 0 rows for a batch of 60"),
        (lambda x: {"x": sys.modules["tensorflow"].tile(x, [2])}, "gave 2 rows for a batch of 1"),
        (lambda x: {"x": x, "few": x[:5]}, "(5 vs 60|60 vs 5)"),
    ],
    ids=["one", "none", "twice", "unequal"],
)
def test_anything_but_one_row_out_for_each_row_in_is_refused(outputs, complaint):
    with pytest.raises(ValueError, match=f"(?s){complaint}.*filter the input first"):
        transform(lambda inputs: outputs(inputs["x"]), save(ROWS), batch_size=1 if complaint.endswith(" 1") else None)


def with_python(way):
    def preprocessing_fn(inputs):
        import tensorflow as tf

        def call(function, x):
            return tf.ensure_shape(function(lambda one: one + 1, [x], tf.int64), x.shape)

        if way == "in a loop":
            return {"fine": inputs["y"], "next": tf.map_fn(lambda one: call(tf.py_function, one), inputs["x"])}
        return {"fine": inputs["y"], "next": call(tf.numpy_function, inputs["x"])}

    return preprocessing_fn


@pytest.mark.parametrize(("way", "call"), [("directly", "tf.numpy_function"), ("in a loop", "tf.py_function")])
def test_a_transform_that_calls_python_is_neither_applied_nor_exported(way, call):
    data = transform(with_python(way), save(ROWS))
    assert data.table()["next"].to_pylist() == list(range(1, 61))
    with pytest.raises(ValueError, match=f"cannot be applied.* calls {call} for the output 'next'"):
        transform(data, save("not, even\nreadable", "new.csv"))
    with pytest.raises(ValueError, match=f"cannot be exported.* calls {call} for the output 'next'"):
        vacate.stage(lambda: data.export(lambda features: features["fine"], "model"))()
    assert not os.path.exists("model")


def test_nor_is_a_model_that_calls_python():
    def export(data):
        import tensorflow as tf

        data.export(lambda features: {"score": tf.numpy_function(abs, [features["x"]], tf.int64)}, "model")

    with pytest.raises(ValueError, match=r"the model calls tf\.numpy_function for the output 'score'"):
        vacate.stage(export)(transform(dict, save(ROWS)))
    assert not os.path.exists("model")


def test_learned_is_plain_data_by_column():
    def preprocessing_fn(inputs):
        import tensorflow_transform as tft

        x, y = inputs["x"], inputs["y"]
        return {
            "z": tft.scale_to_z_score(x),
            "twice": tft.scale_to_z_score(2 * x),
            "bucket": tft.bucketize(x, 30),
            "both": tft.scale_to_0_1(x + y),
            "word": tft.compute_and_apply_vocabulary(y),
        }

    learned = transform(preprocessing_fn, save(ROWS)).learned
    assert json.loads(json.dumps(learned)) == learned and len(learned["x"].pop("boundaries")) == 29
    assert learned == {
        "x": {"mean": 29.5, "variance": pytest.approx(299.91666)},
        "scale_to_z_score_1": {"mean": 59, "variance": pytest.approx(1199.6666)},
        "scale_to_0_1": {"minimum": 1, "maximum": 60},
        "y": {"vocabulary size": 1},
    }


def test_the_daily_example_transforms_only_the_new_day_and_a_bad_one_leaves_the_published_model():
    example = ROOT / "docs/examples/daily.py"

    def run():
        done = cli("run", example, "--resume", "--json")
        reports = json.loads(done.stdout)["reports"]
        return done, [one["stage"] for one in reports if one["status"] == "succeeded"]

    subprocess.run([sys.executable, example, "1", "2", "3", "4"], check=True)
    later = [Path(f"days/2013-01-0{day}.csv").rename(f"{day}.csv") for day in (3, 4)]
    assert run()[1].count("transform") == 3
    two_days, model = stored_bytes(), Path("model/model.pickle")

    later[0].rename("days/2013-01-03.csv")
    assert run()[1].count("transform") == 2 and stored_bytes() < 2 * two_days
    published, day = model.read_bytes(), pd.read_csv(later[1])

    for bad, complaint in (
        (day.assign(distance=day["distance"] * 1609), "the mean of distance is 1,6"),
        (day.assign(carrier=day["carrier"].str.lower()), "SchemaError"),
    ):
        bad.to_csv("days/2013-01-04.csv", index=False)
        done, computed = run()
        assert done.returncode == 1 and complaint in done.stderr and "train" not in computed
        assert model.read_bytes() == published
