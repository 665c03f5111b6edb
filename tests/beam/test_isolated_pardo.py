"""IsolatedParDo against plain ParDo, on real Beam."""

import glob
import os
import random
import threading
import tracemalloc
import types
import typing
from collections.abc import Iterator
from pathlib import Path

import apache_beam as beam
import numpy as np
import pytest
from apache_beam import window
from apache_beam.io.filesystems import FileSystems
from apache_beam.io.localfilesystem import LocalFileSystem
from apache_beam.metrics import Metrics
from apache_beam.transforms import trigger, userstate
from apache_beam.utils.windowed_value import WindowedValue

import simgpu
import vacate
from pipelines import run, values
from simgpu import GiB, MiB
from support import CONTEXT, hold, python
from vacate.beam import IsolatedFlatMap, IsolatedMap, IsolatedParDo

pytestmark = pytest.mark.xdist_group("beam")


class Everything(beam.DoFn):
    def __init__(self, seed):
        self.seed = seed

    def setup(self):
        self.history = ["setup"]

    def start_bundle(self):
        self.history.append("start")
        self.seen = []

    def process(self, pair, side, factor, at=beam.DoFn.TimestampParam, pane=beam.DoFn.PaneInfoParam, *, lookup):
        key, number = pair
        Metrics.counter("mine", "elements").inc()
        Metrics.distribution("mine", "numbers").update(number)
        Metrics.string_set("mine", "keys").add(key)
        choice = random.Random(f"{self.seed}{number}").randrange(6)
        if choice == 0:
            yield window.TimestampedValue(number, at + 7)
        elif choice == 1:
            yield beam.TaggedOutput("odd", (number, str(pane), sorted(lookup[key])))
        elif choice == 2:
            yield beam.TaggedOutput("odd", window.TimestampedValue(number, at + 11))
        elif choice > 3:
            yield from [number * factor + sum(side)] * (choice - 3)

    def finish_bundle(self):
        yield beam.TaggedOutput("last", WindowedValue(self.history[:2], 3, [self.window]))


class WithWindows(Everything):
    def process(self, pair, side, factor, within=beam.DoFn.WindowParam, key=beam.DoFn.KeyParam, *, lookup):
        yield key, str(within), sorted(side), sorted(lookup[key]), pair[1] * factor


@pytest.mark.parametrize("seed", range(12))
def test_results_windows_panes_and_metrics_equal_plain_pardos(seed):
    def build(pipeline, kind):
        chance = random.Random(seed)
        windows = [window.GlobalWindows(), window.FixedWindows(10), window.SlidingWindows(10, 5), window.Sessions(4)][
            seed % 4
        ]
        rows = [(chance.choice("abc"), chance.randrange(40)) for _ in range(chance.choice([5, 60]))]
        timed = pipeline | beam.Create(rows) | beam.Map(lambda pair: window.TimestampedValue(pair, pair[1]))
        firing = {"trigger": trigger.AfterWatermark(early=trigger.AfterCount(2)), "accumulation_mode": 1}
        main = timed | beam.WindowInto(windows, **(firing if seed % 3 == 0 else {}))
        if seed % 3 == 0:
            main = main | beam.GroupByKey() | "flat" >> beam.FlatMap(lambda kv: [(kv[0], n) for n in kv[1]])
        source = timed | "side windows" >> beam.WindowInto(window.FixedWindows(20)) if seed % 8 in (1, 6) else timed
        side = chance.choice([beam.pvalue.AsIter, beam.pvalue.AsList])(source | beam.Values())
        dofn = (WithWindows if seed % 5 == 1 else Everything)(seed)
        dofn.window = window.IntervalWindow(0, 10) if seed % 4 else window.GlobalWindow()
        step = kind(dofn, side, 3, lookup=beam.pvalue.AsMultiMap(source)).with_outputs("odd", "last", main="main")
        outputs = main | step
        return {tag: outputs[tag] for tag in ("main", "odd", "last")}

    plain, plain_metrics = run(lambda pipeline: build(pipeline, beam.ParDo))
    isolated, metrics = run(lambda pipeline: build(pipeline, IsolatedParDo))
    assert isolated == plain and plain["last"] and "vacate" in metrics
    assert metrics["mine"] == plain_metrics["mine"]


def test_a_buffer_that_is_filled_again_gives_each_of_its_values():
    def refill(count):
        row = types.SimpleNamespace()
        for row.number in range(count):
            yield row

    def double(row, out=[0]):  # noqa: B006
        out[0] = row.number * 2
        return out

    def build(pipeline):
        rows = pipeline | beam.Create([50]) | IsolatedParDo(refill)
        return rows | IsolatedMap(double) | beam.Map(lambda out: out[0])

    assert values(run(build)[0]) == list(range(0, 100, 2))


class Doubler(beam.DoFn):
    def process_batch(self, batch: np.ndarray, *args, **kwargs) -> Iterator[np.ndarray]:
        Metrics.distribution("mine", "batch").update(len(batch))
        yield batch * 2

    def infer_output_type(self, given):
        return given


def test_process_batch_works_inside_and_just_after_an_isolated_step():
    def build(pipeline):
        numbers = pipeline | beam.Create(np.arange(5000), reshuffle=False).with_output_types(np.int64)
        return numbers | IsolatedParDo(Doubler()) | "plain" >> beam.ParDo(Doubler()) | beam.Map(int)

    outputs, metrics = run(build)
    assert values(outputs) == list(range(0, 20000, 4)) and metrics["mine"]["batch"].max >= 4096


def test_type_hints_are_checked_and_passed_on():
    T = typing.TypeVar("T")

    def length(text: str) -> int:
        return len(text)

    def twice(one: T) -> tuple[T, T]:
        return one, one

    words = beam.Pipeline("FnApiRunner") | beam.Create(["a"])
    for number, function in enumerate([length, twice, lambda text: (text, 1.0)]):
        assert (words | f"{number}" >> IsolatedMap(function)).element_type == (
            words | f"p{number}" >> beam.Map(function)
        ).element_type
    assert (words | IsolatedMap(repr).with_output_types(bytes)).element_type is bytes
    with pytest.raises(beam.typehints.TypeCheckError):
        words | beam.Map(length) | IsolatedMap(length)


class Stateful(beam.DoFn):
    def process(self, pair, state=beam.DoFn.StateParam(userstate.BagStateSpec("bag", beam.coders.VarIntCoder()))): ...  # noqa: B008


class Timed(beam.DoFn):
    SPEC = userstate.TimerSpec("timer", userstate.TimeDomain.WATERMARK)

    def process(self, pair, timer=beam.DoFn.TimerParam(SPEC)): ...  # noqa: B008

    @userstate.on_timer(SPEC)
    def ring(self): ...


class Splittable(beam.DoFn, beam.RestrictionProvider):
    def process(self, one, tracker=beam.DoFn.RestrictionParam()): ...  # noqa: B008


@pytest.mark.parametrize(("dofn", "reason"), [(Stateful, "state"), (Timed, "timers"), (Splittable, "splittable")])
def test_what_cannot_be_isolated_is_refused_at_construction(dofn, reason):
    with pytest.raises(ValueError, match=f"{dofn.__name__} cannot be isolated: .*{reason}"):
        IsolatedParDo(dofn())


def test_fused_steps_see_the_memory_free_do_not_deadlock_and_report_metrics(gpu):
    gpu.set(release_lag_ms=200)

    def heavy(number):
        return (number or simgpu.allocate("12GiB")) and simgpu.Ledger().used()

    def build(pipeline):
        first = pipeline | beam.Create([0, 1], reshuffle=False) | IsolatedMap(heavy).options(gpu_memory="13GiB")
        return first | "second" >> IsolatedMap(lambda _: hold("6GiB")) | beam.Map(lambda _: simgpu.Ledger().used())

    outputs, metrics = run(build)
    assert values(outputs) == [0, 0]
    assert metrics["vacate"]["gpu_peak_bytes"].max == 12 * GiB + CONTEXT and metrics["vacate"]["release_ms"].max >= 150
    assert metrics["vacate"]["queue_ms"].count == metrics["vacate"]["host_peak_bytes"].count == 1


@pytest.mark.parametrize("fault", ["raises", "crashes", "withheld", "unpicklable"])
def test_a_failed_or_withheld_bundle_emits_nothing_and_leaves_nothing(gpu, tmp_path, fault):
    gpu.set(leak_bytes="all" if fault == "withheld" else 0)
    endings = {
        "raises": lambda: 1 / 0,
        "crashes": lambda: os._exit(1),
        "withheld": lambda: hold("1GiB"),
        "unpicklable": threading.Lock,
    }
    step = IsolatedMap(lambda number: endings[fault]() if number == 4999 else number).options(release_timeout=0)
    errors = {
        "raises": ZeroDivisionError,
        "crashes": vacate.StageCrashedError,
        "withheld": vacate.MemoryNotReleasedError,
    }
    with pytest.raises(errors.get(fault, vacate.StageError), match="while running"):
        run(lambda pipeline: pipeline | beam.Create(range(5000), reshuffle=False) | step)
    assert not glob.glob("*/*") and not Path(".vacate").exists() and not list((tmp_path / "tmp").glob("vacate*"))


def test_a_bundle_that_is_tried_again_emits_each_element_once():
    def flaky(number):
        if number == 4999 and not os.path.exists("crashed"):
            os.mkdir("crashed")
            os._exit(1)
        return number

    step = IsolatedMap(flaky).options(retries=1)
    assert values(run(lambda pipeline: pipeline | beam.Create(range(5000), reshuffle=False) | step)[0]) == list(
        range(5000)
    )


def test_memory_stays_flat_when_a_bundle_grows_tenfold():
    def peaks(count):
        def build(pipeline):
            rows = (
                pipeline
                | beam.Create([count])
                | beam.FlatMap(lambda n: (os.urandom(50_000 * (at > n)) for at in range(2 * n)))
            )
            return rows | IsolatedMap(lambda row: row[::-1]) | beam.Filter(lambda _: False)

        tracemalloc.start()
        in_worker = run(build)[1]["vacate"]["host_peak_bytes"].max
        here = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([in_worker, here])

    assert all(peaks(4000) < peaks(400) + 10 * MiB)


def test_sdk_processes_queue_for_the_gpu_and_a_scripts_dofn_works(gpu):
    printed = python("""
        import os, apache_beam as beam, simgpu, vacate.beam
        from apache_beam.testing.util import assert_that
        from vacate_stages.frameworks.beam import keep_servers_on_loopback

        class Heavy(beam.DoFn):
            def setup(self):
                simgpu.allocate("10GiB")

            def process(self, row):
                yield row * 2

        def check(pairs):
            assert sorted(number for number, _ in pairs) == list(range(0, 40, 2))
            print("SDK processes:", len({pid for _, pid in pairs}), flush=True)

        keep_servers_on_loopback()
        flags = ["--direct_running_mode=multi_processing", "--direct_num_workers=2"]
        with beam.Pipeline("FnApiRunner", argv=flags) as pipeline:
            rows = pipeline | beam.Create(range(20)) | vacate.beam.IsolatedParDo(Heavy())
            assert_that(rows | beam.Map(lambda row: (row, os.getpid())), check)
    """)
    assert "SDK processes: 2" in printed and not gpu.events("oom")


class Shelf(LocalFileSystem):
    @classmethod
    def scheme(cls):
        return "shelf"


def test_a_step_has_the_pipelines_file_system_options_and_its_users_file_systems():
    def look(_):
        found = FileSystems._pipeline_options.get_all_options(drop_default=True)
        return found["s3_region_name"], type(FileSystems.get_filesystem("shelf://a")).__name__

    def build(pipeline):
        ones = pipeline | beam.Create([1])
        return {"main": ones | beam.Map(look), "isolated": ones | IsolatedMap(look)}

    outputs = run(build, "--s3_region_name=x")[0]
    assert outputs["isolated"] == outputs["main"] and values(outputs) == [("x", "Shelf")]


def test_type_checks_fire_and_name_the_users_label():
    def lying(number: int) -> str:
        return number

    with pytest.raises(beam.typehints.TypeCheckError, match=r"within ParDo\(Mine\): .*\[while running 'Mine'\]\n"):
        run(lambda pipeline: pipeline | beam.Create([1]) | "Mine" >> IsolatedMap(lying), "--runtime_type_check")
    with pytest.raises(beam.typehints.TypeCheckError, match="transform 'Mine' requires"):
        run(lambda pipeline: pipeline | beam.Create(["a"]) | "Mine" >> IsolatedMap(lying))
    assert IsolatedFlatMap(sorted).display_data()["fn_dd"].display_data()["fn"].value == "sorted"
    assert IsolatedMap(lying).get_type_hints().simple_output_type("") is str
