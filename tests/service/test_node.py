"""`vacate status` and `vacate serve`."""

import json
import os
import re
import socket
import urllib.parse
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import vacate
from simgpu import GiB
from support import CONTEXT, NASTY, VACATE, Gate, cli, get, hold, in_background, python, wait_for


def scrape(url):
    families = text_string_to_metric_families(get(f"{url}/metrics")[1])
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


@pytest.fixture
def busy(gpu, stranger, tmp_path, caplog):
    """One stage runs, one waits, and a stranger holds memory."""
    gate, other = Gate(tmp_path), stranger("1GiB")
    running = vacate.stage(lambda secret: hold("2GiB", gate), gpu_memory="10GiB", name=NASTY, env={"TOKEN": "hunter2"})
    calls = [in_background(running, "hunter2")]
    gate.news()
    calls.append(in_background(vacate.stage(hold, name="patient"), "1GiB"))
    wait_for(lambda: "is waiting" in caplog.text)
    yield other
    gate.open()
    assert all(call.result() for call in calls)


def test_status_shows_leases_the_queue_and_other_processes(busy):
    status = json.loads(cli("status", "--json").stdout)
    (device,) = status["gpus"]
    assert (status["format"], device["used_bytes"], device["unowned_bytes"]) == (1, 3 * GiB + 2 * CONTEXT, 0)
    (lease,) = device["leases"]
    assert [lease[name] for name in ("stage", "pid", "budget_bytes", "use_bytes")] == [
        NASTY,
        os.getpid(),
        10 * GiB,
        2 * GiB + CONTEXT,
    ]
    assert [(one["pid"], one["bytes"]) for one in device["other_processes"]] == [(busy.pid, GiB + CONTEXT)]
    assert [(one["stage"], one["budget_bytes"]) for one in status["queue"]] == [("patient", None)]

    shown = cli("status").stdout
    assert re.search(r"\[red\]\\x1b.*10 GiB +2\.29 GiB +running", shown) and re.search("patient .*whole GPU", shown)
    assert "\x1b" not in shown and "hunter2" not in shown + json.dumps(status)


def test_status_names_unowned_memory_with_its_likely_holder_and_the_stage_that_left_it(gpu, stranger):
    parent = stranger("2GiB")
    child = parent("__import__('os').fork() or __import__('sys').stdin.read() or __import__('os')._exit(0)")
    parent.kill()
    parent.wait()
    gpu.set(leak_bytes="all")
    with pytest.raises(vacate.MemoryNotReleasedError):
        vacate.stage(hold, release_timeout=0)("1GiB")
    shown = cli("status").stdout
    parent.communicate()
    assert "3.59 GiB is in use with no listed owner" in shown and f"(pid {child})" in shown
    assert "Stage 'hold' was not seen to give its memory back" in shown


def test_status_says_when_there_is_no_gpu_or_no_reading_and_makes_no_files(machine, program, tmp_path):
    assert "No GPU" in cli("status").stdout
    machine(gpu_lost=1)
    done = cli("status")
    assert done.returncode == 1 and "unknown of unknown in use" in done.stdout and not (tmp_path / "runtime").exists()
    watching = program([*VACATE, "status", "--watch", "--json"])
    assert json.loads(watching.stdout.readline())["time"] < json.loads(watching.stdout.readline())["time"]


def test_the_service_shows_the_machine_with_names_as_text(busy, gpu, serve):
    url, uuid = serve(), gpu.devices[0].uuid
    assert url.startswith("http://127.0.0.1:") and get(f"{url}/healthz") == (200, "ok\n")
    metrics = scrape(url)
    assert (metrics["vacate_gpu_used_bytes", uuid], metrics["vacate_queue_length",]) == (3 * GiB + 2 * CONTEXT, 1)
    ((label, use),) = [(key[1], value) for key, value in metrics.items() if key[0] == "vacate_lease_use_bytes"]
    assert label.startswith('<img src=x onerror="') and use == 2 * GiB + CONTEXT
    assert json.loads(get(f"{url}/v1/status")[1])["queue"][0]["stage"] == "patient"
    assert get(f"{url}/../etc/passwd")[0] == 404 and "hunter2" not in get(f"{url}/metrics")[1]


def test_stages_that_ended_while_it_was_down_or_between_scrapes_count_and_labels_stay_bounded(gpu, serve, tmp_path):
    for number in range(30):
        vacate.stage(hold, name=f"{number}" * 500)("1GiB")
    url = serve()
    cli("exec", "--gpus", "0", "true")
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "runtime").rglob("*")}
    metrics = scrape(url)
    assert [metrics["vacate_stages_total", verdict] for verdict in ("released", "no_gpu", "held")] == [30, 1, 0]
    assert metrics["vacate_stage_release_seconds_count",] == 30
    assert metrics["vacate_stage_gpu_peak_bytes_sum",] == 30 * (GiB + CONTEXT)
    names = [key[1] for key in metrics if key[0] == "vacate_recent_gpu_peak_bytes"]
    assert (len(names), max(map(len, names))) == (20, 100)
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path / "runtime").rglob("*")}


@pytest.mark.parametrize(
    ("content", "count"), [("{", 1), ('{"format": 1, "verdicts": []}', 1), ('{"format": 2}', None)]
)
def test_damaged_totals_start_again_and_newer_ones_are_left_alone(tmp_path, content, count):
    vacate.stage(abs)(1)
    Path(tmp_path, "runtime/history/totals.json").write_text(content)
    assert vacate.stage(abs)(-1) == 1
    assert (json.loads(cli("status", "--json").stdout)["verdicts"] or {}).get("no_gpu") == count


def test_neither_a_stalled_client_nor_a_hung_driver_hangs_the_service(gpu, serve):
    url, used = serve(), ("vacate_gpu_used_bytes", gpu.devices[0].uuid)
    with socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(url).port)) as stalled:
        stalled.sendall(b"GET /met")
        assert scrape(url)[used] == 0
        gpu.set(nvml_hangs=1)
        wait_for(lambda: get(f"{url}/healthz")[0] == 503)
        assert "answer" in get(f"{url}/healthz")[1]
        assert scrape(url)["vacate_healthy",] == 0 and used not in scrape(url)
        gpu.set(nvml_hangs=0)
        wait_for(lambda: get(f"{url}/healthz")[0] == 200)


def test_leases_that_cannot_be_read_are_unknown_and_not_zero(gpu, serve, tmp_path):
    (tmp_path / "runtime").mkdir()
    (tmp_path / "runtime/leases").touch()
    url = serve()
    assert get(f"{url}/healthz")[0] == 503 and not {"vacate_queue_length", "vacate_leases"} & {
        key[0] for key in scrape(url)
    }
    assert "Nobody is waiting" not in cli("status").stdout


def test_a_port_that_is_taken_is_bad_usage(serve):
    done = cli("serve", "--port", urllib.parse.urlsplit(serve()).port)
    assert done.returncode == 2 and "Choose another" in done.stderr


def test_every_route_answers_a_head_request_with_no_body(gpu, serve):
    port = urllib.parse.urlsplit(serve()).port
    for route in ("/metrics", "/healthz", "/v1/status"):
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.sendall(f"HEAD {route} HTTP/1.0\r\n\r\n".encode())
            head, _, body = client.makefile("rb").read().partition(b"\r\n\r\n")
        assert (head.split()[1], body) == (b"200", b"")


def test_mig_instances_that_the_service_may_not_see_raise_no_alert_and_are_shown_once_it_may(machine, serve):
    rig = machine(gpus=2, mig=True, hide_instances=1)
    url = serve()
    assert get(f"{url}/healthz")[0] == 200 and "MIG is on" in cli("status").stdout
    assert not [name for name, *_ in scrape(url) if name == "vacate_gpu_used_bytes"]
    rig.set(hide_instances=0)
    wait_for(lambda: len([name for name, *_ in scrape(url) if name == "vacate_gpu_used_bytes"]) == 2)


@pytest.mark.parametrize(("cheap_seconds", "lets_go"), [(60, True), (0, False)])
def test_the_service_lets_go_of_the_driver_between_looks_unless_attaching_is_slow(gpu, cheap_seconds, lets_go):
    script = f"""
        import pynvml, time, threading
        from vacate._machine import server
        from vacate_monitors import drivers
        server._CHEAP_SECONDS, pauses = {cheap_seconds}, threading.Semaphore(0)
        time.sleep = lambda _: (print(pynvml._nvmlLib_refcount == 0), pauses.release(), threading.Event().wait())
        server.Server("127.0.0.1", 0, drivers.system())
        pauses.acquire()
    """
    assert python(script) == f"{lets_go}\n"
