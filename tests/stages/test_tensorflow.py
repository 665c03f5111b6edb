"""Real TensorFlow on the simulated driver: growth, caps, and what may come back to the caller."""

import os
import subprocess
import sys

import numpy as np
import pytest

import simgpu
import vacate
from simgpu import GiB, MiB
from support import CONTEXT, note, notes, python
from vacate_stages.process import growth

pytestmark = pytest.mark.xdist_group("tensorflow")


def fill(tensors, boilerplate=False):
    """Put `tensors` of 100 MiB on the GPU, and say what the process then holds."""
    import tensorflow as tf

    for device in tf.config.list_physical_devices("GPU") if boilerplate else ():
        tf.config.experimental.set_memory_growth(device, True)
    with tf.device("/GPU:0"):
        kept = [tf.zeros([25 * MiB if tensors else 1]) for _ in range(tensors or 1)]
    return kept and simgpu.Ledger().used_by_pid()[os.getpid()]


def test_memory_grows_on_demand(gpu):
    assert vacate.stage(fill)(0) == CONTEXT + 2 * MiB
    assert GiB < vacate.stage(fill)(10) < 3 * GiB


@pytest.mark.parametrize("boilerplate", [False, True])
def test_under_a_budget_memory_still_grows_and_stays_within_it(gpu, boilerplate):
    capped = vacate.stage(fill, gpu_memory="2GiB")
    assert capped(0, boilerplate) == CONTEXT + 2 * MiB
    assert GiB < capped(12, boilerplate) <= 2 * GiB  # growth alone would have doubled to 2350 MiB


def test_past_the_budget_tensorflow_itself_refuses(machine):
    gpu = machine(context_overhead="620MiB")  # more than an H100's
    with pytest.raises(vacate.MemoryLimitError, match="within its gpu_memory budget of 2 GiB") as caught:
        vacate.stage(fill, gpu_memory="2GiB")(30, boilerplate=True)
    assert "ResourceExhaustedError" in str(caught.value) and caught.value.__cause__
    assert caught.value.report.gpu_peak_bytes <= 2 * GiB and gpu.used() == 0


def test_growth_and_the_cap_hold_in_a_grandchild(gpu):
    code = "import test_tensorflow as t; print(t.fill(0, True), t.fill(12))"
    run = vacate.stage(subprocess.check_output, gpu_memory="2GiB")
    first, later = map(
        int, run(f'{sys.executable} -c "{code}"; true', shell=True, cwd=os.path.dirname(__file__)).split()
    )
    assert first == CONTEXT + 2 * MiB and GiB < later <= 2 * GiB


def test_a_users_own_logical_devices_shrink_to_fit_the_budget(gpu):
    def split():
        import tensorflow as tf

        halves = [tf.config.LogicalDeviceConfiguration(memory_limit=4096)] * 2
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0], halves)
        with tf.device("/GPU:0"):
            kept = [tf.zeros([25 * MiB]) for _ in range(6)]
        return len(kept), len(tf.config.list_logical_devices("GPU"))

    result = vacate.stage(split, gpu_memory="2GiB").with_report()
    assert result.value == (6, 2) and result.report.gpu_peak_bytes <= CONTEXT + 768 * MiB


def test_tensors_arrive_as_numpy():
    def tensors():
        import tensorflow as tf

        return {"dense": [tf.range(3)], "text": tf.constant("a"), "ragged": tf.ragged.constant([[1], [2, 3]])}

    value = vacate.stage(tensors)()
    assert type(value["dense"][0]) is np.ndarray and value["dense"][0].tolist() == [0, 1, 2]
    assert (value["text"], value["ragged"].to_list()) == (b"a", [[1], [2, 3]])


@pytest.mark.parametrize("kind", ["variable", "model", "dataset"])
def test_what_would_start_tensorflow_in_the_caller_is_refused(kind):
    def make():
        import tensorflow as tf

        makers = {"variable": lambda: tf.Variable(1), "model": tf.keras.Sequential}
        return {"part": makers.get(kind, lambda: tf.data.Dataset.range(3))()}

    with pytest.raises(vacate.StageError, match=r"result\['part'\].*vacate\.output_dir\(\)"):
        vacate.stage(make)()


def test_writers_left_open_lose_nothing():
    def forgetful():
        import tensorflow as tf

        global writer, file
        writer, file = tf.io.TFRecordWriter("left.tfrecord", "GZIP"), tf.io.gfile.GFile("left.txt", "w")
        writer.write(b"record")
        file.write("text")
        sys.kept_by_a_library = writer, file

    def read():
        import tensorflow as tf

        return list(tf.data.TFRecordDataset("left.tfrecord", "GZIP")), tf.io.read_file("left.txt")

    vacate.stage(forgetful)()
    assert vacate.stage(read)() == ([b"record"], b"text")


def test_preloading_does_not_change_which_keras_a_stage_gets():
    def keras_of(steps):
        import tensorflow as tf

        for step in steps:
            if step == "transform":
                import tensorflow_transform  # noqa: F401
            else:
                seen = tf.keras.Model.__module__.partition(".")[0]
        return seen

    stage = vacate.stage(keras_of)
    assert stage(["keras"]) == "keras"
    assert stage(["transform", "keras"]) == "tf_keras"
    assert stage(["keras", "transform", "keras"]) == "keras"


def test_after_the_first_stage_tensorflow_and_transform_are_already_loaded(gpu):
    printed = python("""
        import sys, vacate

        @vacate.stage
        def one_op():
            loaded = len(sys.modules)
            import tensorflow as tf, tensorflow_transform as tft
            return id(tft.TFTransformOutput), loaded > 2000, tf.constant(2)

        first, second = one_op(), one_op()
        print(first == second, *second[1:], "tensorflow" in sys.modules)
    """)
    assert printed.split() == ["True", "True", "2", "False"]


@pytest.mark.parametrize("knobs", [{}, {"hide_processes": 1}], ids=str)
def test_the_cap_leaves_room_for_a_large_context_and_for_kernels_that_load_later(machine, knobs):
    rig = machine(context_overhead="620MiB", kernel_bytes="150MiB", **knobs)

    def fill_up():
        import tensorflow as tf

        with tf.device("/GPU:0"):
            kept = [tf.ones([25 * MiB]) for _ in range(9)]
            return len([kept, tf.ones([25 * MiB]), tf.ones([25 * MiB])])

    for contexts in (2, 3):  # the context is measured once
        assert 1900 * MiB < vacate.stage(fill_up, gpu_memory="2GiB").with_report().report.gpu_peak_bytes <= 2 * GiB
        assert len(rig.events("context")) == contexts and rig.events("kernel")


def two_tensors():
    import tensorflow as tf

    note("ran")
    with tf.device("/GPU:0"):
        return len([tf.zeros([int(gib * GiB / 4)]) for gib in (1.1, 1.6)])


def test_what_growth_strands_fails_once_with_the_cure_and_runs_again_only_as_a_retry(gpu, caplog):
    stage = vacate.stage(two_tensors, gpu_memory="4GiB")
    with pytest.raises(vacate.MemoryLimitError, match=r"may fit with env=\{'VACATE_PREALLOCATE': '1'"):
        stage()
    assert stage.options(env={"VACATE_PREALLOCATE": "1"})() == 2 and len(notes("ran")) == 2
    assert stage.options(retries=1)() == 2 and len(notes("ran")) == 4 and "in one piece" in caplog.text


def test_a_learned_budget_stays_the_same_for_fifty_runs_and_grows_when_tensorflow_refuses(gpu):
    stage = vacate.stage(fill, gpu_memory="auto")
    # One more tensor than was measured makes the allocator take all that its cap allows.
    reports = [stage.with_report(tensors).report for tensors in [19, *[20] * 49]]
    assert reports[1].gpu_peak_bytes > reports[0].gpu_peak_bytes
    assert len({one.gpu_budget_bytes for one in reports[1:]}) == 1 and not reports[-1].gpu_budgets_outgrown
    assert stage.with_report(30).report.gpu_budgets_outgrown == (reports[1].gpu_budget_bytes,)


def test_a_stage_whose_tensorflow_cannot_load_a_library_gets_a_warning_that_names_it(gpu, tmp_path, recwarn):
    (tmp_path / "lib").mkdir()
    for library in simgpu.build().glob("lib*"):
        if "cusolver" not in library.name:
            (tmp_path / "lib" / library.name).symlink_to(library)

    @vacate.stage
    def devices():
        import tensorflow as tf

        return len(tf.config.list_physical_devices("GPU"))

    assert (devices(), devices.options(gpus=0)()) == (1, 0) and "runs on the CPU" not in "".join(
        str(one.message) for one in recwarn
    )
    with pytest.warns(
        RuntimeWarning, match=r"given a GPU, but TensorFlow runs on the CPU, since it could not load libcusolver\."
    ):
        assert devices.options(env={"LD_LIBRARY_PATH": str(tmp_path / "lib")})() == 0


def test_keras_tuner_is_refused_where_a_search_would_miss_a_hyperparameter():
    script = """
        import keras_tuner, vacate
        choose, space = vacate.stage(lambda hp: (hp.Int("units", 1, 9), hp)), keras_tuner.HyperParameters()
        try:
            choose(space)
        except Exception as error:
            print(error)
        space.Int("units", 1, 9, default=4)
        units, back = choose(space)
        print(units, back.Int("more", 2, 3))
    """
    refusal, values = python(script).splitlines()
    assert "would never learn of 'units'" in refusal and "hyperparameters=" in refusal and values == "4 2"


def test_a_seeded_script_repeats_itself_no_item_repeats_another_and_asking_starts_nothing():
    script = """
        import keras, tensorflow as tf, tensorflow_transform, tf_keras, vacate
        from tensorflow.python.eager import context
        from vacate_stages.inheritance import settings
        assert not settings.for_resume_key(settings.current(), ["FLAGS"])
        keras.utils.set_random_seed(0)
        def draw(_):
            traced = globals().setdefault("traced", tf.function(lambda: tf.random.normal([])))
            return f"{tf.random.normal([])} {keras.random.normal([])} {traced()}"
        print(*vacate.stage(draw).map(range(3), concurrency=1))
        assert context.context()._physical_devices is None
    """
    first, second = (python(script).split() for _ in range(2))
    assert first == second and len(set(first)) == 9


def test_a_profile_names_three_lines_through_a_pool_that_grows_in_pieces(gpu):
    def work():
        import tensorflow as tf

        tf.zeros(1)
        kept = [tf.zeros(64 * MiB)]
        kept.append(tf.zeros(128 * MiB))
        kept.append(tf.function(lambda: tf.random.stateless_uniform([256 * MiB], [0, 0]))())

    lines = vacate.stage(work, profile=True).with_report().report.lines
    taken = {one.line - work.__code__.co_firstlineno: one.gpu_bytes / MiB for one in lines if one.gpu_bytes}
    assert taken == pytest.approx({3: 300, 4: 256, 5: 512, 6: 1024}, rel=0.1)


def test_a_leak_inside_tensorflows_pool_does_not_end_a_map(gpu):
    kept = []

    def leak(number):
        import tensorflow as tf

        growth._POOL_SECONDS = 600  # as if the items took no time at all
        kept.append(tf.zeros(8 * MiB))
        return number

    result = vacate.stage(leak, gpu_memory="1.5GiB").map.with_report(range(60))
    assert result.value == list(range(60)) and result.reports[0].gpu_growth_bytes == pytest.approx(32 * MiB, rel=0.2)
