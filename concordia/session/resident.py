"""The resident worker, which runs a program's own operators in its process."""

import threading
import time
from contextlib import ExitStack
from typing import Any, Self

from concordia.session.scratch_device import disable_protection
from jit_handlers import worker
from jit_handlers.compiler import OperatorRefused, compile_operator, link_cubin
from jit_handlers.device import Device, DriverError, cu
from jit_handlers.layout import RING_TASKS, TAG_SHIFT, ffi

__all__ = ["OperatorRefused", "Worker"]

_MAX_LEASE_SECONDS = 1.0
_POLLS = range(200)  # of the ring between driver calls, which release the GIL


class Worker:
    """Runs small tasks in order, without a launch for each. Any thread may use it.

    Its kernel exits after `lease` seconds without a task, and the next task launches it
    again. Tasks are ordered with each other, but with no stream.
    """

    def __init__(self, gpu: int = 0, *, lease: float = 0.001, blocks: int = 1) -> None:
        if not 1e-6 <= lease <= _MAX_LEASE_SECONDS:
            raise ValueError(f"the lease is {lease} s, not from 1e-6 to {_MAX_LEASE_SECONDS}")
        self._lease_ns = round(lease * 1e9)
        self._lock = threading.RLock()
        self._device = Device(gpu, guest=True)
        # The ring advances, and holds the function addresses of one driver instance.
        disable_protection("a resident Worker cannot be replayed; launch its operators as kernels")
        with ExitStack() as cleanup:
            cleanup.callback(self._device.close)
            with self._device.use_context():
                self._worker = worker.Worker(self._device, blocks)
            cleanup.pop_all()
        self._ring: Any = self._worker.ring
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def ring_address(self) -> int:
        """The `struct ring *` for native code, which submits through ring.h."""
        return int(ffi.cast("uintptr_t", self._worker.ring))

    def install(self, name: str, source: str) -> int:
        """Compiles CUDA source that defines `OPERATOR(name)`, and returns its slot in the table.

        Tasks that were already submitted run the old operator, and later ones the new. After
        OperatorRefused the old one stays.
        """
        cubin = compile_operator(source, name, self._device.architecture)
        with self._lock:
            self._require_open()
            with self._device.use_context():
                self._worker.install(self._device.load_module(link_cubin(cubin)), name)
            return self._worker.slots[name]

    def submit(self, name: str, argument: int = 0) -> int:
        """Queues a task and returns its ticket. If the ring is full, it waits for space."""
        if argument >> TAG_SHIFT:
            raise ValueError(f"an argument is an address or a number below 2**{TAG_SHIFT}")
        with self._lock:
            if self._is_closed or name not in self._worker.slots:
                self._require_open()
                raise ValueError(f"no operator named {name!r} is installed")
            try:
                ticket = self._worker.submit(name, argument)
            except BufferError:
                self.wait(self._ring.submitted - RING_TASKS // 2)
                ticket = self._worker.submit(name, argument)
        # Releasing the lock orders this load after the submission, like the fence in ring.h.
        if not self._ring.resident:
            self.wake()
        return ticket

    def wait(self, ticket: int | None = None, timeout: float | None = None) -> None:
        """Waits for a task and all before it, or for every task. Raises TimeoutError."""
        if ticket is None:
            ticket = self._ring.submitted
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            for _ in _POLLS:
                if self._ring.completed >= ticket:
                    return
            if ticket > self._ring.submitted:
                raise ValueError(f"no task has ticket {ticket}")
            self.wake()
            with self._lock:
                if not self._is_closed:
                    (status,) = cu.cuStreamQuery(self._device.stream)
                    if status not in (cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_NOT_READY):
                        raise DriverError(status.name)
                elif self._ring.completed < ticket:
                    self._require_open()
            if deadline is not None and time.monotonic() > deadline:
                raise TimeoutError(f"task {ticket} is not done after {timeout} s")

    def wake(self) -> None:
        """Launches the kernel if it has exited and tasks are pending."""
        with self._lock:
            if not self._is_closed and not self._ring.resident and self._worker.pending:
                with self._device.use_context():
                    self._worker.launch(self._lease_ns)

    def close(self) -> None:
        """Lets the submitted tasks finish, then frees the worker."""
        with self._lock:
            if self._is_closed:
                return
            try:
                self.wait()
            finally:
                # Other threads may still poll the ring, so they get a copy.
                self._ring, self._is_closed = ffi.new("struct ring *", self._ring[0]), True
                self._device.close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise ValueError("the worker is closed")
