"""with_exception_handling gives what Beam's gives, and also outlives an element that ends its worker."""

import ctypes
import os
import signal

import apache_beam as beam
import pytest
from apache_beam.metrics import Metrics
from apache_beam.transforms.error_handling import CollectingErrorHandler

import vacate
from pipelines import run, values
from support import hold, note, notes
from vacate.beam import IsolatedFlatMap, IsolatedMap, IsolatedParDo

pytestmark = pytest.mark.xdist_group("warm beam")


def brief(letter):
    element, (kind, text, traceback) = letter
    assert isinstance(traceback, list) and all(isinstance(line, str) for line in traceback)
    return element, kind.__name__, text


def good_and_bad(step, elements=range(8), shorten=brief):
    def build(pipeline):
        good, bad = pipeline | beam.Create(elements, reshuffle=False) | step
        return {"main": good, "bad": bad | beam.Map(shorten)}

    outputs, metrics = run(build)
    return values(outputs), values({"main": outputs.get("bad", ())}), metrics


class Picky(beam.DoFn):
    def process(self, number, offset, within=beam.DoFn.WindowParam):
        Metrics.counter("mine", "seen").inc()
        yield beam.TaggedOutput("extra", number)
        if number % 3 == 1:
            raise ValueError(f"no {number}")
        yield number + offset


@pytest.mark.parametrize(
    "how", [{}, {"partial": True}, {"timeout": 30}, {"threshold": 0.9, "dead_letter_tag": "no"}], ids=str
)
def test_outputs_records_windows_types_and_metrics_equal_beams(how):
    def build(pipeline, kind):
        timed = pipeline | beam.Create(range(8)) | beam.Map(lambda at: beam.window.TimestampedValue(at, at))
        step = kind(Picky(), 100).with_outputs("extra", main="main").with_exception_handling(**how)
        windows = beam.window.GlobalWindows() if "threshold" in how else beam.window.SlidingWindows(4, 2)
        outputs = timed | beam.WindowInto(windows) | step
        bad = outputs[how.get("dead_letter_tag", "bad")]
        note("types", (outputs.main.element_type, bad.element_type))
        return {"main": outputs.main, "extra": outputs.extra, "bad": bad | beam.Map(brief)}

    plain, plain_metrics = run(lambda pipeline: build(pipeline, beam.ParDo))
    isolated, metrics = run(lambda pipeline: build(pipeline, IsolatedParDo))
    assert isolated == plain and "ValueError('no 4')" in "".join(plain["bad"])
    assert metrics["mine"] == plain_metrics["mine"] and len(set(notes("types"))) == 1


def test_thresholds_other_exceptions_and_error_handlers_work_as_in_beam():
    halves = IsolatedMap(lambda number: 1 // (number % 2))
    with pytest.raises(ValueError, match="exceeded threshold: 4 / 8"):
        good_and_bad(halves.with_exception_handling(threshold=0.4))
    with pytest.raises(ZeroDivisionError):
        good_and_bad(halves.with_exception_handling(exc_class=KeyError))
    with pytest.raises(ValueError, match="mutually incompatible"):
        halves.with_exception_handling(partial=True, use_subprocess=True)

    def build(pipeline):
        with CollectingErrorHandler() as errors:
            good = pipeline | beam.Create(range(4)) | halves.with_error_handler(errors)
        return [good, errors.output() | beam.Map(lambda letter: -1 - letter[0])] | "both" >> beam.Flatten()

    assert values(run(build)[0]) == [-3, -1, 1, 1]


def deadly(number):
    note("processed", number)
    Metrics.counter("mine", "seen").inc()
    yield number
    if number == 1:
        ctypes.string_at(0)
    elif number == 3:
        ctypes.PyDLL(None).pause()  # with the GIL
    elif number == 5:
        hold("3GiB")
    elif number == 7:
        os._exit(3)


@pytest.mark.parametrize("keep_warm", [None, 60])
def test_an_element_that_crashes_hangs_or_passes_the_budget_is_a_dead_letter_and_the_rest_run_once(gpu, keep_warm):
    gpu.set(release_lag_ms=50)

    def callback(error, number):
        note("told", number)

    step = IsolatedFlatMap(deadly).with_exception_handling(timeout=1.5, on_failure_callback=callback)
    good, bad, metrics = good_and_bad(step.options(gpu_memory="2GiB", keep_warm=keep_warm))
    kinds = ["StageCrashedError", "TimeoutError", "MemoryLimitError", "StageCrashedError"]
    assert good == [0, 2, 4, 6] and [letter[:2] for letter in bad] == list(zip([1, 3, 5, 7], kinds, strict=True))
    assert "SIGSEGV" in bad[0][2] and bad[1][2] == "TimeoutError()" and metrics["mine"]["seen"] == 4
    assert notes("processed") == list("01234567") and notes("told") == list("1357") and gpu.used() == 0


def test_the_timeout_option_counts_for_each_element_and_the_record_says_where_it_hung():
    def stuck(number):
        return signal.pause() if number == 2 else number

    step = IsolatedMap(stuck).options(timeout=1).with_exception_handling()
    good, bad, _ = good_and_bad(step, range(4), lambda letter: (letter[0], "in stuck" in "".join(letter[1][2])))
    assert (good, bad) == ([0, 1, 3], [(2, True)])


class Summing(beam.DoFn):
    def start_bundle(self):
        self.total = 0

    def process(self, number):
        os._exit(1) if number in (2, 5) else None
        self.total += number
        yield -number

    def finish_bundle(self):
        yield beam.window.GlobalWindows.windowed_value(self.total)


def test_what_a_dofn_keeps_for_finish_bundle_is_not_lost_with_its_worker():
    good, bad, _ = good_and_bad(IsolatedParDo(Summing()).with_exception_handling())
    assert good == [-7, -6, -4, -3, -1, 0, 21] and [letter[0] for letter in bad] == [2, 5]


class Unloadable(beam.DoFn):
    def __init__(self, fault):
        self.fault = fault

    def setup(self):
        note("loads", 1)
        self.fault()

    def process(self, number):
        yield number


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda: os._exit(1), vacate.StageCrashedError),
        (lambda: hold("3GiB"), vacate.MemoryLimitError),
        (signal.pause, vacate.StageTimeoutError),
    ],
)
def test_a_fault_in_setup_is_no_elements_and_fails_the_bundle(gpu, fault, error):
    with pytest.raises(error):
        good_and_bad(IsolatedParDo(Unloadable(fault)).with_exception_handling().options(gpu_memory="2GiB", timeout=1))
    assert len(notes("loads")) == 1


@pytest.mark.parametrize("keep_warm", [None, 60])
def test_unreleased_memory_is_never_a_dead_letter(gpu, keep_warm):
    gpu.set(leak_bytes="all")
    step = IsolatedMap(lambda number: number < 3 or (hold("1GiB") and os._exit(1))).with_exception_handling()
    with pytest.raises(vacate.MemoryNotReleasedError):
        good_and_bad(step.options(release_timeout=0, keep_warm=keep_warm), shorten=lambda letter: note("bad", 1))
    assert not notes("bad")


def test_nor_is_that_of_a_stage_that_the_step_calls():
    def inner(_):
        raise vacate.MemoryNotReleasedError("1 GiB was still held")

    with pytest.raises(vacate.MemoryNotReleasedError, match="1 GiB"):
        good_and_bad(IsolatedMap(inner).with_exception_handling())


@pytest.mark.parametrize("keep_warm", [None, 60])
def test_an_element_that_passes_a_learned_budget_is_tried_again_and_is_no_dead_letter(gpu, keep_warm):
    def work(size):
        if size == "refused" and "VACATE_GPU_CAPS" in os.environ:
            raise RuntimeError("CUDA out of memory")
        hold("1MiB" if size == "refused" else size)
        return size

    def job(sizes):
        step = IsolatedMap(work).options(gpu_memory="auto", keep_warm=keep_warm)
        return good_and_bad(step.with_exception_handling(on_failure_callback=lambda _, size: note("bad", size)), sizes)

    assert job(["64MiB"])[0] == ["64MiB"]
    good, bad, _ = job(["1MiB", "3GiB", "refused", "20GiB", "2MiB"])
    assert good == ["1MiB", "2MiB", "3GiB", "refused"] and [one[0] for one in bad] == notes("bad") == ["20GiB"]
