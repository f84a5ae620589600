"""Divides the host memory budget between one process's log and its journal."""

from collections.abc import Callable

from concordia.settings import Settings
from concordia.supervisor.checkpoint.checkpointer import Checkpointer
from interpose.protocol import MIN_JOURNAL_BYTES


class MemoryBudget:
    """All processes share the budget. A journal's first MIN_JOURNAL_BYTES do not count against it.

    Any thread may use it.
    """

    def __init__(
        self, settings: Settings, checkpointer: Checkpointer, get_free_bytes: Callable[[], int]
    ) -> None:
        self._settings, self._checkpointer = settings, checkpointer
        self._get_free_bytes = get_free_bytes
        self._journal = checkpointer.shared_page.journal

    @property
    def used_bytes(self) -> int:
        return self._checkpointer.log_bytes + self._counted_journal_bytes

    def get_log_limit(self) -> int:
        """Ignores this process's journal, which the next commit empties."""
        return self._get_free_bytes() + self.used_bytes

    def update_journal_limit(self) -> None:
        """Half of the free memory, since the log must be able to hold what the journal uploads."""
        if not self._settings.strict_overhead:
            free_bytes = self._get_free_bytes() + self._counted_journal_bytes
            self._journal.limit_bytes = max(0, free_bytes // 2)

    @property
    def _counted_journal_bytes(self) -> int:
        return max(0, int(self._journal.resident_bytes) - MIN_JOURNAL_BYTES)
