"""A graph keeps what its stages print, and stages that run side by side do not garble each other's lines."""

import ctypes
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import vacate
from support import VACATE, Gate, cli, in_background, wait_for
from vacate._store import logs
from vacate_stages.transport.output import Relay


def kept():
    return {logs.read(path).header.stage: path for path in Path(".vacate/runs").glob("*/logs/*.log")}


def test_a_crash_keeps_all_that_was_printed_and_says_where():
    @vacate.stage(retries=1)
    def crash():
        print("\x1b[31m<b>python</b>\x1b[0m \x07")
        logging.getLogger("mine").warning("logged")
        subprocess.run(["sh", "-c", "echo child >&2"])
        os.write(1, b"10%\r90%\rno line end")
        os.kill(os.getpid(), 9)

    with pytest.raises(vacate.StageCrashedError) as caught:
        vacate.run([vacate.stage(print).bind("fine"), crash.bind()], max_workers=1)
    assert f"Its log is {kept()['crash'].absolute()}" in str(caught.value)
    assert kept()["crash"].stat().st_mode & 0o777 == 0o600
    header, *lines = cli("logs", "--stage", "crash").stdout.splitlines()
    assert header == "==> crash <=="
    assert sorted(lines) == sorted(["<b>python</b> \\x07", "WARNING:mine:logged", "child", "no line end"] * 2)
    assert cli("logs").stdout.startswith("==> print <==\nfine\n==> crash")
    assert "There are logs of 'print', 'crash'" in cli("logs", "--stage", "crush").stderr
    assert cli("report").returncode == 0
    assert re.search(r"(?s)last lines of crash.*&lt;b&gt;python", Path("vacate-report.html").read_text())
    assert Path("vacate-report.html").stat().st_mode & 0o777 == 0o600


def test_a_maps_log_says_which_item_each_line_belongs_to(capfd):
    def speak(number):
        if number % 50 == 7:
            print("python", number, end="")
            print("error", number, file=sys.stderr)
            logging.getLogger("mine").warning("logged %d", number)
        elif number % 50 == 8:
            ctypes.CDLL(None).printf(b"native %d\n", number)

    vacate.run(vacate.stage(speak).map.bind(range(300)))
    found = re.findall(r"(?m)^\[item (\d+)\] \S+ (\d+)$", text := logs.read(kept()["speak"]).text)
    assert len(found) == text.count("\n") == 24 and all(item == number for item, number in found)
    assert "\0" not in "".join(capfd.readouterr())


def test_a_mark_that_arrives_in_pieces_is_still_no_output():
    heard = []
    relay = Relay("stdout", type("Listener", (), {"hear": lambda _, *given: heard.append(given[1:])})(), True)
    for byte in b"a\0\x1b12\x1bb\0c":
        os.write(relay.inlet.fd, bytes([byte]))
        relay.pump()
    relay.close()
    assert heard == [(b"a", None), (b"b", 12), (b"\0c", 12)]


def test_side_by_side_lines_are_whole_and_labelled_and_a_single_stage_is_left_alone(capfd, tmp_path):
    def speak(word, mine, other):
        mine.arrive(), other.news()
        for _ in range(50):
            for letter in f"\r0%\r{word}\n":
                os.write(1, letter.encode())
        print("done", file=sys.stderr)
        wait_for(
            lambda: (
                sum("done" in logs.read(one).text and logs.read(one).text.count("\n") == 51 for one in kept().values())
                == 2
            )
        )

    gates = Gate(tmp_path, "a"), Gate(tmp_path, "b")
    vacate.run(
        [
            vacate.stage(speak, name="left").bind("aaa", *gates),
            vacate.stage(speak, name="right").bind("bbb", *gates[::-1]),
        ]
    )
    assert sorted(capfd.readouterr().out.splitlines()) == ["[left] aaa"] * 50 + ["[right] bbb"] * 50
    vacate.run(vacate.stage(os.write).bind(1, b"0%\r50%\r100%"))
    assert capfd.readouterr().out == "0%\r50%\r100%"


def test_a_long_log_keeps_its_start_and_its_end_and_a_follower_keeps_its_place(tmp_path):
    writer, position, followed = logs.LogWriter(tmp_path, "attempt", "stage", None), 0, []
    for start in range(0, 25_000, 1000):
        writer.write(b"".join(b"%999d\n" % number for number in range(start, start + 1000)))
        _, text, position = logs.read(writer.path, position)
        followed += map(int, text.split())
        assert writer.path.stat().st_size <= logs.MOST_BYTES
    writer.close()
    assert followed == list(range(25_000))
    start, left_out, end = re.split(r"\n\[vacate: +(\d+) bytes are left out here\]\n", logs.read(writer.path).text)
    assert (start.split()[0], end.split()[-1], len(start) + int(left_out) + len(end)) == ("0", "24999", 25_000_000)


def test_follow_prints_as_the_run_goes_and_ends_with_it(gate, program):
    run = in_background(vacate.run, vacate.stage(lambda: (print("early"), gate.pass_through(), print("late"))).bind())
    gate.news()
    follower = program([*VACATE, "logs", "--follow"], stdout=subprocess.PIPE, text=True)
    assert [follower.stdout.readline() for _ in range(2)][1] == "early\n"
    gate.open()
    assert (follower.stdout.read(), follower.wait(), run.exception()) == ("late\n", 0, None)


def test_a_reused_stage_has_its_log_and_gc_removes_logs_with_their_attempts():
    def speak(word):
        print(word)
        assert not os.access("broken", os.F_OK)

    node = vacate.stage(speak).bind("hello")
    Path("broken").touch()
    with pytest.raises(AssertionError) as caught:
        vacate.run(node)
    failed = kept()["speak"]
    assert str(failed) in caught.value.__notes__[-1] and cli("gc").returncode == 0 and failed.exists()
    os.unlink("broken")
    vacate.run(node), vacate.run(node, resume=True)
    assert "1 log" in cli("gc").stdout and not failed.exists() and "hello" in cli("logs").stdout
