"""Tracks a process's faults and recoveries, and emits their events."""

import time
from collections import deque
from collections.abc import Callable
from uuid import UUID

from concordia.engine.messages import Reply
from concordia.events import SILENT_CORRUPTION
from concordia.supervisor.shim import Shim
from interpose.protocol import (
    PHASE_NAMES,
    Kind,
    Message,
)

_CORRUPTION_PREFIX = "silent corruption in "
_RATE_WINDOW = 60  # seconds over which `max_recoveries` applies


class RecoveryState:
    """Only the dispatcher thread changes it."""

    def __init__(
        self, shim: Shim, max_recoveries: int, get_gpu: Callable[[], bytes | None]
    ) -> None:
        self._shim, self._max_recoveries, self._get_gpu = shim, max_recoveries, get_gpu
        self.recovery_count = 0
        self.is_recovering = self.was_refused = False
        self.restore_reply: Reply | None = None  # None if the last restore failed
        self._fault_times: deque[float] = deque()
        self._last_error = ""

    def check_fault_rate(self) -> None:
        """Counts one fault, and disables protection if that exceeds `max_recoveries`."""
        times = self._fault_times
        times.append(time.monotonic())
        while times[0] < times[-1] - _RATE_WINDOW:
            times.popleft()
        if len(times) > self._max_recoveries:
            reason = f"there were more than {self._max_recoveries} faults in a minute"
            self._shim.disable_protection(reason)

    def reset_fault_rate(self) -> None:
        """Any thread may call it."""
        self._fault_times = deque()

    def handle_message(self, message: Message) -> None:
        emit = self._shim.emit
        match message.kind:
            case Kind.FAULT:
                error, call = message.error, message.call
                if call.startswith(
                    _CORRUPTION_PREFIX
                ):  # the error is from `concordia_start_repair`
                    error, call = SILENT_CORRUPTION, call.removeprefix(_CORRUPTION_PREFIX)
                self._last_error, self.is_recovering = error, True
                gpu = (uuid := self._get_gpu()) and f"GPU-{UUID(bytes=uuid)}"
                emit("fault", error=error, call=call, gpu=gpu, injected=bool(message.is_injected))
            case Kind.RECOVERED:
                self.recovery_count += 1
                self.is_recovering = False
                self._emit_report("recovered", message, replayed=message.replayed_count)
            case Kind.RESUMED:
                self._emit_report("resumed", message)
            case Kind.REFUSED:
                self.was_refused = True
                kernel = message.kernel or None
                emit("refused", error=self._last_error, reason=message.reason, kernel=kernel)
            case Kind.RETRIED:
                emit(
                    "retried",
                    total_ms=round(message.duration_ns / 1e6, 3),
                    request_count=message.request_count,
                    damaged_block_count=message.damaged_block_count,
                )

    def _emit_report(self, event: str, report: Message, **fields: int) -> None:
        durations = zip(PHASE_NAMES, report.phases_ns, strict=True)
        phases = {name: round(duration_ns / 1e6, 3) for name, duration_ns in durations}
        if reply := self.restore_reply:
            fields |= {"restored_bytes": reply.restored_bytes, "checkpoint": reply.checkpoint}
        self._shim.emit(event, total_ms=round(sum(phases.values()), 3), phases=phases, **fields)
