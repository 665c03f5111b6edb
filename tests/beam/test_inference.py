"""IsolatedRunInference against RunInference, with Beam's own handlers."""

import os
import pickle

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.ml.inference import base

import simgpu
import vacate
from pipelines import run, small_bundles, values
from simgpu import GiB
from support import CONTEXT, hold, note, notes, python
from vacate.beam import IsolatedRunInference

pytestmark = pytest.mark.xdist_group("inference")
ROWS = [np.array([number, 1], np.float32) for number in range(10)]
BATCHES = {"min_batch_size": 4, "max_batch_size": 4}


def comparable(metrics):
    counted = {name: found for space, some in metrics.items() if space != "vacate" for name, found in some.items()}
    return {
        name: getattr(found, "count", found) if "latency" in name or "model_byte" in name else repr(found)
        for name, found in counted.items()
        if not name.startswith(("batch_size", "msec_per_batch"))
    }


def both(build):
    plain, plain_metrics = run(lambda pipeline: build(pipeline, base.RunInference))
    isolated, metrics = run(lambda pipeline: build(pipeline, IsolatedRunInference))
    assert isolated == plain and comparable(metrics) == comparable(plain_metrics)
    return isolated, comparable(metrics)


def scikit_learn(slope=2):
    from apache_beam.ml.inference.sklearn_inference import SklearnModelHandlerNumpy
    from sklearn.linear_model import LinearRegression

    with open(path := os.path.abspath(f"line{slope}.pkl"), "wb") as file:
        pickle.dump(LinearRegression().fit(ROWS, [slope * row[0] + 1 for row in ROWS]), file)
    return SklearnModelHandlerNumpy(path, **BATCHES)


def onnx_runtime():
    import onnx.parser
    from apache_beam.ml.inference.onnx_inference import OnnxModelHandlerNumpy

    text = """<ir_version: 8, opset_import: ["": 17]>
        line (float[n, 2] x) => (float[n] y) <float[2] w = {2, 1}> { y = MatMul(x, w) }"""
    onnx.save(onnx.parser.parse_model(text), path := os.path.abspath("line.onnx"))
    return OnnxModelHandlerNumpy(path, providers=["CPUExecutionProvider"], **BATCHES)


@pytest.mark.parametrize("make", [scikit_learn, onnx_runtime])
def test_keyed_pre_and_postprocessed_predictions_and_metrics_equal_run_inferences(make):
    def build(pipeline, kind):
        handler = base.KeyedModelHandler(make()).with_preprocess_fn(lambda at: (f"key{at}", ROWS[at]))
        handler = handler.with_postprocess_fn(lambda pair: (pair[0], round(float(pair[1].inference)), pair[1].model_id))
        return (
            pipeline | beam.Create(range(10), reshuffle=False) | kind(handler.with_postprocess_fn(lambda one: one[:2]))
        )

    outputs, metrics = both(build)
    assert values(outputs) == [(f"key{at}", 2 * at + 1) for at in range(10)] and metrics["num_inferences"] == "10"
    assert metrics["load_model_latency_milli_secs"] == 1


def test_tensorflows_handler_gives_the_same_and_leaves_the_gpu_free(gpu):
    printed = python("""
        import os
        import apache_beam as beam, numpy as np, simgpu, tensorflow as tf, vacate.beam
        from apache_beam.ml.inference import base, tensorflow_inference

        @vacate.stage(gpus=0)
        def save():
            model = tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(1, kernel_initializer="ones")])
            model.save("model.keras")

        save()
        handler = tensorflow_inference.TFModelHandlerNumpy(os.path.abspath("model.keras"))
        handler = handler.with_postprocess_fn(lambda one: one.inference.numpy()[0])

        def predict(step):
            with beam.Pipeline("FnApiRunner") as pipeline:
                pipeline | beam.Create(np.arange(6.0).reshape(3, 2), reshuffle=False) | step | beam.Map(print, end=" ")
            print(len(simgpu.Ledger().holdings()))

        predict(vacate.beam.IsolatedRunInference(handler))
        predict(vacate.beam.IsolatedRunInference(handler).options(gpus=0))  # the simulated GPU computes nothing
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        predict(base.RunInference(handler))
    """)
    on_the_gpu, isolated, plain = printed.splitlines()[-3:]
    assert isolated == plain == "1.0 5.0 9.0 0" and on_the_gpu.endswith(" 0") and gpu.events("alloc")


class Adder(base.ModelHandler):
    """Its model is a number. A row takes `row_bytes` of the GPU, which a `capped` handler refuses beyond 2 GiB."""

    def __init__(self, amount="0", size=None, row_bytes=0, capped=False, **batching):
        super().__init__(**{**BATCHES, **batching})
        self.amount, self.size, self.row_bytes, self.capped = amount, size, row_bytes, capped

    def load_model(self):
        note("loads", (self.amount, os.getpid(), simgpu.Ledger().used()))
        hold(self.size) if self.size else None
        return np.array(int(self.amount))  # Beam needs one that can be weakly referenced

    def update_model_path(self, model_path=None):
        self.amount = model_path or self.amount

    def run_inference(self, batch, model, inference_args=None):
        needed = self.row_bytes * sum(9 if row == 99 else 1 for row in batch)
        if self.capped and needed > 2 * GiB:
            raise RuntimeError("onnxruntime: Failed to allocate memory for requested buffer")
        if needed > getattr(self, "arena", 0):
            hold(needed - getattr(self, "arena", 0))
            self.arena = needed
        if "crash" in batch:
            os._exit(1)
        return [(row + model.item()) * (inference_args or {}).get("factor", 1) for row in batch]


def loads():
    return [eval(line) for line in notes("loads")]


def test_a_large_model_is_loaded_once_in_the_worker_and_never_here(gpu):
    handler = Adder("1", "10GiB", large_model=True, model_copies=2, max_batch_size=1, min_batch_size=1)
    step = IsolatedRunInference(handler, {"factor": 2}).options(keep_warm=60)
    assert values(run(lambda pipeline: small_bundles(pipeline, 5) | step)[0]) == [2, 4, 6, 8, 10]
    assert [pid == os.getpid() for _, pid, _ in loads()] == [False] and gpu.used() == 0


def test_a_model_for_each_key():
    def build(pipeline, kind):
        models = [base.KeyModelMapping([key], Adder(amount)) for key, amount in (("a", "10"), ("b", "20"))]
        batches = pipeline | beam.Create([[("a", 1), ("b", 2), ("a", 3)]])
        return batches | kind(base.KeyedModelHandler(models).with_no_batching())

    assert values(both(build)[0]) == [("a", 11), ("a", 13), ("b", 22)]


def with_updates(pipeline, make_step, updates):
    def timed(label, pairs):
        stamped = (
            pipeline
            | label >> beam.Create(pairs, reshuffle=False)
            | f"{label} times" >> beam.MapTuple(beam.window.TimestampedValue)
        )
        return stamped | f"{label} windows" >> beam.WindowInto(beam.window.FixedWindows(4))

    models = timed("models", [(base.ModelMetadata(path, f"m{path}"), at) for at, path in updates.items()])
    return timed("rows", [(at, at) for at in range(12)]) | make_step(models)


def test_model_updates_equal_run_inferences():
    def build(pipeline, kind):
        return with_updates(pipeline, lambda models: kind(Adder(), model_metadata_pcoll=models), {4: "100", 8: "200"})

    plain, isolated = (
        run(lambda pipeline, kind=kind: build(pipeline, kind)) for kind in (base.RunInference, IsolatedRunInference)
    )
    assert isolated[0] == plain[0] and values(plain[0]) == [*range(4), *range(104, 108), *range(208, 212)]
    assert isolated[1]["RunInference"]["m200_num_inferences"] == plain[1]["RunInference"]["m200_num_inferences"] == 4


@pytest.mark.parametrize("keep_warm", [None, 60])
def test_the_old_model_is_gone_before_the_new_one_loads(gpu, keep_warm):
    gpu.set(release_lag_ms=200)

    def step(models):
        return IsolatedRunInference(Adder(size="1GiB"), model_metadata_pcoll=models).options(
            keep_warm=keep_warm, gpu_memory="2GiB"
        )

    assert len(values(run(lambda pipeline: with_updates(pipeline, step, {0: "100", 4: "100", 8: "200"}))[0])) == 12
    assert [(amount, used) for amount, _, used in loads()] == [("100", 0), ("200", 0)]
    gpu.set(leak_bytes="1GiB")
    with pytest.raises(vacate.MemoryNotReleasedError):
        run(lambda pipeline: with_updates(pipeline, lambda models: step(models).options(release_timeout=0), {8: "300"}))
    assert [amount for amount, _, _ in loads()[2:]] == ["0"]


def letters(results, dlq):
    def brief(letter):
        return letter[0], letter[1][0].__name__

    named = {"inference": dlq.failed_inferences}
    named |= {f"before{at}": one for at, one in enumerate(dlq.failed_preprocessing)}
    named |= {f"after{at}": one for at, one in enumerate(dlq.failed_postprocessing)}
    return {"main": results, **{name: one | name >> beam.Map(brief) for name, one in named.items()}}


def test_dead_letters_and_thresholds_equal_run_inferences():
    def build(pipeline, kind, threshold=0.6):
        handler = Adder().with_preprocess_fn(lambda text: text if text == "x" else int(text))
        handler = handler.with_postprocess_fn(lambda one: one - 1).with_postprocess_fn(lambda one: 12 // one)
        rows = pipeline | beam.Create(["1", "1", "?", "3", "4", "x", "6"], reshuffle=False)
        return letters(*rows | kind(handler).with_exception_handling(threshold=threshold))

    outputs, metrics = both(build)
    assert sorted(outputs) == ["after1", "before0", "inference", "main"] and metrics["failed_batches_counter"] == "1"
    with pytest.raises(ValueError, match="exceeded threshold: 3 / 4"):
        handler = Adder().with_postprocess_fn(lambda one: 1 // one)
        step = IsolatedRunInference(handler).with_exception_handling(threshold=0.5)
        run(lambda pipeline: letters(*pipeline | beam.Create([0, 0, 0, 1]) | step))


def test_a_batch_that_crashes_and_a_model_that_cannot_be_loaded_make_dead_letters():
    step = IsolatedRunInference(Adder()).with_exception_handling()
    outputs, metrics = run(lambda p: letters(*p | beam.Create([1, 2, 3, "crash", 5], reshuffle=False) | step))
    assert values(outputs) == [5] and values({"main": outputs["inference"]}) == [
        ([1, 2, 3, "crash"], "StageCrashedError")
    ]
    assert metrics["RunInference"]["failed_batches_counter"] == 1

    def updated(models):
        return IsolatedRunInference(Adder(), model_metadata_pcoll=models).with_exception_handling()

    outputs, _ = run(lambda pipeline: letters(*with_updates(pipeline, updated, {4: "broken", 8: "200"})))
    assert values(outputs) == [*range(4), *range(208, 212)] and "ValueError" in outputs["inference"][0]


@pytest.mark.parametrize(("capped", "workers"), [(True, 1), (False, 3)])
def test_a_batch_that_runs_out_of_memory_is_split_and_the_size_is_remembered(gpu, capped, workers, caplog):
    step = IsolatedRunInference(Adder(row_bytes=GiB, capped=capped, min_batch_size=8, max_batch_size=8))

    def build(pipeline):
        rows = small_bundles(pipeline, 2) | beam.FlatMap(lambda at: range(16 * at, 16 * at + 16))
        return rows | step.options(gpu_memory=2 * GiB + 2 * CONTEXT, keep_warm=60)

    outputs, metrics = run(build)
    assert values(outputs) == list(range(32)) and len(loads()) == workers and caplog.text.count("at most 2 rows") == 1
    assert metrics["RunInference"]["num_inferences"] == 32 and "failed_batches_counter" not in metrics["RunInference"]


@pytest.mark.parametrize("capped", [True, False])
def test_one_row_that_never_fits_fails_its_batch(gpu, capped):
    step = IsolatedRunInference(Adder(row_bytes=GiB // 4, capped=capped)).options(gpu_memory=2 * GiB + CONTEXT)
    with pytest.raises(vacate.MemoryLimitError):
        run(lambda pipeline: pipeline | beam.Create([1, 99]) | step)
    rows = [1, 99, 3, 4, 5, 6, 7, 8]
    outputs, _ = run(lambda p: letters(*p | beam.Create(rows, reshuffle=False) | step.with_exception_handling()))
    assert values(outputs) == [5, 6, 7, 8] and values({"main": outputs["inference"]})[0][0] == rows[:4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model_handler": "model.onnx"}, "takes a Beam ModelHandler"),
        ({"use_model_manager": True}, "keep_warm"),
        ({"gpu_memory": "1GiB"}, r"\.options\(gpu_memory="),
    ],
)
def test_bad_arguments_are_refused_with_a_remedy(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        IsolatedRunInference(**{"model_handler": Adder(), **arguments})


def test_a_learned_budget_grows_before_any_batch_is_split(gpu, caplog):
    class Refusing(Adder):
        def run_inference(self, batch, model, inference_args=None):
            if 50 in batch and "VACATE_GPU_CAPS" in os.environ:
                raise RuntimeError("onnxruntime: Failed to allocate memory for requested buffer")
            return super().run_inference(batch, model)

    for rows in ([1, 2], [50, 51]):
        step = IsolatedRunInference(Refusing(size="1GiB")).options(gpu_memory="auto")
        assert values(run(lambda pipeline: pipeline | beam.Create(rows) | step)[0]) == rows  # noqa: B023
    assert len(loads()) == 4 and "rows at once" not in caplog.text
