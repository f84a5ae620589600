"""The HTTP server. It only reads: operations stay on the control socket, which knows its user."""

import errno
import json
import socket
import threading
from contextlib import ExitStack, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Self

from concordia.control import accept_connections
from concordia.events import Events
from concordia.monitor.health import check_health
from concordia.monitor.metrics import Metrics
from concordia.settings import Address, AddressRange, SettingError
from concordia.supervisor import Supervisor

# Clients wait their turn, since more would take descriptors that the supervisor needs for chunks.
_THREADS = 16
_CLIENT_TIMEOUT = 2.0


class Monitor:
    """Answers in background threads while it is entered, and outlasts restarts of the command."""

    def __init__(self, addresses: AddressRange, events: Events) -> None:
        self.supervisor: Supervisor | None = None  # the current attempt's
        self.metrics = Metrics(
            lambda: supervisor.get_status() if (supervisor := self.supervisor) else [],
            lambda: check_health(self.supervisor).healthy,
        )
        events.listeners.append(self.metrics.observe)
        self._closed = threading.Event()
        try:
            self._listener = _listen_on_free_port(addresses)
        except (OSError, TypeError) as error:  # the second is for a host that cannot be encoded
            reason = getattr(error, "strerror", None) or error
            raise SettingError(
                f"CONCORDIA_METRICS: cannot listen on {addresses}: {reason}"
            ) from None
        if len(addresses.ports) > 1:
            port = self._listener.getsockname()[1]
            events.emit("metrics", address=str(Address(addresses.host, port)))

    def __enter__(self) -> Self:
        for _ in range(_THREADS):
            threading.Thread(target=self._serve, name="monitor", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # ends the accepts, which closing would not
        self._listener.close()

    def _serve(self) -> None:
        for connection in accept_connections(self._listener, self._closed):
            # A failed request gets no response, which no probe treats as healthy. The thread must
            # go on, and stderr is the program's.
            with connection, suppress(Exception):
                _Handler(connection, connection.getpeername(), self)  # type: ignore[arg-type]


def _listen(address: Address) -> socket.socket:
    with ExitStack() as cleanup:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        listener = cleanup.enter_context(socket.socket(family))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
        cleanup.pop_all()
    return listener


def _listen_on_free_port(addresses: AddressRange) -> socket.socket:
    for port in addresses.ports[:-1]:
        try:
            return _listen(Address(addresses.host, port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    return _listen(Address(addresses.host, addresses.ports[-1]))


class _Handler(BaseHTTPRequestHandler):
    server: Monitor  # type: ignore[assignment]
    timeout = _CLIENT_TIMEOUT

    def do_GET(self) -> None:
        match self.path.partition("?")[0].rstrip("/"):
            case "/metrics":
                accept = self.headers.get("Accept", "")
                self._reply(HTTPStatus.OK, *self.server.metrics.render(accept))
            case "/health" | "/alive" as path:
                health = check_health(self.server.supervisor)
                good = health.healthy if path == "/health" else health.alive
                body = {"ok": good, "processes": [each._asdict() for each in health.results]}
                status = HTTPStatus.OK if good else HTTPStatus.SERVICE_UNAVAILABLE
                self._reply(status, "application/json", json.dumps(body).encode() + b"\n")
            case _:
                self._reply(
                    HTTPStatus.NOT_FOUND, "text/plain", b"Try /metrics, /health or /alive\n"
                )

    do_HEAD = do_GET

    def version_string(self) -> str:
        return "concordia"

    def log_message(self, *_: object) -> None:
        """Stderr is the program's."""

    def _reply(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
