"""Decides how soon a gap is closed."""

_MAX_CREDIT = 2.0  # seconds
_MAX_CHARGE = 0.25  # a longer attempt saves much memory, as the next checkpoint would have had to
_SHARE = 0.04  # of the run, for gaps that keep opening


class GapPolicy:
    """While there is credit, a hole in the journal is closed at once, and the program waits for it.

    Attempts use credit, and only protected time earns it, so a gap that reopens after every
    checkpoint soon has none. Any gap is closed once no work has prolonged it for a quiet period.
    """

    def __init__(self) -> None:
        self._credit = _MAX_CREDIT
        self._protected_seconds = 0.0

    @property
    def has_credit(self) -> bool:
        return self._credit > 0

    def record_protected_time(self, total_seconds: float) -> None:
        earned = (total_seconds - self._protected_seconds) * _SHARE
        self._credit = min(_MAX_CREDIT, self._credit + earned)
        self._protected_seconds = total_seconds

    def record_attempt(self, seconds: float) -> None:
        self._credit = max(-_MAX_CHARGE, self._credit - min(seconds, _MAX_CHARGE))

    def get_due_time(self, gap_time: float, has_hole: bool, checkpoint_cost: float) -> float:
        """`gap_time` is when work last opened or prolonged the gap."""
        return gap_time + (0 if has_hole and self.has_credit else checkpoint_cost / _SHARE)
