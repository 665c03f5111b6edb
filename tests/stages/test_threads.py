"""Threads and children that are still at work when a stage returns are waited for, or else the stage fails."""

import argparse
import asyncio
import concurrent.futures
import csv
import multiprocessing
import os
import queue
import subprocess
import threading
import time
from pathlib import Path

import pytest

import vacate
from support import forever
from vacate_monitors import processes
from vacate_stages.process import threads, writers

PAUSE = 3.2  # the thread's own slowness, beyond the time after which the wait is explained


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


def test_a_thread_that_pauses_and_then_uploads_is_waited_for_and_named(capfd):
    vacate.stage(lambda: threading.Thread(target=add_late, args=[Path("uploaded").touch], name="upload").start())()
    assert Path("uploaded").exists() and "since they are not daemons: upload" in capfd.readouterr().err


def test_the_timeout_counts_while_a_thread_is_waited_for():
    with pytest.raises(vacate.StageTimeoutError):
        vacate.stage(lambda: threading.Thread(target=forever).start(), timeout=1)()


def test_threads_that_would_end_at_pythons_exit_end_here_too():
    def leave_them():
        stop = threading.Event()
        threading._register_atexit(stop.set)
        for target in (stop.wait, threading.main_thread().join):
            threading.Thread(target=target).start()
        threading.Thread(target=forever, daemon=True).start()
        for kind in (concurrent.futures.ThreadPoolExecutor, concurrent.futures.ProcessPoolExecutor):
            KEPT.append(pool := kind(1))
            pool.submit(abs, 1).result()
        return "done"

    assert vacate.stage(leave_them, timeout=30)() == "done"


KEPT = []


def test_a_stage_that_raises_does_not_wait_for_ever():
    def fail():
        threads.SECONDS_AFTER_FAILURE = 0.2
        threading.Thread(target=forever).start()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        vacate.stage(fail, timeout=30)()


ROWS = "for n in 1 2 3 4 5 6; do echo $n {}; sleep 0.1; done"


def by_open_file(folder):
    with open(folder / "rows", "w") as file:
        subprocess.Popen(["sh", "-c", ROWS.format("")], stdout=file)


def through_a_pipe(folder):
    KEPT.append(child := subprocess.Popen(f"sort > {folder}/rows", shell=True, stdin=subprocess.PIPE))
    child.stdin.write(b"1\n2\n3\n4\n5\n6\n")


CHILDREN = {
    "open file": by_open_file,
    "pipe": through_a_pipe,
    "argument": lambda folder: subprocess.Popen(["sh", "-c", ROWS.format(">> $0/rows"), folder]),
    "relative argument": lambda folder: os.system(f"({ROWS.format(f'>> ./{os.path.relpath(folder)}/rows')}) &"),
    "variable": lambda folder: os.system(f"({ROWS.format('>> $VACATE_OUTPUT_DIR/rows')}) &"),
    "working folder": lambda folder: subprocess.Popen(["sh", "-c", ROWS.format(">> rows")], cwd=folder),
}


def start_child(name):
    CHILDREN[name](vacate.output_dir())
    return vacate.output_dir() / "rows"


@pytest.mark.parametrize("way", ["call", "warm", "map"])
def test_a_child_that_is_still_writing_is_waited_for(way):
    stage = vacate.stage(start_child, keep_warm=60 * (way == "warm"))
    paths = stage.map(list(CHILDREN)) if way == "map" else map(stage, CHILDREN)
    assert [len(path.read_text().split()) for path in paths] == [6] * len(CHILDREN)


@pytest.mark.parametrize("is_a_writer", [True, False])
def test_a_child_that_shows_no_arguments_yet_is_judged_once_it_does(is_a_writer):
    def start_slowly():
        read, hidden = processes.read_file, iter([b""] * 3)
        processes.read_file = lambda pid, name: next(hidden, read(pid, name)) if name == "cmdline" else read(pid, name)
        writers.PATIENCE_SECONDS *= is_a_writer
        CHILDREN["argument"](vacate.output_dir()) if is_a_writer else subprocess.Popen(["sleep", "600"])
        return vacate.output_dir() / "rows"

    rows = vacate.stage(start_slowly)()
    assert not is_a_writer or len(rows.read_text().split()) == 6


def test_a_child_that_logs_the_workers_own_output_gets_its_end():
    def log_through_tee():
        KEPT.append(tee := subprocess.Popen(["tee", log := vacate.output_dir() / "log"], stdin=subprocess.PIPE))
        os.dup2(tee.stdin.fileno(), 1)
        print("trained")
        return log

    assert vacate.stage(log_through_tee)().read_text() == "trained\n"


def test_a_writer_that_has_to_be_ended_fails_the_stage_and_is_named():
    def leave_a_writer():
        writers.PATIENCE_SECONDS = 0.2
        subprocess.Popen(["sleep", "600"], cwd=vacate.output_dir())

    with pytest.raises(vacate.StageError, match=r"sleep \(pid \d+\) was still at work.*Wait for that process"):
        vacate.stage(leave_a_writer, publish_to="published")()
    assert not Path("published").exists()


def test_other_leftovers_and_idle_pools_are_ended_at_once():
    def leave_them():
        writers.PATIENCE_SECONDS = 0
        subprocess.Popen(["sleep", "600"])
        os.chdir(vacate.output_dir())
        KEPT.extend(multiprocessing.get_context(method).Pool(1) for method in ("fork", "spawn"))

    assert "sleep" in [one.name for one in vacate.stage(leave_them).with_report().report.killed_processes]
