"""With executor="ray", maps and graphs run on a cluster's nodes, and keep the promise there."""

import functools
import logging
import os
import pickle
import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import ray

import simgpu
import vacate
from simgpu import GiB
from support import ROOT, Gate, alive, cli, hold, in_background, kill, python, wait_for, write


def meet(folder, count):
    """Wait until so many workers have come."""
    Path(folder, f"worker-{os.getpid()}").touch()
    wait_for(lambda: len(list(Path(folder).glob("worker-*"))) >= count)


@pytest.fixture(autouse=True)
def code_travels_by_value():
    import cloudpickle

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


def test_a_map_loads_once_on_each_gpu_and_gives_its_values_after_the_verdicts(nodes, tmp_path, capfd):
    class Odd(Exception):
        pass

    @functools.cache
    def model():
        meet(tmp_path, 2)
        return simgpu.allocate("3GiB") and os.getpid()

    def embed(rows):
        worker = model()
        if rows[0] == 5:
            print("the fifth")
            raise Odd(5)
        return rows * 2, worker

    nodes.set(release_lag_ms=300)
    items = [np.full(50_000, at) for at in range(12)]
    result = vacate.stage(embed, gpu_memory="4GiB").map.with_report(items, executor="ray", return_exceptions=True)
    assert nodes.used() == 0 and "the fifth" in capfd.readouterr().out
    error = result.value.pop(5)
    assert type(error) is Odd and "in embed" in str(error.__cause__)
    assert [rows.mean() for rows, _ in result.value] == [2 * at for at in range(12) if at != 5]
    assert len({worker for _, worker in result.value}) == len({one.node for one in result.reports}) == 2
    assert {(one.verdict, one.gpu_budget_bytes) for one in result.reports} == {("released", 4 * GiB)}


def test_batches_are_halved_on_the_nodes_and_only_a_row_that_fails_alone_is_an_error(nodes):
    def invert(numbers):
        simgpu.free(simgpu.allocate(len(numbers) * 3 * GiB))
        return [1 / number for number in numbers]

    values = vacate.stage(invert).map(range(-10, 10), batch_size=8, return_exceptions=True, lazy=True, executor="ray")
    assert type(values[10]) is ZeroDivisionError and values[:10] + values[11:] == [1 / n for n in range(-10, 10) if n]


def test_a_graph_runs_with_events_logs_and_a_report_and_resumes_with_either_executor(nodes):
    def load(size, table):
        print("loading")
        return np.ones(size) * len(table)

    def total(parts, table):
        return hold("1GiB") and int(sum(parts))

    table, events = list(range(50_000)), []
    parts = vacate.stage(np.sum).map.bind([vacate.stage(load, gpus=0).bind(100_000, table)] * 2)
    node = vacate.stage(total, host_memory="1GiB").bind(parts, table)
    result = vacate.run(node, resume=True, executor="ray", on_event=events.append)
    assert result.value == 10**10 and [one.verdict for one in result.reports] == ["no_gpu", "released", "released"]
    kinds = [one.kind for one in events if one.stage == "total" and one.kind not in ("progress", "waiting")]
    assert kinds == ["queued", "started", "exited", "verified", "published"]
    assert "loading" in cli("logs").stdout and cli("report").returncode == 0
    assert f"On {result.report.node}." in Path("vacate-report.html").read_text()
    for executor in ("local", "ray"):
        assert {one.status for one in vacate.run(node, resume=True, executor=executor).reports} == {"reused"}


def test_a_leak_withholds_and_is_never_judged_from_another_machine(nodes):
    node = vacate.stage(hold, release_timeout=0.2).bind("1GiB")
    nodes.set(hold_release=1)
    with pytest.raises(vacate.MemoryNotReleasedError) as caught:
        vacate.run(node, resume=True, executor="ray")
    assert caught.value.report.node and caught.value.report.gpu_held_bytes > GiB
    nodes.set(hold_release=0)
    assert vacate.run(node, resume=True, executor="ray").report.status == "succeeded"


@pytest.mark.parametrize(
    ("options", "need"),
    [({"gpus": 2}, "gpus=2"), ({"gpu_memory": "20GiB"}, "20 GiB on a GPU"), ({"host_memory": "5GiB"}, "5 GiB of RAM")],
)
def test_what_no_node_can_give_is_refused_at_once(nodes, options, need):
    with pytest.raises(vacate.DeviceError, match=f"{need}, which no node"):
        vacate.stage(abs, **options).map([1], executor="ray")


def test_a_module_that_the_nodes_lack_is_named_with_the_way_to_send_it(nodes, monkeypatch):
    write("only_here/private_helper.py", "def double(number): return 2 * number")
    monkeypatch.syspath_prepend(os.path.abspath("only_here"))
    import private_helper

    with pytest.raises(Exception, match=r"(?s)private_helper.*working_dir"):
        vacate.stage(private_helper.double).map([1], executor="ray")


def test_a_node_whose_copy_of_a_module_is_out_of_date_is_refused(nodes, monkeypatch):
    write("edited/jobs.py", "def work(): return 'new'")  # the nodes find tests/jobs.py
    monkeypatch.syspath_prepend(os.path.abspath("edited"))
    monkeypatch.delitem(sys.modules, "jobs", raising=False)

    def use():
        import jobs

        return jobs.work()

    with pytest.raises(vacate.StageError, match=r"module 'jobs' on .* differs from the driver's"):
        vacate.run(vacate.stage(use).bind(), executor="ray")


def test_a_map_does_not_wait_for_a_busy_node_and_is_like_a_local_one(nodes, program, gate, caplog):
    def read(name):
        logging.getLogger("mine").warning("reading")
        warnings.warn("careful", stacklevel=1)
        return Path(name).read_text()

    env = nodes.rigs[1].env() | {"VACATE_RUNTIME_DIR": nodes.runtime_folder(1)}
    code = f"import pickle, vacate\nwith vacate.reserve(): pickle.loads({pickle.dumps(gate)}).pass_through()"
    colleague = program(code, env=os.environ | env)
    gate.news()
    with pytest.warns(UserWarning, match="careful"):
        assert vacate.stage(read).map([write("in.txt", "x")] * 4, executor="ray") == ["x"] * 4
    assert caplog.messages.count("reading") == 4
    gate.open()
    assert colleague.wait() == 0


def test_with_no_shared_folder_a_map_works_and_a_graph_says_so(nodes, tmp_path):
    script = write(
        tmp_path / "driver.py",
        """
        import numpy as np, vacate

        def save(rows):
            (path := vacate.output_dir() / "sum").write_text(str(rows.sum()))
            return path, rows + 1

        for path, rows in vacate.stage(save, gpus=0).map([np.ones(99_999, int)] * 2, executor="ray", concurrency=1):
            print(path.read_text(), rows.sum())
        try:
            vacate.run(vacate.stage(abs).bind(1), executor="ray")
        except vacate.WorkspaceError as error:
            print(error)
    """,
    )
    os.mkdir(private := tmp_path / "private")
    line = f'mount -t tmpfs none "$0" && cd "$0" && TMPDIR="$0" exec {sys.executable} {script}'
    env = os.environ | {"RAY_ADDRESS": nodes.cluster.address}
    done = subprocess.run(["unshare", "-m", "sh", "-c", line, private], env=env, capture_output=True, text=True)
    assert done.stdout.startswith("99999 199998\n" * 2 + "2 of the cluster's nodes cannot see"), done.stderr
    assert not [path for path in private.rglob("*") if path.is_file()]


def test_the_manuals_page_runs(nodes):
    code = "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/ray.md").read_text()))
    printed = python(code, env=os.environ | {"RAY_ADDRESS": nodes.cluster.address})
    assert re.fullmatch(r"\[5, 6\]\n.+ \(\w{8}\)\n5\n", printed), printed


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_or_the_drivers_death_ends_the_stages_on_every_node(nodes, tmp_path, program, number):
    gates = [Gate(tmp_path, name) for name in "ab"]
    code = f"""
        import support, vacate
        gates = [support.Gate({str(tmp_path)!r}, name) for name in "ab"]
        vacate.stage(support.hold).map(["1GiB"] * 2, gates, executor="ray")
    """
    nodes.set(release_lag_ms=300)
    driver = program(
        [sys.executable, write("driver.py", code)], env=os.environ | {"RAY_ADDRESS": nodes.cluster.address}
    )
    workers = [gate.news() for gate in gates]
    kill(driver.pid, number)
    driver.wait()
    if number == signal.SIGKILL:
        wait_for(lambda: not nodes.used())
    else:
        assert "\nKeyboardInterrupt\n" in (text := driver.stderr.read()), text
    assert not any(map(alive, workers)) and nodes.used() == 0


def test_a_lost_node_is_a_crash_and_its_unverified_items_run_again_elsewhere(nodes, tmp_path):
    def item(number):  # an argument that named the gate's folder would keep resume from reusing anything
        worker, gate = hold("1GiB"), Gate(*os.path.split(os.environ["GATE"]))
        if number == 3 and not gate.arrived:
            gate.pass_through(worker)
        return number, worker

    doomed, gates = nodes.add(gpus=4), [Gate(tmp_path, name) for name in "ab"]
    stages = [
        vacate.stage(item, gpus=2, retries=at, env={"GATE": f"{tmp_path}/{name}"}) for at, name in enumerate("ab")
    ]
    maps = [one.map.bind(range(5), concurrency=1) for one in stages]
    once, retried = (in_background(vacate.run, one, resume=True, executor="ray") for one in maps)
    lost_workers = {gate.news() for gate in gates}
    spare = nodes.add(gpus=2)
    try:
        inside = ray.remote(num_gpus=2)(lambda: vacate.stage(abs).with_report(1).report.devices)
        assert len(ray.get(inside.remote())) == 2
        nodes.kill(doomed)
        assert isinstance(once.exception(), vacate.StageCrashedError) and "was lost" in str(once.exception())
        for result in (retried.result(), vacate.run(maps[0], resume=True, executor="ray")):
            numbers, workers = zip(*result.value, strict=True)
            assert numbers == (0, 1, 2, 3, 4) and lost_workers.isdisjoint(workers)
            assert result.report.verdict == "released"
        assert vacate.run(maps[1], resume=True).report.status == "reused"
    finally:
        nodes.kill(spare)
