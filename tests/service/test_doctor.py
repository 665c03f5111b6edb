"""`vacate doctor` finds out by trying."""

import getpass
import os
import socket
from pathlib import Path

import pytest

from simgpu import MiB
from support import VIEWS, cli, write
from vacate_monitors import traces
from vacate_stages.scenarios import ONES


def test_with_no_gpu_it_claims_nothing():
    done = cli("doctor")
    assert done.returncode == 0 and "no GPU memory is checked" in done.stdout and "Can prove" not in done.stdout


@pytest.mark.parametrize(
    ("knobs", "code", "finding"),
    [
        ({}, 0, "peaks and budgets are exact"),
        ({"pid_offset": 4_000_000}, 0, "another namespace"),
        ({"hide_processes": 1}, 0, "empty or refused"),
        ({"usage_not_available": 1}, 0, "without their sizes"),
        ({"memory_not_supported": 1}, 0, "Cannot see the device's total"),
        ({"memory_not_supported": 1, "hide_processes": 1}, 1, "outputs would be withheld"),
        ({"version_mismatch": 1}, 1, "reboot"),
        ({"gpu_lost": 1}, 1, "fell off the bus"),
    ],
    ids=str,
)
def test_it_says_what_the_driver_can_prove(gpu, knobs, code, finding):
    gpu.set(**knobs)
    done = cli("doctor")
    assert done.returncode == code and finding in done.stdout and gpu.used() == 0


def test_it_takes_real_memory_times_its_release_and_names_other_users(gpu, stranger):
    other = stranger("1GiB")
    gpu.set(release_lag_ms=300)
    printed = cli("doctor").stdout
    assert 256 * MiB in [event.bytes for event in gpu.events("alloc")]
    assert int(printed.split("It was released ")[1].split()[0]) >= 250  # the lag starts a moment before our clock
    assert f"Process {other.pid} (python" in printed


@pytest.fixture
def only_these(tmp_path):
    """An environment in which `doctor` finds only the frameworks that are named."""

    def env(*names):
        hidden = [name for name in ONES if name not in names]
        write(tmp_path / "site/sitecustomize.py", f"import sys; sys.modules.update(dict.fromkeys({hidden}))")
        return os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}:{os.environ['PYTHONPATH']}"}

    return env


@pytest.mark.parametrize(("view", "frameworks"), [("own", ["tensorflow"]), ("nothing", [])])
def test_a_recording_replays_to_the_same_verdicts_and_has_nothing_personal(gpu, only_these, view, frameworks):
    gpu.set(release_lag_ms=50, **VIEWS[view])
    done = cli("doctor", "--record", "trace.jsonl", env=only_these(*frameworks))
    assert done.returncode == 0, done.stdout
    lines = traces.decode(text := Path("trace.jsonl").read_bytes())
    replayed = traces.replay(lines)
    found = {
        one.scenario.name: (one.verdicts[-1][1].verdict, one.result.verdict, one.result.outcome) for one in replayed
    }
    assert [one.verdicts[-1][1].verdict for one in replayed if one.scenario.name == "siblings"] == ["released"] * 3
    outcomes = dict.fromkeys(["clean exit", "child", "lag", "managed memory", "siblings"], "returned") | {
        "kill": "crashed"
    }
    outcomes |= {f"cap of {name}": "capped" for name in frameworks}
    assert found == {name: ("released", "released", outcome) for name, outcome in outcomes.items()}
    assert lines[0].driver == "570.0.0" and any(isinstance(line, traces.Event) for line in lines)
    assert not any(
        word.encode() in text for word in ("/", gpu.devices[0].uuid, socket.gethostname(), getpass.getuser())
    )


def test_a_recording_that_is_not_released_says_what_went_wrong(gpu, only_these):
    gpu.set(memory_not_supported=1, hide_processes=1)
    done = cli("doctor", "--record", "trace.jsonl", env=only_these())
    assert done.returncode == 1 and "clean exit: returned, unverified" in done.stdout
    assert traces.replay(traces.decode(Path("trace.jsonl").read_bytes()))[0].verdicts[-1][1].verdict == "unverified"


def test_a_recording_overwrites_nothing_and_needs_a_gpu(machine):
    done = cli("doctor", "--record", "trace.jsonl")
    assert done.returncode == 1 and "no usable GPU" in done.stdout and not Path("trace.jsonl").exists()
    machine()
    done = cli("doctor", "--record", write("mine.txt", "precious"))
    assert done.returncode == 1 and "File exists" in done.stdout and Path("mine.txt").read_text() == "precious"
