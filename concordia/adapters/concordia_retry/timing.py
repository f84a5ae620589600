"""Times the phases of a retry, up to the output of the first step after it."""

import time

from . import supervisor


class RetryTimer:
    """Between retries, each call does nothing."""

    def __init__(self) -> None:
        self._phases: dict[str, float] | None = None  # milliseconds
        self._phase_start_time, self._token_count = 0.0, 0

    def start(self) -> None:
        self._phases, self._phase_start_time, self._token_count = {}, time.monotonic(), 0

    def cancel(self) -> None:
        self._phases = None

    def end_phase(self, name: str) -> None:
        if self._phases is not None:
            now = time.monotonic()
            self._phases[name] = round((now - self._phase_start_time) * 1e3, 3)
            self._phase_start_time = now

    def record_launch(self, token_count: int) -> None:
        """Call when the host has queued a step."""
        if self._phases is not None and not self._token_count:
            self._token_count = token_count
            self.end_phase("launch")

    def record_output(self) -> None:
        """Call when a step's output has arrived, and no fault is pending."""
        if self._phases is not None and self._token_count:
            self.end_phase("output")
            phases, self._phases = self._phases, None
            supervisor.report_event("retry_timed", phases=phases, token_count=self._token_count)
