"""A simulated GPU: one asynchronous stream, and a paged KV pool with a fingerprint per row."""

from collections import deque
from typing import NamedTuple

from .model import BLOCK_SIZE


class DeviceError(RuntimeError):
    """What a call into the worker may raise while a fault is pending."""


class Fingerprint(NamedTuple):
    value: int
    step_number: int


class FakeGpu:
    def __init__(self, block_count, random):
        self.random = random
        # As in a server that has run for a while, every row holds old contents that verify.
        self.rows = [random.getrandbits(60) for _ in range(block_count * BLOCK_SIZE)]
        self.fingerprints = [Fingerprint(value, 0) for value in self.rows]
        self.stream = deque()
        self.is_fault_pending = False
        self.fault_countdown = None  # in kernels and host calls
        self.error_probability = 0.0  # of a host call while a fault is pending

    def inject_fault(self):
        self.is_fault_pending, self.fault_countdown = True, None
        self.stream.clear()

    def count_event(self):
        if self.fault_countdown == 0:
            self.inject_fault()
        elif self.fault_countdown is not None:
            self.fault_countdown -= 1

    def launch_kernel(self, function, *arguments):
        if not self.is_fault_pending:
            self.stream.append((function, arguments))

    def run_kernel(self):
        function, arguments = self.stream.popleft()
        function(*arguments)
        self.count_event()

    def enter_host_call(self):
        """Runs any number of the queued kernels, as the GPU does concurrently with the host."""
        remaining_count = self.random.randint(0, len(self.stream))
        while len(self.stream) > remaining_count:
            self.run_kernel()
        self.count_event()
        if self.is_fault_pending and self.random.random() < self.error_probability:
            raise DeviceError

    def record_fingerprints(self, slots, step_number):
        for slot in slots:
            self.fingerprints[slot] = Fingerprint(self.rows[slot], step_number)

    def corrupt_block(self, block_id):
        slot = block_id * BLOCK_SIZE + self.random.randrange(BLOCK_SIZE)
        self.rows[slot] = self.random.getrandbits(60)

    def verify_pool(self, accepted_step_number):
        """Zeroes rows that are damaged or not accepted. Returns the blocks that have such a row."""
        block_ids = set()
        for slot, fingerprint in enumerate(self.fingerprints):
            if (
                fingerprint is None
                or fingerprint.value != self.rows[slot]
                or fingerprint.step_number > accepted_step_number
            ):
                self.rows[slot], self.fingerprints[slot] = 0, None
                block_ids.add(slot // BLOCK_SIZE)
        return block_ids
