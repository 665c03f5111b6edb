"""Growth, caps, results and release for each framework that is installed and can see the GPU."""

import importlib.util
import os

import numpy as np
import pytest

import vacate
from simgpu import GiB, MiB
from vacate_monitors import drivers
from vacate_monitors.samples import TOLERANCE
from vacate_stages.scenarios import ONES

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


def test_calls_in_sequence_go_on_with_pytorchs_numbers_on_the_gpu(device):
    torch = pytest.importorskip("torch")
    if not torch.backends.cuda.is_built() or "SIMGPU_DIR" in os.environ:
        pytest.skip("it needs real kernels")
    draw = vacate.stage(lambda times: [torch.rand(1, device="cuda").item() for _ in range(times)])
    torch.manual_seed(0)
    together = draw(2)
    torch.manual_seed(0)
    assert draw(1) + draw(1) == together and not torch.cuda.is_initialized()
