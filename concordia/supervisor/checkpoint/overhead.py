"""Measures what protection costs one process."""

import threading
import time
from collections import deque

from interpose.protocol import SharedPage

_WINDOW_SECONDS = 10.0


class OverheadMeter:
    """Any thread may use it."""

    def __init__(self, shared_page: SharedPage, max_overhead: float) -> None:
        self._costs, self._max_overhead = shared_page.costs, max_overhead
        self._pause_seconds = {"checkpoints": 0.0, "early_checkpoints": 0.0}
        self._lock = threading.Lock()
        # Each has a time, `seconds_by_cause` and `snapshot_bytes`. Only the first is over
        # _WINDOW_SECONDS old.
        self._samples = deque([(time.monotonic(), self.seconds_by_cause, 0)])

    @property
    def seconds_by_cause(self) -> dict[str, float]:
        costs = self._costs
        return self._pause_seconds | {"waits": costs.wait_ns / 1e9, "copies": costs.copy_ns / 1e9}

    @property
    def snapshot_bytes(self) -> int:
        return int(self._costs.argument_bytes)

    def record_pause(self, seconds: float, is_early: bool) -> None:
        self._pause_seconds["early_checkpoints" if is_early else "checkpoints"] += seconds
        self._take_sample(time.monotonic())

    def describe_excess(self) -> str | None:
        """The recent costs that the checkpoint interval does not bound, if they matter."""
        now = time.monotonic()
        start_time, start_seconds, start_bytes = self._take_sample(now)
        elapsed = max(now - start_time, _WINDOW_SECONDS)
        seconds = {key: each - start_seconds[key] for key, each in self.seconds_by_cause.items()}
        # A thread waits while an early checkpoint pauses its streams, so the two overlap.
        share = (max(seconds["waits"], seconds["early_checkpoints"]) + seconds["copies"]) / elapsed
        costs = []
        if share > self._max_overhead:
            costs.append(f"{share:.1%} of the time for large copies and early checkpoints")
        if megabytes_per_second := round((self.snapshot_bytes - start_bytes) / elapsed / 1e6):
            costs.append(f"{megabytes_per_second:,} MB/s of snapshots of pinned memory")
        return f"it costs {', and '.join(costs)}" if costs else None

    def _take_sample(self, now: float) -> tuple[float, dict[str, float], int]:
        """Returns the sample that starts the window."""
        with self._lock:
            samples = self._samples
            if now - samples[-1][0] >= 1:
                samples.append((now, self.seconds_by_cause, self.snapshot_bytes))
            while len(samples) > 1 and samples[1][0] <= now - _WINDOW_SECONDS:
                samples.popleft()
            return samples[0]
