"""Lanes of short stages, mostly of one size, judged by the simulator's ledger: lanes.py COUNT [VIEW]...

In a quarter of the stages each, the worker returns, is killed, has a child use the GPU, or uses managed memory.
COUNT stages run with a lag of 30 ms, and fewer with longer lags. All of that is done on an idle GPU, and again beside
an unlisted stranger that keeps still.
"""

import collections
import functools
import itertools
import logging
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import simgpu
import vacate
from support import VIEWS, Stranger, hold
from vacate_monitors import drivers

LANES = 4
LAGS = {0: 2, 30: 1, 300: 4, 2500: 30, 5000: 40}  # milliseconds, each with what COUNT is divided by


def work(how, seconds, size, pid_file):
    if how == "has a child" and (child := os.fork()):
        return os.waitpid(child, 0)
    Path(pid_file).write_text(str(os.getpid()))
    simgpu.allocate_managed(size) if how == "is managed" else hold(size)
    time.sleep(seconds)
    if how == "has a child":
        os._exit(0)
    return signal.raise_signal(signal.SIGKILL) if how == "is killed" else None


def one_stage(rig, folder, seed):
    chance, pid_file = random.Random(seed), Path(folder, f"pid-{seed}")
    arguments = chance.choice(["returns", "is killed", "has a child", "is managed"]), chance.uniform(0, 0.1)
    arguments += chance.choice(["1GiB", "1GiB", "1GiB", "512MiB"]), pid_file
    try:
        report = vacate.stage(work, gpu_memory="2GiB", release_timeout=20).with_report(*arguments).report
    except (vacate.MemoryNotReleasedError, vacate.StageCrashedError) as error:
        report = error.report
    holdings = rig.holdings()
    if report.verdict != "released":
        return "false alarm"
    return "early" if any(one.pid == int(pid_file.read_text()) for one in holdings) else "right"


def run(rig, folder, count):
    with ThreadPoolExecutor(LANES) as pool:
        return collections.Counter(pool.map(functools.partial(one_stage, rig, folder), range(count)))


def main(count, views):
    warnings.simplefilter("ignore")
    logging.disable()
    for view, has_stranger in itertools.product(views, (False, True)):
        found = collections.Counter()
        has_sizes = view in ("own", "host_pids")
        for lag, divisor in LAGS.items():
            with tempfile.TemporaryDirectory() as folder, simgpu.Rig() as rig, rig.activate():
                rig.set(release_lag_ms=lag, **VIEWS[view])
                runtime = mock.patch.dict(os.environ, VACATE_RUNTIME_DIR=f"{folder}/runtime")
                with runtime, Stranger(SIMGPU_CLIENT_KIND="unlisted") as stranger:
                    stranger("allocate('3GiB')" if has_stranger else "None")
                    # Without sizes, most verdicts beside a stranger wait for the level to stay.
                    found += run(rig, folder, count // (40 if has_stranger and not has_sizes else divisor))
                drivers.system().close()
        print("lanes,", view, "beside a stranger" if has_stranger else "alone", dict(found), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or VIEWS)
