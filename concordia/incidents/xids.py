"""The driver's Xid error codes. NVML delivers them only to a process that is already listening."""

import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

_WAIT_TIMEOUT_MS = 1000
_MAX_XID_COUNT = 1024


class XidListener:
    def __init__(self) -> None:
        self._xids: deque[tuple[float, str, int]] = deque(maxlen=_MAX_XID_COUNT)
        self._watched_gpus: set[str] = set()
        threading.Thread(target=self._listen, name="xids", daemon=True).start()

    def take_xids(self, gpu: str, start_time: float) -> list[int] | None:
        """Removes and returns the codes of `gpu` since `start_time`. None if NVML cannot tell."""
        if gpu not in self._watched_gpus:
            return None
        taken = [each for each in self._xids.copy() if each[0] >= start_time and each[1] == gpu]
        for each in taken:
            with suppress(ValueError):
                self._xids.remove(each)
        return [xid for _, _, xid in taken]

    def _listen(self) -> None:
        with suppress(Exception):  # an exception in a supervisor thread would end protection
            import pynvml

            pynvml.nvmlInit()
            event_set = pynvml.nvmlEventSetCreate()
            for index in range(pynvml.nvmlDeviceGetCount()):
                with suppress(pynvml.NVMLError):  # not permitted, or not supported
                    device = pynvml.nvmlDeviceGetHandleByIndex(index)
                    event_type = pynvml.nvmlEventTypeXidCriticalError
                    pynvml.nvmlDeviceRegisterEvents(device, event_type, event_set)
                    self._watched_gpus.add(pynvml.nvmlDeviceGetUUID(device))
            while self._watched_gpus:
                with suppress(pynvml.NVMLError_Timeout):
                    event: Any = pynvml.nvmlEventSetWait(event_set, _WAIT_TIMEOUT_MS)
                    gpu = pynvml.nvmlDeviceGetUUID(event.device)
                    self._xids.append((time.time(), gpu, event.eventData))
        self._watched_gpus = set()
