"""PyTorch's CUDA build in stages. These tests copy data and compute nothing, so the simulated driver will do."""

import importlib.util
import os
import subprocess
import sys

import pytest

import vacate
from simgpu import GiB, MiB
from support import ROOT, python, write
from vacate_monitors import drivers
from vacate_monitors.samples import TOLERANCE

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a CPU build of PyTorch")]


def take(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


@pytest.fixture
def pair(device, monkeypatch):
    devices = drivers.system().inventory().devices
    if len(devices) < 2:
        pytest.skip("it needs two GPUs")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(one.uuid for one in devices[:2]))
    return devices[:2]


def test_a_model_and_its_optimizers_state_come_back_on_the_cpu_with_their_numbers():
    def move(model):
        optimizer = torch.optim.SGD(model.cuda().parameters(), lr=0.1)
        optimizer.state[model.bias]["momentum_buffer"] = torch.tensor([3.0]).cuda()
        return model, model.state_dict(), optimizer.state_dict()

    given = torch.nn.Linear(2, 1)
    model, state, optimizer = vacate.stage(move)(given)
    assert torch.equal(model(torch.ones(2)), given(torch.ones(2))) and isinstance(model.bias, torch.nn.Parameter)
    assert torch.equal(state["weight"], given.weight) and optimizer["state"][1]["momentum_buffer"].is_cpu
    assert not torch.cuda.is_initialized()


def test_a_data_loader_that_forks_beside_a_context_feeds_the_gpu_and_leaves_nothing():
    def load():
        kept = take(256 * MiB)
        loader = torch.utils.data.DataLoader(range(8), 4, num_workers=2, pin_memory=True, persistent_workers=True)
        batches = [batch.cuda(non_blocking=True) for batch in loader]
        return batches, len(kept), [worker.pid for worker in loader._iterator._workers]

    result = vacate.stage(load, gpu_memory="2GiB").with_report()
    batches, _, pids = result.value
    assert torch.cat(batches).tolist() == list(range(8)) and result.report.verdict == "released"
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)


def test_forks_of_one_template_each_get_the_gpu_and_a_cap_of_their_own():
    def most():
        total = torch.cuda.get_device_properties(0).total_memory
        return id(torch), round(torch.cuda.get_per_process_memory_fraction(0) * total / GiB - 0.25)

    seen = [vacate.stage(most, gpu_memory=f"{size}GiB")() for size in (2, 4, 3)]
    assert len({address for address, _ in seen}) == 1 and [cap for _, cap in seen] == [1, 3, 2]


@pytest.mark.parametrize("budget", [None, "2GiB", "auto"])
def test_running_out_is_a_memory_limit_error_with_pytorchs_own_as_its_cause(budget):
    with pytest.raises(vacate.MemoryLimitError) as caught:
        vacate.stage(take, gpu_memory=budget)(1 << 40)
    assert isinstance(caught.value.__cause__, torch.OutOfMemoryError) and caught.value.report.verdict == "released"


def test_the_first_allocation_on_a_second_gpu_is_capped_and_an_unused_gpu_gets_no_context(pair):
    def use_the_second():
        take(1, "cuda:0")
        has_context = torch._C._cuda_hasPrimaryContext(1)
        with pytest.raises(torch.OutOfMemoryError):
            take(3 * GiB, "cuda:1")
        return has_context

    if torch.__version__ < "2.10":
        pytest.skip("older releases cannot cap a device without making a context on it")
    assert vacate.stage(use_the_second, gpus=2, gpu_memory="2GiB")() is False


def test_keras_gets_the_gpu_when_lightning_has_changed_how_pytorch_looks_for_one():
    if not all(map(importlib.util.find_spec, ["keras", "lightning"])):
        pytest.skip("it needs Keras and Lightning")
    script = """
        import lightning, vacate

        @vacate.stage
        def where():
            import keras
            return keras.ops.convert_to_tensor([1.0]).device.type

        print(where())
    """
    assert python(script, env=os.environ | {"KERAS_BACKEND": "torch"}) == "cuda\n"


def test_memory_tests_empty_pytorchs_cache_and_still_find_a_tensor_that_is_kept():
    tests = """
        import pytest, torch
        pytestmark, kept = [pytest.mark.no_gpu_leak, pytest.mark.limit_gpu_memory("1.5GiB")], []
        take = lambda mib: torch.empty(mib << 20, dtype=torch.uint8, device="cuda")

        def test_frees(): take(512)
        def test_keeps(): kept.append(take(256))
        def test_caches(): take(1024)
        def test_takes_more_than_its_limit_beside_that_cache(): kept.extend([take(1024), take(1024)]); kept.clear()

        def job(n, keeps):
            take(1024)
            losses = [take(8) for _ in range(n * keeps)]
        @pytest.mark.no_gpu_leak(False)
        @pytest.mark.limit_gpu_memory(None)
        @pytest.mark.parametrize("keeps", [0, 1])
        def test_flat(vacate_memory, keeps): vacate_memory.assert_flat(lambda n: job(n, keeps), 3)
    """
    command = [sys.executable, "-m", "pytest", "-q", "-p", "vacate.testing._plugin", write("test_theirs.py", tests)]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    printed = subprocess.run(command, env=env, capture_output=True, text=True).stdout
    assert "A framework's GPU memory should stay flat" in printed and "240 MiB at size 30" in printed
    assert "3 failed, 3 passed" in printed and "left 256 MiB more" in printed and "the peak was 2 GiB" in printed


def test_a_profile_names_three_lines_that_return_at_once_and_not_the_one_that_waits():
    def work():
        torch.zeros(1, device="cuda")
        first = torch.empty(100 * MiB, device="cuda")
        second = torch.empty_like(first, dtype=torch.uint8)
        third = first.repeat(2)
        torch.cuda.synchronize()
        return len(first) + len(second) + len(third)

    lines = vacate.stage(work, profile=True).with_report().report.lines
    taken = {one.line - work.__code__.co_firstlineno: one.gpu_bytes / MiB for one in lines if one.gpu_bytes}
    assert taken.pop(1) > 100 and taken == pytest.approx({2: 400, 3: 100, 4: 800}, rel=0.1)


def test_a_profile_does_not_disturb_pytorchs_compiler():
    def work():
        graphs = []
        double = torch.compile(lambda x: x + x, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        return double(torch.ones(1)).item(), len(graphs)

    assert vacate.stage(work, profile=True)() == (2, 1)


def test_a_leak_inside_pytorchs_cache_does_not_end_a_map_and_a_batch_is_halved_until_it_fits():
    kept = []

    def embed(numbers):
        take(len(numbers) * 100 * MiB)
        kept.append(take(40 * MiB))
        return torch.tensor(numbers).cuda()

    result = vacate.stage(embed, gpu_memory="2GiB").map.with_report(range(400), batch_size=16)
    assert torch.stack(result.value).tolist() == list(range(400)) and result.value[0].untyped_storage().nbytes() == 8
    assert len(result.reports) > 1 and not any(one.error for one in result.reports)


def test_the_example_fails_without_vacate_and_works_with_it(device):
    before = drivers.system().read(device.uuid).used
    printed = subprocess.check_output([sys.executable, ROOT / "docs/examples/pytorch_problem_and_cure.py"], text=True)
    assert printed.index("ran out") < printed.index("With vacate") < printed.index("got")
    assert before is None or drivers.system().read(device.uuid).used <= before + TOLERANCE
