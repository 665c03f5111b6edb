"""Whatever a stage does, its tree is dead and verified before the caller hears of it."""

import atexit
import ctypes
import gzip
import itertools
import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import simgpu
import vacate
from support import alive, cli, forever, hold, in_background, kill, python, wait_for
from vacate_monitors import processes
from vacate_stages.process import tagging


@pytest.fixture(autouse=True)
def the_next_call_works(gpu):
    yield
    assert gpu.used() == 0
    assert vacate.stage(lambda: 42)() == 42
    assert not list(Path(tempfile.gettempdir()).glob("vacate-*"))


def fork(child=forever):
    if pid := os.fork():
        return pid
    try:
        child()
    finally:
        os._exit(0)


def daemon(stubborn=False):
    reader, writer = os.pipe()

    def live():
        if stubborn:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.write(writer, b"%d" % os.getpid())
        forever()

    os.waitpid(fork(lambda: (os.setsid(), fork(live))), 0)
    return int(os.read(reader, 20))


def stopped_child():
    kill(pid := fork(), signal.SIGSTOP)
    return [pid]


def open_pool():
    global pool
    pool = multiprocessing.get_context("fork").Pool(2)
    pool.map(abs, range(4))
    return [process.pid for process in multiprocessing.active_children()]


LEFTOVERS = {
    "child": lambda: [subprocess.Popen(["sleep", "600"]).pid],
    "daemon": lambda: [daemon()],
    "daemon that ignores SIGTERM": lambda: [daemon(stubborn=True)],
    "fork that holds the memory": lambda: [fork()],
    "stopped child": stopped_child,
    "open pool": open_pool,
    "multiprocessing child": lambda: [
        (p := multiprocessing.get_context("fork").Process(target=forever)).start() or p.pid
    ],
}


@pytest.mark.parametrize("leftover", LEFTOVERS)
def test_strays_are_dead_and_counted_before_the_caller_gets_the_result(gpu, leftover):
    result = vacate.stage(lambda: hold("1GiB") and LEFTOVERS[leftover]()).with_report()
    assert not any(map(psutil.pid_exists, result.value))
    assert sorted(pid for pid, _ in result.report.killed_processes) == sorted(result.value)
    assert (result.report.verdict, gpu.used()) == ("released", 0)


def test_a_process_that_keeps_forking_anew_is_caught(gpu):
    def hop():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for _ in range(5000):
            if os.fork():
                return

    assert vacate.stage(lambda: hold("1GiB") and fork(hop)).with_report().report.verdict == "released"


@pytest.mark.parametrize(
    ("ending", "named"),
    [
        (lambda: ctypes.string_at(0), "SIGSEGV"),
        (os.abort, "SIGABRT"),
        (lambda: signal.raise_signal(signal.SIGKILL), "SIGKILL"),
        (lambda: os._exit(0), "exited with code 0"),
        (lambda: os._exit(7), "exited with code 7"),
        (lambda: sys.exit(3), r"sys\.exit\(3\)"),
    ],
)
def test_a_crash_names_its_cause(ending, named):
    def crash():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        hold("1GiB")
        daemon()
        ending()

    with pytest.raises(vacate.StageCrashedError, match=named) as caught:
        vacate.stage(crash)()
    report = caught.value.report
    assert (report.status, report.verdict, len(report.killed_processes)) == ("failed", "released", 1)


def test_only_a_crash_is_tried_again():
    def flaky(failure):
        with open("tries", "a") as file:
            file.write("x")
        assert not list(vacate.output_dir().iterdir())
        (vacate.output_dir() / "part").touch()
        return "done" if len(Path("tries").read_text()) == 3 else failure()

    stage = vacate.stage(flaky, retries=2)
    assert stage(lambda: os._exit(1)) == "done"
    with pytest.raises(ZeroDivisionError):
        stage(lambda: 1 / 0)
    assert Path("tries").read_text() == "xxxx"
    with pytest.raises(vacate.StageCrashedError):
        stage(lambda: os._exit(1))
    assert Path("tries").read_text() == "xxxxxxx"


def test_a_stage_that_ignores_sigterm_is_killed_after_its_timeout(gate):
    def stubborn():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        hold("1GiB", gate)

    with pytest.raises(TimeoutError, match="timeout of 2 s") as caught:
        vacate.stage(stubborn, timeout=2)()
    assert isinstance(caught.value, vacate.StageTimeoutError) and caught.value.report.verdict == "released"
    assert not psutil.pid_exists(gate.news())


def test_a_stage_that_returns_early_on_sigterm_has_still_timed_out():
    def graceful():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        signal.sigwait([signal.SIGTERM])
        return "half of the work"

    with pytest.raises(vacate.StageTimeoutError):
        vacate.stage(graceful, timeout=0.5)()


@pytest.mark.parametrize("first", [0, 3])
def test_a_stage_may_close_its_descriptors_and_reuse_their_numbers(first):
    def close_everything():
        os.closerange(first, 4096)
        global files
        files = [open(f"file{number}", "w") for number in range(30)]  # noqa: SIM115
        return "fine"

    assert vacate.stage(close_everything)() == "fine"
    assert {path.read_text() for path in Path().glob("file*")} == {""}


def test_a_fork_that_falls_off_the_end_of_the_stage_gives_no_second_result():
    def careless():
        if pid := os.fork():
            os.waitpid(pid, 0)
        return bool(pid)

    assert vacate.stage(careless)() is True


def test_a_gigabyte_of_prints_passes_through_in_bounded_memory(monkeypatch):
    class Counter:
        size = largest = 0

        def write(self, text):
            self.size, self.largest = self.size + len(text), max(self.largest, len(text))

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", counter := Counter())
        vacate.stage(lambda: [print("x" * 999_999) for _ in range(1000)])()
    assert counter.size == 10**9 and counter.largest < 10**6


def test_nothing_written_to_files_left_open_is_lost():
    def forgetful():
        global text, zipped, archive
        text = open("plain.txt", "w")  # noqa: SIM115
        text.write("plain")
        zipped = gzip.open("zipped.gz", "wt")  # noqa: SIM115
        zipped.write("zipped")
        archive = zipfile.ZipFile("archive.zip", "w")
        archive.writestr("member", "archived")
        sys.kept_by_a_library = gzip.open(open("nested.gz", "wb"), "wt")  # noqa: SIM115
        sys.kept_by_a_library.write("nested")
        atexit.register(Path("atexit").touch)

    vacate.stage(forgetful)()
    assert Path("plain.txt").read_text() == "plain" and Path("atexit").exists()
    assert [gzip.decompress(Path(f"{name}.gz").read_bytes()) for name in ("zipped", "nested")] == [b"zipped", b"nested"]
    with zipfile.ZipFile("archive.zip") as archive:
        assert archive.read("member") == b"archived"


def test_a_thread_that_imports_as_the_worker_ends_does_not_cost_the_result():
    def import_for_ever():
        for number in itertools.count():
            sys.modules[f"late_{number}"] = os

    def work():
        sys.modules.update({f"early_{number}": os for number in range(20_000)})
        sys.setswitchinterval(1e-6)
        threading.Thread(target=import_for_ever, daemon=True).start()
        return "kept"

    assert [vacate.stage(work)() for _ in range(3)] == ["kept"] * 3


def test_a_file_left_open_on_a_full_disk_fails_the_stage():
    def forgetful():
        global full
        full = open("/dev/full", "w")  # noqa: SIM115
        full.write("lost")

    with pytest.raises(vacate.StageError, match="No space left"):
        vacate.stage(forgetful)()


@pytest.mark.parametrize("limit", [0, 1 << 20])
def test_a_result_that_does_not_fit_on_disk_is_an_error_and_leaves_no_part(limit):
    def too_big():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        return np.ones(1 << 20)

    with pytest.raises(vacate.StageError, match=r"could not write its result to .*Free some space"):
        vacate.run(vacate.stage(too_big).bind())
    assert not list(Path(".vacate/attempts").iterdir())


def family(gate):
    simgpu.allocate("1GiB")
    supervisor = os.getppid()
    pids = {"supervisor": supervisor, "template": psutil.Process(supervisor).ppid(), "worker": os.getpid()}
    gate.pass_through({**pids, "daemon": daemon(), "child": subprocess.Popen(["setsid", "sleep", "600"]).pid})
    return "finished"


@pytest.mark.parametrize("victims", [["supervisor"], ["template", "supervisor"]], ids=str)
def test_a_killed_supervisor_is_a_crash_and_its_tree_still_ends(gate, victims):
    call = in_background(vacate.stage(family), gate)
    pids = gate.news()
    for victim in victims:
        kill(pids[victim])
    with pytest.raises(vacate.StageCrashedError, match="supervisor") as caught:
        call.result()
    assert not any(alive(pids[name]) for name in ("worker", "daemon", "child"))
    assert caught.value.report.verdict == "released"


LAST_WISH = """
import signal, simgpu
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print(flush=True)
signal.sigwait([signal.SIGTERM])
simgpu.allocate("2GiB")
signal.pause()
"""


def child_that_takes_memory_when_asked_to_end(gate):
    child = subprocess.Popen([sys.executable, "-c", LAST_WISH], stdout=subprocess.PIPE)
    child.stdout.readline()
    gate.pass_through({"supervisor": os.getppid(), "template": psutil.Process(os.getppid()).ppid()})


@pytest.mark.parametrize("driver", [{}, {"hide_processes": 1}, {"pid_offset": 4_000_000}], ids=str)
@pytest.mark.parametrize("victims", [["supervisor"], ["template", "supervisor"]], ids=str)
def test_the_orphans_of_a_killed_supervisor_are_not_taken_for_strangers(gpu, gate, victims, driver):
    gpu.set(release_lag_ms=300, **driver)
    call = in_background(vacate.stage(child_that_takes_memory_when_asked_to_end), gate)
    for victim in victims:
        kill(gate.news()[victim])
    with pytest.raises(vacate.StageCrashedError) as caught:
        call.result()
    assert (gpu.holdings(), caught.value.report.verdict) == ([], "released")
    assert 2 << 30 in [event.bytes for event in gpu.events("alloc")]


@pytest.mark.parametrize("hidden_by", ["being loaded", "a late birth"])
def test_the_search_for_a_stages_tag_finds_a_program_that_has_only_just_started(monkeypatch, hidden_by):
    read, looks, token = processes.read_file, itertools.count(), uuid.uuid4().hex
    names, empty_looks = {"being loaded": (("cmdline", "environ"), 4), "a late birth": (("stat",), 1)}[hidden_by]
    with subprocess.Popen(["sleep", "20"], env={tagging.VARIABLE: token}) as child:

        def read_late(pid, name):
            return b"" if pid == child.pid and name in names and next(looks) < empty_looks else read(pid, name)

        monkeypatch.setattr(processes, "read_file", read_late)
        assert [one.pid for one in tagging.end_tagged(token, [])] == [child.pid]


def test_a_killed_template_does_not_disturb_a_running_stage(gate):
    call = in_background(vacate.stage(family), gate)
    kill(gate.news()["template"])
    gate.open()
    assert call.result() == "finished"
    assert not alive(gate.news()["daemon"])


@pytest.mark.parametrize("victim", ["spare", "supervisor", "template"])
def test_a_process_that_is_killed_between_calls_is_replaced(victim):
    supervisor = psutil.Process(vacate.stage(os.getppid)())
    spare = wait_for(supervisor.children)[0]
    kill(pid := {"spare": spare.pid, "supervisor": supervisor.pid, "template": supervisor.ppid()}[victim])
    wait_for(lambda: not alive(pid))
    assert [vacate.stage(abs)(-n) for n in range(6)] == list(range(6))


NO_PIDFD = """
import ctypes, struct
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 434), (0x06, 0, 0, 0x50000 | 38), (0x06, 0, 0, 0x7FFF0000)]  # pidfd_open: ENOSYS
rules = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0 and libc.prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(rules)), 0, 0) == 0
"""


@pytest.mark.parametrize("kernel", ["", NO_PIDFD], ids=["pidfd", "no pidfd"])
def test_the_tree_ends_when_the_caller_is_killed_even_if_it_has_forked_a_helper(gpu, gate, program, tmp_path, kernel):
    caller = program(
        kernel
        + f"""
import ctypes, os, sys, threading, support, vacate
sys.path.append({os.path.dirname(__file__)!r})
from test_teardown import family
gate = support.Gate({str(tmp_path)!r})
support.in_background(vacate.stage(family), gate)
gate.news()
if (helper := ctypes.PyDLL(None).fork()) == 0:  # as C code would, past Python's fork hooks
    os.read(0, 1)
    os._exit(0)
print(helper, flush=True)
support.forever()
""",
        stdin=subprocess.PIPE,
        env={**os.environ, "TMPDIR": tempfile.gettempdir()},
    )
    helper = int(caller.stdout.readline())
    caller.kill()
    wait_for(lambda: not any(map(alive, gate.news().values())), "the tree, supervisor and template to end")
    kill(helper)  # it has the lease open, and such a fork can wait for ever for the GIL
    wait_for(lambda: not alive(helper))


@pytest.mark.parametrize("phase", ["queued", "start", "run", "teardown", "release"])
@pytest.mark.parametrize("how", ["work()", "vacate.run(work.bind())"])
def test_ctrl_c_is_raised_only_after_teardown_and_verification(gpu, gate, program, tmp_path, stranger, phase, how):
    blocker = stranger("14GiB") if phase == "queued" else None
    gpu.set(hold_release=phase == "release")
    if phase == "start":  # a library whose import hangs
        slow = Path(tmp_path, "site-packages", "slow.py")
        slow.parent.mkdir()
        slow.write_text(f"import support\nsupport.Gate({str(tmp_path)!r}).pass_through()")
    caller = program(f"""
        import os, signal, sys, simgpu, support, vacate
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.path.append({str(tmp_path / "site-packages")!r})
        gate, phase = support.Gate({str(tmp_path)!r}), {phase!r}

        @vacate.stage(gpu_memory="4GiB", preload=["slow"] if phase == "start" else [])
        def work():
            simgpu.allocate("1GiB")
            if phase == "run":
                gate.pass_through()
            if phase == "teardown":
                signal.signal(signal.SIGTERM, lambda *_: gate.arrive())
                if os.fork() == 0:
                    support.forever()
        try:
            {how}
        except KeyboardInterrupt:
            print("interrupted with", sum(one.bytes for one in simgpu.Ledger().holdings() if one.bytes < 14 << 30))
    """)
    if phase in ("queued", "release"):
        assert "waiting" in caller.stderr.readline()
    else:
        gate.news()
    caller.send_signal(signal.SIGINT)
    if phase == "release":
        assert "Ctrl-C again" in caller.stderr.readline()
        gpu.set(hold_release=0)
    assert caller.communicate()[0] == "interrupted with 0\n"
    assert not list(tmp_path.glob("runtime/leases/*"))
    if blocker:
        blocker.leave()


def test_a_second_ctrl_c_stops_the_wait_and_leaves_the_verification_to_the_next_stage(gpu, program, caplog):
    gpu.set(hold_release=1)
    caller = program("""
        import signal, support, vacate
        signal.signal(signal.SIGINT, signal.default_int_handler)
        vacate.stage(support.hold)("1GiB")
    """)
    for _ in range(2):
        assert "waiting" in caller.stderr.readline()
        caller.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in caller.communicate()[1]
    following = in_background(vacate.stage(gpu.used.__func__), simgpu.Ledger())
    wait_for(lambda: "whose caller died" in caplog.text)
    gpu.set(hold_release=0)
    assert following.result() == 0
    counted = json.loads(cli("status", "--json").stdout)["verdicts"]
    assert (counted["released"], counted["held"]) == (2, 0)


def test_no_process_outlives_the_program():
    printed = python("""
        import os, psutil, vacate
        print(*vacate.stage(lambda: (os.getppid(), psutil.Process(os.getppid()).ppid()))())
    """)
    assert not any(alive(int(pid)) for pid in printed.split())
