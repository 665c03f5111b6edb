"""Admission by GPU memory, within one program and between several."""

import fcntl
import os
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

import simgpu
import vacate
from simgpu import GiB
from support import VACATE, Gate, alive, forever, hold, in_background, wait_for, write

ten = vacate.stage(hold, gpu_memory="10GiB")


@pytest.fixture
def gates(tmp_path):
    return [Gate(tmp_path, name) for name in "abcd"]


def holder(gate, budget="10GiB", size="9GiB"):
    return f"""
        import support, vacate
        vacate.stage(support.hold, gpu_memory={budget!r})({size!r}, support.Gate(*{gate.__reduce__()[1]!r}))
    """


def test_of_three_stages_of_one_pipeline_two_run_and_one_says_for_whom_it_waits(machine, gates, caplog):
    rig = machine(memory="24GiB")
    run = in_background(vacate.run, [ten.bind("9GiB", gate) for gate in gates[:3]])
    wait_for(lambda: "is taken by" in caplog.text and sum(gate.arrived for gate in gates) == 2)
    assert caplog.text.count(f"stage 'hold' (pid {os.getpid()})") >= 2
    for gate in gates:
        gate.open()
    assert len(run.result().reports) == 3 and not rig.events("oom")


def test_of_three_programs_two_run_and_one_says_for_whom_it_waits(machine, gates, program):
    rig = machine(memory="24GiB")
    running = [program(holder(gate)) for gate in gates[:2]]
    wait_for(lambda: gates[0].arrived and gates[1].arrived)
    third = program(holder(gates[2]))
    waiting = third.stderr.readline()
    assert all(f"(pid {one.pid})" in waiting for one in running) and not gates[2].arrived
    for gate in gates:
        gate.open()
    assert [one.wait() for one in (*running, third)] == [0, 0, 0] and not rig.events("oom")


def test_a_request_that_can_never_fit_fails_at_once(machine):
    machine(memory="24GiB")
    with pytest.raises(vacate.DeviceError, match=r"cannot get 30 GiB on a GPU: GPU 0 has 23\.75 GiB"):
        vacate.stage(hold, gpu_memory="30GiB")("1GiB")


def test_a_large_request_is_not_overtaken_by_small_ones(gpu, gates, caplog):
    small = vacate.stage(hold, gpu_memory="4GiB")
    calls = [in_background(small, "1GiB", gates[0])]
    gates[0].news()
    calls.append(in_background(vacate.stage(hold, gpu_memory="14GiB", name="large"), "1GiB", gates[1]))
    wait_for(lambda: "'large' is waiting" in caplog.text)
    calls.append(in_background(small, "1GiB", gates[2]))
    wait_for(lambda: "ahead in the queue" in caplog.text)
    gates[0].open()
    gates[1].news()
    assert not gates[2].arrived
    gates[1].open()
    gates[2].open()
    assert len({call.result() for call in calls}) == 3


def test_stages_spread_over_the_gpus_and_one_can_take_several(machine, gates):
    rig = machine(gpus=2)
    small = vacate.stage(hold, gpu_memory="2GiB")
    both = vacate.stage(lambda _: [simgpu.allocate("15GiB", device) for device in (0, 1)], gpus=2)
    run = in_background(vacate.run, both.bind([small.bind("1GiB", gate) for gate in gates[:2]]))
    wait_for(lambda: gates[0].arrived and gates[1].arrived)
    assert rig.used(0) == rig.used(1) > GiB
    gates[0].open()
    gates[1].open()
    assert len(run.result().report.devices) == 2


def test_a_strangers_memory_counts_and_a_request_that_fits_may_pass_one_that_waits_for_it(gpu, stranger, caplog):
    other = stranger("8GiB")
    waiting = in_background(ten, "9GiB")
    wait_for(lambda: "8.29 GiB in use outside vacate's leases" in caplog.text)
    assert vacate.stage(hold, gpu_memory="4GiB")("1GiB") and not waiting.done()
    other.leave()
    assert waiting.result() and not gpu.events("oom")


@pytest.mark.parametrize("knobs", [{}, {"hide_processes": 1}], ids=str)
def test_nobody_gets_a_killed_callers_share_until_its_memory_is_back(gpu, gates, program, caplog, knobs):
    gpu.set(hold_release=1, **knobs)
    caller = program(holder(gates[0], size="1GiB"))
    worker = gates[0].news()
    caller.kill()
    following = in_background(ten, "9GiB", gates[1])
    wait_for(lambda: "whose caller died" in caplog.text)
    assert not alive(worker) and not gates[1].arrived
    gpu.set(hold_release=0)
    gates[1].open()
    assert following.result()


def test_a_killed_callers_lease_is_verified_and_cleared_even_by_a_stage_that_fits_beside_it(
    gpu, gates, program, tmp_path
):
    caller = program(holder(gates[0], "4GiB", "1GiB"))
    worker = gates[0].news()
    supervisor = psutil.Process(worker).ppid()
    caller.kill()
    wait_for(lambda: not alive(supervisor))
    assert vacate.stage(hold, gpu_memory="2GiB")("1GiB") and not list((tmp_path / "runtime/leases").iterdir())


def test_a_process_that_is_suspended_with_the_tables_lock_stops_no_watchdog(gpu, gate, tmp_path, caplog):
    running = in_background(vacate.stage(lambda: hold("1GiB", gate) and hold("3GiB") and forever(), gpu_memory="2GiB"))
    gate.news()
    fcntl.flock(folder := os.open(tmp_path / "runtime/leases", os.O_RDONLY), fcntl.LOCK_EX)
    waiting = in_background(ten, "1GiB")
    gate.open()
    assert isinstance(running.exception(), vacate.MemoryLimitError)
    wait_for(lambda: "may be suspended" in caplog.text)
    os.close(folder)
    assert waiting.result()


def test_a_reservation_keeps_others_out_and_its_own_stages_draw_on_it(gpu, gates, program):
    with vacate.reserve(gpu_memory="10GiB") as devices:
        assert devices == (gpu.devices[0].uuid,)
        environment = {name: value for name, value in os.environ.items() if name != "VACATE_LEASE"}
        outsider = program(holder(gates[0]), env=environment)
        assert "a reservation" in outsider.stderr.readline()
        assert len(vacate.run([ten.bind("9GiB"), ten.bind("9GiB"), vacate.stage(hold).bind("9GiB")]).value) == 3
        with pytest.raises(vacate.DeviceError, match=r"a reservation .* has a budget of 10 GiB"):
            vacate.stage(hold, gpu_memory="11GiB")("1GiB")
        with pytest.raises(vacate.MemoryLimitError):
            vacate.stage(hold)("11GiB")
    gates[0].open()
    assert outsider.wait() == 0 and not gpu.events("oom")


def test_with_no_gpu_a_reservation_is_empty():
    with vacate.reserve(gpu_memory="10GiB") as devices:
        assert devices == ()


def test_stages_within_stages_neither_deadlock_nor_oversubscribe(gpu):
    def outer(inner_budget):
        simgpu.allocate("2GiB")
        inner = vacate.stage(hold, gpu_memory=inner_budget)
        return len(vacate.run([inner.bind("3.5GiB") for _ in range(3)]).value)

    half = vacate.stage(outer, gpu_memory="7.5GiB")
    assert vacate.run([half.bind("4GiB"), half.bind("4GiB"), vacate.stage(outer).bind(None)]).value == [3, 3, 3]
    with pytest.raises(vacate.DeviceError, match=r"itself holds 2\.29 GiB"):
        half("6GiB")
    assert not gpu.events("oom")


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"format": 3, "stage": 3}', b"\xff" * 9])
def test_a_damaged_lease_file_does_not_block_a_stage_that_fits(gpu, gate, tmp_path, content):
    first = in_background(ten, "1GiB", gate)
    gate.news()
    (held,) = (tmp_path / "runtime/leases").iterdir()
    held.with_name("dead.json").write_bytes(content)
    os.mkfifo(held.with_name("pipe.json"))
    held.write_bytes(content)
    assert vacate.stage(hold, gpu_memory="4GiB")("1GiB")
    gate.open()
    assert first.result()


def test_a_lease_file_shows_no_arguments_or_variables(gpu, gate, tmp_path):
    call = in_background(vacate.stage(lambda secret: hold("1GiB", gate), env={"TOKEN": "hunter2"}), "hunter2")
    gate.news()
    assert "hunter2" not in next((tmp_path / "runtime/leases").iterdir()).read_text()
    gate.open()
    call.result()


@pytest.mark.skipif(os.geteuid() != 0, reason="acting as two users needs root")
def test_two_users_share_a_runtime_folder(gpu, gate, program, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as shared:
        os.chmod(shared, 0o1777)
        monkeypatch.setenv("VACATE_RUNTIME_DIR", shared)
        # The other user may read anything, so that it finds Python, and may write only where anyone may.
        become = ["setpriv", "--reuid=65534", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        if subprocess.run([*become, "true"], capture_output=True).returncode:
            pytest.skip("this machine does not let root become another user with one capability")
        for path in (gpu.path, *gpu.path.rglob("*")):
            path.chmod(0o777)
        ours = in_background(ten, "1GiB", gate)
        gate.news()
        for path in gpu.path.rglob("*"):
            path.chmod(0o777)
        theirs = program([*become, *VACATE, "exec", "--gpu-memory", "10GiB", "--", "true"], cwd=shared)
        assert f"taken by stage 'hold' (pid {os.getpid()})" in theirs.stderr.readline()
        gate.open()
        assert ours.result() and theirs.wait() == 0 and not list(Path(shared, "leases").iterdir())


@pytest.mark.parametrize("reason", ["too small", "a stranger"])
def test_a_waiter_does_not_block_a_gpu_that_it_cannot_have(machine, gates, caplog, program, reason):
    rig = machine(memory=["16GiB", "8GiB" if reason == "too small" else "16GiB"])
    if reason == "a stranger":
        program("import simgpu, support; simgpu.allocate('8GiB', 1); support.forever()")
        wait_for(lambda: rig.used(1) > 8 * GiB)
    large = vacate.stage(hold, gpu_memory="15GiB")
    calls = [in_background(large, "1GiB", gates[0])]
    gates[0].news()
    calls.append(in_background(large, "1GiB"))
    wait_for(lambda: "is waiting" in caplog.text)
    small = in_background(vacate.stage(hold, gpu_memory="2GiB").with_report, "1GiB")
    wait_for(lambda: small.done() or "ahead in the queue" in caplog.text)
    gates[0].open()
    assert "ahead in the queue" not in caplog.text and small.result().report.devices == (rig.devices[1].uuid,)
    assert all(call.result() for call in calls)


def test_a_stage_holds_no_gpu_while_its_libraries_are_imported(gpu, gate, tmp_path, monkeypatch):
    write(
        tmp_path / "site-packages/slow_to_import.py", f"import support; support.Gate({str(tmp_path)!r}).pass_through()"
    )
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    slow = vacate.stage(hold, preload=["slow_to_import"])
    with pytest.raises(vacate.DeviceError, match="cannot get"):
        slow.options(gpu_memory="100GiB")("1GiB")
    call = in_background(slow.with_report, "1GiB")
    gate.news()
    other = in_background(vacate.stage(hold, queue_timeout=0), "1GiB").exception()
    gate.open()
    assert other is None and call.result().report.seconds.start > call.result().report.seconds.queued
