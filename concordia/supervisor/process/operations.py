"""Operator commands on a process. Each blocks its caller, and can raise RequestRejectedError."""

import threading
import time
from collections.abc import Callable
from queue import Empty

from concordia.control import OPERATION_TIMEOUT, Operation
from concordia.errors import RequestRejectedError
from concordia.supervisor.checkpoint.barriers import BarrierScheduler
from concordia.supervisor.checkpoint.bounded_log import LOG_FULL_REASON
from concordia.supervisor.process.command_channel import CommandChannel
from concordia.supervisor.process.pauses import Pauses
from concordia.supervisor.shim import Shim
from interpose.protocol import NO_DEVICE, Kind, Message, State

_CHECKPOINT_TIMEOUT = OPERATION_TIMEOUT / 2


class Operations:
    def __init__(
        self, shim: Shim, scheduler: BarrierScheduler, pauses: Pauses, wake: Callable[[], None]
    ) -> None:
        self._shim, self._scheduler, self._pauses, self._wake = shim, scheduler, pauses, wake
        self._lock = threading.Lock()
        self._channel = CommandChannel(shim, shim.send_command, self._receive_result)

    def execute(self, operation: Operation, device: int | None = None) -> None:
        with self._lock:
            if self._pauses.is_paused:
                if operation != "resume":
                    raise self._shim.create_error("it is paused")
                if device is not None:
                    raise self._shim.create_error(
                        "it is paused, and only a suspended process can change GPU"
                    )
                self._pauses.resume()
                return
            is_suspended = self._shim.state == State.SUSPENDED
            if not self._shim.is_protecting:
                raise self._shim.create_error(f"it is unprotected: {self._shim.reason}")
            if is_suspended != (operation == "resume"):
                raise self._shim.create_error(
                    "it is suspended" if is_suspended else "it is not suspended or paused"
                )
            if self._shim.level == "step retry" and operation in ("checkpoint", "suspend"):
                raise self._shim.create_error(
                    "under step retry no checkpoint holds its KV: use the engine's own sleep mode"
                )
            match operation:
                case "inject" | "inject-memory-loss":
                    self._channel.execute_command(Kind.INJECT, loses_memory=operation != "inject")
                case "checkpoint":
                    self._checkpoint()
                case "pause":
                    self._pauses.pause()
                case "suspend":
                    self._suspend()
                case "resume":
                    self._channel.execute_command(
                        Kind.RESUME, device=NO_DEVICE if device is None else device
                    )
                    self._wake()

    def _receive_result(self) -> Message:
        try:
            result = self._shim.command_results.get(timeout=_CHECKPOINT_TIMEOUT)
        except Empty:
            reason = "it does not answer, but may still execute the command"
            raise self._shim.create_error(reason) from None
        if result is None:
            raise self._shim.create_error("it has ended")
        return result

    def _checkpoint(self) -> None:
        start = self._scheduler.requested_until = time.monotonic()
        self._wake()
        while self._scheduler.saved_until < start or self._scheduler.is_commit_pending:
            if not self._shim.is_protecting:
                raise self._shim.create_error(f"it is unprotected: {self._shim.reason}")
            if self._scheduler.log.full_at > start:
                raise self._shim.create_error(LOG_FULL_REASON)
            if time.monotonic() - start > _CHECKPOINT_TIMEOUT:
                self._scheduler.requested_until = 0
                raise self._shim.create_error(
                    "the checkpoint timed out: is a capture open, or a kernel hung?"
                )
            time.sleep(0.002)

    def _suspend(self) -> None:
        self._checkpoint()  # while it still runs, so that the second has few dirty pages
        try:
            self._channel.execute_command(Kind.HOLD)
            self._checkpoint()
            self._channel.execute_command(Kind.SUSPEND)
        except RequestRejectedError:
            self._channel.send_command(Kind.RESUME, device=NO_DEVICE)
            raise
