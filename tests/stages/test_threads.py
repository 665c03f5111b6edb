"""A thread that is still writing a stage's output is waited for. One that is idle holds nothing up."""

import argparse
import asyncio
import concurrent.futures
import csv
import queue
import subprocess
import threading
import time

import pytest

import vacate
from support import forever, wait_for
from vacate_stages.process import threads

PAUSE = 3.2  # the thread's own slowness, beyond the time after which a thread counts as idle


def write_slowly(pause, lines):
    for number in range(lines):
        with open(vacate.output_dir() / "rows", "a") as file:
            print(number, file=file)
        time.sleep(pause if number < lines - 1 else 0)


def queued_behind_a_long_job():
    pool = concurrent.futures.ThreadPoolExecutor(1)
    pool.submit(time.sleep, PAUSE)
    pool.submit((vacate.output_dir() / "rows").write_text, "0\n1\n")


def fed_by_a_slow_thread():
    rows, path = queue.Queue(), vacate.output_dir() / "rows"
    threading.Thread(target=lambda: path.write_text(rows.get())).start()
    threading.Timer(PAUSE, rows.put, ["0\n1\n"]).start()


def through_an_executor():
    def feed(path):
        time.sleep(0.5)  # by now the stage has returned
        with pool:
            pool.submit(path.write_text, "0\n1\n")

    pool = concurrent.futures.ThreadPoolExecutor(1)
    threading.Thread(target=feed, args=[vacate.output_dir() / "rows"]).start()


def add_late(write):
    time.sleep(PAUSE)
    write()


def behind_library_objects():
    file = open(vacate.output_dir() / "rows", "w")  # noqa: SIM115
    given = argparse.Namespace(writer=csv.writer(file))
    concurrent.futures.ThreadPoolExecutor(1).submit(add_late, lambda: given.writer.writerows("01"))


def in_a_coroutine():
    async def write(path):
        await asyncio.sleep(PAUSE)
        path.write_text("0\n1\n")

    threading.Thread(target=asyncio.run, args=[write(vacate.output_dir() / "rows")]).start()


WRITERS = {
    "library objects": (behind_library_objects, 2),
    "coroutine": (in_a_coroutine, 2),
    "consumer": (fed_by_a_slow_thread, 2),
    "steady thread": (lambda: threading.Thread(target=write_slowly, args=(PAUSE / 16, 17)).start(), 17),
    "pausing thread": (lambda: threading.Thread(target=write_slowly, args=(PAUSE, 2)).start(), 2),
    "queued job": (queued_behind_a_long_job, 2),
    "job in a process": (lambda: concurrent.futures.ProcessPoolExecutor(1).submit(write_slowly, PAUSE, 2), 2),
}


def test_work_that_goes_on_after_the_return_is_waited_for_and_published_whole(capfd):
    nodes = [vacate.stage(lambda name: WRITERS[name][0]() and None, name=name, gpus=0).bind(name) for name in WRITERS]
    reports = vacate.run(nodes, max_workers=len(nodes)).reports
    lines = {report.stage: len((report.output_dir / "rows").read_text().split()) for report in reports}
    assert lines == {name: count for name, (_, count) in WRITERS.items()}
    assert capfd.readouterr().err.count("waiting for its threads") == len(nodes)


def test_a_thread_can_still_use_an_executor_after_the_return():
    assert (vacate.stage(through_an_executor).with_report().report.output_dir / "rows").read_text() == "0\n1\n"


def test_a_writer_that_raises_after_the_return_fails_the_stage():
    def write_half():
        (vacate.output_dir() / "rows").write_text("half")
        time.sleep(0.5)  # by now the stage has returned
        raise OSError

    with pytest.raises(vacate.StageError, match="thread writer raised OSError"):
        vacate.stage(lambda: threading.Thread(target=write_half, name="writer").start())()


def test_a_stage_that_raises_does_not_wait_for_a_busy_thread():
    def spin():
        while True:
            pass

    with pytest.raises(ZeroDivisionError):
        vacate.stage(lambda: threading.Thread(target=spin).start() or 1 / 0, timeout=30)()


def poll():
    while True:
        time.sleep(0.01)


def test_idle_threads_do_not_hold_up_a_stage_that_has_written_its_output():
    def forgetful():
        (path := vacate.output_dir() / "rows").write_text("whole")
        for target, args in ((time.sleep, [600]), (poll, []), (queue.Queue().get, []), (lambda _: forever(), [path])):
            threading.Thread(target=target, args=args).start()
        concurrent.futures.ThreadPoolExecutor(1).submit(abs, 1)
        return path

    assert vacate.stage(forgetful, timeout=30)().read_text() == "whole"


@pytest.mark.parametrize("stall", [forever, poll])
def test_a_writer_that_stalls_fails_the_stage(stall):
    def write_half():
        with open(vacate.output_dir() / "rows", "w") as file:
            file.write("half")
            stall()

    def start():
        threads.LONGEST_PAUSE = 2.0
        threading.Thread(target=write_half, name="writer").start()

    with pytest.raises(vacate.StageError, match=r"thread writer had stalled.*Join the thread"):
        vacate.stage(start, timeout=30)()


def test_a_child_that_is_still_writing_is_ended_with_a_warning_that_names_the_file():
    def leave_a_writer():
        with open(path := vacate.output_dir() / "rows", "w") as file:
            subprocess.Popen(["sh", "-c", "echo half; exec sleep 600"], stdout=file)
        wait_for(path.read_text)

    with pytest.warns(RuntimeWarning, match="files/rows open for writing"):
        vacate.stage(leave_a_writer)()
