"""A server is ready when its block begins, and verified gone when that ends."""

import functools
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

import vacate
from simgpu import GiB
from support import alive, cli, get, in_background, kill, python, wait_for, write

STAND_IN = """
    import http.server, os, subprocess, sys

    holding = "import simgpu, time; simgpu.allocate('10GiB'); print(flush=True); time.sleep(600)"
    engine = subprocess.Popen([sys.executable, "-c", holding], stdout=subprocess.PIPE)
    engine.stdout.readline()
    codes = iter([503, 503])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            print("asked for", self.path, flush=True)
            if self.path == "/die":
                os._exit(9)
            self.send_response(next(codes, 200))
            self.end_headers()
            self.wfile.write(f"{os.getpid()} {engine.pid}".encode())

    port = int(sys.argv[1] if sys.argv[1:] else os.environ["ADDRESS"].partition(":")[2])
    http.server.HTTPServer(("127.0.0.1", port), Handler).serve_forever()
"""


@pytest.fixture
def argv(gpu):
    return [sys.executable, str(write("serve.py", STAND_IN))]


def pids(server):
    status, text = get(server.url)
    assert status == 200
    return list(map(int, text.split()))


def answers(url):
    return urllib.request.urlopen(url).status == 200


@pytest.mark.parametrize("ready", ["/health", answers], ids=["a path", "a function"])
def test_it_is_ready_on_entry_whatever_the_proxy_and_gone_on_exit(gpu, argv, ready, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    gpu.set(release_lag_ms=200)
    with vacate.server(argv, ready=ready, env={"ADDRESS": "127.0.0.1:{port}"}, timeout=60) as server:
        running = pids(server)
        assert gpu.used() > 10 * GiB and server.report is None
    assert not any(map(alive, running)) and gpu.used() == 0
    assert (server.report.status, server.report.verdict) == ("succeeded", "released")


def test_one_that_ends_before_it_is_ready_fails_at_once_with_its_last_output():
    with pytest.raises(vacate.StageCrashedError, match=r"(?s)code 2 before it was ready.*warning\nno such model"):
        vacate.server(["sh", "-c", "echo warning >&2; echo no such model; exit 2", "{port}"], ready="/").open()
    with pytest.raises(vacate.StageCrashedError, match="must stay in the foreground"):
        vacate.server(["true"], ready=lambda: __import__("time").sleep(600)).open()


def test_the_timeout_bounds_only_the_wait_and_a_fault_in_ready_is_raised():
    async def never(path="unused"):
        return path != "unused"

    for ready, sign in (("/", "/ never answered 200"), (never, "function never said so")):
        with pytest.raises(vacate.StageTimeoutError, match=f"not ready within .*{sign}"):
            vacate.server(["sleep", "600", *["{port}"] * (ready == "/")], ready=ready, timeout=0.2).open()
    with pytest.raises(ZeroDivisionError), vacate.server(["sleep", "600"], ready=lambda: 1 / 0):
        pass
    with pytest.raises(ValueError, match=r"write \{port\}"):
        vacate.server(["sleep", "600"], ready="/")


def test_one_that_dies_in_the_block_is_verified_at_once_and_the_blocks_end_says_so(gpu, argv):
    with (
        pytest.raises(vacate.StageCrashedError, match="killed by SIGKILL while it was in use"),
        vacate.server([*argv, "{port}"], ready="/") as server,
    ):
        front, engine = pids(server)
        kill(front)
        wait_for(lambda: server.report)
        assert not alive(engine) and gpu.used() == 0
    assert (server.report.status, server.report.verdict) == ("failed", "released")


def test_the_crash_takes_the_place_of_the_clients_error(argv):
    with (
        pytest.raises(vacate.StageCrashedError, match=r"(?s)code 9.*asked for /die") as caught,
        vacate.server([*argv, "{port}"], ready="/") as server,
    ):
        get(f"{server.url}/die")
    assert isinstance(caught.value.__cause__, ConnectionError)


def test_a_server_behind_a_shell_has_time_to_stop_and_a_stage_gets_its_address():
    write("slow.sh", "trap 'sleep 2.5; touch stopped; exit' TERM; touch up; while :; do sleep 0.05; done")
    with vacate.server(["sh", "-c", "sh slow.sh; true", "slow"], ready=lambda: os.path.exists("up")) as server:
        assert vacate.stage(lambda given: given.port)(server) is None
    assert os.path.exists("stopped")


def test_the_timeout_does_not_bound_a_servers_shutdown():
    """The time that it takes is the point, so this one sleeps."""
    line = "trap 'sleep 4; touch saved; exit' TERM; touch up; while :; do sleep 0.05; done"
    with vacate.server(["sh", "-c", line], ready=lambda: os.path.exists("up"), timeout=3) as server:
        pass
    assert os.path.exists("saved") and server.report.status == "succeeded"


@pytest.mark.parametrize("ready", ["/", answers], ids=["a path", "a function"])
def test_another_program_that_has_taken_the_port_is_not_the_server(program, ready):
    opening = in_background(vacate.server(["sh", "-c", "echo {port} > p; mv p port; sleep 600"], ready=ready).open)
    wait_for(lambda: os.path.exists("port"))
    program([sys.executable, "-m", "http.server", "--bind", "127.0.0.1", Path("port").read_text().strip()])
    with pytest.raises(vacate.StageCrashedError, match="a program outside its processes listens there"):
        opening.result()


@pytest.mark.parametrize(("budget", "share"), [("4.5GiB", 4 / 15.75), (None, 0.9)])
def test_gpu_fraction_is_the_share_that_the_cap_allows(gpu, budget, share):
    words, env = ["sh", "-c", "echo {gpu_fraction} $SHARE > f; mv f $0; $1"], {"SHARE": "{gpu_fraction}"}
    with vacate.server([*words, "server", "sleep 600"], ready=Path("server").exists, gpu_memory=budget, env=env):
        pass
    vacate.command(words, gpu_memory=budget, env=env)("command")
    cli("exec", *["--gpu-memory", budget] * bool(budget), "--env", "SHARE={gpu_fraction}", "--", *words, "exec")
    given = [float(word) for name in ("server", "command", "exec") for word in Path(name).read_text().split()]
    assert given == pytest.approx([share] * 6, abs=1e-5)


def test_ollama_is_kept_from_vulkan_unless_the_user_has_chosen(gpu, monkeypatch):
    ask = functools.partial(vacate.stage, lambda: os.environ.get("OLLAMA_VULKAN"))
    assert [ask()(), ask(gpus=0)(), ask(env={"OLLAMA_VULKAN": "1"})()] == ["0", "0", "1"]
    monkeypatch.setenv("OLLAMA_VULKAN", "1")
    assert ask()() == "1"


def test_memory_that_stays_fails_the_blocks_end(gpu, argv):
    gpu.set(hold_release=1)
    with pytest.raises(vacate.MemoryNotReleasedError), vacate.server([*argv, "{port}"], ready="/", release_timeout=0.1):
        pass


def test_a_graph_labels_with_a_server_and_then_trains_on_its_memory(gpu, argv):
    @vacate.stage
    def label():
        with vacate.server([*argv, "{port}"], ready="/") as server:
            return pids(server)

    @vacate.stage
    def train(running):
        subprocess.run([sys.executable, "-c", "import simgpu; simgpu.allocate('14GiB')"], check=True)
        return list(map(alive, running))

    gpu.set(release_lag_ms=200)
    assert vacate.run(train.bind(label.bind())).value == [False, False]


def test_what_is_left_open_is_closed_by_close_by_release_and_at_exit(gpu, argv):
    server = vacate.server([*argv, "{port}"], ready="/").open()
    with pytest.raises(vacate.DeviceError, match=r"vacate\.release\(\)"):
        vacate.stage(abs)(1)
    session = vacate.stage(dict, gpus=0).session(a=1)
    assert session.open().get("a") == 1
    session.close(), session.close()
    assert session.open().get("a") == 1 and pids(server)
    assert [report.verdict for report in vacate.release()] == ["released", "no_gpu"] and gpu.used() == 0
    assert vacate.release() == []
    gpu.set(release_lag_ms=200)
    python(f"import vacate; vacate.server({[*argv, '{port}']}, ready='/').open()")
    assert gpu.used() == 0
