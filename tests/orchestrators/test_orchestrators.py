"""Each recipe under its real system: a free GPU for the trainer, a failed task if withheld, and a clean cancel."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from support import ROOT, Gate, alive, free_port, kill, leases, notes, wait_for, write

STEPS = """
    import os, subprocess, simgpu, support, vacate
    HERE = {here!r}

    @vacate.stage(release_timeout=2)
    def preprocess(day: str) -> str:
        support.hold("12GiB")
        if os.path.exists(f"{{HERE}}/hang"):
            daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
            support.Gate(HERE).pass_through([os.getpid(), daemon.pid])
        return day

    @vacate.stage
    def train(features: str) -> int:
        support.note(f"{{HERE}}/trainer", f"{{features}} {{simgpu.Ledger().used()}}")
        return support.hold("12GiB")
"""


def ask(method, url, **body):
    def answer():  # Prefect's server asks its clients to try again while its database is locked.
        response = httpx.request(method, url, json=body or None, timeout=60)
        return response.status_code != httpx.codes.SERVICE_UNAVAILABLE and response

    with contextlib.suppress(httpx.TransportError):
        return wait_for(answer, "the server's answer", 60).raise_for_status().json()


class Command:
    """A system whose run is a command, and which is cancelled as from a terminal."""

    def __init__(self, service, *command):
        self._service, self._command = service, command

    def start(self):
        self._run = self._service(*self._command)

    def succeeded(self):
        return self._run.wait(200) == 0

    def cancel(self):
        kill(self._run.pid, signal.SIGINT)


def dagster(service, monkeypatch):
    monkeypatch.setenv(
        "DAGSTER_HOME", str(Path(write("home/dagster.yaml", "telemetry: {enabled: false}")).parent.absolute())
    )
    return Command(service, "dagster", "job", "execute", "-f", "dagster_job.py")


def metaflow(service, monkeypatch):
    return Command(service, sys.executable, "metaflow_flow.py", "--no-pylint", "run")


class Prefect:
    def __init__(self, service, monkeypatch):
        self._api = f"http://127.0.0.1:{(port := free_port())}/api"
        monkeypatch.setenv("PREFECT_API_URL", self._api)
        monkeypatch.setenv("PREFECT_RUNNER_POLL_FREQUENCY", "1")
        service("prefect", "server", "start", "--host", "127.0.0.1", "--port", port, "--no-ui", "--analytics-off")
        wait_for(lambda: ask("GET", f"{self._api}/health"), "Prefect's server", 200)
        service(sys.executable, "prefect_flow.py")
        (self._deployment,) = wait_for(lambda: ask("POST", f"{self._api}/deployments/filter", limit=1))

    def start(self):
        run = ask("POST", f"{self._api}/deployments/{self._deployment['id']}/create_flow_run", parameters={})
        self._run = f"{self._api}/flow_runs/{run['id']}"

    def succeeded(self):
        ends = {"COMPLETED", "FAILED", "CRASHED", "CANCELLED"}
        return wait_for(lambda: {ask("GET", self._run)["state_type"]} & ends, seconds=200) == {"COMPLETED"}

    def cancel(self):
        ask("POST", f"{self._run}/set_state", state={"type": "CANCELLING"})


class Airflow:
    def __init__(self, service, monkeypatch):
        base = f"http://127.0.0.1:{(port := free_port())}"
        settings = {
            "CORE__DAGS_FOLDER": os.getcwd(),
            "CORE__LOAD_EXAMPLES": "false",
            "CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
            "CORE__PARALLELISM": "1",
            "CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "true",
            "CORE__EXECUTION_API_SERVER_URL": f"{base}/execution/",
            "API__BASE_URL": base,
            "WORKERS__MIN_HEARTBEAT_INTERVAL": "1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"AIRFLOW__{name}", value)
        monkeypatch.setenv("AIRFLOW_HOME", os.path.abspath("../airflow"))
        subprocess.run(["airflow", "db", "migrate"], check=True)
        subprocess.run(["airflow", "dags", "reserialize"], check=True)
        service("airflow", "api-server", "--host", "127.0.0.1", "--port", port, "--workers", 1)
        token = wait_for(lambda: ask("GET", f"{base}/auth/token"), "Airflow's server", 200)["access_token"]
        service("airflow", "scheduler", "--skip-serve-logs")
        self._api = httpx.Client(
            base_url=f"{base}/api/v2/dags/nightly", headers={"Authorization": f"Bearer {token}"}, timeout=60
        )

    def start(self):
        self._run = f"/dagRuns/{self._api.post('/dagRuns', json={'logical_date': None}).json()['dag_run_id']}"

    def succeeded(self):
        ends = {"success", "failed"}
        return wait_for(lambda: {self._api.get(self._run).json()["state"]} & ends, seconds=200) == {"success"}

    def cancel(self):
        self._api.patch(self._run, json={"state": "failed"}).raise_for_status()


SYSTEMS = {"airflow_dag": Airflow, "prefect_flow": Prefect, "dagster_job": dagster, "metaflow_flow": metaflow}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("recipe", SYSTEMS)
def test_a_recipe_keeps_the_promise_under_its_real_system(recipe, gpu, service, monkeypatch):
    shutil.copy(ROOT / f"docs/examples/orchestrators/{recipe}.py", ".")
    write("steps.py", STEPS.format(here=os.getcwd()))
    system = SYSTEMS[recipe](service, monkeypatch)

    gpu.set(release_lag_ms=700)
    system.start()
    assert system.succeeded() and notes("trainer") == ["monday 0"] and not gpu.events("oom")

    gpu.set(hold_release=1)
    system.start()
    assert not system.succeeded() and len(notes("trainer")) == 1
    totals = json.loads(Path(os.environ["VACATE_RUNTIME_DIR"], "history/totals.json").read_text())
    assert totals["verdicts"]["held"] == 1

    gpu.set(hold_release=0)
    write("hang", "")
    system.start()
    pids = Gate(".").news()
    system.cancel()
    assert not system.succeeded()
    wait_for(lambda: not any(map(alive, pids)) and gpu.used() == 0, "the cancelled task's processes to end", 60)
    assert len(notes("trainer")) == 1 and all(state == "abandoned" for _, state in leases() if state != "verifying")


def test_the_recipes_own_steps_run(service):
    shutil.copytree(ROOT / "docs/examples/orchestrators", ".", dirs_exist_ok=True)
    system = metaflow(service, None)
    system.start()
    assert system.succeeded()
