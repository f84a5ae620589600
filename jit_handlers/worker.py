"""The host side of the persistent worker: its ring, its operator table and its launch.

ring.h submits in the same way from C.
"""

import ctypes
from typing import Any

import numpy as np

from jit_handlers.compiler import REGISTERS, SOURCES, STACK_BYTES, compile_source, link_cubin
from jit_handlers.device import Device, DriverError, check, cu
from jit_handlers.layout import OPERATOR_SLOTS, RING_TASKS, TAG_SHIFT, ffi

THREADS = 256  # in a block


class Worker:
    """Runs tasks in order, each on all of its blocks: by default as many as the GPU holds."""

    def __init__(
        self, device: Device, blocks: int | None = None, stack_bytes: int = STACK_BYTES
    ) -> None:
        """The driver allocates `stack_bytes` for every thread that can be resident on the GPU."""
        self._device, self.stack_bytes = device, stack_bytes
        mailbox = device.allocate(ffi.sizeof("struct mailbox"))
        device.clear(mailbox, ffi.sizeof("struct mailbox"))
        device.synchronize()

        cubin = compile_source(
            SOURCES / "worker.cu", device.architecture, {"STACK_BYTES": stack_bytes}
        )
        module = device.load_module(link_cubin(cubin))
        self._kernel = check(cu.cuModuleGetFunction(module, b"worker"))
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS
        if check(cu.cuFuncGetAttribute(attribute, self._kernel)) < REGISTERS:
            raise DriverError("the worker has fewer registers than its operators may use")
        blocks_per_multiprocessor = check(
            cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(self._kernel, THREADS, 0)
        )
        max_blocks = blocks_per_multiprocessor * device.get_attribute("MULTIPROCESSOR_COUNT")
        self.blocks: int = max_blocks if blocks is None else blocks
        if not 0 < self.blocks <= max_blocks:
            raise ValueError(
                f"this GPU holds 1 to {max_blocks} of the worker's blocks, not {blocks}"
            )

        config = self._config = cu.CUlaunchConfig()
        config.gridDimX, config.blockDimX = self.blocks, THREADS
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        if self.blocks > 1:  # they wait for each other, so all of them must run at once
            cooperative = cu.CUlaunchAttribute()
            cooperative.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            cooperative.value.cooperative = 1
            config.attrs, config.numAttrs = [cooperative], 1

        memory = device.pin(ffi.sizeof("struct ring"))
        memory.bytes[:] = 0
        self.ring = ffi.cast("struct ring *", memory.address)
        self._tasks, self._operators = ffi.cast("uint64_t *", memory.address), self.ring.operators
        self.slots: dict[str, int] = {}
        self._arguments = (ctypes.c_uint64 * 4)(memory.address, mailbox)
        first_address = ctypes.addressof(self._arguments)
        self._pointers = (ctypes.c_void_p * 4)(*range(first_address, first_address + 32, 8))

    def install(self, module: Any, name: str, label: str | None = None) -> None:
        """Puts operator `name` in the table under `label` (default `name`), replacing any there.

        A task runs the operator that the table held when the task was submitted.
        """
        label = label or name
        if label not in self.slots and len(self.slots) == OPERATOR_SLOTS:
            raise ValueError(f"the operator table holds {OPERATOR_SLOTS} operators")
        check(cu.cuFuncLoad(check(cu.cuModuleGetFunction(module, f"{name}_anchor".encode()))))
        variable, _ = check(cu.cuModuleGetGlobal(module, f"{name}_address".encode()))
        address = np.zeros(1, np.uint64)
        self._device.download(address, variable)
        self._device.synchronize()
        slot = self.slots.get(label, len(self.slots))
        self._operators[slot] = int(address[0])
        self.slots[label] = slot

    def submit(self, name: str, argument: int) -> int:
        """Returns a ticket: the task is done once `ring.completed` has reached it."""
        ring = self.ring
        number: int = ring.submitted
        if number - ring.completed == RING_TASKS:
            raise BufferError("the worker's ring is full")
        tag, word = (number // RING_TASKS % 2 + 1) << TAG_SHIFT, number % RING_TASKS * 2
        self._tasks[word : word + 2] = tag | self._operators[self.slots[name]], tag | argument
        ring.submitted = number + 1
        return number + 1

    @property
    def pending(self) -> int:
        return int(self.ring.submitted - self.ring.completed)

    def launch(self, lease_ns: int = 0) -> None:
        """Queues the worker on the stream. With a lease it also runs later tasks."""
        self._arguments[2], self._arguments[3] = self.ring.submitted, lease_ns
        self._config.hStream = self._device.stream
        self.ring.resident = lease_ns > 0
        pointers = ctypes.addressof(self._pointers)
        (status,) = cu.cuLaunchKernelEx(self._config, self._kernel, pointers, 0)
        if status:
            self.ring.resident = 0
            raise DriverError(status.name)
