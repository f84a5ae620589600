"""Routes messages between nodes. Their supervisors share a c10d store, whose host coordinates.

Each node has a queue there. A message is a rank and a body; one with no body is a heartbeat. A node
that times out is never readmitted, so a partition ends protection on both of its sides.
"""

import socket
import struct
import threading
import time
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

from concordia.settings import Address
from concordia.supervisor.nccl.router import Deliver, LocalRouter
from nccl_shim.comms import RankId
from nccl_shim.coordinator import MEMBERSHIP_TIMEOUT
from nccl_shim.messages import RankKind, RankMessage

HEARTBEAT_INTERVAL = 0.25
HEARTBEAT_TIMEOUT = 5.0
_HOST = 0  # the number of the node that coordinates
_HEADER = struct.Struct("<II")  # a node and a pid, which together are a rank
_STOP_RECEIVER = b"stop"  # shorter than any message


def _try_listen(address: Address) -> socket.socket | None:
    """The first supervisor to bind the address is the host."""
    try:
        family = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server(address, family=family)
    except OSError:
        return None


class NodeRouter:
    def __init__(self, address: Address, hang_timeout: float | None, deliver: Deliver) -> None:
        self._address, self._deliver = address, deliver
        self._listener = _try_listen(address)
        self._local_router = LocalRouter(hang_timeout, self._route) if self._listener else None
        self._node = _HOST
        self._outbox: SimpleQueue[tuple[int, bytes] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._last_message_times: dict[int, float] = {}  # by node
        self._ranks: set[RankId] = set()  # this node's, or on the host the other nodes'
        self._lost_nodes: set[int] = set()
        self._disable_command: RankMessage | None = None
        self._closed = threading.Event()
        self._flushed, self._release_address = threading.Event(), threading.Event()
        self._is_serving = False
        self._sender = threading.Thread(target=self._run_sender, name="to nodes", daemon=True)
        self._sender.start()
        threading.Thread(
            target=self._monitor_heartbeats, name="node heartbeats", daemon=True
        ).start()

    def send_message(self, rank: RankId, message: RankMessage) -> None:
        if self._local_router:
            self._local_router.send_message(rank, message)
            return
        with self._lock:
            self._ranks.add(rank)
            if self._disable_command:
                self._deliver(rank, self._disable_command)
                return
        self._outbox.put((_HOST, struct.pack("<I", rank) + message.encode()))

    def close(self) -> None:
        """Flushes queued messages first, such as a rank's failure."""
        self._closed.set()
        self._outbox.put(None)
        self._flushed.wait(HEARTBEAT_TIMEOUT if self._last_message_times else 0)
        if self._local_router:
            self._local_router.close()
            # Lets the other nodes fetch the last messages.
            time.sleep(HEARTBEAT_INTERVAL if self._last_message_times else 0)
        self._release_address.set()
        if self._listener:
            self._listener.close()  # unless the store has taken it
            self._sender.join(HEARTBEAT_TIMEOUT if self._is_serving else 0)

    def _route(self, rank: RankId, command: RankMessage) -> None:
        node, pid = divmod(rank, 1 << 32)
        if node == _HOST:
            self._deliver(pid, command)
        else:
            self._outbox.put((node, struct.pack("<I", pid) + command.encode()))

    def _connect(self, is_hosting: bool = False) -> Any:
        from torch.distributed import TCPStore  # slow, so imported on this class's threads

        if self._release_address.is_set():
            raise RuntimeError("the job has ended")
        fd = self._listener.detach() if is_hosting and self._listener else None
        timeout = timedelta(seconds=MEMBERSHIP_TIMEOUT)
        return TCPStore(
            *self._address,
            is_master=fd is not None,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=fd,
        )

    def _run_sender(self) -> None:
        try:
            store = self._connect(is_hosting=True)  # a host serves until this function returns
            self._is_serving = True
            if not self._local_router:
                self._node = store.add("nodes", 1)
                self._last_message_times[_HOST] = time.monotonic() + MEMBERSHIP_TIMEOUT
            receiver = threading.Thread(target=self._run_receiver, name="from nodes", daemon=True)
            receiver.start()
            while item := self._outbox.get():
                store.queue_push(f"to {item[0]}", struct.pack("<I", self._node) + item[1])
            if self._local_router:  # c10d would log a stack trace when the store closes under it
                store.queue_push(f"to {_HOST}", _STOP_RECEIVER)
                receiver.join(HEARTBEAT_TIMEOUT)
        except (ImportError, RuntimeError) as error:
            self._disable_recovery(
                f"the nodes cannot connect through {self._address}: {error}".splitlines()[0]
            )
        self._flushed.set()
        self._release_address.wait()

    def _run_receiver(self) -> None:
        with suppress(RuntimeError):  # `_monitor_heartbeats` reports the resulting timeout
            store = self._connect()
            store.set_timeout(timedelta(days=3650))
            while (message := store.queue_pop(f"to {self._node}")) != _STOP_RECEIVER:
                self._handle_message(message)

    def _handle_message(self, message: bytes) -> None:
        node, pid = _HEADER.unpack_from(message)
        body = message[_HEADER.size :]
        with self._lock:
            if node in self._lost_nodes:
                return
            self._last_message_times[node] = time.monotonic()
            if body and self._local_router:
                self._ranks.add(rank := node << 32 | pid)
                self._local_router.send_message(rank, RankMessage.decode(body))
            elif body:
                self._deliver(pid, RankMessage.decode(body))

    def _monitor_heartbeats(self) -> None:
        while not self._closed.wait(HEARTBEAT_INTERVAL):
            for node, last_message_time in list(self._last_message_times.items()):
                if time.monotonic() - last_message_time > HEARTBEAT_TIMEOUT:
                    self._remove_node(node)
                else:
                    self._outbox.put((node, struct.pack("<I", 0)))

    def _remove_node(self, node: int) -> None:
        with self._lock:
            self._lost_nodes.add(node)
            del self._last_message_times[node]
            if self._local_router:
                for rank in sorted(each for each in self._ranks if each >> 32 == node):
                    self._local_router.send_message(
                        rank,
                        RankMessage(RankKind.PROTECTION_LOST, reason="its node does not answer"),
                    )
                return
        self._disable_recovery("the node that coordinates its job does not answer")

    def _disable_recovery(self, reason: str) -> None:
        with self._lock:
            self._disable_command = self._disable_command or RankMessage(
                RankKind.DISABLE_RECOVERY, reason=reason
            )
            for rank in [] if self._local_router else sorted(self._ranks):
                self._deliver(rank, self._disable_command)
