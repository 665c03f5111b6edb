"""JAX looks for a GPU only if /dev/nvidia0 exists. It runs this plugin first, which names the ledger instead."""

import os

from jax._src import hardware_utils


def initialize():
    hardware_utils._NVIDIA_GPU_DEVICES = [os.environ["SIMGPU_DIR"]]
