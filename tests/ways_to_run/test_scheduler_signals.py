"""A scheduler's warning reaches the stage, which gets the time to save its checkpoint."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from support import VACATE, kill, notes, python, wait_for, write

WORK = """
    import os, signal, sys, time, support, vacate

    def train(item=None, then="return", number=signal.SIGTERM, grace=0):
        if item == 0 or os.path.exists(vacate.checkpoint_dir() / "saved"):
            support.note("log", f"finished {item}")
            return "whole"
        heard = []

        def hear(*_):
            heard.append(1)
            if then == "reset":
                signal.signal(number, signal.SIG_DFL)

        support.hold("1GiB")
        signal.signal(number, hear)
        support.note("log", f"running {item}")
        support.wait_for(lambda: heard)
        time.sleep(grace)  # the time that saving takes is the point
        (vacate.checkpoint_dir() / "saved").touch()
        support.note("log", f"saved after {len(heard)}")
        support.forever() if then == "hang" else sys.exit() if then == "exit" else None
        return "a part"

    stage = vacate.stage(train, gpu_memory="2GiB", retries=1)
    after = vacate.stage(lambda *_: support.note("log", "started later"))
    pipeline = after.bind(stage.bind(grace=2.5))
"""


@pytest.fixture
def start(gpu, program):
    def start(code, running=1):
        write("work.py", WORK)
        process = program(f"from work import *\n{code}" if isinstance(code, str) else code)
        wait_for(lambda: sum(line.startswith("running") for line in notes("log")) == running)
        return process

    return start


def to_the_caller(process, number):
    kill(process.pid, number)


def to_every_process(process, number):
    for one in reversed([process, *psutil.Process(process.pid).children(recursive=True)]):
        with contextlib.suppress(ProcessLookupError):
            kill(one.pid, number)


@pytest.mark.parametrize(
    ("send", "then"), [(to_the_caller, "return"), (to_every_process, "return"), (to_every_process, "reset")]
)
def test_a_call_saves_in_its_own_time_gives_its_value_and_nothing_starts_after_it(gpu, start, send, then):
    process = start(f"print(stage(then={then!r}, grace=2.5), flush=True); after()")
    send(process, signal.SIGTERM)
    assert (process.communicate()[0], process.returncode) == ("a part\n", 143)
    assert notes("log")[1:] == ["saved after 1"] and gpu.used() == 0


@pytest.mark.parametrize("send", [to_the_caller, to_every_process])
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2])
def test_a_users_signal_arrives_once_and_the_program_goes_on(start, send, number):
    process = start(f"print(stage(number={number.value}, grace=0.5)); after()")
    send(process, number)
    assert (process.communicate()[0], process.returncode) == ("a part\n", 0)
    assert notes("log")[1:] == ["saved after 1", "started later"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_if_no_worker_handles_it_the_caller_ends_by_it(start, number):
    process = start("stage(number=signal.SIGUSR2)")
    kill(process.pid, number)
    assert process.wait() == -number


def test_the_callers_own_handlers_run_and_a_worker_that_has_none_is_spared(start):
    handlers = "signal.signal(10, lambda *_: support.note('log', 'mine')); signal.signal(15, lambda *_: sys.exit(7))"
    process = start(f"{handlers}\nstage(grace=2.5)")
    kill(process.pid, signal.SIGUSR1)
    wait_for(lambda: "mine" in notes("log"))
    kill(process.pid, signal.SIGTERM)
    assert process.wait() == 7 and notes("log")[1:] == ["mine", "saved after 1"]


def test_a_worker_that_exits_is_not_tried_again_and_a_second_sigterm_ends_one_that_stays(gpu, start):
    for then in ("exit", "hang"):
        Path("log").unlink(missing_ok=True)
        process = start(f"stage(then={then!r})")
        kill(process.pid, signal.SIGTERM)
        wait_for(lambda: "saved after 1" in notes("log"))
        if then == "hang":
            kill(process.pid, signal.SIGTERM)
        assert (process.wait(), len(notes("log")), gpu.used()) == (143, 2, 0)


@pytest.mark.parametrize("send", [to_the_caller, to_every_process])
def test_under_vacate_run_a_graph_keeps_the_checkpoint_and_not_the_value(start, program, send):
    process = start(command := [*VACATE, "run", "work.py", "--resume"])
    send(process, signal.SIGTERM)
    assert process.wait() == 143 and notes("log")[1:] == ["saved after 1"]
    assert program(command).wait() == 0 and notes("log")[2:] == ["finished None", "started later"]


@pytest.mark.parametrize("send", [to_the_caller, to_every_process])
def test_a_map_keeps_its_finished_items_and_lets_each_worker_save(start, send):
    code = (
        "print(vacate.run(stage.map.bind(range(3), [0] * 3, [15] * 3, [0, 0, 2.5], concurrency=2), resume=True).value)"
    )
    process = start(code, running=2)
    send(process, signal.SIGTERM)
    assert process.wait() == 143 and notes("log")[3:] == ["saved after 1"] * 2
    assert python(f"from work import *\n{code}") == "['whole', 'whole', 'whole']\n"
    assert sorted(notes("log")[5:]) == ["finished 1", "finished 2"]


def test_a_value_after_a_sigterm_that_only_the_worker_got_is_not_stored(gpu, start):
    process = start("vacate.run(stage.bind())")
    kill(gpu.holdings()[0].pid, signal.SIGTERM)
    assert "returned after SIGTERM, so its value may be only a part" in process.communicate()[1]


@pytest.mark.parametrize("send", [to_the_caller, to_every_process])
def test_a_commands_program_gets_it(start, send):
    argv = [sys.executable, "-c", "import work; work.train(grace=2.5)"]
    process = start(f"vacate.run(vacate.command({argv}).bind())")
    send(process, signal.SIGTERM)
    assert process.wait() == 143 and notes("log")[1:] == ["saved after 1"] and not os.listdir(".vacate/published")
