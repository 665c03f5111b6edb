"""The real CPU build of JAX, as far as it reaches. tests/gpu has the rest."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vacate


def test_arrays_and_keys_arrive_as_numpy_and_the_callers_jax_stays_unstarted():
    value = vacate.stage(lambda: {"x": jax.jit(jnp.square)(jnp.arange(3)), "key": jax.random.key(0)})()
    assert {type(part) for part in value.values()} == {np.ndarray} and value["x"].tolist() == [0, 1, 4]
    assert not jax._src.xla_bridge._backends


def test_running_out_of_memory_is_recognised():
    with pytest.raises(vacate.MemoryLimitError, match="RESOURCE_EXHAUSTED"):
        vacate.stage(lambda: jnp.ones(1 << 46).block_until_ready())()


def test_jax_itself_reads_growth_and_the_cap(gpu, monkeypatch):
    def plugin_options():
        from jaxlib import xla_client

        return xla_client.generate_pjrt_gpu_plugin_options()

    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.9")
    options = vacate.stage(plugin_options, gpu_memory="4GiB")()
    assert options["preallocate"] is False and options["memory_fraction"] == pytest.approx(3584 / 16128, abs=1e-5)


@pytest.mark.parametrize(("asked", "given"), [("0.9", 3584 / 16128), ("0.1", 0.1)])
def test_a_stage_that_sets_its_own_fraction_keeps_one_name_and_its_cap(gpu, asked, given):
    code = "from jaxlib import xla_client; print(xla_client.generate_pjrt_gpu_plugin_options()['memory_fraction'])"

    def here_and_in_a_child():
        from jaxlib import xla_client

        child = subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"XLA_CLIENT_MEM_FRACTION": asked}
        )
        os.environ["XLA_CLIENT_MEM_FRACTION"] = asked
        return float(child), xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"]

    assert vacate.stage(here_and_in_a_child, gpu_memory="4GiB")() == pytest.approx((given, given), abs=1e-5)
