"""The seconds that a process has spent in each state, by reason."""

import re

MAX_REASON_COUNT = 32  # for each state


def _summarize_reason(reason: str) -> str:
    """Drops the details and numbers, which are unbounded and may hold the program's own text."""
    return re.sub(r"\b\d+\b", "N", re.split(r": |, such as | \(", reason)[0])[:100]


class StateTimes:
    def __init__(self, state: str, reason: str, now: float) -> None:
        self._seconds: dict[str, dict[str, float]] = {}
        self._start_period(state, reason, now)

    def record_change(self, state: str, reason: str, now: float) -> None:
        self._seconds = self.get_seconds(now)
        self._start_period(state, reason, now)

    def get_seconds(self, now: float) -> dict[str, dict[str, float]]:
        seconds = {state: dict(by_reason) for state, by_reason in self._seconds.items()}
        seconds[self._state][self._reason] += now - self._start_time
        return seconds

    def _start_period(self, state: str, reason: str, now: float) -> None:
        by_reason, reason = self._seconds.setdefault(state, {}), _summarize_reason(reason)
        if reason not in by_reason and len(by_reason) >= MAX_REASON_COUNT:
            reason = "other"
        by_reason.setdefault(reason, 0.0)
        self._state, self._reason, self._start_time = state, reason, now
