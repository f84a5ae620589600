"""The queue from a process's reader thread, and its other threads, to its dispatcher."""

from collections import deque
from queue import Empty, SimpleQueue
from typing import Literal

from interpose.protocol import (
    DrainMode,
    Kind,
    Message,
    SharedPage,
)
from nccl_shim.messages import RankMessage

Item = Message | RankMessage | Literal["wake", "end", "due"]


class Inbox:
    """It also sets `drain_mode`, because the dispatcher may be waiting for a throttled engine."""

    def __init__(self) -> None:
        self.shared_page: SharedPage | None = None  # set after HELLO
        self._queue: SimpleQueue[Item] = SimpleQueue()
        self._unsynced_messages: deque[Message] = deque()
        self.has_pending_fault = False  # a FAULT message is queued

    @property
    def is_engine_synced(self) -> bool:
        """Whether every message that a SYNC_ENGINE must wait for has been handled."""
        return not self._unsynced_messages

    def post(self, item: Item) -> None:
        kind = item.kind if isinstance(item, Message) else None
        if kind == Kind.FAULT:
            self.has_pending_fault = True
        self._queue.put(item)
        if kind != Kind.BARRIER_INSERTED:  # which would unthrottle the drain that it starts
            self._raise_drain_mode(DrainMode.CANCEL if kind == Kind.FAULT else DrainMode.URGENT)

    def post_unsynced(self, message: Message) -> None:
        self._unsynced_messages.append(message)
        self.post(message)

    def take_item(self, timeout: float | None) -> Item:
        """Returns "due" after `timeout` seconds."""
        try:
            return self._queue.get(timeout=timeout)
        except Empty:
            return "due"

    def mark_handled(self, item: Item) -> None:
        if isinstance(item, Message) and item.kind == Kind.FAULT:
            self.has_pending_fault = False  # the next one follows this recovery's replies
        if self._unsynced_messages and self._unsynced_messages[0] is item:
            self._unsynced_messages.popleft()

    def reset_drain_mode(self, has_waiter: bool) -> None:
        assert self.shared_page
        # Set before the queue is checked, so that no concurrent `post` is lost.
        self.shared_page.drain_mode = DrainMode.THROTTLED
        if has_waiter or not self._queue.empty():
            self._raise_drain_mode(DrainMode.URGENT)

    def _raise_drain_mode(self, min_mode: int) -> None:
        if self.shared_page:
            self.shared_page.drain_mode = max(self.shared_page.drain_mode, min_mode)
