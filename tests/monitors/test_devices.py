"""Which device a stage gets, on every kind of machine and under every spelling."""

import ctypes
import json
import os
import subprocess
import sys
import uuid

import pytest

import simgpu
import vacate
from simgpu import GiB
from support import CONTEXT, Gate, cli, get, hold, in_background, python, wait_for
from vacate_monitors import drivers
from vacate_monitors.drivers import visibility

SEEN_BY_CUDA = "import test_devices; print(*test_devices.seen_by_cuda())"


def seen_by_cuda():
    count, raw, found = ctypes.c_int(), ctypes.create_string_buffer(16), []
    if ctypes.CDLL("libcuda.so.1").cuInit(0) == 0:
        simgpu.cuda("cuDeviceGetCount", ctypes.byref(count))
    for device in range(count.value):
        simgpu.cuda("cuDeviceGetUuid", raw, device)
        found.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return found


@pytest.fixture(autouse=True)
def fresh_order():
    visibility._ask_cuda.cache_clear()  # simulated machines differ in order and yet have the same UUIDs


@pytest.mark.parametrize("order", [{}, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}], ids=str)
def test_every_spelling_means_what_it_means_to_cuda(machine, order):
    a, b, c = (device.uuid for device in machine(gpus=3, cuda_order_reversed=1).devices)
    spellings = ["0", "2,0", "1,-1,0", "1,7,0", "0,0", " 1", "1gpu,2", "0,", b, f"{c[:12]},1", f"{a},{a}", "GPU-", "x"]
    for spelling in spellings:
        env = {**os.environ, **order, "CUDA_VISIBLE_DEVICES": spelling}
        truth = subprocess.check_output([sys.executable, "-c", SEEN_BY_CUDA], env=env, cwd=os.path.dirname(__file__))
        ours = [device.uuid for device in visibility.visible(drivers.system().inventory().devices, env)]
        assert ours == truth.decode().split(), spelling


def test_an_index_follows_cudas_order_and_the_caller_never_starts_cuda(machine, monkeypatch):
    rig = machine(gpus=3, cuda_order_reversed=1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    result = vacate.stage(seen_by_cuda).with_report()
    assert result.value == list(result.report.devices) == [rig.devices[2].uuid]
    assert os.getpid() not in {event.pid for event in rig.events()}


def test_a_lost_gpu_does_not_hide_the_others(machine):
    rig = machine(gpus=2, gpu_lost=1, only_gpu=0)
    assert vacate.stage(seen_by_cuda)() == [rig.devices[1].uuid]
    with pytest.raises(vacate.DeviceError, match="GPU is lost"):
        vacate.stage(seen_by_cuda, env={"CUDA_VISIBLE_DEVICES": rig.devices[0].uuid})()


def test_more_gpus_than_there_are_is_an_error(gpu):
    with pytest.raises(vacate.DeviceError, match="asks for 2 GPUs"):
        vacate.stage(seen_by_cuda, gpus=2)()


@pytest.mark.parametrize("change", ["0", "2", "delete", "in a child"])
@pytest.mark.parametrize("gpus", [0, 1])
def test_a_stage_that_sets_the_variable_itself_stays_on_its_watched_device(machine, monkeypatch, gpus, change):
    rig = machine(gpus=3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")

    def boilerplate():
        if change == "in a child":
            env = {**os.environ, "CUDA_VISIBLE_DEVICES": "0"}
            command = [sys.executable, "-c", SEEN_BY_CUDA]
            return subprocess.check_output(command, env=env, cwd=os.path.dirname(__file__), text=True).split()
        if change == "delete":
            del os.environ["CUDA_VISIBLE_DEVICES"]
        else:
            os.environ["CUDA_VISIBLE_DEVICES"] = change
        return seen_by_cuda()

    assert vacate.stage(boilerplate, gpus=gpus)() == [rig.devices[1].uuid] * gpus


def test_mig_instances_are_devices_of_their_own(machine, tmp_path):
    rig = machine(memory=["5GiB", "10GiB"], mig=True)
    small, large = (device.uuid for device in rig.devices)
    gates = [Gate(tmp_path, name) for name in "ab"]
    calls = [in_background(vacate.stage(hold).with_report, "1GiB", gate) for gate in gates]
    for gate in gates:
        gate.news()
    assert (rig.used(0), rig.used(1)) == (GiB + CONTEXT, GiB + CONTEXT)
    for gate in gates:
        gate.open()
    assert {call.result().report.verdict for call in calls} == {"released"}
    assert vacate.stage(hold, gpu_memory="8GiB").with_report("7GiB").report.devices == (large,)
    board = drivers.system().inventory().devices[0].parent
    for spelling, meant in {large: large, f"MIG-{board}/2/0": large, "0": small, board: small}.items():
        assert vacate.stage(hold, env={"CUDA_VISIBLE_DEVICES": spelling}).with_report("1GiB").report.devices == (meant,)
    rig.set(leak_bytes="all")
    with pytest.raises(vacate.MemoryNotReleasedError):
        vacate.stage(hold, release_timeout=0)("1GiB")


def test_in_exclusive_mode_stages_and_strangers_take_turns(machine, stranger, caplog):
    machine(compute_mode=3)
    first = stranger("1GiB")
    small = vacate.stage(hold, gpu_memory="2GiB")
    run = in_background(vacate.run, [small.bind("1GiB") for _ in range(3)])
    wait_for(lambda: f"one process at a time, and process {first.pid}" in caplog.text)
    first.leave()
    assert len(set(run.result().value)) == 3


def test_in_exclusive_mode_a_caller_with_a_context_is_told_that_it_is_in_the_way(machine):
    machine(compute_mode=3)
    printed = python("""
        import simgpu, vacate
        simgpu.allocate("2MiB")
        try:
            vacate.stage(simgpu.allocate)("1GiB")
        except vacate.DeviceError as error:
            print(error)
    """)
    assert "the calling process itself is on it" in printed


def test_a_prohibited_device_is_refused(machine):
    machine(compute_mode=2)
    with pytest.raises(vacate.DeviceError, match="prohibited"):
        vacate.stage(hold)("1GiB")


@pytest.mark.parametrize("kind", ["graphics", "mps"])
def test_the_other_process_lists_count(gpu, kind):
    gpu.set(memory_not_supported=1)
    report = vacate.stage(hold, env={"SIMGPU_CLIENT_KIND": kind}).with_report("1GiB").report
    assert (report.verdict, report.gpu_peak_bytes) == ("released", GiB + CONTEXT)


@pytest.mark.parametrize("kind", ["graphics", "mps", "mps_server", "mps_server outside our container"])
def test_in_exclusive_mode_only_a_cuda_process_is_in_the_way(machine, stranger, monkeypatch, caplog, kind):
    rig = machine(compute_mode=3)
    kind, _, outside = kind.partition(" ")
    if outside:
        rig.set(pid_offset=4_000_000)
        monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", os.getcwd())
        os.mkfifo("control")
    with monkeypatch.context() as patch:
        patch.setenv("SIMGPU_CLIENT_KIND", kind)
        stranger("2MiB")
    call = in_background(vacate.stage(hold).with_report, "1GiB")
    wait_for(lambda: call.done() or "one process at a time" in caplog.text)
    assert call.done() and call.result().report.verdict == "released"


def test_a_driver_with_longer_process_records_is_read_rightly(gpu, stranger):
    others = {stranger(f"{size}GiB").pid: size * GiB + CONTEXT for size in (1, 2, 3)}
    path = os.pathsep.join([str(simgpu.build() / "long-records"), os.environ["LD_LIBRARY_PATH"]])
    for env in (os.environ, {**os.environ, "LD_LIBRARY_PATH": path}):
        (device,) = json.loads(cli("status", "--json", env=env).stdout)["gpus"]
        assert {one["pid"]: one["bytes"] for one in device["other_processes"]} == others


def test_a_garbled_device_name_fails_neither_stages_nor_the_service(machine, serve):
    machine(garbled_name=1)
    assert vacate.stage(hold).with_report("1GiB").report.verdict == "released"
    assert json.loads(get(f"{serve()}/v1/status")[1])["gpus"][0]["name"] == "unknown"


def test_mig_compute_instances_that_share_a_memory_are_booked_as_one(machine, tmp_path, caplog):
    rig = machine(memory=["10GiB"] * 2, mig=True, compute_instances=2)
    gates = [Gate(tmp_path, name) for name in "abc"]
    four = vacate.stage(hold, gpu_memory="4GiB", release_timeout=0.3)
    calls = []
    for gate in gates:
        calls.append(in_background(four.with_report, "3.5GiB", gate))
        wait_for(lambda: gate.arrived or "is taken by" in caplog.text or calls[-1].done())  # noqa: B023
    assert [gate.arrived for gate in gates] == [True, True, False]
    for gate, call in zip(gates, calls, strict=True):  # each ends beside a sibling on the other instance
        gate.open()
        assert (call.result().report.verdict, call.result().report.gpu_peak_bytes) == ("released", 3.5 * GiB + CONTEXT)
    assert len({call.result().report.devices for call in calls}) == 2 and not rig.events("oom")
    with pytest.raises(vacate.DeviceError, match="asks for 2 GPUs"):
        vacate.stage(hold, gpus=2)("1GiB")


@pytest.mark.parametrize("order", [{}, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}], ids=str)
def test_a_program_that_needs_indices_gets_those_of_its_leased_devices(machine, order):
    rig = machine(gpus=3, cuda_order_reversed=1)
    chosen = [rig.devices[0].uuid, rig.devices[1].uuid]

    def old_program():
        indices = [int(entry) for entry in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
        command, here = [sys.executable, "-c", SEEN_BY_CUDA], os.path.dirname(__file__)
        each = (
            {**os.environ, "CUDA_VISIBLE_DEVICES": str(index), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"} for index in indices
        )
        return [subprocess.check_output(command, env=env, cwd=here, text=True).strip() for env in each], seen_by_cuda()

    env = {**order, "CUDA_VISIBLE_DEVICES": ",".join(chosen)}
    result = vacate.stage(old_program, gpus=2, gpu_ids="index", env=env).with_report()
    assert result.value == (chosen, chosen) and list(result.report.devices) == chosen
    done = cli("exec", "--gpu-ids", "index", "printenv", "CUDA_VISIBLE_DEVICES", env={**os.environ, **env})
    assert done.stdout == "0\n"


def test_a_mig_instance_has_no_index(machine):
    machine(mig=True)
    with pytest.raises(vacate.DeviceError, match="no index for a MIG instance"):
        vacate.stage(hold, gpu_ids="index")("1GiB")


def variable():
    return os.environ["CUDA_VISIBLE_DEVICES"]


@pytest.mark.parametrize("knobs", [{"gpus": 1}, {"gpus": 3}, {"gpus": 3, "cuda_order_reversed": 1}], ids=str)
def test_by_default_a_stage_gets_indices_that_stay_right_whatever_order_it_asks_for(machine, knobs):
    def old_program():
        os.environ["CUDA_DEVICE_ORDER"] = "FASTEST_FIRST"
        return int(variable()), seen_by_cuda()

    last = machine(**knobs).devices[-1].uuid
    assert vacate.stage(old_program, env={"CUDA_VISIBLE_DEVICES": last})() == (knobs["gpus"] - 1, [last])
    assert vacate.stage(variable, gpu_ids="uuid", env={"CUDA_VISIBLE_DEVICES": last})() == last


@pytest.mark.parametrize("knobs", [{"mig": True}, {"gpus": 2, "gpu_lost": 1, "only_gpu": 0}], ids=str)
def test_where_indices_are_in_doubt_a_stage_gets_uuids(machine, knobs):
    machine(**knobs)
    assert vacate.stage(variable)().startswith(("MIG-", "GPU-"))


@pytest.mark.parametrize("gpu_ids", ["auto", "index", "uuid"])
def test_a_launcher_that_counts_from_zero_gets_each_of_the_stages_devices_once(machine, gpu_ids):
    def launch(value):
        os.environ["CUDA_VISIBLE_DEVICES"] = value
        return seen_by_cuda()

    ours = [device.uuid for device in machine(gpus=3).devices[1:]]
    stage = vacate.stage(launch, gpus=2, gpu_ids=gpu_ids, env={"CUDA_VISIBLE_DEVICES": "1,2"})
    assert sorted(stage("0,1")) == sorted(ours)
    if gpu_ids != "uuid":
        assert stage("1") + stage("2") == ours
    if gpu_ids != "index":
        assert sorted(stage("0") + stage("1")) == sorted(ours)
