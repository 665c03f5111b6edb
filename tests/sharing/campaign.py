"""Real stages beside seeded strangers, judged by the simulator's ledger: campaign.py COUNT [VIEW]..."""

import collections
import contextlib
import logging
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import simgpu
import strangers
import vacate
from simgpu import GiB, MiB
from support import CONTEXT, VIEWS, Gate, hold, in_background, note, notes
from vacate_monitors import drivers
from vacate_monitors.samples import TOLERANCE

CHILD = "import simgpu, sys, time; simgpu.allocate('256MiB'); time.sleep(float(sys.argv[1]))"


def work(size, seconds, child_seconds, leaks, leak):
    ledger = simgpu.Ledger()
    subprocess.run(["true"])
    note("pids", hold(size))
    if child_seconds is not None:
        ledger.set(leak_bytes=leak if leaks == "child" else 0)
        with subprocess.Popen([sys.executable, "-S", "-c", CHILD, str(child_seconds)]) as child:
            note("pids", child.pid)
        ledger.set(leak_bytes=0)
    time.sleep(seconds)
    ledger.set(leak_bytes=leak if leaks == "worker" else 0)


def one_stage(view, seed, rig):
    """Gives what went wrong, if anything did, and what the stage was."""
    chance = random.Random(f"{view} {seed}")
    stranger, sibling = chance.choice([None, *strangers.KINDS]), chance.choice([None, None, None, "earlier", "later"])
    child = chance.choice([None, None, None, chance.uniform(0.05, 0.3)])
    size, lag = chance.choice([GiB, 2 * MiB * chance.randint(32, 512)]), chance.choice([0, 0, 50, 300])
    leaks = chance.choice(["worker", "child" if child else "worker"]) if chance.random() < 0.3 else None
    leak, dead_pids = chance.choice(["256MiB", "all"]), chance.random() < 0.25
    case = {"stranger": stranger, "sibling": sibling, "child": bool(child), "lag": lag, "leaks": leaks}
    rig.set(release_lag_ms=lag, list_dead_pids=dead_pids, **VIEWS[view])
    stage, gate = vacate.stage(work, gpu_memory="2GiB", release_timeout=2), Gate(Path.cwd())
    other, theirs = vacate.stage(hold, gpu_memory="3GiB", release_timeout=0), None
    with strangers.running(stranger, seed, view != "own") if stranger else contextlib.nullcontext():
        if sibling == "earlier":
            theirs = in_background(other, "1GiB", gate)
            gate.news()
        time.sleep(chance.uniform(0, 0.3))
        ours = in_background(judged, stage, rig, size, chance.uniform(0.2, 0.6), child, leaks, leak)
        if sibling == "later":
            time.sleep(0.1)
            theirs = in_background(other, "1GiB", gate)
        outcome, held = ours.result()
        gate.open()
        if theirs:
            theirs.exception()
    report = outcome.report
    own_peaks = range(size + CONTEXT, size + CONTEXT + (256 * MiB + CONTEXT) * bool(child) + 1)
    if isinstance(outcome, vacate.MemoryLimitError):
        fault = "false kill"
    elif report.verdict == "released" and held > TOLERANCE:
        fault = "missed leak"
    elif report.verdict != "released" and not leaks:
        fault = "false alarm"
    elif view in ("own", "host_pids") and report.gpu_peak_bytes not in own_peaks:
        fault = "wrong peak"
    else:
        fault = None
    return fault, case | {"evidence": report.evidence, "peak": report.gpu_peak_bytes, "dead_pids": dead_pids}


def judged(stage, rig, *arguments):
    """The result or the error, and what the stage's processes still held at that moment."""
    try:
        outcome = stage.with_report(*arguments)
    except vacate.VacateError as error:
        outcome = error
    holdings, pids = rig.holdings(), set(map(int, notes("pids")))
    return outcome, sum(holding.bytes for holding in holdings if holding.pid in pids)


def main(count, views):
    warnings.simplefilter("ignore")
    logging.disable()
    for view in views:
        found = collections.Counter()
        for seed in range(count):
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), simgpu.Rig() as rig, rig.activate():
                with mock.patch.dict(os.environ, VACATE_RUNTIME_DIR=f"{folder}/runtime"):
                    fault, case = one_stage(view, seed, rig)
                drivers.system().close()
            found.update(["with a leak" if case["leaks"] else "clean", *filter(None, [fault])])
            if fault:
                print(f"  {view} {seed}: {fault}: {case}", flush=True)
        print(view, dict(found), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or VIEWS)
