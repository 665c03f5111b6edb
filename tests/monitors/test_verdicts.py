"""Every row of the verdict table, through the public API, real pynvml and the simulated driver."""

import os
import threading
from pathlib import Path

import pytest

import simgpu
import vacate
from simgpu import GiB, MiB
from support import CONTEXT, give_back, hold, in_background, published, wait_for
from vacate_monitors import drivers
from vacate_monitors.drivers import nvml

patient = vacate.stage(hold)
impatient = vacate.stage(hold, release_timeout=0.3)

BLIND = [
    {"pid_offset": 4_000_000},
    {"pid_offset": 4_000_000, "list_dead_pids": 1},
    {"pid_offset": 4_000_000, "list_dead_pids": 1, "usage_not_available": 1},
    {"hide_processes": 1},
    {"no_permission_processes": 1},
    {"usage_not_available": 1},
    {"usage_zero": 1, "thread_ids": 1},
]


def withheld(call):
    with pytest.raises(vacate.MemoryNotReleasedError) as caught:
        call()
    assert caught.value.report.status == "withheld"
    return caught.value.report


@pytest.mark.parametrize("situation", ["gpus=0", "", "-1", "7", "no devices", "not loaded"])
def test_with_no_gpu_the_stage_runs_and_no_check_is_claimed(machine, monkeypatch, situation):
    machine(gpus=0 if situation == "no devices" else 1, driver_not_loaded=situation == "not loaded")
    if situation in ("", "-1", "7"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", situation)

    result = vacate.stage(lambda: os.environ["CUDA_VISIBLE_DEVICES"], gpus=int(situation != "gpus=0")).with_report()

    report = result.report
    assert (result.value, report.verdict, report.devices) == ("", "no_gpu", ())
    assert report.gpu_peak_bytes is None and report.gpu_held_bytes is None


def test_device_files_without_a_driver_are_not_taken_for_no_gpu(machine, monkeypatch):
    machine(driver_not_loaded=1)
    Path("nvidia0").touch()
    monkeypatch.setattr(nvml, "DEVICE_FILES", ("nvidia[0-9]*",))
    with pytest.raises(vacate.DeviceError, match="Driver Not Loaded"):
        patient("1GiB")


def test_require_gpu_refuses_the_cpu():
    with pytest.raises(vacate.DeviceError, match="requires a GPU") as caught:
        vacate.stage(lambda: 1, require_gpu=True)()
    assert caught.value.report is None


def test_a_short_stage_is_attributed_and_released(gpu):
    report = patient.with_report("1GiB").report
    assert (report.status, report.verdict, report.devices) == ("succeeded", "released", (gpu.devices[0].uuid,))
    assert (report.gpu_peak_bytes, report.gpu_held_bytes, gpu.used()) == (GiB + CONTEXT, 0, 0)


@pytest.mark.parametrize("knobs", [{}, {"list_dead_pids": 1}, {"thread_ids": 1}, *BLIND], ids=str)
def test_outputs_are_not_visible_while_the_release_lags(gpu, knobs):
    gpu.set(hold_release=1, **knobs)
    events = []
    run = in_background(vacate.run, patient.bind("2GiB"), on_event=events.append)

    wait_for(lambda: run.done() or any("GPU memory" in event.message for event in events))
    assert (gpu.used(), published(), run.done()) == (2 * GiB + CONTEXT, [], False)
    gpu.set(hold_release=0)

    assert run.result().report.verdict == "released"
    assert (gpu.used(), len(published())) == (0, 1)


@pytest.mark.parametrize("leak", ["64MiB", "all"])
@pytest.mark.parametrize("knobs", [{}, *BLIND], ids=str)
def test_memory_that_stays_withholds_the_outputs(gpu, knobs, leak):
    gpu.set(leak_bytes=leak, **knobs)
    report = withheld(lambda: impatient("1GiB"))
    assert (report.verdict, report.gpu_held_bytes) == ("held", gpu.used())


def test_a_few_mib_are_within_the_tolerance(gpu):
    gpu.set(leak_bytes="16MiB")
    assert impatient.with_report("1GiB").report.verdict == "released"


def test_withheld_outputs_stay_on_disk_unpublished(gpu):
    @vacate.stage(release_timeout=0.1)
    def produce():
        simgpu.allocate("1GiB")
        (vacate.output_dir() / "out.txt").write_text("costly")

    gpu.set(leak_bytes="all")
    for call in (produce, lambda: vacate.run(vacate.stage(print).bind(produce.bind()))):
        with pytest.raises(vacate.MemoryNotReleasedError, match=r"1\.29 GiB was still held") as caught:
            call()
        folder = caught.value.report.output_dir
        assert (folder / "out.txt").read_text() == "costly"
        assert str(folder.parent) in str(caught.value) and (folder.parent / "value").exists()
    assert published() == []


def test_warn_publishes_whatever_the_verdict(gpu):
    gpu.set(leak_bytes="all")
    with pytest.warns(RuntimeWarning, match="still held") as seen:
        report = impatient.options(on_unreleased="warn").with_report("1GiB").report
    assert (report.status, report.verdict, seen[0].filename) == ("succeeded", "held", __file__)


def test_a_failing_stage_keeps_its_own_error_and_mentions_the_held_memory(gpu):
    gpu.set(leak_bytes="all")
    with pytest.raises(ZeroDivisionError) as caught:
        vacate.stage(lambda: hold("1GiB") / 0, release_timeout=0)()
    assert "still held" in caught.value.__notes__[0]


@pytest.mark.parametrize("change", ["starts", "grows", "shrinks", "exits"])
def test_a_neighbour_raises_no_false_alarm(gpu, gate, stranger, change):
    neighbour = None if change == "starts" else stranger("2GiB")
    call = in_background(impatient.with_report, "1GiB", gate)
    gate.news()
    {
        "starts": lambda: stranger("3GiB"),
        "grows": lambda: neighbour("allocate('3GiB')"),
        "shrinks": lambda: neighbour(f"free({neighbour.address})"),
        "exits": lambda: neighbour.leave(),
    }[change]()
    gate.open()
    assert (call.result().report.verdict, call.result().report.gpu_peak_bytes) == ("released", GiB + CONTEXT)


def test_a_neighbour_that_frees_as_much_does_not_hide_a_leak(gpu, gate, stranger):
    neighbour = stranger("2GiB")
    call = in_background(impatient, "1GiB", gate)
    gate.news()
    neighbour.leave()
    gpu.set(leak_bytes="all")
    gate.open()
    assert withheld(call.result).gpu_held_bytes == GiB + CONTEXT


def test_a_churning_neighbour_neither_fakes_nor_hides_a_leak(gpu, stranger):
    churn = "__import__('threading').Thread(target=lambda: [free(allocate('2GiB')) for _ in range(10**9)]).start()"
    stranger("2MiB")(churn)
    assert {patient.with_report("1GiB").report.verdict for _ in range(15)} == {"released"}
    gpu.set(leak_bytes="512MiB")
    for _ in range(3):
        withheld(lambda: impatient("1GiB"))


@pytest.mark.parametrize("knobs", [{}, {"hide_processes": 1}], ids=str)
def test_unowned_memory_that_is_freed_meanwhile_does_not_hide_our_lag(gpu, gate, stranger, knobs):
    gpu.set(hold_release=1, **knobs)
    stranger("4GiB").leave()
    call = in_background(impatient, "1GiB", gate)
    gate.news()
    gpu.set(hold_release=0)
    gpu.set(hold_release=1)
    gate.open()
    withheld(call.result)


def test_the_evidence_says_when_unowned_memory_fell(gpu, gate, stranger):
    gpu.set(hide_processes=1)
    neighbour = stranger("4GiB")
    call = in_background(patient.with_report, "1GiB", gate)
    gate.news()
    neighbour.leave()
    gate.open()
    assert "unowned memory fell by 4.29 GiB" in call.result().report.evidence


def test_a_foreign_pid_that_equals_a_local_process_is_no_neighbour_and_is_never_signalled(gpu, gate, program):
    bystander = program("import sys; sys.stdin.read()", stdin=-1)

    def leave_a_dead_entry():
        gate.pass_through(os.getpid())
        simgpu.allocate("1GiB")

    call = in_background(vacate.stage(leave_a_dead_entry, release_timeout=0.3))
    gpu.set(pid_offset=bystander.pid - gate.news(), list_dead_pids=1, hold_release=1)
    gate.open()
    assert withheld(call.result).gpu_held_bytes == GiB + CONTEXT
    assert bystander.poll() is None


@pytest.mark.parametrize("knobs", BLIND, ids=str)
def test_without_attribution_the_peak_is_the_devices_rise(gpu, knobs):
    gpu.set(**knobs)
    assert patient.with_report("1GiB").report.gpu_peak_bytes == GiB + CONTEXT


def test_an_entry_by_thread_id_is_ours(gpu):
    def from_a_thread():
        taken = threading.Event()
        threading.Thread(target=lambda: (hold("1GiB"), taken.set(), threading.Event().wait()), daemon=True).start()
        taken.wait()

    gpu.set(thread_ids=1, usage_zero=1, memory_not_supported=1)
    report = vacate.stage(from_a_thread).with_report().report
    assert (report.verdict, report.gpu_peak_bytes) == ("released", None)


@pytest.mark.parametrize("knobs", [{}, {"hide_processes": 1}], ids=str)
def test_a_siblings_lagging_memory_does_not_hide_our_leak_by_its_return(gpu, gate, caplog, knobs):
    gpu.set(hold_release=1, **knobs)
    lagging = in_background(patient.options(gpu_memory="5GiB", release_timeout=3), "4GiB")
    wait_for(lambda: "waiting up to" in caplog.text)
    stage = vacate.stage(lambda: hold("2GiB", gate) and None, gpu_memory="5GiB", release_timeout=2)
    events = []
    ours = in_background(vacate.run, stage.bind(), on_event=events.append)
    gate.news()
    gate.open()
    wait_for(lambda: any(event.kind == "exited" for event in events))
    assert len(gpu.holdings()) == 2
    wait_for(lambda: ours.done() or any("waiting up to" in event.message for event in events))
    (first, second) = sorted(gpu.holdings(), key=lambda holding: -holding.bytes)
    # Only the sibling's memory comes back.
    give_back(gpu, first.pid)
    assert gpu.used() == second.bytes
    withheld(ours.result)
    lagging.exception()


@pytest.mark.parametrize("knobs", [{}, {"pid_offset": 4_000_000}], ids=str)
def test_with_no_total_entries_that_were_seen_and_are_gone_prove_release(gpu, knobs):
    gpu.set(memory_not_supported=1, **knobs)
    assert patient.with_report("1GiB").report.verdict == "released"
    gpu.set(list_dead_pids=1, hold_release=1)
    assert withheld(lambda: impatient("1GiB")).verdict == "held"


def test_with_no_total_a_stage_that_never_loaded_cuda_is_released(gpu):
    gpu.set(memory_not_supported=1, hide_processes=1)
    assert vacate.stage(lambda: 1).with_report().report.verdict == "released"


def test_with_no_total_a_stage_that_was_never_listed_is_unverified(gpu):
    gpu.set(memory_not_supported=1, hide_processes=1)
    report = withheld(lambda: patient("1GiB"))
    assert (report.verdict, report.gpu_peak_bytes, report.gpu_held_bytes) == ("unverified", None, None)


@pytest.mark.parametrize("fault", ["gpu_lost", "no_permission", "memory_not_supported", "nvml_hangs"])
def test_a_reading_that_fails_midway_is_no_evidence(gpu, gate, monkeypatch, fault):
    monkeypatch.setattr(nvml, "QUERY_SECONDS", 0.5 if fault == "nvml_hangs" else nvml.QUERY_SECONDS)
    call = in_background(impatient, "1GiB", gate)
    gate.news()
    gpu.set(**{fault: 1})
    gate.open()
    report = withheld(call.result)
    assert (report.verdict, report.gpu_held_bytes) == ("unverified", None)
    gpu.clear()
    monkeypatch.setattr(nvml, "QUERY_SECONDS", 5)
    assert patient.with_report("1GiB").report.verdict == "released"


@pytest.mark.parametrize("fault", ["version_mismatch", "no_permission_init", "no_permission", "gpu_lost"])
def test_an_unreadable_gpu_is_refused_before_the_stage_runs(gpu, fault):
    gpu.set(**{fault: 1})
    touch = vacate.stage(lambda: Path("ran").touch())
    with pytest.raises(vacate.DeviceError, match="NVML says"):
        touch()
    assert not Path("ran").exists()
    with pytest.warns(RuntimeWarning, match="could not be verified"):
        assert touch.options(on_unreleased="warn").with_report().report.verdict == "unverified"


def test_a_driver_that_hangs_at_start_is_refused(gpu, monkeypatch):
    monkeypatch.setattr(nvml, "ATTACH_SECONDS", 0.2)
    gpu.set(nvml_hangs=1)
    with pytest.raises(vacate.DeviceError, match="did not answer"):
        patient("1GiB")
    gpu.clear()
    wait_for(lambda: drivers.system()._inits)


def test_a_leak_on_one_of_two_devices_is_found(machine):
    rig = machine(gpus=2, leak_bytes="128MiB", only_gpu=1)
    both = vacate.stage(lambda: [simgpu.allocate("1GiB", device) for device in (0, 1)], gpus=2, release_timeout=0)
    report = withheld(both)
    assert (report.gpu_held_bytes, len(report.devices), rig.used(0)) == (128 * MiB, 2, 0)
    assert report.evidence.startswith("GPU 1 ")


def test_held_memory_names_a_holder_that_nvml_does_not_list(gpu, gate, stranger):
    call = in_background(impatient, "1GiB", gate)
    gate.news()
    gpu.set(leak_bytes="all")
    parent = stranger("2GiB")
    child = parent("__import__('os').fork() or __import__('sys').stdin.read() or __import__('os')._exit(0)")
    parent.kill()
    parent.wait()
    gate.open()
    try:
        assert f"(pid {child})" in withheld(call.result).evidence
    finally:
        parent.communicate()
