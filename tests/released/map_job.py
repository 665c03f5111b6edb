"""A map behind the stored workspaces. Its code is part of their resume keys, so do not change it."""

import simgpu
import vacate


@vacate.stage(gpu_memory="auto", release_timeout=0.1)
def double(number):
    simgpu.allocate("256MiB")
    return 2 * number


pipeline = double.map.bind([1, 2, 3])
