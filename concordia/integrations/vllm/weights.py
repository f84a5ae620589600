"""Detects that a running worker's weights are no longer those that it started with."""

from concordia.integrations.engines import get_callers, hash_parameters, observe_method


class WeightMonitor:
    """Create it during a call from the model runner. It hashes again after a possible change."""

    def __init__(self) -> None:
        callers = get_callers()
        self._runner = next(
            (caller for caller in callers if hasattr(type(caller), "get_model")), None
        )
        self.initial_digest = self._compute_digest()
        self._reset_count = 0
        self._is_verified = True
        self.has_changed = False
        for caller in callers:
            for name in ("reload_weights", "apply_model"):
                observe_method(caller, name, self._invalidate)

    def verify_weights(self, reset_count: int) -> bool:
        """Returns whether they are unchanged. `reset_count` counts resets of the prefix cache."""
        if not self.has_changed and (not self._is_verified or reset_count != self._reset_count):
            digest = self._compute_digest()
            self.has_changed = digest is None or digest != self.initial_digest
            self._is_verified, self._reset_count = True, reset_count
        return not self.has_changed

    def _invalidate(self) -> None:
        self._is_verified = False

    def _compute_digest(self) -> str | None:
        return None if self._runner is None else hash_parameters(self._runner.get_model())
