"""The watchdog, which covers what no framework's cap does."""

import mmap
import os
import select
import subprocess
import sys
import time

import numpy as np
import pytest

import vacate
from simgpu import GiB, MiB
from support import CONTEXT, VIEWS, Gate, alive, forever, hold, in_background, wait_for, write


def children_that(code, count=2):
    command = [sys.executable, "-c", f"import simgpu, support; {code}; support.forever()"]
    for child in [subprocess.Popen(command) for _ in range(count)]:
        child.wait()


@pytest.mark.filterwarnings("ignore:vacate. the watchdog cannot")
@pytest.mark.parametrize(("view", "lingers"), [*((view, False) for view in VIEWS), ("own", True), ("host_pids", True)])
def test_raw_cuda_past_the_budget_is_an_error_even_in_a_short_stage(gpu, view, lingers):
    gpu.set(**VIEWS[view])
    stage = vacate.stage(lambda: hold("3GiB") and lingers and forever(), gpu_memory="2GiB", release_timeout=5)
    with pytest.raises(
        vacate.MemoryLimitError, match=r"budget of 2 GiB: it peaked at 3\.29 GiB in 1 process"
    ) as caught:
        stage()
    assert (caught.value.report.gpu_peak_bytes, caught.value.report.verdict) == (3 * GiB + CONTEXT, "released")


def test_the_budget_is_for_the_whole_tree(gpu):
    with pytest.raises(vacate.MemoryLimitError, match="in 2 processes"):
        vacate.stage(children_that, gpu_memory="4GiB")("simgpu.allocate('2.5GiB')")
    assert gpu.used() == 0


def test_a_stage_at_its_budget_passes_whatever_its_neighbours_take(gpu, gate, stranger):
    call = in_background(vacate.stage(hold, gpu_memory=GiB + CONTEXT), "1GiB", gate)
    gate.news()
    stranger("8GiB")
    gate.open()
    assert call.result() == gate.news()


def test_a_budget_too_small_for_a_context_is_explained(gpu):
    with pytest.raises(vacate.MemoryLimitError, match="includes each process's CUDA context"):
        vacate.stage(hold, gpu_memory="100MiB")("2MiB")


@pytest.mark.parametrize(
    ("work", "count"),
    [
        (lambda: [b"x" * (300 * MiB), forever()], "1 process"),
        (lambda: len(b"x" * (300 * MiB)), "1 process"),
        (lambda: children_that("x = b'x' * (140 << 20)"), "3 processes"),
        (lambda: os.wait() if os.fork() else [time.sleep(0.3), len(b"x" * (300 * MiB)), forever()], "2 processes"),
        (lambda: [os.fork(), b"x" * (140 * MiB), forever()], "2 processes"),
        (lambda: [shared := mmap.mmap(-1, 300 * MiB), [shared.write(b"x" * MiB) for _ in range(300)], forever()], "1 "),
    ],
    ids=["kept", "spike", "children", "spike in a fork", "forks", "shared"],
)
def test_passing_host_memory_is_an_error(work, count):
    with pytest.raises(vacate.MemoryLimitError, match=f"host_memory budget of 200 MiB: it peaked at .* in {count}"):
        vacate.stage(work, host_memory="200MiB")()


def test_the_host_peak_includes_a_spike_and_not_the_template_or_a_mapped_input():
    def spike(rows):
        return rows.sum() + len(b"x" * (200 * MiB))

    report = vacate.stage(spike).with_report(np.ones(300 * MiB // 8)).report
    assert report.host_peak_bytes < 260 * MiB
    assert 190 * MiB < vacate.stage(spike).with_report(np.ones(3)).report.host_peak_bytes < 230 * MiB
    assert vacate.stage(lambda: np.zeros(3)).with_report().report.host_peak_bytes < 20 * MiB


def test_pages_that_forks_share_count_once():
    def fork_four():
        data = b"x" * (150 * MiB)
        for _ in range(4):
            if os.fork() == 0:
                forever()
        return len(data)

    assert 140 * MiB < vacate.stage(fork_four, host_memory="250MiB").with_report().report.host_peak_bytes < 250 * MiB


def test_child_interpreters_still_run_the_users_sitecustomize(tmp_path):
    write(tmp_path / "site" / "sitecustomize.py", "import os; MARK = os.getpid()")
    code = "import os, sitecustomize; print(sitecustomize.MARK == os.getpid(), os.environ['TF_FORCE_GPU_ALLOW_GROWTH'])"
    stage = vacate.stage(subprocess.check_output, env={"PYTHONPATH": str(tmp_path / "site")})
    assert stage([sys.executable, "-c", code], stderr=subprocess.STDOUT) == b"True true\n"


@pytest.mark.parametrize("blocked", ["stdout", "log handler", "hook"])
def test_the_watchdog_goes_on_while_the_caller_is_blocked(gpu, gate, program, tmp_path, blocked):
    caller = program(f"""
        import logging, os, sys, threading, support, vacate
        gate, stuck = support.Gate({str(tmp_path)!r}), support.Gate({str(tmp_path)!r}, "stuck")

        @vacate.stage(gpu_memory="1GiB")
        def greedy(blocked):
            if blocked == "stdout":
                threading.Thread(target=print, args=("x" * 1_000_000,), daemon=True).start()
            else:
                logging.warning("news")
            gate.pass_through(os.getpid())
            support.hold("4GiB")
            support.forever()

        handler = logging.Handler()
        handler.emit = lambda _: {blocked == "log handler"} and stuck.pass_through()
        logging.root.addHandler(handler)
        hook = lambda event: event.kind == "started" and {blocked == "hook"} and stuck.pass_through()
        try:
            vacate.run(greedy.bind({blocked!r}), on_event=hook)
        except vacate.MemoryLimitError as error:
            print(error, file=sys.stderr)
    """)
    worker, stuck = gate.news(), Gate(tmp_path, "stuck")
    wait_for(lambda: select.select([caller.stdout], [], [], 0)[0] if blocked == "stdout" else stuck.arrived)
    gate.open()
    wait_for(lambda: not alive(worker), "the watchdog", seconds=20)
    stuck.open()
    assert "budget of 1 GiB" in caller.communicate()[1]


ONNX = "[ONNXRuntimeError] : 6 : RUNTIME_EXCEPTION : Non-zero status code returned while running Conv node. "


@pytest.mark.parametrize(
    ("error", "out_of_memory"),
    [
        (Exception(ONNX + "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer"), True),
        (Exception(ONNX + "Available memory of 5 is smaller than requested bytes of 9"), True),
        (RuntimeError("/onnxruntime_src/cuda_call.cc:121 CUDA failure 2: out of memory ; GPU=0"), True),
        (RuntimeError("/onnxruntime_src/cuda_call.cc:121 CUDA failure 209: no kernel image"), False),
        (MemoryError("std::bad_alloc: out_of_memory: CUDA error at: rmm/mr/device/cuda_memory_resource.hpp"), True),
        (MemoryError("std::bad_alloc: RMM failure at:pool_memory_resource.hpp:179: Maximum pool size exceeded"), True),
        (MemoryError("std::bad_alloc"), False),
    ],
)
def test_onnx_runtime_and_rmm_running_out_of_memory_is_recognised_by_their_reported_texts(error, out_of_memory):
    def fail():
        raise error

    with pytest.raises(vacate.MemoryLimitError if out_of_memory else type(error)) as caught:
        vacate.stage(fail)()
    assert str(error) in str(caught.value)
