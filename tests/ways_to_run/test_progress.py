"""On a terminal, a long map or graph shows a bar, which leaves no trace in what else is printed."""

import os
import re
import sys

import pexpect
import pyte
import pytest

from support import VACATE, write

WORK = """
    import logging, os, sys, time, tqdm, support, vacate
    logging.basicConfig(format="%(message)s")

    @vacate.stage
    def embed(number):
        time.sleep(0.05)
        if number == 10:
            support.wait_for(lambda: os.path.exists("seen"))
            print("a print")
            time.sleep(0.3)
            logging.warning("a record")
            for _ in tqdm.trange(3, bar_format="own bar {n}", mininterval=0):
                time.sleep(0.3)
            if os.environ.get("STOP"):
                breakpoint()

    pipeline = [embed.map.bind(range(20)), vacate.stage(int, gpus=0).bind()]
"""
BAR = r"embed \[#+-+\] \d+ of 20 items, [\d.]+ a second, .{3,8} left"


def on_a_terminal(command, **env):
    write("work.py", WORK)
    command = [sys.executable, "-c", f"from work import *; {command}"] if isinstance(command, str) else command
    env = os.environ | {"TERM": "xterm"} | env
    child = pexpect.spawn(command[0], command[1:], env=env, dimensions=(50, 160), encoding="utf-8", timeout=60)
    screen = pyte.Screen(160, 50)
    stream = pyte.Stream(screen)
    child.logfile_read = type("Screen", (), {"write": staticmethod(stream.feed), "flush": staticmethod(int)})

    def lines():
        child.expect(pexpect.EOF)
        return [line.rstrip() for line in screen.display if line.strip()]

    return child, lines


@pytest.mark.parametrize("command", ["embed.map(range(20))", "vacate.run(pipeline)", [*VACATE, "run", "work.py"]])
def test_the_bar_has_the_count_and_the_time_left_and_garbles_nothing(command):
    child, lines = on_a_terminal(command)
    child.expect(BAR if "map" in command else rf"1 of 2 stages done \| {BAR}")
    write("seen", "")
    shown = lines()
    at = shown.index("a print")
    assert shown[at : at + 3] == ["a print", "a record", "own bar 3"] and not re.search(BAR, "".join(shown))


def test_a_debuggers_prompt_stays_as_it_is():
    child, lines = on_a_terminal("embed.map(range(20))", STOP="1")
    child.expect(BAR)
    write("seen", "")
    child.expect_exact("(Pdb) ")
    child.sendline("p time.sleep(0.5) or number")
    child.expect_exact("(Pdb) ")
    child.sendline("c")
    assert lines()[-3:] == ["(Pdb) p time.sleep(0.5) or number", "10", "(Pdb) c"]


def test_a_pipe_gets_none_and_nor_does_a_terminal_if_the_variable_says_so(program):
    write("seen", "")
    child, _ = on_a_terminal("embed.map(range(20))", VACATE_PROGRESS="0")
    assert "items" not in "".join(program("from work import *; embed.map(range(20))").communicate()) + child.read()
