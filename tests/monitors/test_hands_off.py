"""vacate only watches a running stage, and still sees what the driver's list leaves out."""

import ctypes
import os
import socket
import subprocess
import sys
import threading

import pytest

import simgpu
import vacate
from simgpu import GiB, MiB
from support import CONTEXT, VIEWS, Gate, hold, in_background, published, wait_for
from vacate._core.running.monitor import Monitor
from vacate_monitors import processes

pytestmark = pytest.mark.filterwarnings("ignore:vacate. the watchdog cannot")
every_view = pytest.mark.parametrize("view", VIEWS)


def block_in_c(call):
    """Gives the error number of a blocking C call that lasts for many samples, or 0."""
    libc = ctypes.CDLL(None, use_errno=True)
    hold("1GiB")
    if call == "usleep":
        return libc.usleep(400_000) and ctypes.get_errno()
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Timer(0.4, lambda: socket.create_connection(server.getsockname()).close()).start()
        return ctypes.get_errno() if libc.accept(server.fileno(), None, None) < 0 else 0


@pytest.mark.parametrize("call", ["usleep", "accept"])
@every_view
def test_a_blocking_c_call_is_not_interrupted(gpu, view, call):
    gpu.set(**VIEWS[view])
    assert vacate.stage(block_in_c, gpu_memory="4GiB")(call) == 0


CHILD = """
import signal, simgpu, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
simgpu.allocate("1GiB")
time.sleep(0.4)
sys.exit(len(signal.sigpending()))
"""


@every_view
def test_nothing_is_allocated_in_a_running_worker_and_its_child_gets_no_signal(gpu, stranger, view):
    def work():
        hold("1GiB")
        code = subprocess.run([sys.executable, "-c", CHILD]).returncode
        return code, [event.bytes for event in gpu.events() if event.pid != twin and event.bytes]

    gpu.set(**VIEWS[view])
    twin = stranger("1GiB", listed=view != "own").pid
    assert vacate.stage(work)() == (0, [CONTEXT, GiB, CONTEXT, GiB])


@pytest.mark.parametrize("taker", ["worker", "child"])
@every_view
def test_a_stranger_that_frees_more_than_we_hold_does_not_release_us(gpu, stranger, view, taker):
    def work():
        subprocess.run(["true"])
        hold("2GiB") if taker == "worker" else subprocess.run([sys.executable, "-c", CHILD.replace("1GiB", "2GiB")])

    gpu.set(hold_release=1, **VIEWS[view])
    other, events = stranger("4GiB", listed=view != "own"), []
    run = in_background(vacate.run, vacate.stage(work, release_timeout=1.5).bind(), on_event=events.append)
    wait_for(lambda: any(event.kind == "exited" for event in events))
    other(f"free({other.address})")
    assert isinstance(run.exception(), vacate.MemoryNotReleasedError) and published() == []


@every_view
def test_managed_memory_is_in_the_peak(gpu, view):
    gpu.set(**VIEWS[view])
    report = vacate.stage(simgpu.allocate_managed).with_report("8GiB", resident="2GiB").report
    assert (report.verdict, report.gpu_peak_bytes) == ("released", 2 * GiB + CONTEXT)


@pytest.mark.parametrize("in_a_child", [False, True])
@every_view
def test_managed_memory_is_waited_for(gpu, stranger, view, in_a_child):
    def work():
        code = "import simgpu, time; simgpu.allocate_managed('2GiB'); time.sleep(0.3)"
        return subprocess.run([sys.executable, "-c", code]).returncode if in_a_child else exec(code)

    gpu.set(**VIEWS[view])
    stranger("512MiB", listed=view != "own")
    gpu.set(leak_bytes="2GiB")  # the context comes back, which is all that the entry showed
    with pytest.raises(vacate.MemoryNotReleasedError):
        vacate.stage(work, release_timeout=0.3)()


@every_view
def test_managed_memory_never_ends_a_stage(gpu, view):
    def work():
        simgpu.allocate_managed("4GiB")
        threading.Event().wait(0.3)
        return os.getpid()

    gpu.set(**VIEWS[view])
    assert vacate.stage(work, gpu_memory="1GiB")()


@pytest.mark.parametrize("way", ["freed", "moved to the host", "beside a stranger that grows"])
def test_managed_memory_raises_no_false_alarm(gpu, stranger, tmp_path, way):
    def work():
        address = simgpu.allocate_managed("1GiB")
        gate.pass_through()
        if way == "freed":
            simgpu.free(address)
        elif way == "moved to the host":
            simgpu.cuda("cuMemPrefetchAsync", ctypes.c_uint64(address), ctypes.c_size_t(GiB), -1, None)

    other, gate = stranger("512MiB", listed=False), Gate(tmp_path)
    call = in_background(vacate.stage(work, release_timeout=5).with_report)
    gate.news()
    if way == "beside a stranger that grows":
        other("allocate('3GiB')")
    gate.open()
    report = call.result().report
    assert report.verdict == "released" and report.gpu_peak_bytes <= GiB + CONTEXT + 2 * MiB


def test_the_supervisors_next_worker_is_not_taken_for_a_process_of_the_stage(gpu, monkeypatch, samples):
    def look_too_late(monitor):
        family = monitor._sampler.family
        wait_for(lambda: {one.pid for one in processes.descendants(family.root)} - {family.worker})
        monitor._sampler.look()

    monkeypatch.setattr(Monitor, "see_it_leave", look_too_late)
    vacate.stage(hold)("1GiB")
    assert not any(sample.unseen for sample in samples)
