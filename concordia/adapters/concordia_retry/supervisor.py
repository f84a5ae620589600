"""Requests to concordia-run's control socket. concordia/control.py describes the protocol."""

import json
import os
import socket
from contextlib import suppress
from typing import Any

_CONTROL_VARIABLE = "CONCORDIA_CONTROL"
_STATUS_TIMEOUT_SECONDS = 5.0

# The GPU processes that this process's events concern, if they are not this process itself.
worker_pids: list[int] = []


def is_available() -> bool:
    return _CONTROL_VARIABLE in os.environ


def _send_request(connection: socket.socket, request: dict[str, Any]) -> None:
    connection.connect("\0" + os.environ[_CONTROL_VARIABLE])
    connection.sendall(json.dumps(request).encode() + b"\n")


def report_event(event: str, **fields: object) -> None:
    """Never blocks: the event is dropped if the supervisor is gone or its backlog is full."""
    with suppress(OSError, KeyError), socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        request = {"request": "report", "event": event, "fields": fields}
        _send_request(connection, request | {"worker_pids": worker_pids})


def list_gpu_pids() -> set[int]:
    """The processes whose GPU memory the supervisor still holds. Empty if it does not answer."""
    with suppress(OSError, KeyError, ValueError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_STATUS_TIMEOUT_SECONDS)
        _send_request(connection, {"request": "status"})
        with connection.makefile("rb") as stream:
            return {process["pid"] for process in json.loads(stream.readline())["processes"]}
    return set()
