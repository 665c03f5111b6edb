"""Measurements that each need a process of their own: jobs_to_time.py NAME [ARGUMENT]. It prints JSON."""

import json
import os
import shutil
import sys
import tempfile
import threading
import time

import work

import simgpu
from support import ROOT, hold, in_background, wait_for

sys.path.append(str(ROOT / "docs/examples"))
SPLITS = {"train": "train.csv", "eval": "eval.csv"}


def preprocessing_fn(inputs):
    import flights
    import tensorflow as tf

    with tf.device("/CPU:0"):  # kernels on the simulated GPU compute nothing
        return flights.preprocessing_fn(inputs)


def prepare_flights():
    import flights
    import pandas as pd

    for name, path in flights.prepare().items():
        os.rename(path, SPLITS[name])
        pd.read_csv(SPLITS[name]).to_parquet(f"{name}.parquet")


def flights_with_vacate(suffix="csv", output="tfrecord"):
    import vacate

    return vacate.tft.transform(preprocessing_fn, {name: f"{name}.{suffix}" for name in SPLITS}, output=output).rows


def flights_by_hand():
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    import apache_beam as beam
    import tensorflow as tf
    import tensorflow_transform as tft
    import tensorflow_transform.beam as tft_beam
    from tfx_bsl.public import tfxio

    with open(SPLITS["train"]) as file:
        names = file.readline().strip().split(",")
    kinds = dict.fromkeys(("carrier", "origin", "dest"), tf.string) | dict.fromkeys(
        ("month", "hour", "distance"), tf.int64
    )
    spec = {name: tf.io.FixedLenFeature([], kinds.get(name, tf.float32)) for name in names}
    schema = tft.DatasetMetadata.from_feature_spec(spec).schema
    folder = tempfile.mkdtemp(dir=".")
    with beam.Pipeline("FnApiRunner") as pipeline, tft_beam.Context(f"{folder}/scratch"):
        data = {}
        for split, path in SPLITS.items():
            source = tfxio.CsvTFXIO(path, names, ["bench"], schema=schema, skip_header_lines=1)
            data[split] = pipeline | f"Read {split}" >> source.BeamSource(), source.TensorAdapterConfig()
        transform_fn = data["train"] | tft_beam.AnalyzeDataset(preprocessing_fn)
        transform_fn | tft_beam.WriteTransformFn(f"{folder}/transform")
        for split, dataset in data.items():
            done = (dataset, transform_fn) | f"Apply {split}" >> tft_beam.TransformDataset(output_record_batches=True)
            records = done | f"Encode {split}" >> tft_beam.EncodeTransformedDataset()
            records | f"Write {split}" >> beam.io.WriteToTFRecord(f"{folder}/{split}")


def two_passes(inputs):
    import tensorflow as tf
    import tensorflow_transform as tft

    with tf.device("/CPU:0"):
        word = tft.compute_and_apply_vocabulary(inputs["word"])
        return {"x": tft.scale_to_0_1(tft.scale_to_z_score(inputs["x"])), "word": word}


def write_formats(rows):
    import pandas as pd
    import pyarrow as pa
    import tensorflow as tf
    from tfx_bsl.coders import example_coder

    import jobs

    frame = pd.read_csv(jobs.write_rows("rows.csv", int(rows)))
    frame.to_parquet("rows.parquet")
    frame.to_json("rows.jsonl", orient="records", lines=True)
    kinds = {"id": pa.int64(), "x": pa.float32(), "word": pa.binary()}
    lists = {name: pa.array([[one] for one in frame[name]], pa.list_(kind)) for name, kind in kinds.items()}
    with tf.io.TFRecordWriter("rows.tfrecord") as writer:
        for record in example_coder.RecordBatchToExamplesEncoder().encode(pa.record_batch(lists)):
            writer.write(record)


def streaming(suffix, output):
    import vacate

    report = vacate.tft.transform.with_report(two_passes, f"rows.{suffix}", output=output).report
    return report.seconds.run, report.host_peak_bytes


def increment(number):
    return number + 1


def beam_map(kind):
    import apache_beam as beam
    from apache_beam.testing.util import assert_that, equal_to

    from vacate.beam import IsolatedMap
    from vacate_stages.frameworks.beam import keep_servers_on_loopback

    keep_servers_on_loopback()
    count, began = 1_000_000, time.perf_counter()
    with beam.Pipeline("FnApiRunner") as pipeline:
        numbers = pipeline | beam.Create([count]) | beam.FlatMap(lambda length: range(length))
        if kind == "vacate":
            done = numbers | IsolatedMap(increment)
        else:
            done = (numbers | beam.Map(increment).with_exception_handling(use_subprocess=True)).good
        assert_that(done | beam.CombineGlobally(sum), equal_to([count * (count + 1) // 2]))
    return time.perf_counter() - began


def release_to_publish(lag):
    import vacate

    ledger, delays = simgpu.Ledger(), []
    for number in range(5):
        ledger.set(hold_release=1)
        moments = {}
        run = in_background(
            vacate.run, vacate.stage(hold).bind("1GiB"), on_event=lambda e, seen=moments: seen.update({e.kind: e.time})
        )
        wait_for(lambda seen=moments: "exited" in seen)
        time.sleep(float(lag) * (1 + number / 97))  # not in step with the polling
        released = time.time()
        ledger.set(hold_release=0)
        run.result()
        delays.append(moments["published"] - released)
    return delays


def monitoring():
    import psutil

    import vacate

    def cpu():
        others = (sum(one.cpu_times()[:2]) for one in psutil.Process().children(recursive=True))
        return time.process_time() + sum(others)

    call, shares = in_background(vacate.stage(lambda: hold("1GiB") and threading.Event().wait(19))), []
    time.sleep(3)
    for _ in range(3):
        before, began = cpu(), time.perf_counter()
        time.sleep(5)
        shares.append((cpu() - before) / (time.perf_counter() - began))
    call.result()
    return shares


def arguments():
    import statistics

    import vacate

    def seconds(call, *given):
        began = time.perf_counter()
        call(*given)
        return time.perf_counter() - began

    count, found = vacate.stage(len, gpus=0), {}
    count([])
    for name, rows in {
        "100,000 questions": [f"Is this sentence number {number}?" for number in range(100_000)],
        "1,000,000 small dicts": [{"id": number, "text": f"row {number}"} for number in range(1_000_000)],
    }.items():
        pairs = [(seconds(count, rows), seconds(vacate.run, count.bind(rows))) for _ in range(5)]
        found[name] = [statistics.median(side) for side in zip(*pairs, strict=True)]
    return found


def chain(length):
    import psutil

    import vacate

    step, node = vacate.stage(increment), 0
    vacate.run(step.bind(0))
    memory, began = psutil.Process().memory_info().rss, time.perf_counter()
    for _ in range(int(length)):
        node = step.bind(node)
    assert vacate.run(node).value == int(length)
    peak = work.peak_ram()
    return (time.perf_counter() - began) / int(length), (peak - memory) / int(length)


def shards(budget, largest="3GiB"):
    """Seconds for 24 stages of 2 s, and how many of them were run again."""
    import vacate

    stage = vacate.stage(lambda size: (hold(size), time.sleep(2)), gpu_memory=None if budget == "none" else budget)
    began = time.perf_counter()
    reports = vacate.run([stage.bind(largest if at == 9 else "3GiB") for at in range(24)], max_workers=8).reports
    assert {report.status for report in reports} == {"succeeded"}
    return time.perf_counter() - began, sum(bool(report.gpu_budgets_outgrown) for report in reports)


def hand_on():
    import vacate

    node = vacate.stage(work.consume).bind(vacate.stage(work.produce).bind())
    times, events = {"vacate": [], "to the last result": []}, []
    for _ in range(6):
        began = time.time()
        vacate.run(node, on_event=events.append)
        times["vacate"].append(time.time() - began)
        times["to the last result"].append(events[-1].time - began)
        shutil.rmtree(".vacate")
    return {name: some[1:] for name, some in times.items()}


def syncing():
    """For each piece of work: its time, and how long its syncs took. Those of a node run beside the next one."""
    import numpy as np

    import vacate
    from vacate._store import syncing

    spent, times = [], {}

    def timing(function):
        def timed(path):
            began = time.perf_counter()
            function(path)
            spent.append(time.perf_counter() - began)

        return timed

    def write(count, size):
        for number in range(count):
            (vacate.output_dir() / str(number)).write_bytes(bytes(size))

    syncing.sync, syncing._sync_file_system = timing(syncing.sync), timing(syncing._sync_file_system)
    nothing, publish = vacate.stage(abs), vacate.stage(write, publish_to="published")
    for name, run in {
        "100 empty nodes": lambda: vacate.run([nothing.bind(number) for number in range(100)], max_workers=1),
        "a map of 100,000 items in a graph": lambda: vacate.run(nothing.map.bind(range(100_000))),
        "a node's result of 1 GiB": lambda: vacate.run(vacate.stage(np.ones).bind(1 << 27)),
        "publish_to with 256 MiB": lambda: publish(1, 256 << 20),
        "publish_to with 10,000 small files": lambda: publish(10_000, 100),
    }.items():
        os.sync()
        spent.clear()
        began = time.perf_counter()
        run()
        times[name] = time.perf_counter() - began, sum(spent)
    return times


def many_files():
    """Only a graph watches what its stages read."""
    import vacate

    def read_all():
        total = 0
        for name in os.listdir("small"):
            with open(f"small/{name}", "rb") as file:
                total += len(file.read())
        return total

    os.mkdir("small")
    for number in range(100_000):
        with open(f"small/{number}", "wb") as file:
            file.write(bytes(1000))
    stage = vacate.stage(read_all, gpus=0)
    ways = {"vacate": stage, "in a graph": lambda: vacate.run(stage.bind())}
    times = {name: [] for name in ways}
    for _ in range(4):
        for name, run in ways.items():
            began = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - began)
    return {name: some[1:] for name, some in times.items()}


if __name__ == "__main__":
    answer = globals()[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(answer), flush=True)
    os._exit(0)  # after Transform, a normal exit segfaults
