"""With keep_warm, a step's worker outlives its bundles, gives way, and is verified by the pipeline's end."""

import os
import signal

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing import test_stream
from apache_beam.testing.util import assert_that, equal_to

import vacate
from pipelines import run, small_bundles, values
from support import hold, leases, note, notes, wait_for
from vacate.beam import IsolatedMap, IsolatedParDo
from vacate_stages.frameworks.beam import keep_servers_on_loopback

pytestmark = pytest.mark.xdist_group("warm beam")


class Model(beam.DoFn):
    def __init__(self, name="life"):
        self.name = name

    def setup(self):
        hold("10GiB")
        note(self.name, "setup")

    def start_bundle(self):
        note(f"{self.name}-bundles", os.getpid())

    def process(self, number, *sides):
        yield number + sum(one.amount for side in sides for one in side)

    def teardown(self):
        note(self.name, "teardown")


def warm(dofn, *sides, **options):
    return IsolatedParDo(dofn, *sides).options(**{"keep_warm": 60, "gpu_memory": "11GiB", **options})


@pytest.mark.parametrize("threads", [1, 3])
def test_one_worker_serves_every_bundle_and_thread_and_is_gone_when_the_pipeline_is_done(gpu, threads):
    gpu.set(release_lag_ms=100)
    keep_servers_on_loopback()

    def build(pipeline):
        return (pipeline | beam.Create(range(6)) if threads > 1 else small_bundles(pipeline, 6)) | warm(Model())

    flags = ["--direct_running_mode=multi_threading", f"--direct_num_workers={threads}"] if threads > 1 else []
    assert values(run(build, *flags)[0]) == list(range(6))
    assert gpu.used() == 0 and notes("life") == ["setup", "teardown"]
    assert len(notes("life-bundles")) >= (threads if threads > 1 else 6) and vacate.release() == []


def test_a_stream_on_the_bundle_based_runner_loads_once_too(gpu):
    stream = test_stream.TestStream()
    for number in range(5):
        stream.add_elements([number]).advance_watermark_to(number + 1)
    with beam.Pipeline("BundleBasedDirectRunner", PipelineOptions(["--streaming"])) as pipeline:
        assert_that(pipeline | stream.advance_watermark_to_infinity() | warm(Model()), equal_to(list(range(5))))
    assert gpu.used() == 0 and notes("life") == ["setup", "teardown"] and len(notes("life-bundles")) >= 5


class Side:
    def __init__(self, amount):
        self.amount = amount

    def __setstate__(self, state):
        vars(self).update(state)
        if os.environ.get("VACATE_OUTPUT_DIR"):
            note("arrived", self.amount)


@pytest.mark.parametrize("windowed", [False, True])
def test_a_side_input_reaches_the_worker_only_when_it_has_changed(gpu, windowed):
    def build(pipeline):
        windows = beam.window.FixedWindows(3) if windowed else beam.window.GlobalWindows()
        main = small_bundles(pipeline, 6) | beam.Map(lambda at: beam.window.TimestampedValue(at, at))
        sides = (
            pipeline | beam.Create([0, 3]) | "sides" >> beam.Map(lambda at: beam.window.TimestampedValue(Side(at), at))
        )
        side = beam.pvalue.AsList(sides | "side windows" >> beam.WindowInto(windows))
        return main | beam.WindowInto(windows) | warm(Model(), side)

    assert values(run(build)[0]) == ([0, 1, 2, 6, 7, 8] if windowed else list(range(3, 9)))
    assert sorted(notes("arrived")) == ["0", "3"]


@pytest.mark.parametrize("fused", [True, False])
def test_two_warm_steps_that_do_not_fit_together_take_turns_and_a_trainer_gets_the_gpu(gpu, fused):
    def build(pipeline):
        first = small_bundles(pipeline, 3) | "first" >> warm(Model("first"))
        second = (first if fused else first | beam.Reshuffle()) | "second" >> warm(Model("second"))
        return second | beam.Map(lambda number: vacate.stage(hold)("15GiB") and number)

    assert values(run(build)[0]) == [0, 1, 2] and not gpu.events("oom") and gpu.used() == 0
    for name in ("first", "second"):
        assert notes(name) == ["setup", "teardown"] * (len(notes(name)) // 2) != []


def test_a_failed_bundle_emits_nothing_and_ends_its_worker(gpu):
    def fail_at_the_end(number):
        hold("1GiB") if number == 0 else None
        return 1 / (number - 5999)

    def build(pipeline):
        numbers = small_bundles(pipeline, 2) | beam.FlatMap(lambda at: range(1000) if at == 0 else range(1000, 6000))
        return numbers | IsolatedMap(fail_at_the_end).options(keep_warm=60) | beam.Map(lambda _: note("emitted", 1))

    with pytest.raises(ZeroDivisionError, match="while running 'IsolatedMap"):
        run(build)
    assert len(notes("emitted")) == 1000 and gpu.used() == 0


def test_memory_that_stays_after_an_idle_worker_has_left_fails_the_next_bundle(gpu):
    gpu.set(leak_bytes="1GiB")

    def until_it_has_left(number):
        return wait_for(lambda: "teardown" in notes("life")) and number

    def build(pipeline):
        step = warm(Model(), keep_warm=0.1, release_timeout=0)
        return small_bundles(pipeline, 2) | step | beam.Map(until_it_has_left)

    with pytest.raises(vacate.MemoryNotReleasedError, match="1 GiB"):
        run(build)
    assert notes("life") == ["setup", "teardown"]


def test_a_sigterm_during_teardown_waits_for_the_verdict(gpu, program):
    gpu.set(release_lag_ms=200)
    sdk_process = program("""
        import os, signal, apache_beam as beam, simgpu, vacate.beam

        class Model(beam.DoFn):
            def process(self, pid):
                self.pid = pid
                yield simgpu.allocate("1GiB") and pid

            def teardown(self):
                os.kill(self.pid, signal.SIGTERM)

        with beam.Pipeline("FnApiRunner") as pipeline:
            step = vacate.beam.IsolatedParDo(Model()).options(keep_warm=60, gpu_memory="2GiB")
            pipeline | beam.Create([os.getpid()]) | "first" >> step | "second" >> step
    """)
    assert sdk_process.wait() == -signal.SIGTERM and gpu.used() == 0 and not leases()


def test_the_first_bundle_measures_and_later_ones_have_a_budget_of_their_own_step(gpu):
    def budget(_, size):
        hold(size)
        return int(os.environ.get("VACATE_GPU_CAPS", ":0").split(":")[1]) >> 20

    def build(pipeline):
        rows = small_bundles(pipeline, 3)
        return {size: rows | size >> IsolatedMap(budget, size).options(gpu_memory="auto") for size in ("1GiB", "3GiB")}

    outputs, _ = run(build)
    assert [values({"main": outputs[size]}) for size in ("1GiB", "3GiB")] == [[0, 1584, 1584], [0, 3888, 3888]]
