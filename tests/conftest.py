import contextlib
import os
import signal
import subprocess
import sys
import tempfile

import pytest

import simgpu
import support
import vacate
from vacate_monitors import drivers
from vacate_monitors.account import Account
from vacate_monitors.drivers import nvml

os.environ.update(NO_GCE_CHECK="true", GCE_METADATA_TIMEOUT="0", TF_CPP_MIN_LOG_LEVEL="2", DO_NOT_TRACK="1")
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"  # or gcsfs would ask Google what kind of bucket it has
_ROOTS = [str(support.ROOT / name) for name in ("service", "stages", "monitors", "tests")]
os.environ["PYTHONPATH"] = os.pathsep.join([*_ROOTS, *filter(None, [os.environ.get("PYTHONPATH")])])
# A shell makes its background jobs ignore Ctrl-C, and the programs that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """Each test has its own working folder, leases and temporary files."""
    for name in ("work", "tmp"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("VACATE_RUNTIME_DIR", str(tmp_path / "runtime"))
    monkeypatch.setenv("VACATE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))


@pytest.fixture(autouse=True)
def machine(request, monkeypatch):
    """Call it to give this process, and new ones, a simulated machine. Until then there is no GPU."""
    if request.node.get_closest_marker("gpu") or request.node.path.name == "selftest.py":
        yield None
        return
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(nvml, "DEVICE_FILES", ())
    with contextlib.ExitStack() as stack:

        def switch_to(**settings):
            stack.close()
            rig = stack.enter_context(simgpu.Rig(**settings))
            stack.enter_context(rig.activate())
            stack.callback(drivers.system().close)
            stack.callback(rig.clear)
            stack.callback(_end_warm_workers)
            return rig

        switch_to(gpus=0)
        yield switch_to


def _end_warm_workers():
    if "vacate._core.warm" in sys.modules:
        vacate.release()


@pytest.fixture
def gpu(machine):
    """One simulated GPU of 16 GiB."""
    return machine()


@pytest.fixture
def gate(tmp_path):
    return support.Gate(tmp_path)


@pytest.fixture
def samples(monkeypatch):
    """Every sample that this process adds to an account. Changes between the same two cannot be told apart."""

    class Samples(list):
        def wait_for_two_more(self):
            enough = len(self) + 2  # one may be under way already
            support.wait_for(lambda: len(self) >= enough)

    seen, add = Samples(), Account.add
    monkeypatch.setattr(Account, "add", lambda account, sample: (add(account, sample), seen.append(sample))[0])
    return seen


@pytest.fixture
def stranger(machine):
    """Starts processes that hold GPU memory outside vacate."""
    started = []

    def start(size, listed=True):
        started.append(process := support.Stranger() if listed else support.Stranger(SIMGPU_CLIENT_KIND="unlisted"))
        process.address = process(f"allocate({size!r})")
        assert process.address.isdigit()
        return process

    yield start
    for process in started:
        if process.returncode is None:
            process.leave()


@pytest.fixture
def program():
    """Starts scripts or commands that go on running beside the test."""
    started = []

    def start(code, **options):
        command = [sys.executable, support.write(f"program{len(started)}.py", code)] if isinstance(code, str) else code
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        started.append(subprocess.Popen(command, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        with process:
            pass


@pytest.fixture
def serve(program):
    """Starts the node service, and gives its address."""

    def start():
        return program([*support.VACATE, "serve", "--port", "0"]).stderr.readline().split()[-1]

    return start
