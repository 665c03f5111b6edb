"""Real orchestrators on loopback, with telemetry off. `make test-orchestrators` builds the environment."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest


@pytest.fixture(autouse=True)
def quiet_systems(monkeypatch, tmp_path):
    settings = {
        "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
        "no_proxy": "127.0.0.1,localhost",
        "USER": "tester",
        "DAGSTER_DISABLE_TELEMETRY": "1",
        "METAFLOW_DEFAULT_DATASTORE": "local",
        "METAFLOW_DEFAULT_METADATA": "local",
        "PREFECT_HOME": str(tmp_path / "prefect"),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
        "SCARF_ANALYTICS": "false",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def service(tmp_path):
    """Starts a command with its output in a file. In the end, it and its descendants are ended."""
    started = []

    def start(*command):
        with (tmp_path / f"service-{len(started)}.log").open("w") as log:
            started.append(psutil.Popen(list(map(str, command)), stdout=log, stderr=subprocess.STDOUT, process_group=0))
        return started[-1]

    yield start
    for process in reversed(started):
        with contextlib.suppress(psutil.NoSuchProcess):
            for one in (process, *process.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    one.kill()
        process.wait()
    for log in sorted(tmp_path.glob("service-*.log")):
        print(log.read_text()[-6000:])
