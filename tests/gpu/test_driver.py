"""Release and orphans on real hardware, and the driver behaviour that tests/simgpu assumes.

Run these on a GPU that nobody else is using. simgpu's `allocate` is plain CUDA driver calls.
"""

import ctypes
import os
import subprocess

import psutil
import pytest

import simgpu
import vacate
from simgpu import GiB, MiB
from support import Stranger, cli, forever, hold, wait_for
from vacate_monitors import drivers, family, processes
from vacate_monitors.samples import TOLERANCE, CudaUse
from vacate_stages.frameworks import cuda
from vacate_stages.limits import caps
from vacate_stages.messages import CountRequest
from vacate_stages.process import counting

pytestmark = pytest.mark.gpu


@pytest.fixture
def rise(device):
    """The device's use above its level before the test."""
    if (baseline := drivers.system().read(device.uuid).used) is None:
        pytest.skip("this device has no memory total")
    return lambda: drivers.system().read(device.uuid).used - baseline


def test_doctor_finds_the_machine_sound():
    done = cli("doctor")
    print(done.stdout)
    assert done.returncode == 0


def test_memory_is_back_when_each_call_returns(rise):
    for _ in range(10):
        report = vacate.stage(hold).with_report("1GiB").report
        assert report.verdict == "released" and report.gpu_peak_bytes > GiB and rise() <= TOLERANCE


@pytest.mark.parametrize(
    "leave", [lambda: os.fork() or forever(), lambda: subprocess.Popen(["setsid", "sleep", "600"]).pid]
)
def test_an_orphan_is_dead_and_its_memory_back(rise, leave):
    result = vacate.stage(lambda: hold("1GiB") and leave()).with_report()
    assert not psutil.pid_exists(result.value) and len(result.report.killed_processes) == 1 and rise() <= TOLERANCE


def test_a_crash_and_a_passed_budget_give_the_memory_back(rise):
    with pytest.raises(vacate.StageCrashedError):
        vacate.stage(lambda: hold("1GiB") and os._exit(1))()
    with pytest.raises(vacate.MemoryLimitError):
        vacate.stage(lambda: hold("2GiB") and forever(), gpu_memory="1.5GiB", timeout=60)()
    assert rise() <= TOLERANCE


@pytest.mark.parametrize("budget", [None, "2GiB", "auto"])
def test_the_drivers_own_refusal_is_a_memory_limit_error_with_any_budget(budget):
    with pytest.raises(vacate.MemoryLimitError, match="CUDA_ERROR_OUT_OF_MEMORY") as caught:
        vacate.stage(hold, gpu_memory=budget)("64TiB")
    assert isinstance(caught.value.__cause__, simgpu.CudaError)


def test_a_context_is_above_the_tolerance_and_caps_know_its_size(rise):
    context = vacate.stage(simgpu.use_device).with_report().report.gpu_peak_bytes
    (cap,) = vacate.stage(caps.measured, gpu_memory="2GiB")().values()
    assert context > 2 * TOLERANCE and abs(cap.context - context) <= TOLERANCE


def test_the_total_follows_an_allocation_and_a_listed_process_has_its_size(device, rise):
    with Stranger() as other:
        other("use_device()")
        before = rise()
        other("allocate('1GiB')")
        assert abs(rise() - before - GiB) <= 4 * MiB
        for listed, size in (drivers.system().read(device.uuid).entries or {}).items():
            if size and (owner := processes.owner_of(listed)) and owner.pid == other.pid:
                assert abs(size - rise()) <= TOLERANCE
    wait_for(lambda: rise() <= TOLERANCE, "the memory to come back")


def test_a_fork_keeps_its_dead_parents_memory(rise):
    with Stranger() as parent:
        parent("allocate('1GiB')")
        parent("__import__('os').fork() or __import__('sys').stdin.read() or __import__('os')._exit(0)")
        parent.kill()
        parent.wait()
        assert rise() >= GiB
    wait_for(lambda: rise() <= TOLERANCE, "the memory to come back")


def test_cuda_is_unusable_in_a_fork_only_after_it_has_started():
    def probe():
        ctypes.CDLL("libcuda.so.1")
        before = cuda.usable_in_forks()
        simgpu.use_device()
        if (pid := os.fork()) == 0:
            os._exit(ctypes.CDLL("libcuda.so.1").cuInit(0))
        return before, cuda.usable_in_forks(), cuda.active_contexts(), os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    assert vacate.stage(probe)() == (True, False, [0], 3)


def test_a_worker_can_count_its_own_memory(device, rise):
    def hold_and_count():
        before = drivers.system().read(device.memory_id).used
        hold("1GiB")
        return drivers.system().read(device.memory_id).used - before, counting.count(
            CountRequest(device.uuid[4:], None, True)
        )

    taken, counted = vacate.stage(hold_and_count)()
    assert GiB <= counted.allocations <= GiB + TOLERANCE
    assert abs(counted.allocations + counted.context - taken) <= TOLERANCE


def test_proc_shows_a_context_and_managed_memory():
    with Stranger() as other:
        other("cuda('cuInit', 0)")
        assert processes.cuda_use(other.pid) == CudaUse(context=False)
        pages = processes.find(other.pid).faults
        other("use_device()")
        bare = processes.cuda_use(other.pid)
        assert bare.context and bare.managed <= TOLERANCE
        assert processes.find(other.pid).faults - pages > family.FEWEST_PAGES_FOR_CUDA
        other("allocate('1GiB')")
        assert processes.cuda_use(other.pid).managed <= TOLERANCE
        other("allocate_managed('1GiB')")
        assert GiB <= processes.cuda_use(other.pid).managed <= GiB + 2 * TOLERANCE


def test_managed_memory_is_in_the_peak_and_comes_back(rise):
    report = vacate.stage(simgpu.allocate_managed).with_report("1GiB").report
    assert report.verdict == "released" and report.gpu_peak_bytes > GiB and rise() <= TOLERANCE
