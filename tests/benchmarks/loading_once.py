"""Measurements of the ways to load once, each in a process of its own: loading_once.py NAME [ARGUMENT]..."""

import concurrent.futures
import contextlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import work

import simgpu
from support import ROOT, hold, in_background, wait_for

sys.path.append(str(ROOT / "docs/examples"))


def timed(call, *arguments):
    began = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began


def executor(**settings):
    """Spawned, since a fork of a process that has used CUDA cannot use it."""
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), **settings)


def real_model(way):
    """It is timed from outside, so imports, loading and the exit all count."""
    import embed

    shards = embed.read_shards()
    if way == "vacate":
        vectors = embed.embed.map(shards)
    elif way == "profiled":
        vectors = embed.embed.options(profile=True).map(shards)
    elif way == "loop":
        vectors = [encode(shard) for shard in shards]
    elif way == "executor":
        with executor(initializer=embed.model) as pool:
            vectors = list(pool.map(encode, shards))
    else:
        import peers

        ray = peers.start_ray()
        actor = ray.remote(num_cpus=2)(Encoder).remote()
        vectors = ray.get([actor.encode.remote(shard) for shard in shards])
        ray.shutdown()
    return sum(map(len, vectors))


def encode(shard):
    import embed

    return embed.embed.__wrapped__(shard)


class Encoder:
    def encode(self, shard):
        sys.path.append(str(ROOT / "docs/examples"))
        return encode(shard)


def second_call(way):
    import vacate

    def load():
        from transformers import AutoModel

        AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    listed = ["torch", "transformers.models.auto.modeling_auto", "transformers.models.bert.modeling_bert"]
    stage = vacate.stage(load, preload=None if way == "vacate" else listed)
    stage()
    began = time.perf_counter()
    stage()
    return time.perf_counter() - began


def trivial_map(way, count):
    """Seconds, the caller's peak RAM, and the most files that there were at once."""
    import vacate

    items, stage, files = range(int(count)), vacate.stage(work.nothing), [0]
    stage(0)
    with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.chdir(folder), executor() as pool:
        tempfile.tempdir = os.getcwd()
        pool.submit(abs, 0).result()
        ways = {
            "direct": lambda: stage.map(items),
            "graph": lambda: vacate.run(stage.map.bind(items)).value,
            "executor": lambda: list(pool.map(work.nothing, items)),
        }
        before = work.peak_ram()
        run = in_background(timed, ways[way])
        while concurrent.futures.wait([run], 0.25).not_done:
            files.append(sum(len(names) for _, _, names in os.walk(".")))
        return run.result(), work.peak_ram() - before, max(files)


def round_trips(mebibytes):
    """Each way's times for a call that takes an array of that size and gives another, or for a small call."""
    import numpy as np

    import vacate

    size, stage = int(mebibytes) << 20, vacate.stage(work.increment, gpu_memory="1GiB")
    value, calls = (np.ones(size // 8), 3) if size else (1, 400)
    with executor() as pool, vacate.stage(lambda: work.increment, gpu_memory="1GiB").session() as session:
        ways = {
            "vacate": session,
            "vacate, keep_warm": stage.options(keep_warm=60),
            "ProcessPoolExecutor": lambda one: pool.submit(work.increment, one).result(),
        }
        times = {name: [] for name in ways}
        for _ in range(6):
            for name, call in ways.items():
                call(value)
                times[name] += [timed(lambda call=call: np.max(call(value)) if size else call(1)) for _ in range(calls)]
    return times


def large_global():
    """The times of a small warm call, and of one whose function also reaches a table of 200 MB."""
    import numpy as np

    import vacate

    def with_table(table):
        return vacate.stage(lambda at: int(table[at]), gpu_memory="1GiB", keep_warm=60)

    ways = {"vacate": with_table(np.ones(2)), "with 200 MB": with_table(np.ones(25_000_000))}
    times = {name: [] for name in ways}
    for _ in range(6):
        for name, call in ways.items():
            call(1)
            times[name] += [timed(call, 1) for _ in range(20)]
    return times


def give_way(lag):
    """Seconds to a trainer's start, from its request and from the driver's release of an idle warm worker."""
    import vacate

    ledger, warm, trainer = simgpu.Ledger(), vacate.stage(hold, keep_warm=60), vacate.stage(time.time)
    trainer()
    found = []
    for number in range(10):
        pid = warm("10GiB")
        time.sleep(0.2 + number / 97)  # idle, and not in step with any polling
        ledger.set(hold_release=int(bool(float(lag))))
        asked, started = time.time(), in_background(trainer)
        if float(lag):
            wait_for(lambda pid=pid: not Path(f"/proc/{pid}").exists())
            time.sleep(float(lag) * (1 + number / 97))
            asked = time.time()
            ledger.set(hold_release=0)
        found.append(started.result() - asked)
    return found


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
