"""The open streaming-input sessions, whose context only the engine has."""

from typing import Any

from .errors import RestartRefusedError


class SessionTracker:
    def __init__(self) -> None:
        # By session id: its chunks that have not finished, plus one until its input ends.
        self._input_counts: dict[str, int] = {}

    def is_session_input(self, request: Any) -> bool:
        return request.resumable or request.request_id in self._input_counts

    def record_input(self, request: Any) -> None:
        self._add_inputs(request.request_id, 1 if request.resumable else -1)

    def record_outputs(self, outputs: list[Any]) -> None:
        for output in outputs if self._input_counts else ():
            if output.finish_reason is not None and output.request_id in self._input_counts:
                self._add_inputs(output.request_id, -1)

    def remove_session(self, request_id: str) -> None:
        self._input_counts.pop(request_id, None)

    def check_restart(self) -> None:
        if self._input_counts:
            raise RestartRefusedError("a streaming-input session was open")

    def _add_inputs(self, request_id: str, count: int) -> None:
        counts = self._input_counts
        counts[request_id] = counts.get(request_id, 1) + count
        if not counts[request_id]:
            del counts[request_id]
