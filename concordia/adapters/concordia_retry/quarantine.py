"""Remembers isolated requests, so that one that is sent again fails without another fault."""

import time
from abc import ABC, abstractmethod
from typing import Any

QUARANTINE_SECONDS = 600.0


class BaseQuarantine(ABC):
    def __init__(self) -> None:
        self._expiry_times: dict[bytes, float] = {}

    @abstractmethod
    def compute_digest(self, request: Any) -> bytes | None:
        """Covers the parameters too, because they can be the cause with a common prompt."""

    def add_request(self, request: Any) -> None:
        if digest := self.compute_digest(request):
            self._expiry_times[digest] = time.monotonic() + QUARANTINE_SECONDS

    def has_request(self, request: Any) -> bool:
        if not self._expiry_times:
            return False
        now = time.monotonic()
        self._expiry_times = {key: each for key, each in self._expiry_times.items() if each > now}
        return self.compute_digest(request) in self._expiry_times
