"""Run each script with and without the decorator, and compare what it prints."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from parity_scripts import FRAMEWORKS, STANDARD, TENSORFLOW

PLAIN = """
import contextlib
IS_PLAIN = True
def stage(function, setup=None, **options):
    setup and setup()
    def call(*args):
        return function(*args)
    async def aio(*args):
        return function(*args)
    call.map = lambda items, concurrency=None: list(map(function, items))
    call.aio, call.session = aio, lambda *args: contextlib.nullcontext(function(*args))
    return call
"""
ISOLATED = "from vacate import stage\nIS_PLAIN = False\n"
TABLES = {"standard": STANDARD, "tensorflow": TENSORFLOW, "frameworks": FRAMEWORKS}


def printed(folder, header, files):
    script, *others = re.split(r"^# file: (\S+)\n", textwrap.dedent(files), flags=re.MULTILINE)
    Path(folder).mkdir()
    for name, text in [("script.py", header + script), *zip(others[::2], others[1::2], strict=True)]:
        Path(folder, name).write_text(text)
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=folder, env=env, capture_output=True, text=True, timeout=250
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.rpartition("from here on:")[2].splitlines()  # Gloo prints as its ranks connect


@pytest.mark.parametrize(
    "files",
    [
        pytest.param(files, id=re.sub(r"\W+", "_", f"in_{table} {name}"))
        for table in TABLES
        for name, files in TABLES[table].items()
    ],
)
def test_a_script_prints_the_same_with_and_without_the_decorator(files):
    assert printed("isolated", ISOLATED, files) == (expected := printed("plain", PLAIN, files))
    assert expected
