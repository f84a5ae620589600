"""Pauses and resumes a process, over a socket on which no other command can block them."""

import os
import socket
from contextlib import suppress
from functools import partial

from concordia.errors import RequestRejectedError
from concordia.supervisor.process.command_channel import CommandChannel
from concordia.supervisor.shim import Shim
from interpose.protocol import Kind, Message, receive_message, send_message

_RESULT_TIMEOUT = 10.0


class Pauses:
    """One operation at a time. If the socket closes, the shim resumes by itself."""

    def __init__(self, shim: Shim) -> None:
        self._shim = shim
        self._socket: socket.socket | None = None
        self._channel: CommandChannel | None = None
        self._unsupported_reason = "it has no hooks: start it with CONCORDIA_HOOKS=all"
        self.is_paused = False

    def handle_hooks_ready(self, message: Message) -> None:
        if message.descriptor:
            self._socket = socket.socket(fileno=os.dup(message.descriptor.fd))
            self._socket.settimeout(_RESULT_TIMEOUT)
            self._channel = CommandChannel(
                self._shim,
                partial(send_message, self._socket),
                partial(self._receive_result, self._socket),
            )
        else:
            self._unsupported_reason = f"it has no hooks: {message.reason}"
            self._shim.emit("no_hooks", reason=message.reason)

    def pause(self) -> None:
        channel = self._get_channel()
        try:
            channel.execute_command(Kind.PAUSE)
        except RequestRejectedError:
            channel.send_command(Kind.RESUME)  # in case the shim executes PAUSE after the timeout
            raise
        self.is_paused = True
        self._shim.emit("paused")

    def resume(self) -> None:
        self.is_paused = False
        self._get_channel().execute_command(Kind.RESUME)
        self._shim.emit("unpaused")

    def close(self) -> None:
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _get_channel(self) -> CommandChannel:
        if not self._channel:
            raise self._shim.create_error(self._unsupported_reason)
        return self._channel

    def _receive_result(self, connection: socket.socket) -> Message:
        if result := receive_message(connection):
            return result
        raise self._shim.create_error("it has ended, or its driver does not answer")
