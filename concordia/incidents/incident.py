"""One incident's fields, and its summary for people."""

from dataclasses import dataclass, field
from typing import Literal

from concordia.events import SILENT_CORRUPTION
from concordia.liveness import describe_exit

Outcome = Literal["recovered", "refused", "restarted", "lost", "unknown"]


@dataclass
class Incident:
    """Holds no prompt text. A field that is None is not known."""

    time: float
    pid: int | None
    error: str | None = None  # None for the death of a server's engine
    call: str | None = None
    exit_code: int | None = None
    injected: bool = False
    gpu: str | None = None
    xids: list[int] | None = None
    kernel: str | None = None
    request_count: int | None = None
    request_ids: list[str] = field(default_factory=list)
    isolated_request_id: str | None = None
    restored_bytes: int | None = None
    damaged_block_count: int | None = None
    outcome: Outcome = "unknown"
    reason: str | None = None
    total_ms: float | None = None

    def summarize(self) -> str:
        sentences = [self._describe_cause(), *self._describe_damage(), self._describe_outcome()]
        if self.isolated_request_id is not None:
            sentences.append(f"Request {self.isolated_request_id} was the cause, and failed")
        return " ".join(f"{sentence}." for sentence in sentences)

    def _describe_cause(self) -> str:
        if self.error is None:
            return f"The server's engine {describe_exit(self.exit_code or 0)}"
        if self.error == SILENT_CORRUPTION:
            return f"A background check found corruption in {self.call}, on {self.gpu or 'the GPU'}"
        parts = [
            f"{'An injected' if self.injected else 'A'} GPU fault, {self.error},",
            f"in kernel {self.kernel}" if self.kernel else "",
            f"hit {self.gpu}" if self.gpu else "occurred",
            f"(Xid {', '.join(map(str, self.xids))})" if self.xids else "",
        ]
        return " ".join(filter(None, parts))

    def _describe_damage(self) -> list[str]:
        counts = {
            "Requests in flight": self.request_count,
            "Bytes restored": self.restored_bytes,
            "KV blocks damaged": self.damaged_block_count,
        }
        return [f"{name}: {count:,}" for name, count in counts.items() if count is not None]

    def _describe_outcome(self) -> str:
        return {
            "recovered": f"The process recovered in {self.total_ms or 0:,.0f} ms",
            "refused": f"The recovery was refused: {self.reason}",
            "restarted": f"A new engine took over in {(self.total_ms or 0) / 1e3:.1f} s",
            "lost": f"No engine took over: {self.reason}",
            "unknown": "The outcome is unknown",
        }[self.outcome]
