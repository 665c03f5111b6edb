"""The node service. One thread asks the driver, so no request ever waits for it."""

import contextlib
import dataclasses
import json
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from vacate_monitors.drivers import Driver
from vacate_monitors.drivers.readings import Inventory, Reading

from . import metrics, status

_SECONDS_BETWEEN_LOOKS = 0.5
_STALE_AFTER = 3.0
_CHEAP_SECONDS, _HOLD_SECONDS = 0.25, 60.0
_TEXT = "text/plain; charset=utf-8"


class Server(ThreadingWSGIServer):
    request_queue_size = 128

    def __init__(self, host: str, port: int, driver: Driver) -> None:
        self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        super().__init__(address, _Handler)  # type: ignore[arg-type]
        self._latest = time.monotonic(), status.MachineReading(Inventory(problem="NVML has not answered yet"), [])
        self._answered = threading.Event()
        registry = CollectorRegistry()
        registry.register(metrics.StatusCollector(self._status))
        self._metrics = make_wsgi_app(registry)
        self.set_app(self._answer)
        threading.Thread(target=self._keep_looking, args=(driver,), daemon=True).start()
        self._answered.wait(_STALE_AFTER)

    def _keep_looking(self, driver: Driver) -> None:
        hold_until = 0.0
        while True:
            began = time.monotonic()
            try:
                seen = status.look(driver)
            except Exception as error:  # one bad look must not leave the service blind for good
                seen = status.MachineReading(Inventory(problem=f"the driver could not be read: {error!r}"), [])
            self._latest = time.monotonic(), seen
            self._answered.set()
            # An open NVML keeps the driver from being unloaded. But without persistence mode, attaching takes seconds.
            if time.monotonic() - began > _CHEAP_SECONDS:
                hold_until = time.monotonic() + _HOLD_SECONDS
            if time.monotonic() >= hold_until:
                with contextlib.suppress(Exception):
                    driver.close()
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _status(self) -> dict[str, Any]:
        when, seen = self._latest
        if (age := time.monotonic() - when) > _STALE_AFTER:  # old readings are not passed off as current
            silence = f"NVML has not answered for {age:.0f} s"
            devices = [status.DeviceReading(one.device, Reading(error=silence)) for one in seen.devices]
            seen = status.MachineReading(dataclasses.replace(seen.inventory, problem=silence), devices)
        return status.describe(seen)

    def _answer(self, environ: dict[str, Any], start: Callable[..., Any]) -> Iterable[bytes]:
        if environ["REQUEST_METHOD"] == "HEAD":  # Prometheus's app knows only GET
            self._answer(environ | {"REQUEST_METHOD": "GET"}, start)
            return []
        if environ["PATH_INFO"] == "/metrics" or environ["REQUEST_METHOD"] != "GET":
            body: Iterable[bytes] = self._metrics(environ, start)
            return body
        code, kind, text = self._page(environ["PATH_INFO"])
        start(code, [("Content-Type", kind), ("X-Content-Type-Options", "nosniff")])
        return [text.encode(errors="replace")]

    def _page(self, path: str) -> tuple[str, str, str]:
        if path == "/v1/status":
            return "200 OK", "application/json", json.dumps(self._status())
        if path == "/healthz":
            problem = self._status()["problem"]
            return "503 Service Unavailable" if problem else "200 OK", _TEXT, f"{problem or 'ok'}\n"
        return "404 Not Found", _TEXT, "Try /metrics, /healthz or /v1/status.\n"


class _Handler(WSGIRequestHandler):
    timeout = 10  # for a client that stalls

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError, TimeoutError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass
