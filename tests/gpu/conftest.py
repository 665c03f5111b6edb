import os

import pytest

from vacate_monitors import drivers
from vacate_monitors.drivers import visibility


@pytest.fixture(autouse=True)
def device(monkeypatch):
    """The first usable GPU, which is the only one that the tests then see."""
    devices = [one for one in visibility.visible(drivers.system().inventory().devices, os.environ) if not one.problem]
    if not devices:
        pytest.skip("there is no usable GPU")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices[0].uuid)
    return devices[0]
