"""torch's CUDA streams on CPU tensors. Queued work runs at seeded random moments, and otherwise
only when something waits for it.
"""

import threading
import time
from collections import deque
from contextlib import contextmanager
from random import Random

import torch


class LazyStreams:
    """Each thread has its own current stream. A `non_blocking` copy is queued on it."""

    def __init__(self, monkeypatch, seed):
        self._random, self._lock, self._thread = Random(seed), threading.RLock(), threading.local()
        self.pinned_bytes = 0
        copy, empty = torch.Tensor.copy_, torch.empty

        def copy_lazily(target, source, non_blocking=False):
            if non_blocking:
                copy(target[:0], source[:0])  # torch validates its arguments at once
                self.get_current_stream().enqueue(lambda: copy(target.data, source))
                return target
            return copy(target, source)

        def allocate(*sizes, pin_memory=False, **options):
            tensor = empty(*sizes, **options)
            with self._lock:
                self.pinned_bytes += pin_memory * tensor.nbytes
            return tensor

        monkeypatch.setattr(torch.Tensor, "copy_", copy_lazily)
        monkeypatch.setattr(torch, "empty", allocate)
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: Stream(self._lock, self._random))
        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        monkeypatch.setattr(torch.cuda, "current_stream", self.get_current_stream)
        monkeypatch.setattr(torch.cuda, "stream", self._use_stream)

    def get_current_stream(self, device=None):
        return vars(self._thread).setdefault("stream", Stream(self._lock, self._random))

    @contextmanager
    def _use_stream(self, stream):
        previous, self._thread.stream = self.get_current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = previous


class Stream:
    def __init__(self, lock, random):
        self._lock, self._random, self._queue, self._finished_count = lock, random, deque(), 0

    def enqueue(self, work):
        with self._lock:
            self._queue.append(work)
            if self._random.random() < 0.3:
                self.synchronize()

    def record_event(self, event):
        """The event covers only the work that is queued by now."""
        with self._lock:
            work_count = self._finished_count + len(self._queue)
        event.finish_work = lambda: self._run_until(work_count)
        return event

    def wait_stream(self, stream):
        self.enqueue(stream.record_event(Event()).finish_work)

    def synchronize(self):
        self.record_event(Event()).finish_work()

    def _run_until(self, work_count):
        with self._lock:
            while self._finished_count < work_count:
                self._queue[0]()
                self._queue.popleft()
                self._finished_count += 1


class Event:
    def __init__(self, blocking=False):
        self.finish_work = lambda: None

    def synchronize(self):
        time.sleep(0.001)  # lets other threads run ahead of the work
        self.finish_work()
