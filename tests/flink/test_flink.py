"""Isolated steps and Transform on Apache Flink give what the embedded runner gives."""

import ast
import os
from pathlib import Path

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.ml.inference import base

import jobs
import simgpu
import vacate
from support import hold, in_background, leases, note, notes, wait_for
from vacate.beam import IsolatedMap, IsolatedParDo, IsolatedRunInference
from vacate.tft import transform


class Heavy(beam.DoFn):
    def setup(self):
        simgpu.allocate("10GiB")

    def process(self, number, offsets):
        yield number * 2 + sum(offsets), os.getpid()


def after_release(pair):
    number, worker = pair
    assert worker not in {holding.pid for holding in simgpu.Ledger().holdings()}
    return repr((number, os.getpid()))


def run(name, flags):
    with beam.Pipeline(argv=flags) as pipeline:
        offsets = beam.pvalue.AsList(pipeline | "offsets" >> beam.Create([1, 2]))
        doubled = pipeline | beam.Create(range(200)) | IsolatedParDo(Heavy(), offsets).options(gpu_memory="11GiB")
        doubled | beam.Map(after_release) | beam.io.WriteToText(os.path.abspath(name))
    rows = [ast.literal_eval(line) for path in Path().glob(f"{name}-*") for line in path.read_text().splitlines()]
    return sorted(number for number, _ in rows), {pid for _, pid in rows}


def test_an_isolated_pardo_runs_in_several_sdk_processes_that_queue_for_the_gpu(gpu, flink):
    gpu.set(release_lag_ms=100)
    job = in_background(run, "flink", flink)
    wait_for(lambda: job.done() or gpu.events("alloc"), seconds=280)
    assert flink.exposed() == []
    numbers, processes = job.result()
    assert numbers == run("embedded", ["--runner=FnApiRunner"])[0] == list(range(3, 403, 2))
    assert len(processes - {os.getpid()}) >= 2 and not gpu.events("oom") and gpu.used() == 0


def test_transform_gives_the_same_values(gpu, flink):
    on_the_cpu, path = transform.options(gpus=0), jobs.write_rows("rows.csv")
    # Otherwise Flink starts new SDK processes for each phase, and each of them imports TensorFlow.
    on_flink = [*flink, "--environment_cache_millis=60000"]
    done = [on_the_cpu(jobs.preprocessing_fn, path, beam_args=flags) for flags in (on_flink, [])]
    remote, embedded = (vacate.stage(jobs.columns_of, gpus=0)(one) for one in done)
    assert remote.pop("x") == pytest.approx(embedded.pop("x"), abs=1e-6) and remote == embedded
    assert not gpu.events("context"), "Flink's SDK processes, which are outside the stage, must get no GPU"


class Fragile(beam.DoFn):
    def setup(self):
        hold("3GiB")
        note("life", "setup")

    def start_bundle(self):
        note("bundles")

    def process(self, number):
        if number == 7:
            os._exit(1)
        yield number // (number != 9)

    def teardown(self):
        note("life", "teardown")


class Doubler(base.ModelHandler):
    def load_model(self):
        note("loads", hold("3GiB"))
        return np.array(2)

    def run_inference(self, batch, model, inference_args=None):
        return (model * batch).tolist()


def train(numbers):
    return vacate.stage(lambda: hold("15GiB") and sorted(numbers))()


def test_warm_steps_dead_letters_and_inference_over_many_bundles_and_then_a_trainer(gpu, flink):
    gpu.set(release_lag_ms=100)
    warm = {"keep_warm": 200, "gpu_memory": "3.5GiB"}
    with beam.Pipeline(argv=[*flink, "--streaming", "--max_bundle_size=2"]) as pipeline:
        fragile = IsolatedParDo(Fragile()).with_exception_handling().options(**warm)
        good, bad = pipeline | beam.Create(range(60)) | fragile
        bad | beam.Map(lambda letter: note("bad", (letter[0], letter[1][0].__name__)))
        doubled = good | IsolatedRunInference(Doubler()).options(**warm)
        trained = doubled | beam.combiners.ToList().without_defaults() | beam.FlatMap(train)
        trained | IsolatedMap(lambda number: note("doubled", number) or hold("2MiB")).options(**warm)
    assert sorted(map(int, notes("doubled"))) == [2 * number for number in range(60) if number not in (7, 9)]
    assert sorted(notes("bad")) == ["(7, 'StageCrashedError')", "(9, 'ZeroDivisionError')"]
    assert len(notes("bundles")) >= 20 and len(notes("loads")) <= 2 and notes("life").count("setup") <= 3
    assert notes("life").count("teardown") == notes("life").count("setup") - 1
    assert vacate.stage(lambda: simgpu.Ledger().used())() == 0 and not gpu.events("oom") and not leases()
