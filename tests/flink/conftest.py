"""A real Flink job server and a pool of SDK processes, all on loopback. `make test-flink` fetches the jars."""

import contextlib
import ipaddress
import os
import subprocess
import sys

import psutil
import pytest

from support import free_port, wait_for, write

# The job server runs each job on a Flink cluster inside its own JVM.
FLINK_SETTINGS = """
    jobmanager.bind-host: localhost
    taskmanager.bind-host: localhost
    taskmanager.host: localhost
    rest.bind-address: localhost
    rest.bind-port: 0
    taskmanager.memory.network.min: 64mb
    taskmanager.memory.network.max: 64mb
"""
SDK_POOL = """
    import concurrent.futures, sys, grpc
    from apache_beam.portability.api import beam_fn_api_pb2_grpc
    from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer

    server = grpc.server(concurrent.futures.ThreadPoolExecutor(8))
    pool = BeamFnExternalWorkerPoolServicer(use_process=True)
    beam_fn_api_pb2_grpc.add_BeamFnExternalWorkerPoolServicer_to_server(pool, server)
    print(server.add_insecure_port("localhost:0"), flush=True)
    server.start()
    server.wait_for_termination()
"""
OPENED = ["java.lang", "java.util", "java.nio", "java.net", "sun.nio.ch", "java.util.concurrent"]


def listening(process):
    return [one.laddr for one in psutil.Process(process.pid).net_connections("tcp") if one.status == "LISTEN"]


@contextlib.contextmanager
def started(command, **options):
    """A process of ours, which is ended with its descendants."""
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


@pytest.fixture
def flink(gpu, tmp_path):
    """Beam's flags for running on it. Its `exposed()` lists sockets that listen beyond loopback."""
    port = free_port()
    write(tmp_path / "flink/flink-conf.yaml", FLINK_SETTINGS)
    shim = tmp_path / "loopback.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, f"{os.path.dirname(__file__)}/loopback.c"], check=True)
    java = [
        *("env", f"LD_PRELOAD={shim}"),
        *("java", "-Xmx2g", "-XX:TieredStopAtLevel=1", f"-Djava.io.tmpdir={tmp_path / 'tmp'}"),
        *(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in OPENED),
        *("-Dorg.slf4j.simpleLogger.defaultLogLevel=error", "-cp", f"{os.environ['FLINK_JARS']}/*"),
        *("org.apache.beam.runners.flink.FlinkJobServerDriver", "--job-host=localhost", f"--job-port={port}"),
        *("--artifact-port=0", "--expansion-port=-1", f"--artifacts-dir={tmp_path / 'artifacts'}"),
        f"--flink-conf-dir={tmp_path / 'flink'}",
    ]
    os.environ["PYTHONPATH"] += f":{os.path.dirname(__file__)}"  # restored with the simulated machine
    pool_command = [sys.executable, write(tmp_path / "pool.py", SDK_POOL)]
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"  # the pool starts whatever `python` is
    with (
        started(java) as server,
        started(pool_command, stdout=subprocess.PIPE, env=os.environ | {"PATH": path}) as pool,
    ):
        wait_for(lambda: server.poll() is not None or port in [one.port for one in listening(server)], "the job server")

        class Flags(list):
            def exposed(self):
                found = [*listening(server), *listening(pool)]
                return [one for one in found if not ipaddress.ip_address(one.ip.removeprefix("::ffff:")).is_loopback]

        yield Flags(
            [
                *("--runner=PortableRunner", f"--job_endpoint=localhost:{port}", "--parallelism=2"),
                *("--environment_type=EXTERNAL", f"--environment_config=localhost:{int(pool.stdout.readline())}"),
                *("--sdk_worker_parallelism=2", "--sdk_location=container"),
            ]
        )
