"""Chooses the interval between checkpoints."""

from collections import deque
from statistics import median

from concordia.settings import Settings

_MIN_INTERVAL = 0.02
_INITIAL_COST = 0.00125
# A drain slows the program's kernels by 8% while it crosses PCIe at 48 GB/s.
_SECONDS_PER_DRAINED_BYTE = 0.08 / 48e9
_SECONDS_PER_RESCAN = 0.0007  # over half is the GPU's two context switches
_MARGIN = 0.25  # for costs outside the pause: the journal, and the caches that a scan evicts
# A pause that is long enough to show between tokens counts up to twice. A token takes about as long
# as a scan, so that keeps pauses to fewer than one token in a hundred.
_PAUSE_THRESHOLD, _MAX_PAUSE_PENALTY = 0.003, 0.004
_CREDIT = 0.25  # seconds of cost by which a burst may exceed `max_overhead`
_MAX_DEBT_SECONDS = 30.0


class IntervalPolicy:
    """Keeps the cost of checkpoints under the allowed share of the run.

    The interval follows the median cost of the last three checkpoints, so that one expensive
    checkpoint does not cause a long replay. Repeated expensive ones accumulate `_debt`, which
    lengthens the interval until it has decayed.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._costs = deque([_INITIAL_COST] * 3, maxlen=3)
        self._attempt_cost = 0.0  # seconds, summed over the attempts since the last commit
        self._debt = self._debt_updated_at = 0.0

    def record_attempt(self, pause: float, drained_bytes: int = 0, rescan_count: int = 0) -> None:
        penalty = min(max(0, pause - _PAUSE_THRESHOLD), _MAX_PAUSE_PENALTY)
        background_cost = (
            drained_bytes * _SECONDS_PER_DRAINED_BYTE + rescan_count * _SECONDS_PER_RESCAN
        )
        self._attempt_cost += (
            pause + background_cost + max(penalty, _MARGIN * (pause + background_cost))
        )

    def record_commit(
        self, now: float, is_exceptional: bool = False, is_load: bool = False
    ) -> None:
        """An exceptional checkpoint, which ends a gap or was requested, adds no debt.

        One that saves newly loaded data predicts nothing, so it does not affect the interval.
        """
        self.decay_debt(now)
        if is_load:
            self._attempt_cost = 0
            return
        max_debt = _CREDIT + _MAX_DEBT_SECONDS * self._settings.max_overhead
        self._debt = min(max_debt, self._debt + (0 if is_exceptional else self._attempt_cost))
        self._costs.append(self._attempt_cost)
        self._attempt_cost = 0

    def decay_debt(self, now: float) -> None:
        self._debt = max(
            0, self._debt - (now - self._debt_updated_at) * self._settings.max_overhead
        )
        self._debt_updated_at = now

    @property
    def has_credit(self) -> bool:
        return self._debt < _CREDIT

    @property
    def typical_cost(self) -> float:
        return median(self._costs)

    @property
    def interval(self) -> float:
        cost = max(self.typical_cost, self._debt - _CREDIT)
        return self._settings.interval or max(_MIN_INTERVAL, cost / self._settings.max_overhead)
