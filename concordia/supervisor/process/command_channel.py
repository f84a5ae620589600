"""Sends commands to a shim and matches them with their results."""

from collections.abc import Callable
from typing import Any

from concordia.supervisor.shim import Shim
from interpose.protocol import Message


class CommandChannel:
    """Results arrive in order. One that comes after a timeout is skipped by the next command.

    `receive_result` raises RequestRejectedError on a timeout or a disconnection.
    """

    def __init__(
        self, shim: Shim, send_command: Callable[..., None], receive_result: Callable[[], Message]
    ) -> None:
        self._shim, self._send_command, self._receive_result = shim, send_command, receive_result
        self._pending_count = 0

    def send_command(self, kind: Any, **fields: int) -> None:
        """Does not wait for the result."""
        self._send_command(kind, **fields)
        self._pending_count += 1

    def execute_command(self, kind: Any, **fields: int) -> None:
        """The shim can reject the command, because only it knows its current state."""
        self.send_command(kind, **fields)
        while self._pending_count:
            result = self._receive_result()
            self._pending_count -= 1
        if not result.has_succeeded:
            raise self._shim.create_error(result.reason)
