"""The image's packages and variables, without Docker: TensorFlow must find every CUDA library that it needs."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import simgpu
from support import ROOT

LIST_GPUS = "import tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))"


@pytest.mark.skipif("IMAGE_VENV" not in os.environ, reason="needs the packages that `make test-image` installs")
def test_tensorflow_sees_the_gpu_with_the_images_library_path_and_not_without(gpu, tmp_path):
    venv, driver = Path(os.environ["IMAGE_VENV"]), tmp_path / "driver"
    driver.mkdir()
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):  # all that the container runtime adds
        (driver / name).symlink_to(simgpu.build() / name)
    in_image = re.search(r"ENV LD_LIBRARY_PATH=/usr/local/(\S+)", (ROOT / "deploy/Dockerfile").read_text())[1]

    def run(path):
        command = [venv / "bin/vacate", "exec", "--", venv / "bin/python", "-c", LIST_GPUS]
        return subprocess.run(command, env=os.environ | {"LD_LIBRARY_PATH": path}, capture_output=True, text=True)

    without, fixed = run(str(driver)), run(f"{driver}:{venv / in_image}")
    assert without.stdout == "0\n" and "could not load libcusolver." in without.stderr
    assert fixed.stdout == "1\n" and "vacate:" not in fixed.stderr, fixed.stderr
