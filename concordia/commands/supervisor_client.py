"""The launcher's handle on its supervisor process. See supervisor_process.py for the other end."""

import json
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from concordia.commands.child import Child
from concordia.commands.state import DefaultState, Ending
from concordia.commands.supervisor_process import MAX_MESSAGE_BYTES, run_supervisor
from concordia.events import Events
from concordia.liveness import ProcessStopped, describe_exit, wait_until_readable
from concordia.settings import SettingError, Settings


class SupervisorClient:
    """A supervisor that has died or is stopped is given up, and the next attempt gets a new one."""

    def __init__(
        self, settings: Settings, events: Events, state: DefaultState, child: Child
    ) -> None:
        self._settings, self._events, self._state, self._child = settings, events, state, child
        self._channel: socket.socket | None = None
        self.pid = 0  # while there is no supervisor
        events.listeners.append(self._forward_event)

    def start_process(self) -> None:
        """Does nothing if it is running. Raises SettingError if it cannot start."""
        if self._channel:
            return
        channel, peer_channel = socket.socketpair(type=socket.SOCK_SEQPACKET)
        launcher_pid = os.getpid()
        with peer_channel:
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    channel.close()
                    self._child.release_descriptors(keep_files=False)
                    self._events.listeners.clear()
                    run_supervisor(
                        peer_channel, launcher_pid, self._settings, self._events, self._state
                    )
                    os._exit(0)
                finally:
                    os._exit(1)
        self._channel = channel
        self._child.exit_callbacks[self.pid] = self._report_exit
        self._send_request("initialize")

    def start_attempt(self) -> tuple[str, str]:
        """The socket names for shims and for control, or empty ones if the supervisor is lost."""
        reply = self._send_request("start_attempt")
        return reply.get("address", ""), reply.get("control", "")

    def watch_command(self, pid: int) -> None:
        self._send_request("watch_command", pid=pid)

    def get_failures(self) -> tuple[int, str | None]:
        """The count of failed GPU processes, and why the watchdog ended the command, if it did."""
        reply = self._send_request("get_failures")
        return reply.get("count", 0), reply.get("kill_reason")

    def end_attempt(self) -> None:
        self._send_request("end_attempt")

    def finish_run(self, ending: Ending) -> None:
        """Waits for the supervisor to exit, unless it stays for processes that the command left."""
        reply = self._send_request("finish_run", ending=ending)
        if reply.get("is_exiting"):
            os.waitpid(self.pid, 0)
        elif not reply and not self._state.marker.find_processes():
            self._state.release(ending)

    def _send_request(self, request: str, **fields: object) -> dict[str, Any]:
        """The reply is empty if the supervisor is lost."""
        if not self._channel:
            return {}
        try:
            self._channel.send(json.dumps({"request": request, **fields}).encode())
            wait_until_readable(self._channel, self.pid)
            reply: dict[str, Any] = json.loads(self._channel.recv(MAX_MESSAGE_BYTES))
        except (OSError, ValueError, ProcessStopped):
            self._close_channel()
            return {}
        if "error" in reply:
            raise SettingError(reply["error"])
        return reply

    def _forward_event(self, record: Mapping[str, Any]) -> None:
        """The supervisor's metrics count the launcher's events too."""
        if self._channel:
            with suppress(OSError):
                self._channel.send(json.dumps({"event": record}).encode(), socket.MSG_DONTWAIT)

    def _report_exit(self, pid: int, returncode: int) -> None:
        if pid == self.pid:
            self._close_channel()
        self._events.emit("unprotected", reason=f"the supervisor {describe_exit(returncode)}")

    def _close_channel(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel, self.pid = None, 0
