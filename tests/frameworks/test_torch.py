"""The real CPU build of PyTorch, as far as it reaches. tests/gpu has the rest."""

import os
import subprocess
import sys
import threading

import pytest
import torch

import simgpu
import vacate
from simgpu import GiB, MiB
from support import alive, cli, free_port, notes, wait_for, write


def test_tensors_parameters_and_modules_come_back_usable_on_the_cpu():
    def make(x):
        model = torch.nn.Linear(2, 1)
        return {"doubled": x * 2, "model": model, "output": model(x).detach(), "half": x.bfloat16()}

    x = torch.ones(2)
    value = vacate.stage(make)(x)
    assert torch.equal(value["doubled"], x * 2) and value["half"].dtype == torch.bfloat16
    assert torch.equal(value["model"](x), value["output"])


def test_a_tensor_on_a_device_is_copied_to_the_host():
    class OnDevice(torch.Tensor):
        device = torch.device("cuda")

        def cpu(self):
            return self.as_subclass(torch.Tensor) + 1

    assert vacate.stage(lambda: [torch.zeros(1).as_subclass(OnDevice)])()[0].tolist() == [1]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), vacate.MemoryLimitError),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), vacate.MemoryLimitError),
        (RuntimeError("CUDA error: device-side assert triggered"), RuntimeError),
    ],
)
def test_only_running_out_of_memory_is_a_memory_limit_error(error, expected):
    def fail():
        raise error

    with pytest.raises(expected) as caught:
        vacate.stage(fail)()
    assert type(error) in (type(caught.value), type(caught.value.__cause__))


def cap_when_cuda_starts():
    """Run what PyTorch has queued for its CUDA start-up, against a pretended device of 16 GiB."""
    cuda, fractions = torch.cuda, []
    cuda.device_count, cuda.get_allocator_backend = lambda: 1, lambda: "native"
    cuda.get_device_properties = lambda _: type("Properties", (), {"total_memory": 16 * GiB})
    cuda.set_per_process_memory_fraction = lambda fraction, _: fractions.append(fraction)
    for call, _ in cuda._queued_calls:
        if call.__name__ == "cap_devices":
            call()
    return [fraction * 16 * GiB for fraction in fractions]


def test_the_cap_waits_for_cuda_to_start_in_the_worker_and_in_a_child(gpu):
    assert vacate.stage(cap_when_cuda_starts)() == []
    assert vacate.stage(cap_when_cuda_starts, gpu_memory="4GiB")() == [4 * GiB - 512 * MiB]
    command = [sys.executable, "-c", "import test_torch; print(*test_torch.cap_when_cuda_starts())"]
    printed = vacate.stage(subprocess.check_output, gpu_memory="4GiB")(command, cwd=os.path.dirname(__file__))
    assert float(printed) == 4 * GiB - 512 * MiB
    assert len(gpu.events("init")) == 1  # by the process that measured the context, once


def test_a_data_loaders_processes_work_and_are_gone():
    def load():
        global loader
        loader = torch.utils.data.DataLoader(range(8), batch_size=4, num_workers=2, persistent_workers=True)
        return sum(batch.sum().item() for batch in loader), [worker.pid for worker in loader._iterator._workers]

    total, pids = vacate.stage(load)()
    assert total == 28 and not any(os.path.exists(f"/proc/{pid}") for pid in pids)


def test_workers_draw_different_random_numbers():
    assert len({vacate.stage(lambda: torch.rand(1).item())() for _ in range(3)}) == 3


def test_with_two_gpus_an_older_releases_cap_changes_no_current_device_and_makes_no_context_of_its_own(machine):
    def use_the_first():
        cuda, fractions, current = torch.cuda, {}, threading.local()

        def set_fraction(fraction, device):  # as in the releases that call cudaSetDevice here
            simgpu.use_device(device)
            current.device, fractions[device] = device, fraction

        cuda.device_count, cuda.set_per_process_memory_fraction = lambda: 2, set_fraction
        cuda.get_device_properties = lambda _: type("Properties", (), {"total_memory": 16 * GiB})
        cuda.memory_reserved, torch.__version__ = simgpu.Ledger().used, type(torch.__version__)("2.9.1")
        next(call for call, _ in cuda._queued_calls if call.__name__ == "cap_devices")()
        simgpu.use_device(0)
        wait_for(lambda: fractions)
        return getattr(current, "device", 0), fractions, simgpu.Ledger().used(1)

    machine(gpus=2)
    assert vacate.stage(use_the_first, gpus=2, gpu_memory="4GiB")() == (0, {0: 3.5 / 16}, 0)


TRAINER = """
    import os, torch, torch.distributed as dist, support
    dist.init_process_group("gloo")
    support.note("pids", support.hold("1GiB"))
    dist.all_reduce(total := torch.ones(1))
    if dist.get_rank() == 0:
        torch.save(total, os.path.join(os.environ["VACATE_OUTPUT_DIR"], "model.pt"))
    dist.barrier()
    os._exit(0)  # gloo's threads sometimes abort the process while Python shuts down.
"""


def test_torchrun_under_exec_publishes_once_every_rank_is_gone(gpu):
    gpu.set(release_lag_ms=300)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_port()}", write("train.py", TRAINER)]
    done = cli("exec", "--publish-to", "model", "--env", "GLOO_SOCKET_IFNAME=lo", "--", *command)
    assert done.returncode == 0, done.stderr
    assert gpu.used() == 0 and [alive(int(pid)) for pid in notes("pids")] == [False, False]
    assert torch.load("model/model.pt").item() == 2
