"""The supervisor's handle on an engine. It imports nothing that touches CUDA."""

import os
import socket
import subprocess
import sys
import threading
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from concordia.engine.messages import Attach, Detach, Reply, Request, SetCoverage, encode_request
from concordia.events import write_stderr
from concordia.liveness import ProcessStopped, describe_exit, wait_until_readable
from interpose.protocol import Descriptor, SharedPage, receive_packet
from jit_handlers.layout import PAGE_BYTES

_ADDRESS_RANGE_BYTES = 1 << 40  # as in the shim's address_space.h; the range is aligned to its size
GRANULE_BYTES = 2 << 20  # likewise; a granule is one of the engine's spans
_RELAY_TIMEOUT = 1.0


class EngineError(Exception):
    """The engine has ended or is stopped. With `is_permanent`, a restart would fail too."""

    def __init__(self, reason: str, is_permanent: bool = False) -> None:
        super().__init__(reason)
        self.is_permanent = is_permanent


def get_granule_mask(addresses: range) -> int:
    """Bit i is set if granule i of the chunks' address space lies wholly inside `addresses`."""
    offset = addresses.start % _ADDRESS_RANGE_BYTES
    first, stop = -(-offset // GRANULE_BYTES), (offset + len(addresses)) // GRANULE_BYTES
    return (1 << max(0, stop - first)) - 1 << first


@dataclass(frozen=True, eq=False)
class Chunk:
    """A piece of the program's device memory."""

    address: int
    size: int
    descriptor: Descriptor

    @property
    def first_page(self) -> int:
        return self.address % _ADDRESS_RANGE_BYTES // PAGE_BYTES

    @property
    def granule_mask(self) -> int:
        return get_granule_mask(range(self.address, self.address + self.size))


def _relay_stderr(pipe: IO[bytes]) -> None:
    """An engine does not inherit stderr, because the supervisor may have to close that."""
    with pipe:
        for line in pipe:
            write_stderr(line.removesuffix(b"\n"))


class EngineClient:
    """Starts an engine, which rebuilds its state from the log."""

    def __init__(self, gpu: bytes, log: Descriptor, shared_page: SharedPage, budget: int) -> None:
        self._socket, engine_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._attached: dict[int, Chunk] = {}
        self._coverage: int | None = None
        fds = [engine_socket.fileno(), log.fd, shared_page.descriptor.fd]
        with engine_socket:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "concordia.engine", *map(str, [*fds, budget])],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=fds,
                start_new_session=True,  # the terminal's signals are for the program
                env=os.environ
                | {
                    "CUDA_VISIBLE_DEVICES": f"GPU-{uuid.UUID(bytes=gpu)}",
                    "OPENBLAS_NUM_THREADS": "1",
                    "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
                },
            )
        self.pid = self._child.pid
        self._stderr_relay = threading.Thread(
            target=_relay_stderr, args=(self._child.stderr,), name="engine stderr", daemon=True
        )
        self._stderr_relay.start()

    def send_request(self, request: Request, descriptor: Descriptor | None = None) -> Reply:
        with suppress(ConnectionError):  # it may have sent an error before it exited
            socket.send_fds(
                self._socket, [encode_request(request)], [descriptor.fd] if descriptor else []
            )
        try:
            wait_until_readable(self._socket, self.pid)
        except ProcessStopped as error:
            raise EngineError(str(error)) from None
        data, _ = receive_packet(self._socket, 65536)
        reply = Reply.decode(data) if data else Reply(error=self._describe_exit())
        if reply.error is not None:
            raise EngineError(reply.error, reply.is_permanent)
        return reply

    def sync_chunks(self, chunks: Mapping[int, Chunk], coverage: int | None = None) -> None:
        """Makes the engine's mappings those of `chunks`, by address. With `coverage`, a mask of
        granules, it maps, saves and restores only those.
        """
        if coverage != self._coverage:
            self.send_request(SetCoverage(None if coverage is None else f"{coverage:x}"))
            self._coverage = coverage
        if coverage is not None:
            chunks = {key: each for key, each in chunks.items() if each.granule_mask & coverage}
        for address, chunk in list(self._attached.items()):
            if chunks.get(address) is not chunk:
                self.send_request(Detach(chunk.first_page))
                del self._attached[address]
        for address, chunk in chunks.items():
            if address not in self._attached:
                self.send_request(Attach(chunk.first_page, chunk.size), chunk.descriptor)
                self._attached[address] = chunk

    def kill(self) -> None:
        """Any thread may call it. A request in progress fails."""
        self._child.kill()

    def close(self) -> None:
        self.kill()
        self._child.wait()
        self._stderr_relay.join(_RELAY_TIMEOUT)
        self._socket.close()
        self._attached.clear()

    def _describe_exit(self) -> str:
        return f"it {describe_exit(self._child.wait())}"
