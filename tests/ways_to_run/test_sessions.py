"""What a session's stage returns stays in its worker, and the end of the block is the gate."""

import concurrent.futures
import os
import signal
import threading

import numpy as np
import pytest

import simgpu
import vacate
from simgpu import GiB
from support import CONTEXT, alive, cli, forever, get, hold, in_background, kill, leases, note, notes, wait_for


class Model:
    def __init__(self, size="1GiB"):
        self.pid, self.calls, self.lock = hold(size), 0, threading.Lock()

    def __call__(self, rows):
        self.calls += 1
        return rows * 2

    def run(self, action, *args):
        return action(*args)

    def close(self):
        return "its own"


def test_methods_run_in_the_worker_and_the_blocks_end_verifies(gpu, serve):
    gpu.set(release_lag_ms=200)
    session = vacate.stage(Model, gpu_memory="4GiB").session("2GiB")
    with session as model:
        large = model(np.ones(1 << 20))
        assert (model(rows=3), model(large)[0], large[0], model.calls, model.close()) == (6, 4, 2, 3, "its own")
        assert model.run(os.getpid) == (pid := model.pid) != os.getpid() and not hasattr(model, "absent")
        assert (gpu.used(), session.report, leases()) == (2 * GiB + CONTEXT, None, [("Model", "session")])
        assert "session" in cli("status").stdout
        assert f'vacate_leases{{state="session",uuid="{gpu.devices[0].uuid}"}} 1.0' in get(f"{serve()}/metrics")[1]
    report = session.report
    assert (gpu.holdings(), alive(pid), leases()) == ([], False, [])
    assert (report.kind, report.status, report.verdict, report.gpu_peak_bytes) == (
        "session",
        "succeeded",
        "released",
        2 * GiB + CONTEXT,
    )
    for use in (lambda: model(1), lambda: model.run(abs, 1), lambda: model.calls):
        with pytest.raises(vacate.StageError, match="session 'Model' is closed, since its `with` block has ended"):
            use()


def test_a_closure_keeps_its_state_and_its_open_files_are_closed_in_the_end():
    def opener():
        file = open(vacate.output_dir() / "rows", "w")  # noqa: SIM115
        return file.write

    with (session := vacate.stage(opener).session()) as write:
        assert (write("a"), write("bc")) == (1, 2)
    assert (session.report.output_dir / "rows").read_text() == "abc"


def test_exceptions_and_values_that_cannot_travel_leave_the_session_usable(gpu):
    with vacate.stage(Model).session() as model:
        with pytest.raises(ZeroDivisionError) as caught:
            model.run(divmod, 1, 0)
        assert "in run" in str(caught.value.__cause__)
        for use in (lambda: model.lock, lambda: model(threading.Lock()), lambda: vacate.stage(abs, gpus=0)(model)):
            with pytest.raises(vacate.StageError, match="cannot hand over"):
                use()
        with pytest.raises(AttributeError, match="Call a method"):
            model.calls = 5
        assert model(2) == 4


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ((os._exit, 1), vacate.StageCrashedError),
        ((simgpu.allocate, "3GiB"), vacate.MemoryLimitError),
        ((forever,), vacate.StageTimeoutError),
    ],
)
def test_a_crash_a_timeout_or_a_passed_budget_ends_it(gpu, fault, error):
    gpu.set(release_lag_ms=100)
    with (session := vacate.stage(Model, gpu_memory="2GiB", timeout=2).session()) as model:
        with pytest.raises(error, match="session 'Model'"):
            model.run(*fault)
        assert gpu.holdings() == []
        with pytest.raises(vacate.StageError, match="is closed, since an earlier failure"):
            model(1)
    assert (session.report.status, session.report.verdict) == ("failed", "released")


def test_the_timeout_counts_for_each_call_and_not_between_them(gpu):
    with vacate.stage(Model, timeout=1.5).session() as model:
        assert [model.run(lambda: threading.Event().wait(0.6)) for _ in range(3)] == [False] * 3
        threading.Event().wait(1.7)  # the block's own work
        assert model(1) == 2


def test_a_worker_that_is_ended_between_calls_frees_its_lease_and_fails_the_block(gpu):
    with pytest.raises(vacate.MemoryLimitError), vacate.stage(Model, gpu_memory="2GiB").session() as model:
        model.run(lambda: threading.Timer(0.2, simgpu.allocate, ["3GiB"]).start())
        wait_for(lambda: not leases())


def test_a_failure_to_load_is_raised_after_teardown_and_a_crash_is_retried(gpu):
    gpu.set(release_lag_ms=100)
    with pytest.raises(ZeroDivisionError), vacate.stage(lambda: Model().pid / 0).session():
        pytest.fail("the block ran")
    assert gpu.holdings() == []
    flaky = vacate.stage(lambda: note("tries") or (abs if len(notes("tries")) > 1 else os._exit(1)), retries=1)
    with flaky.session() as function:
        assert function(-1) == 1


@pytest.mark.parametrize("leaving", [None, KeyError, "crash", KeyboardInterrupt])
def test_leaving_by_any_path_says_if_the_memory_is_not_back(gpu, leaving):
    gpu.set(hold_release=1)
    session = vacate.stage(Model, release_timeout=0.1).session()
    expected = KeyboardInterrupt if leaving is KeyboardInterrupt else vacate.MemoryNotReleasedError
    with pytest.raises(expected, match="still held") as caught, session as model:
        if leaving == "crash":
            model.run(os._exit, 1)
        elif leaving:
            raise leaving
    assert session.report.verdict == "held" and (leaving is not KeyError or type(caught.value.__cause__) is KeyError)


def test_threads_share_the_handle_and_an_exception_in_the_block_ends_their_call(gpu, gate):
    with pytest.raises(KeyError), vacate.stage(Model).session() as model:
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            answers = pool.map(lambda item: model(np.full(item % 3 * 10_000 + 1, item))[0], range(300))
            assert list(answers) == list(range(0, 600, 2))
        stuck = in_background(model.run, gate.pass_through)
        gate.news()
        raise KeyError
    assert stuck.exception(60) and gpu.holdings() == []


def in_a_pool(call):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


IN_THE_BLOCK = {
    "call": lambda stage: stage("1GiB"),
    "graph": lambda stage: vacate.run(stage.bind("1GiB")),
    "map": lambda stage: stage.map(["1GiB"] * 3, concurrency=2),
    "session": lambda stage: stage.session("1GiB").__enter__(),
    "reserve": lambda _: vacate.reserve().__enter__(),
    "thread": lambda stage: in_a_pool(lambda: stage("1GiB")),
}


@pytest.mark.parametrize("way", IN_THE_BLOCK)
def test_a_stage_in_the_block_that_needs_the_sessions_room_fails_at_once(gpu, way):
    with vacate.stage(Model, gpu_memory="10GiB").session() as model:
        with pytest.raises(vacate.DeviceError, match=r"session 'Model'.*cannot end while this waits"):
            IN_THE_BLOCK[way](vacate.stage(hold, gpu_memory="8GiB"))
        assert model(1) == 2


def test_an_unrelated_thread_waits_and_a_stage_in_the_block_that_fits_passes_it(gpu):
    with vacate.stage(Model, gpu_memory="4GiB").session():
        trainer = in_background(vacate.stage(lambda: simgpu.Ledger().used(), name="train"))
        wait_for(lambda: ("train", "waiting") in leases())
        assert vacate.stage(hold, gpu_memory="4GiB")("1GiB") and not trainer.done()
    assert trainer.result() == 0


def test_two_blocks_that_wait_for_each_others_room_do_not_deadlock(gpu):
    def block():
        with vacate.stage(Model, gpu_memory="6GiB").session():
            both.wait()
            return vacate.stage(hold, gpu_memory="8GiB")("1GiB")

    both = threading.Barrier(2)
    calls = [in_background(block) for _ in range(2)]
    assert {type(call.exception(60)) for call in calls} == {type(None), vacate.DeviceError}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_worker_ends_with_an_interrupted_or_killed_caller(gpu, gate, program, tmp_path, number):
    caller = program(
        f"""
        import support, vacate
        with vacate.stage(lambda: support.hold).session() as hold:
            hold("1GiB", support.Gate({str(tmp_path)!r}))
    """,
        env={**os.environ, "TMPDIR": str(tmp_path / "tmp")},
    )
    pid = gate.news()
    kill(caller.pid, number)
    caller.wait()
    assert number == signal.SIGKILL or gpu.holdings() == []
    wait_for(lambda: not alive(pid) and not list(tmp_path.glob("tmp/vacate*")))


def test_a_fork_cannot_use_or_end_its_parents_session(gpu):
    with (session := vacate.stage(Model).session()) as model:
        if (child := os.fork()) == 0:
            try:
                session.__exit__(None, None, None)
                model(1)
            except vacate.StageError:
                os._exit(0)
            finally:
                os._exit(1)
        assert (os.waitpid(child, 0)[1], model(1)) == (0, 2)


@pytest.mark.parametrize(
    "wait", [lambda futures: list(concurrent.futures.as_completed(futures)), concurrent.futures.wait]
)
def test_a_stage_in_an_executor_that_the_block_waits_for_fails_at_once(gpu, wait):
    with concurrent.futures.ThreadPoolExecutor() as pool, vacate.stage(dict).session():
        wait([future := pool.submit(vacate.stage(abs), 1)])
        assert isinstance(future.exception(), vacate.DeviceError)


def test_a_handles_method_says_what_it_cannot_do():
    with vacate.stage(dict).session() as handle:
        with pytest.raises(AttributeError, match="'get' stays in the session's worker"):
            _ = handle.get.weights
        with pytest.raises(vacate.StageError, match="works only in its own process"):
            vacate.stage(handle.get)(1)
