"""When vacate ends a stage, or is asked to, it says where that stage is."""

import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import simgpu
import vacate
from support import cli, forever, in_background, kill, wait_for, write


def hold_the_gil():
    sum(range(10**18))  # which also never looks for signals


def wait_for_a_batch():
    queue.Queue().get()


def notes_of(error):
    return "\n".join(error.__notes__)


def test_a_timeout_names_the_line_that_holds_the_gil_and_that_of_each_thread():
    def train():
        threading.Thread(target=wait_for_a_batch).start()
        hold_the_gil()

    with pytest.raises(vacate.StageTimeoutError) as caught:
        vacate.stage(train, timeout=2)()
    stack = caught.value.report.stack
    assert stack in notes_of(caught.value)
    assert re.findall(r"(?m)^In (.*):|, in (\w+)$", stack) == [
        *[("the worker", ""), ("", "hold_the_gil"), ("", "train")],
        *[("thread 2 of the worker", ""), ("", "wait_for_a_batch"), ("", "wait"), ("", "get")],
    ]
    assert "    sum(range(10**18))" in stack


def test_stack_shows_ranks_and_forks_and_leaves_them_running_and_cancel_shows_them_too(gpu, gate):
    def train():
        rank = write("ränk.py", "import sys\ndef all_reduce(): print(flush=True); sys.stdin.read()\nall_reduce()")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        others = [subprocess.Popen([sys.executable, rank], **pipes) for _ in range(2)]
        assert all(one.stdout.readline() for one in others)
        others.append(subprocess.Popen(["sleep", "600"]))
        if os.fork() == 0:
            gate.arrive(os.getppid())
            wait_for_a_batch()
        gate.news()
        wait_for(Path("go").exists)
        write("alive", str([one.poll() for one in others]))
        forever()

    running = in_background(vacate.stage(train))
    worker = gate.news()
    (lease,) = json.loads(cli("status", "--json").stdout)["gpus"][0]["leases"]
    assert lease["worker_pid"] == worker and str(worker) in cli("status").stdout
    for _ in range(2):
        shown = cli("stack", lease["id"][:8]).stdout
        assert re.search(r'In child process \d+, child process \d+:\n  File ".*ränk.py", line 2, in all_reduce', shown)
        assert shown.count("in wait_for_a_batch") == shown.count("In the worker") == 1
    write("go", "")
    wait_for(lambda: os.path.exists("alive") and Path("alive").read_text() == "[None, None, None]")
    cli("cancel", lease["id"])
    assert isinstance(error := running.exception(), vacate.StageCancelledError) and "in all_reduce" in notes_of(error)
    assert "no running or waiting stages" in cli("stack", lease["id"]).stderr


def test_beside_a_main_thread_that_waits_in_c_a_busy_thread_is_not_read_and_the_stage_runs_on(gpu, gate):
    def keep_busy():
        while not os.path.exists("stop"):
            pass

    def train():
        threading.Thread(target=keep_busy).start()
        os.mkfifo("pipe")
        signal.siginterrupt(signal.SIGURG, False)  # as C code that tries again after a signal
        gate.arrive(os.getpid())
        return os.close(os.open("pipe", os.O_RDONLY)) or "went on"

    running = in_background(vacate.stage(train))
    gate.news()
    (lease,) = json.loads(cli("status", "--json").stdout)["gpus"][0]["leases"]
    shown = cli("stack", lease["id"]).stdout
    assert "os.open(" in shown and "Some threads are left out" in shown and "keep_busy" not in shown
    write("stop", "")
    write("pipe", "")
    assert running.result() == "went on"


def test_a_passed_budget_names_the_line_and_suggests_a_profile(gpu):
    def train():
        simgpu.allocate("2GiB")
        wait_for_a_batch()

    with pytest.raises(vacate.MemoryLimitError) as caught:
        vacate.stage(train, gpu_memory="1GiB")()
    assert "in train" in notes_of(caught.value) and "profile=True" in notes_of(caught.value)


@pytest.mark.parametrize("way", ["train()", "train.map([0])", "vacate.run(train.bind())"])
def test_ctrl_c_names_the_line(program, way):
    script = f"""
        import time, vacate
        @vacate.stage
        def train(_=0):
            print(flush=True); time.sleep(600)
        {way}
    """
    process = program(script)
    process.stdout.readline()
    kill(process.pid, signal.SIGINT)
    printed = process.communicate()[1].partition("KeyboardInterrupt")[2]
    assert re.search(r'stage \'train\' was here.*\nIn the worker:\n  File ".*program0.py", line 5, in train', printed)


def test_it_goes_into_a_graphs_log_and_report_and_is_printed_by_run_and_exec():
    write("hangs.py", "import time\ndef load(): time.sleep(600)  # <b>\nif __name__ == '__main__': load()")
    write("pipeline.py", "import hangs, vacate\npipeline = vacate.stage(hangs.load, timeout=2).bind()")
    in_exec = in_background(cli, "exec", "--timeout", "4", "--", sys.executable, "hangs.py")
    for shown in (cli("run", "pipeline.py").stderr, cli("logs").stdout, in_exec.result().stderr):
        assert 'hangs.py", line 2, in load\n    def load(): time.sleep(600)' in shown
    assert "the worker" not in in_exec.result().stderr
    cli("report", "--output", "page.html")
    assert re.search(r"(?s)Where load was when it was ended.*?# &lt;b&gt;", Path("page.html").read_text())


def test_a_stage_that_ends_by_itself_gets_no_signal_and_has_no_stack():
    def listen():
        signal.signal(signal.SIGURG, lambda *_: write("signalled", ""))
        return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid

    assert vacate.stage(listen).with_report().report.stack is None and not os.path.exists("signalled")
