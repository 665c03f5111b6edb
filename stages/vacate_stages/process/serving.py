"""Keep a server running in a session's worker. The worker fails as soon as the server ends unasked."""

import contextlib
import http.client
import inspect
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping

import psutil

from vacate_monitors import processes

from ..limits import oom_detection
from ..transport.failures import ReportedError
from . import command, jobs, worker

PORT, HOST = "{port}", "127.0.0.1"
_POLL_SECONDS, _ANSWER_SECONDS = 0.05, 10.0
_STOPPING_SECONDS = 10.0

Ready = str | Callable[..., object]


class RunningServer:
    def __init__(self, argv: list[str], env: Mapping[str, str], ready: Ready) -> None:
        """Returns once the server is ready. `env` has those of the stage's variables that are to get the port."""
        with socket.create_server((HOST, 0)) as spare:
            port = spare.getsockname()[1]
        self.port = port if any(PORT in text for text in (*argv, *env.values())) else None
        self._is_ready = self._is_stopping = False
        self._ending = threading.Lock()
        argv = [text.replace(PORT, str(port)) for text in argv]
        env = {name: text.replace(PORT, str(port)) for name, text in env.items()}
        self._process = command.start(argv, env, stdout=2)  # one log, so that its last lines are in order
        threading.Thread(target=self._watch, name="vacate-server", daemon=True).start()
        worker.before_leaving(self._stop)
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = "*"  # for a `ready` function; the server has its own copy
        while not self._answers(ready):
            time.sleep(_POLL_SECONDS)
        self._is_ready = True

    def _answers(self, ready: Ready) -> bool:
        with contextlib.suppress(OSError, http.client.HTTPException):
            if self.port:  # this also spares `ready` a closed port, for which not every client raises an OSError
                self._check_port()
            if isinstance(ready, str):
                with contextlib.closing(http.client.HTTPConnection(HOST, self.port, _ANSWER_SECONDS)) as connection:
                    connection.request("GET", ready)
                    return connection.getresponse().status == http.HTTPStatus.OK
            takes_url = any(one.default is one.empty for one in inspect.signature(ready).parameters.values())
            return bool(jobs.run_to_the_end(ready(url_of(self.port)) if takes_url else ready()))
        return False

    def _check_port(self) -> None:
        """It was free when it was chosen, but another program may have taken it before the server could."""
        for _ in range(2):  # in case ours stops listening in between
            socket.create_connection((HOST, self.port), _ANSWER_SECONDS).close()
            if any(_may_listen(one.pid, self.port) for one in processes.descendants(os.getppid())):
                return
        raise ReportedError(
            "program_crashed",
            f"cannot have port {self.port}, since a program outside its processes listens there. If that took the "
            "port by chance, set retries. A server that a daemon starts, as with `docker run`, cannot be a stage",
            0,
        )

    def _watch(self) -> None:
        code = self._process.wait()
        with self._ending:
            if not self._is_stopping:
                worker.fail_now(self._failure(code))

    def _failure(self, code: int) -> ReportedError:
        if oom_detection.was_noted():
            return ReportedError("no_room", "ran out of GPU memory")
        when = "while it was in use" if self._is_ready else "before it was ready"
        advice = "" if code else ". A server must stay in the foreground"
        return ReportedError("program_crashed", f"{command.how_it_ended(code)} {when}{advice}", code)

    def _stop(self) -> None:
        with self._ending:
            self._is_stopping = True
            found = processes.find(self._process.pid)
        if self._process.returncode is not None or found is None or found.exiting:
            raise self._failure(self._process.wait())
        deadline = time.monotonic() + _STOPPING_SECONDS  # the supervisor ends whatever is left after that
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOPPING_SECONDS)
        # A shell in front of the server passes no signal on.
        left = [one for one in processes.descendants(os.getppid()) if one.pid > 1 and one.pid != os.getpid()]
        for one in filter(processes.still_alive, left):
            with contextlib.suppress(OSError):
                os.kill(one.pid, signal.SIGTERM)
        while any(map(processes.still_alive, left)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 10)


def _may_listen(pid: int, port: int | None) -> bool:
    try:
        sockets = psutil.Process(pid).net_connections("tcp")
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)  # as under sudo
    return any(one.status == psutil.CONN_LISTEN and one.laddr[1] == port for one in sockets)


def url_of(port: int | None) -> str | None:
    return f"http://{HOST}:{port}" if port else None
