"""Whatever a stage's tree holds on a device that it was not given is verified too, and nobody else's is."""

import os
import subprocess
import sys

import pytest

import simgpu
import vacate
from simgpu import GiB
from support import CONTEXT, Gate, cli, hold, in_background, wait_for, write
from vacate_monitors import processes
from vacate_monitors.watch import DeviceWatch

pytestmark = pytest.mark.filterwarnings("ignore:vacate.*which it was not given")

C_PROGRAM = """
    #include <stdlib.h>
    #include <unistd.h>
    int cuInit(int), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *), cuMemAlloc_v2(void **, long);
    int main(int count, char **arguments) {
        void *context, *memory;
        setenv("CUDA_VISIBLE_DEVICES", "1", 1);
        return cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)
            || cuMemAlloc_v2(&memory, 4L << 30) || (count > 1 && sleep(2));
    }
"""


def own_environment():
    return {name: os.environ[name] for name in ("SIMGPU_DIR", "LD_LIBRARY_PATH")}


def python_child(ending="pass"):
    code = f"import simgpu, os, time; simgpu.allocate('4GiB', 1); print(flush=True); {ending}"
    env = own_environment() | {"PYTHONPATH": os.path.dirname(simgpu.__file__)}
    return subprocess.Popen([sys.executable, "-c", code], env=env, stdout=subprocess.PIPE)


def worker_itself():
    os.putenv("CUDA_VISIBLE_DEVICES", "1")
    simgpu.allocate("4GiB")


WAYS = {
    "a child that ends": lambda: python_child().wait(),
    "a child that is left running": lambda: python_child("time.sleep(600)").stdout.readline(),
    "a brief program in C": lambda: os.system("./brief"),
    "a lasting program in C": lambda: os.system("./brief stay"),
    "the worker itself": worker_itself,
}


@pytest.fixture
def two(machine, monkeypatch):
    rig = machine(gpus=2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", rig.devices[0].uuid)
    subprocess.run(["cc", write("brief.c", C_PROGRAM), simgpu.build() / "libcuda.so.1", "-o", "brief"], check=True)
    return rig


@pytest.mark.parametrize("gpus", [0, 1])
@pytest.mark.parametrize("knobs", [{}, {"hide_processes": 1}], ids=str)
@pytest.mark.parametrize("way", WAYS)
def test_memory_on_another_device_withholds_the_outputs(two, way, knobs, gpus):
    two.set(hold_release=1, **knobs)
    with pytest.raises(vacate.MemoryNotReleasedError, match="GPU 1") as caught:
        vacate.stage(WAYS[way], gpus=gpus, release_timeout=0.1)()
    report = caught.value.report
    assert report.gpu_held_bytes in (4 * GiB + CONTEXT, None) and two.devices[1].uuid in report.devices
    assert "4.29 GiB" in report.evidence


@pytest.mark.parametrize("then", ["runs on", "is reaped", "is not reaped"])
def test_a_child_that_takes_memory_between_the_look_at_the_tree_and_the_reading_is_noticed(
    two, gate, monkeypatch, tmp_path, then
):
    def work():
        gate.pass_through()
        child = python_child("time.sleep(600)" if then == "runs on" else "pass")
        child.wait() if then == "is reaped" else child.stdout.readline()
        read.news()

    def read_late(watch, real=DeviceWatch.read):
        if watch.uuid != two.devices[1].uuid or not gate.arrived or read.arrived:
            return real(watch)
        gate.open()
        wait_for(lambda: two.used(1) > 4 * GiB and (then == "runs on" or two.holdings()[0].state != "running"))
        changed = real(watch)
        read.arrive()
        return changed

    read = Gate(tmp_path, "read")
    two.set(hold_release=1, hide_processes=1)
    monkeypatch.setattr(DeviceWatch, "read", read_late)
    with pytest.raises(vacate.MemoryNotReleasedError, match="GPU 1"):
        vacate.stage(lambda: os.system("true") or work(), gpus=1, release_timeout=0.1)()


def test_a_child_that_is_reaped_while_the_tree_is_searched_is_noticed(two, gate, monkeypatch, tmp_path):
    def work():
        os.system("true")
        gate.pass_through()
        child = python_child()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        reaping.pass_through(os.getpid())
        child.wait()
        reaped.pass_through()

    def read_once_the_child_has_ended(watch, real=DeviceWatch.read):
        if watch.uuid == two.devices[1].uuid and gate.arrived:
            gate.open()
            reaping.news()
        if reaped.arrived:
            reaped.open()
        return real(watch)

    def reap_once_the_worker_is_read(pid, real=processes.find):
        found = real(pid)
        if reaping.arrived and pid == reaping.news():
            reaping.open()
            reaped.news()
        return found

    reaping, reaped = Gate(tmp_path, "reaping"), Gate(tmp_path, "reaped")
    two.set(hold_release=1, hide_processes=1)
    monkeypatch.setattr(DeviceWatch, "read", read_once_the_child_has_ended)
    monkeypatch.setattr(processes, "find", reap_once_the_worker_is_read)
    with pytest.raises(vacate.MemoryNotReleasedError, match="GPU 1"):
        vacate.stage(work, gpus=1, release_timeout=0.1)()


def test_a_child_that_pauses_between_starting_cuda_and_getting_its_memory_is_noticed(two, gate, monkeypatch, samples):
    def work():
        python_child("open('ready', 'w').close(); open('go'); os._exit(0)").wait()
        gate.pass_through()

    def read_after_the_childs_end(watch, real=DeviceWatch.read):
        return real(watch) if gate.arrived else False

    os.mkfifo("go")
    two.set(hold_release=1)
    monkeypatch.setattr(DeviceWatch, "read", read_after_the_childs_end)
    call = in_background(vacate.stage(work, gpus=1, release_timeout=0.1))
    wait_for(lambda: os.path.exists("ready"))
    for _ in range(4):
        samples.wait_for_two_more()
    write("go", "")
    gate.news()
    gate.open()
    with pytest.raises(vacate.MemoryNotReleasedError, match="GPU 1"):
        call.result()


def test_the_call_waits_for_that_memory_and_says_that_no_lease_covered_it(two):
    two.set(release_lag_ms=300)
    with pytest.warns(RuntimeWarning, match="used GPU 1, which it was not given"):
        report = vacate.stage(WAYS["a child that ends"], gpus=0).with_report().report
    assert (report.verdict, two.used(1)) == ("released", 0)
    two.set(hold_release=1)
    assert cli("exec", "--gpus", "0", "--release-timeout", "0", "./brief").returncode == 3


@pytest.mark.parametrize("gpus", [0, 1])
@pytest.mark.parametrize("knobs", [{}, {"hide_processes": 1}], ids=str)
def test_others_work_on_another_device_raises_no_alarm(two, gate, stranger, monkeypatch, knobs, gpus):
    def shell_out():
        gate.arrive()
        wait_for(lambda: subprocess.run(["test", "-e", "over"]).returncode == 0)

    two.set(**knobs)
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "1")
        other = stranger("1GiB")
    call = in_background(vacate.stage(shell_out, gpus=gpus, release_timeout=0.1).with_report)
    gate.news()
    other("allocate('1GiB')")
    vacate.stage(hold, env={"CUDA_VISIBLE_DEVICES": two.devices[1].uuid})("2GiB")
    other("allocate('1GiB')")
    write("over", "")
    assert (call.result().report.verdict, len(call.result().report.devices)) == (["no_gpu", "released"][gpus], gpus)


def test_a_brief_child_is_noticed_where_the_driver_lists_dead_processes(two):
    two.set(hold_release=1, list_dead_pids=1)
    with pytest.raises(vacate.MemoryNotReleasedError, match="GPU 1"):
        vacate.stage(WAYS["a brief program in C"], gpus=0, release_timeout=0.1)()


def test_a_stray_that_escapes_during_teardown_is_noticed(two):
    def leave_a_stray():
        script = "trap 'trap \"\" TERM; ./brief; exit' TERM; echo; while :; do sleep 0.01; done"
        subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE).stdout.readline()

    two.set(hold_release=1)
    with pytest.raises(vacate.MemoryNotReleasedError, match="GPU 1"):
        vacate.stage(leave_a_stray, gpus=0, release_timeout=0.1)()


def test_a_device_that_fails_as_an_escaped_child_ends_is_unverified(two):
    def escape():
        python_child("time.sleep(600)").stdout.readline()
        two.set(gpu_lost=1)

    with pytest.raises(vacate.MemoryNotReleasedError, match="could not be verified"):
        vacate.stage(escape, gpus=0, release_timeout=0.1)()


def test_a_child_with_its_own_environment_and_no_cuda_is_not_blamed_for_a_stranger(
    two, gate, stranger, monkeypatch, samples
):
    def shell_out():
        child = subprocess.Popen(["sleep", "600"], env={"PATH": os.defpath})
        gate.pass_through()
        child.kill()
        child.wait()

    two.set(hide_processes=1)
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "1")
        other = stranger("1GiB")
    call = in_background(vacate.stage(shell_out, gpus=0, release_timeout=0.1).with_report)
    gate.news()
    samples.wait_for_two_more()
    other("allocate('1GiB')")
    gate.open()
    assert call.result().report.verdict == "no_gpu"


def test_a_hung_driver_does_not_stop_a_command_that_has_no_gpu(gpu):
    gpu.set(nvml_hangs=1)
    assert cli("exec", "--gpus", "0", "true").returncode == 0


def test_a_child_with_cuda_on_a_machine_that_cannot_be_read_is_unverified(two):
    two.set(no_permission_init=1)
    with pytest.raises(vacate.MemoryNotReleasedError, match="could not be watched"):
        vacate.stage(WAYS["a child that is left running"], gpus=0)()
