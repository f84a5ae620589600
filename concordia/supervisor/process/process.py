"""One process of the command, as the rest of the supervisor sees it."""

import os
import select
import socket
import time
from collections.abc import Callable

from concordia.control import Operation, Status
from concordia.errors import RequestRejectedError
from concordia.events import Events
from concordia.settings import Settings
from concordia.supervisor.nccl.jobs import Jobs
from concordia.supervisor.process.context import ProcessContext
from concordia.supervisor.process.dispatcher import Dispatcher
from concordia.supervisor.process.reader import MessageReader
from concordia.supervisor.process.recovery_state import RecoveryState
from concordia.supervisor.shim import Shim
from interpose.protocol import (
    State,
)


class Process:
    """Starts the two threads that serve the process: see reader.py and dispatcher.py."""

    def __init__(
        self,
        pid: int,
        request_socket: socket.socket,
        settings: Settings,
        events: Events,
        get_free_log_bytes: Callable[[], int],
        jobs: Jobs,
    ) -> None:
        self.pid = pid
        self._shim = Shim(pid, request_socket, events)
        self._context = ProcessContext(self._shim)
        self.health_probe = self._context.health_probe
        self.recovery = RecoveryState(
            self._shim, settings.max_recoveries, lambda: self.health_probe.gpu
        )
        self._reader = MessageReader(self._context, settings, events, jobs, get_free_log_bytes)
        dispatcher = Dispatcher(self._context, self.recovery)
        self._dispatcher_thread = self._shim.start_thread("dispatcher", dispatcher.run)
        self._reader_thread = self._shim.start_thread("reader", self._reader.run)

    @property
    def is_running(self) -> bool:
        return self._dispatcher_thread.is_alive() or self._shim.is_running_after_abort

    @property
    def has_failed(self) -> bool:
        """Whether it ended other than with status 0, or was left with a dead GPU."""
        disconnect_poller = select.poll()
        disconnect_poller.register(self._shim.request_socket, select.POLLRDHUP)
        if disconnect_poller.poll(0):  # the reader may not have handled that yet
            self._reader_thread.join()
        return (self._reader.has_died and not self._shim.is_aborted) or self.recovery.was_refused

    @property
    def log_bytes(self) -> int:
        """Its use of `log_budget`, by the log and by the journal."""
        protection = self._context.active_protection
        return protection.budget.used_bytes if protection else 0

    def get_status(self) -> Status:
        shim, protection = self._shim, self._context.active_protection
        scheduler = protection.scheduler if protection else None
        saved_until = scheduler.saved_until if scheduler and scheduler.log.has_checkpoint else None
        state = "paused" if self._context.pauses.is_paused else shim.state.name.lower()
        reason = shim.reason or (None if protection else "it has not used the GPU")
        if protection and state == "protected":
            reason = protection.overhead.describe_excess()
        # The log and the counters outlast protection.
        checkpointer = last.checkpointer if (last := self._context.protection) else None
        return Status(
            pid=self.pid,
            command=shim.read_command_line().replace(b"\0", b" ").decode(errors="replace").strip(),
            state=state if protection else "unprotected",  # type: ignore[arg-type]
            reason=reason,
            checkpoint_age=saved_until and time.monotonic() - saved_until,
            log_bytes=checkpointer.log_bytes if checkpointer else 0,
            recoveries=self.recovery.recovery_count,
            engine_pid=protection.checkpointer.engine.pid if protection else None,
            level=shim.level,
            supervisor_pid=os.getpid(),
            journal_bytes=checkpointer.shared_page.journal.resident_bytes if checkpointer else 0,
            state_seconds=shim.get_state_seconds(),
            overhead_seconds=last.overhead.seconds_by_cause if last else {},
            snapshot_bytes=last.overhead.snapshot_bytes if last else 0,
        )

    def operate(self, operation: Operation, device: int | None = None) -> None:
        if not (protection := self._context.protection):
            reason = self.get_status().reason
            raise RequestRejectedError(f"process {self.pid} is unprotected: {reason}")
        protection.operations.execute(operation, device)

    def abort(self, error: BaseException) -> None:
        """A suspended process is left as it is, since its memory exists only in the log."""
        if self._shim.state != State.SUSPENDED:
            self._shim.abort(error)

    def close(self) -> None:
        self._context.pauses.close()
        self._shim.close_sockets()
        self._dispatcher_thread.join()
