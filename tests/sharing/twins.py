"""Short stages of one size, three at a time, judged by the simulator's ledger: twins.py COUNT [VIEW]..."""

import collections
import functools
import logging
import os
import random
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import simgpu
import vacate
from support import VIEWS, hold
from vacate_monitors import drivers


@vacate.stage(gpu_memory="2GiB", release_timeout=20)
def work(seconds):
    pid = hold("512MiB")
    time.sleep(seconds)
    return pid


def one_stage(rig, seed):
    try:
        pid = work(random.Random(seed).uniform(0, 0.1))
    except vacate.MemoryNotReleasedError:
        return "false alarm"
    return "early" if any(holding.pid == pid for holding in rig.holdings()) else "right"


def main(count, views):
    warnings.simplefilter("ignore")
    logging.disable()
    for view in views:
        with tempfile.TemporaryDirectory() as folder, simgpu.Rig() as rig, rig.activate():
            rig.set(release_lag_ms=30, **VIEWS[view])
            with mock.patch.dict(os.environ, VACATE_RUNTIME_DIR=f"{folder}/runtime"), ThreadPoolExecutor(3) as pool:
                found = collections.Counter(pool.map(functools.partial(one_stage, rig), range(count)))
            drivers.system().close()
        print("twins", view, dict(found), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or VIEWS)
