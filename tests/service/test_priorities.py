"""An urgent job gets in with nothing killed, a wait can be bounded, and one's own stage can be cancelled."""

import errno
import fcntl
import json
import os
from pathlib import Path

import pytest

import vacate
from support import cli, forever, hold, in_background, wait_for
from vacate._leases import cancelling, runtime
from vacate._leases.table import Table
from vacate_monitors import processes


def leases(state):
    return [one for one in Table().snapshot() if one.state == state]


def sign(name):
    with open("order", "a") as file:
        print(name, file=file)


def order():
    return Path("order").read_text().split() if Path("order").exists() else []


def item(number, waits_at=()):
    hold("1GiB")
    sign(number)
    if number in waits_at:
        wait_for(lambda: os.access(f"go {number}", os.F_OK))
    return number


def test_the_highest_priority_goes_first_and_equals_in_their_order(gpu, gate):
    calls = [in_background(vacate.stage(hold, priority=-5), "1GiB", gate)]
    gate.news()
    for name, priority in (("a", 0), ("b", 2), ("c", 0), ("d", 2), ("e", -1)):
        calls.append(in_background(vacate.stage(sign, name=name, priority=priority), name))
        wait_for(lambda: len(leases("waiting")) == len(calls) - 1)
    queue = json.loads(cli("status", "--json").stdout)["queue"]
    assert [(one["stage"], one["priority"]) for one in queue][:3] == [("b", 2), ("d", 2), ("a", 0)]
    gate.open()
    assert [call.exception() for call in calls] == [None] * 6 and order() == list("bdace")


def test_a_graph_starts_its_urgent_nodes_first():
    vacate.run([vacate.stage(sign, priority=at).bind(at) for at in (0, 2, 1)], max_workers=1)
    assert order() == list("210")


def test_a_map_leaves_between_two_items_for_a_higher_priority_only(gpu):
    gpu.set(release_lag_ms=100)
    mapping = in_background(vacate.stage(item, queue_timeout=0).map.with_report, range(5), kwargs={"waits_at": [1, 2]})
    wait_for(lambda: order() == ["0", "1"])
    equal = in_background(vacate.stage(sign), "equal")
    wait_for(lambda: leases("waiting"))
    Path("go 1").touch()
    wait_for(lambda: (progress := leases("running")[0].progress) and progress.done == 2)
    assert "running, 2 of 5 items" in (shown := cli("status").stdout) and " left" in shown
    urgent = in_background(vacate.stage(lambda: hold("14GiB") and sign("urgent"), priority=1))
    wait_for(lambda: leases("running")[0].asked)
    Path("go 2").touch()
    result = mapping.result()
    assert (urgent.exception(), equal.exception(), result.value) == (None, None, [0, 1, 2, 3, 4])
    assert order() == ["0", "1", "2", "urgent", "equal", "3", "4"]
    assert [(one.verdict, one.calls) for one in result.reports] == [("released", 3), ("released", 2)]


def test_a_map_stays_while_its_leaving_would_not_help(gpu, gate):
    other = in_background(vacate.stage(hold, gpu_memory="8GiB"), "1GiB", gate)
    gate.news()
    mapping = in_background(vacate.stage(item, gpu_memory="4GiB").map.with_report, range(2), kwargs={"waits_at": [0]})
    wait_for(order)
    with pytest.raises(TimeoutError, match=r"queue_timeout of 0\.3 s: .* taken by .*stage 'hold' \(pid") as caught:
        vacate.stage(abs, priority=1, queue_timeout=0.3)(1)
    assert isinstance(caught.value, vacate.VacateError) and not leases("waiting")
    assert cli("exec", "--priority", "3", "--queue-timeout", "0", "true").returncode == 124
    Path("go 0").touch(), gate.open()
    assert len(mapping.result().reports) == 1 and other.result()


def test_cancel_ends_a_waiting_stage_and_a_running_one_and_their_caller_lives(gpu, gate):
    gpu.set(release_lag_ms=200)
    running = in_background(vacate.stage(hold, retries=2), "1GiB", gate)
    gate.news()
    waiting = in_background(vacate.stage(sign), "never")
    wait_for(lambda: leases("waiting"))
    for call, state in ((waiting, "waiting"), (running, "running")):
        assert (short := leases(state)[0].id[:8]) in cli("status").stdout
        assert cli("cancel", short).returncode == 0
        assert isinstance(call.exception(), vacate.StageCancelledError)
    assert running.exception().report.verdict == "released" and gpu.used() == 0 and not order()
    assert "no running or waiting stages" in cli("cancel", short).stderr


def test_a_cancelled_map_stops_whole_and_resumes(gpu):
    node = vacate.stage(item, retries=1).map.bind(range(4), kwargs={"waits_at": [2]}, return_exceptions=True)
    run = in_background(vacate.run, node, resume=True)
    wait_for(lambda: order() == list("012"))
    cancelling.ask(runtime.folder(), leases("running")[0].id)
    assert isinstance(run.exception(), vacate.StageCancelledError)
    Path("go 2").touch()
    assert vacate.run(node, resume=True).value == [0, 1, 2, 3] and order() == list("01223")


def test_nobody_cancels_another_users_stage(gpu, monkeypatch, capsys):
    from vacate._cli import cancel

    call = in_background(vacate.stage(forever))
    lease, root = wait_for(lambda: leases("running"))[0].id, runtime.folder()
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: 4321), patch.setattr(os, "geteuid", lambda: 4321)
        with pytest.raises(SystemExit):
            cancel.command(lease)
        assert "another user's" in capsys.readouterr().err and not (root / "cancelled").exists()
        cancelling.ask(root, "another lease")
        assert not cancelling.is_asked(root, "another lease")
    (root / "cancelled/another lease").rename(root / "cancelled" / lease)
    assert not cancelling.is_asked(root, lease)
    cancel.command(lease)
    assert isinstance(call.exception(), vacate.StageCancelledError)


def test_a_file_system_with_no_flock_is_named_with_its_cure(gpu, monkeypatch, capsys):
    from vacate._cli import doctor

    def refuse_here(file, mode, real=fcntl.flock):
        if os.readlink(f"/proc/self/fd/{file if type(file) is int else file.fileno()}").startswith(lustre):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        real(file, mode)

    os.mkdir(lustre := os.path.abspath("lustre"))
    monkeypatch.chdir(lustre)
    monkeypatch.setattr(fcntl, "flock", refuse_here)
    with pytest.raises(vacate.WorkspaceError, match=r"Lustre .* -o flock.*--workspace"):
        vacate.run(vacate.stage(abs).bind(1))
    doctor._check_machine()
    assert "-o flock" in capsys.readouterr().out
    monkeypatch.setenv("VACATE_RUNTIME_DIR", f"{lustre}/runtime")
    with pytest.raises(vacate.WorkspaceError, match=r"-o flock.*VACATE_RUNTIME_DIR"):
        vacate.stage(abs)(1)


def test_a_folder_that_slurm_keeps_private_is_named_with_its_cure(gpu, stranger, monkeypatch, capsys):
    from vacate._cli import doctor

    def read_file(pid, name, real=processes.read_file):
        private = f"9 1 8:1 /scratch/4711/.4711 {runtime.folder().parent} rw - ext4 /dev/sda1 rw\n".encode()
        return real(pid, name) + private * (name == "mountinfo")

    monkeypatch.setattr(processes, "read_file", read_file)
    monkeypatch.setenv("SLURM_JOB_ID", "47")
    assert not runtime.why_private()
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    stranger("10GiB")
    with pytest.raises(TimeoutError, match=r"outside vacate's leases. Slurm has given.*VACATE_RUNTIME_DIR"):
        vacate.stage(abs, gpu_memory="10GiB", queue_timeout=0)(1)
    doctor._check_machine()
    assert "Slurm has given this job its own" in capsys.readouterr().out
