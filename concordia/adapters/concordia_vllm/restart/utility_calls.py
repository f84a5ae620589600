"""The utility calls whose effect a new engine would not have."""

from .errors import RestartRefusedError

WAKE_CALLS = ("resume_scheduler", "wake_up")
_STATELESS_CALLS = frozenset(
    (
        *("check_health_generate", "compute_weight_checksums", "execute_dummy_batch"),
        *("get_supported_tasks", "get_weight_version", "checkpoint_state", "profile"),
        *("is_scheduler_paused", "is_sleeping", "list_loras", "save_sharded_state"),
        *("reset_encoder_cache", "reset_mm_cache", "reset_prefix_cache"),
    )
)


class CallTracker:
    def __init__(self) -> None:
        self._refusal_reasons: dict[str, str] = {}  # by the call that removes them
        self.pause_count = 0  # of calls that pause the engine or put it to sleep

    @property
    def is_paused(self) -> bool:
        return not self._refusal_reasons.keys().isdisjoint(WAKE_CALLS)

    def record_call(self, method: str) -> None:
        """Call before the engine gets it, since the engine may die before it replies."""
        if method in ("pause_scheduler", "pause_generation"):
            self._refusal_reasons["resume_scheduler"] = "the engine was paused"
            self.pause_count += 1
        elif method == "sleep":
            self._refusal_reasons["wake_up"] = "the engine was asleep"
            self.pause_count += 1
        elif method not in _STATELESS_CALLS and not method.endswith(("_lora", *WAKE_CALLS)):
            self._refusal_reasons[""] = f"a call of {method} may have changed its weights or state"

    def record_awake(self, pause_count: int) -> None:
        """Call if `is_sleeping` returned False. `pause_count` is from before that call."""
        if pause_count == self.pause_count:
            for method in WAKE_CALLS:
                self._refusal_reasons.pop(method, None)

    def check_restart(self) -> None:
        for reason in self._refusal_reasons.values():
            raise RestartRefusedError(reason)
