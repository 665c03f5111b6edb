"""Helpers for tests and for the stages in them. Workers import this, so it stays light."""

import contextlib
import fcntl
import json
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import psutil

import simgpu

ROOT = Path(__file__).resolve().parent.parent
CONTEXT = 300 * simgpu.MiB
VIEWS = {  # the simulator's knobs for each thing that a driver's process list may show
    "own": {},
    "host_pids": {"pid_offset": 4_000_000},
    "no_sizes": {"usage_not_available": 1},
    "nothing": {"hide_processes": 1},
}
VACATE = [sys.executable, "-m", "vacate"]


def wait_for(condition, what="a condition", seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(pid, number=9):
    """Signal one process that this test, or the product under it, started."""
    assert pid > 1 and pid not in (os.getpid(), os.getpgrp())
    os.kill(pid, number)


def suspend(pid):
    """Stop a process while it is outside the simulated driver, whose lock it would otherwise keep from everyone."""
    with open(Path(os.environ["SIMGPU_DIR"], "lock")) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        kill(pid, signal.SIGSTOP)
        for thread in psutil.Process(pid).threads():
            with contextlib.suppress(psutil.NoSuchProcess):
                wait_for(lambda id=thread.id: psutil.Process(id).status() == psutil.STATUS_STOPPED, "it to stop")


def forever():
    threading.Event().wait()


def in_background(function, *args, **kwargs):
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Gate:
    """A meeting point for a test and a stage: the stage arrives with some news, and waits to be let through."""

    def __init__(self, folder, name="gate"):
        self._place = f"{folder}/{name}"

    def __reduce__(self):
        return Gate, os.path.split(self._place)

    def arrive(self, news=True):
        Path(f"{self._place}.draft").write_text(json.dumps(news))
        os.rename(f"{self._place}.draft", f"{self._place}.arrived")

    def pass_through(self, news=True):
        self.arrive(news)
        wait_for(Path(f"{self._place}.open").exists, "the gate to open")

    @property
    def arrived(self):
        return Path(f"{self._place}.arrived").exists()

    def news(self):
        wait_for(lambda: self.arrived, f"a stage at {self._place}")
        return json.loads(Path(f"{self._place}.arrived").read_text())

    def open(self):
        Path(f"{self._place}.open").touch()


def hold(size, gate=None):
    """A stage that takes GPU memory, and keeps it until it is let through the gate."""
    simgpu.allocate(size)
    if gate:
        gate.pass_through(os.getpid())
    return os.getpid()


class Stranger(subprocess.Popen):
    """A GPU process that has nothing to do with vacate. Call it with an expression to evaluate."""

    def __init__(self, **env):
        code = "import sys\nfrom simgpu import *\nfor line in sys.stdin: print(eval(line), flush=True)"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        super().__init__([sys.executable, "-c", code], env=os.environ | env, **pipes)

    def __call__(self, expression):
        print(expression, file=self.stdin, flush=True)
        return self.stdout.readline().strip()

    def leave(self):
        self.kill()
        self.communicate()


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(text))
    return str(path)


def python(code, **options):
    """Run a script as a user would, and return what it printed."""
    done = subprocess.run([sys.executable, write("script.py", code)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def cli(*args, **options):
    return subprocess.run([*VACATE, *map(str, args)], capture_output=True, text=True, **options)


def published(workspace=".vacate"):
    return sorted(Path(workspace, "published").glob("*.json"))


def stored_bytes(folder=".vacate"):
    """The size of the files below a folder, with each counted once however many names it has."""
    sizes = {}
    for path in Path(folder).rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            sizes[path.stat().st_ino] = path.stat().st_size
    return sum(sizes.values())


@contextlib.contextmanager
def notebook():
    """A real Jupyter kernel, as a function that runs a cell and gives what it showed."""
    from jupyter_client.manager import start_new_kernel

    manager, kernel = start_new_kernel(kernel_name="python3", extra_arguments=["--HistoryManager.enabled=False"])

    def cell(code, interrupt_at=None):
        def hear(message):
            cell.shown.append(message["content"])
            if interrupt_at and interrupt_at in message["content"].get("text", ""):
                manager.interrupt_kernel()

        cell.shown = []
        kernel.execute_interactive(textwrap.dedent(code).lstrip(), timeout=200, output_hook=hear)
        cell.traceback = re.sub(
            r"\x1b\[[\d;]*m", "", "\n".join(line for one in cell.shown for line in one.get("traceback", ()))
        )
        return "".join(
            one.get("text", "")
            + one.get("ename", "")
            + one.get("evalue", "")
            + one.get("data", {}).get("text/html", "")
            for one in cell.shown
        )

    try:
        yield cell
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel()


def bring_loopback_up():
    """In a network namespace of this process's own."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP


def get(url):
    """The status code and the text, with no proxy in between."""
    import urllib.request

    try:
        answer = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60)
    except urllib.error.HTTPError as error:
        answer = error
    with answer:
        return answer.status, answer.read().decode()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


NASTY = '<img src=x onerror="document.title=1">$\\frac{$ [red]\x1b[2J"\n../é'


def give_back(rig, pid):
    """Let one dead process's memory come back, while the driver goes on holding everyone else's."""
    next(path for path in (rig.path / "clients").iterdir() if path.name.startswith(f"{pid}-")).unlink()


def note(name, text=""):
    """Add a line to a file in the working folder, from whichever process."""
    with open(name, "a") as file:
        print(text, file=file)


def notes(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def leases():
    """What `vacate status` says of each lease, and of each request that waits."""
    from vacate._machine import status
    from vacate_monitors import drivers

    found = status.describe(status.look(drivers.system()))
    held = [(one["stage"], one["state"]) for gpu in found["gpus"] for one in gpu["leases"] or ()]
    return held + [(one["stage"], "waiting") for one in found["queue"] or ()]


def lease_text(tmp_path):
    with contextlib.suppress(FileNotFoundError):
        return "".join(path.read_text() for path in (tmp_path / "runtime/leases").glob("*.json"))
    return ""
