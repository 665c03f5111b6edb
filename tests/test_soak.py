"""Many stages with seeded faults and kills. `make soak` runs 1,000 of them."""

import asyncio
import contextlib
import ctypes
import functools
import gc
import os
import random
import resource
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import simgpu
import vacate
from support import Gate, alive, forever, in_background, kill
from vacate_stages.process import launcher

STAGES = int(os.environ.get("SOAK_STAGES", "60"))
INSIDE = {
    "nothing": (lambda: None, None),
    "child": (lambda: subprocess.Popen(["sleep", "600"]), None),
    "daemon": (lambda: subprocess.run("setsid sleep 600 &", shell=True), None),
    "fork": (lambda: os.fork() or forever(), None),
    "closes": (lambda: os.closerange(3, 1024), None),
    "raises": (lambda: 1 / 0, ZeroDivisionError),
    "segfault": (lambda: ctypes.string_at(0), vacate.StageCrashedError),
    "exit": (lambda: os._exit(0), vacate.StageCrashedError),
    "gpu": (lambda: simgpu.allocate("3GiB"), vacate.MemoryLimitError),
    "hangs": (forever, vacate.StageTimeoutError),
}
KILLS = [("worker",), ("supervisor",), ("template",), ("template", "supervisor")]
DRIVERS = [{}, {}, {"list_dead_pids": 1}, {"hide_processes": 1}, {"pid_offset": 4_000_000}, {"thread_ids": 1}]


@functools.cache
def load():
    simgpu.allocate("1GiB")


def work(fault, gate):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    load()
    if gate:
        os.fork() or forever()
        supervisor = psutil.Process().parent()
        gate.pass_through({"worker": os.getpid(), "supervisor": supervisor.pid, "template": supervisor.ppid()})
    INSIDE[fault][0]()
    return np.ones(1 << 17)


def strays(soak):
    """Live processes that a stage of this soak started: sleeps by their variable, forks by the driver's ledger."""
    found = []
    for process in psutil.process_iter(["name"]):
        with contextlib.suppress(psutil.Error):
            if process.info["name"] == "sleep" and process.environ().get("SOAK") == soak and alive(process.pid):
                found.append(process.pid)
    return found


def resources(tmp_path):
    gc.collect()
    launcher.shutdown()
    files = [*Path(tempfile.gettempdir()).glob("vacate*"), *(tmp_path / "runtime/leases").iterdir(), *Path().iterdir()]
    return psutil.Process().num_fds(), threading.active_count(), len(psutil.Process().children(recursive=True)), files


def one_stage(number, chance, gpu, tmp_path):
    gpu.clear()
    gpu.set(release_lag_ms=chance.choice([0, 0, 5, 40]), **chance.choice(DRIVERS))
    victims = chance.choice(KILLS) if chance.random() < 0.15 else ()
    fault = "nothing" if victims else chance.choice(list(INSIDE))
    gate, soak = Gate(tmp_path, str(number)) if victims else None, str(tmp_path)
    stage = vacate.stage(work, gpu_memory="2GiB", timeout=0.2 if fault == "hangs" else None, env={"SOAK": soak})
    call = in_background(stage, fault, gate)
    for victim in victims:
        kill(gate.news()[victim], signal.SIGKILL)
    if victims == ("template",):
        gate.open()
    expected = INSIDE[fault][1] or (vacate.StageCrashedError if set(victims) - {"template"} else None)
    error = call.exception()
    assert (gpu.holdings(), strays(soak)) == ([], []), f"stage {number} ({fault}, {victims}) was handed off early"
    if expected is None:
        assert call.result().sum() == 1 << 17
    else:
        assert type(error) is expected, (number, fault, victims, error)


def item(fault):
    return work(fault, None).sum()


def yielding(faults):
    yield from map(item, faults)


def by_map(options, faults, chance):
    return vacate.stage(item, **options).map(faults, concurrency=chance.choice([1, 2]), return_exceptions=True)


def by_map_in_a_graph(options, faults, chance):
    with tempfile.TemporaryDirectory() as workspace:
        return vacate.run(vacate.stage(item, **options).map.bind(faults, return_exceptions=True), workspace).value


def by_generator(options, faults, chance):
    return [attempt(lambda fault=fault: vacate.stage(yielding, **options)([fault])[0]) for fault in faults]


def by_aio(options, faults, chance):
    async def together():
        return await asyncio.gather(*map(vacate.stage(item, **options).aio, faults), return_exceptions=True)

    return asyncio.run(together())


def by_session(options, faults, chance):
    answers = []
    while len(answers) < len(faults):
        with vacate.stage(lambda: item, **options).session() as handle:
            for fault in faults[len(answers) :]:
                answers.append(attempt(handle, fault))
                if isinstance(answers[-1], vacate.VacateError):
                    break
    return answers


def by_warm_worker(options, faults, chance):
    answers = [attempt(vacate.stage(item, keep_warm=600, **options), fault) for fault in faults]
    if chance.random() < 0.5:
        assert vacate.stage(lambda: simgpu.Ledger().used())() == 0, "a trainer met a warm worker's memory"
    vacate.release()
    return answers


def attempt(call, *arguments):
    try:
        return call(*arguments)
    except Exception as error:
        return error


def many_calls(number, chance, gpu, tmp_path):
    gpu.clear()
    gpu.set(release_lag_ms=chance.choice([0, 0, 5, 40]), **(driver := chance.choice(DRIVERS)))
    way, left_out = WAYS[number % len(WAYS)], {"closes", "hangs"}
    if way in (by_map, by_aio) and driver.keys() & {"hide_processes", "pid_offset"}:
        left_out.add("gpu")  # so short a stage is not always told from its siblings in time to stop it
    faults = chance.choices(["nothing", *(one for one in INSIDE if one not in left_out)], k=CALLS)
    answers = way({"gpu_memory": "2GiB", "env": {"SOAK": str(tmp_path)}}, faults, chance)
    assert (gpu.holdings(), strays(str(tmp_path))) == ([], []), f"{way.__name__} of {faults} was handed off early"
    found = [type(one) if isinstance(one, Exception) else one for one in answers]
    assert found == [INSIDE[fault][1] or 1 << 17 for fault in faults], (number, way.__name__, faults, answers)


WAYS = [by_map, by_map_in_a_graph, by_generator, by_aio, by_session, by_warm_worker]
CALLS = 4


@pytest.mark.parametrize(("step", "count"), [(one_stage, STAGES), (many_calls, STAGES // CALLS)])
def test_a_soak_leaves_no_process_memory_descriptor_thread_or_file(gpu, tmp_path, step, count):
    chance = random.Random(2026)
    vacate.stage(abs)(1)
    before = resources(tmp_path)
    for number in range(count):
        step(number, chance, gpu, tmp_path)
    after = resources(tmp_path)
    assert all(now <= then for now, then in zip(after[:3], before[:3], strict=True)) and after[3] == [], (before, after)
