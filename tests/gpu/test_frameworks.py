"""Growth, caps, results and release for each framework that is installed and can see the GPU."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

import vacate
from simgpu import GiB, MiB
from vacate_monitors import drivers
from vacate_monitors.samples import TOLERANCE
from vacate_stages.scenarios import CAP_BUDGET, ONES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ONES)
def test_it_grows_stops_at_its_cap_and_leaves_nothing(device, name):
    if not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")
    ones, baseline = ONES[name], drivers.system().read(device.uuid).used

    small = vacate.stage(ones).with_report(4)
    if small.value is None:
        pytest.skip(f"this build of {name} sees no GPU")
    assert small.report.verdict == "released" and (small.report.gpu_peak_bytes or 0) < 2 * GiB
    assert small.value.device.type == "cpu" if name == "torch" else type(small.value) is np.ndarray
    assert small.value.tolist() == [1] * 4 or "SIMGPU_DIR" in os.environ  # whose kernels compute nothing

    fill = vacate.stage(lambda blocks: len([ones(64 * MiB) for _ in range(blocks)]), gpu_memory="3GiB")
    assert fill(4) == 4
    with pytest.raises(vacate.MemoryLimitError) as caught:
        fill(16)
    assert caught.value.__cause__, "the watchdog stopped it, and the framework's own cap should have"
    assert baseline is None or drivers.system().read(device.uuid).used <= baseline + TOLERANCE


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_a_childs_own_cap_refuses_before_the_watchdog_has_to(name):
    if not importlib.util.find_spec(name) or vacate.stage(ONES[name])(1) is None:
        pytest.skip(f"no build of {name} sees the GPU")
    command = [sys.executable, "-c", f"from vacate_stages import scenarios; scenarios.fill({name!r})"]
    result = vacate.stage(subprocess.run, gpu_memory=CAP_BUDGET).with_report(command, capture_output=True, text=True)
    assert "out of memory" in result.value.stderr.lower() and GiB < result.report.gpu_peak_bytes <= CAP_BUDGET


def test_jaxs_arrays_come_back_with_their_numbers_from_forks_of_one_template():
    def put(number):
        import jax

        return jax.default_backend(), id(jax), {"weights": jax.device_put(np.full(3, number))}

    if not importlib.util.find_spec("jax") or vacate.stage(ONES["jax"])(1) is None:
        pytest.skip("no build of JAX sees the GPU")
    backends, modules, trees = zip(*(vacate.stage(put)(number) for number in (1, 2)), strict=True)
    assert set(backends) == {"gpu"} and len(set(modules)) == 1
    assert [tree["weights"].tolist() for tree in trees] == [[1] * 3, [2] * 3]


def test_calls_in_sequence_go_on_with_pytorchs_numbers_on_the_gpu(device):
    torch = pytest.importorskip("torch")
    if not torch.backends.cuda.is_built():
        pytest.skip("a CPU build of PyTorch")

    @vacate.stage
    def draw(times):
        """The simulated driver computes no numbers, but the generator moves on there too."""
        torch.cuda.init()
        generator, is_real = torch.cuda.default_generators[0], "SIMGPU_DIR" not in os.environ
        numbers = (torch.rand(1, device="cuda").item() for _ in range(times))
        return [(is_real and one, generator.initial_seed(), generator.get_offset()) for one in numbers]

    torch.manual_seed(0)
    together = draw(2)
    torch.manual_seed(0)
    assert draw(1) + draw(1) == together and not torch.cuda.is_initialized()
