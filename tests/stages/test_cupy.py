"""CuPy has no CPU build, so a stand-in with its names plays it here. tests/gpu uses the real one."""

import os

import pytest

import vacate
from simgpu import GiB, MiB
from support import write


@pytest.fixture(autouse=True)
def stand_in(monkeypatch, tmp_path):
    code = """
        class OutOfMemoryError(MemoryError): ...
        class ndarray:
            def get(self): return "on the host"
    """
    write(tmp_path / "lib/cupy.py", code)
    monkeypatch.syspath_prepend(tmp_path / "lib")


def test_the_pool_is_capped_and_arrays_move_to_the_host(gpu):
    def work():
        return int(os.environ["CUPY_GPU_MEMORY_LIMIT"]), [__import__("cupy").ndarray()]

    assert vacate.stage(work, gpu_memory="2GiB", preload=[])() == (2 * GiB - 512 * MiB, ["on the host"])


def test_running_out_of_memory_is_recognised():
    def fail():
        raise __import__("cupy").OutOfMemoryError("Out of memory allocating 8 bytes")

    with pytest.raises(vacate.MemoryLimitError, match="allocating 8 bytes"):
        vacate.stage(fail, preload=[])()


def test_the_cap_follows_the_size_of_the_devices_context(machine):
    machine(context_overhead="620MiB")
    stage = vacate.stage(lambda: __import__("cupy") and os.environ["CUPY_GPU_MEMORY_LIMIT"], gpu_memory="2GiB")
    assert [int(stage()) for _ in range(2)] == [2 * GiB - 820 * MiB] * 2
