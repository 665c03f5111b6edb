"""Short stages of one size, several at a time, judged by the simulator's ledger: twins.py COUNT [VIEW]..."""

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


def in_the_worker(seconds):
    pid = hold("512MiB")
    time.sleep(seconds)
    return pid


def in_a_child(seconds):
    if not (pid := os.fork()):
        in_the_worker(seconds)
        os._exit(0)
    return os.waitpid(pid, 0)[0]


def one_stage(rig, work, seed):
    try:
        pid = vacate.stage(work, gpu_memory="2GiB", release_timeout=20)(random.Random(seed).uniform(0, 0.1))
    except vacate.MemoryNotReleasedError:
        return "false alarm"
    return "early" if any(holding.pid == pid for holding in rig.holdings()) else "right"


def main(count, views):
    warnings.simplefilter("ignore")
    logging.disable()
    with_sizes = [view for view in views if view in ("own", "host_pids")]  # elsewhere a child is in doubt anyway
    for view, work in [*((view, in_the_worker) for view in views), *((view, in_a_child) for view in with_sizes)]:
        with tempfile.TemporaryDirectory() as folder, simgpu.Rig() as rig, rig.activate():
            rig.set(release_lag_ms=30, **VIEWS[view])
            found = collections.Counter()
            for at_a_time in (2, 3):
                runtime = mock.patch.dict(os.environ, VACATE_RUNTIME_DIR=f"{folder}/runtime")
                with runtime, ThreadPoolExecutor(at_a_time) as pool:
                    found.update(pool.map(functools.partial(one_stage, rig, work), range(count // 2)))
            drivers.system().close()
        print("twins", view, work.__name__, dict(found), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or VIEWS)
