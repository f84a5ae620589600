"""Checks a step's tokens and log-probabilities on their way from the GPU to the scheduler.

A fault takes milliseconds to show. In that time a kernel of the next step can overwrite this step's
output, in GPU or pinned memory, and the scheduler would accept it.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .errors import OutputDamagedError, UnsupportedError
from .kv_pool import MAX_OUTPUT_COUNT

_RING_LENGTH = 1 << 16  # checksums; far more than the steps in flight have

# Gets contiguous tensors, the address for their checksums, and whether they are the step's first.
Fingerprinter = Callable[[Sequence[Any], int, bool], None]


class OutputChecker:
    def __init__(self, fingerprint: Fingerprinter, device: Any) -> None:
        self._fingerprint, self._next_index = fingerprint, 0
        ring = torch.zeros(_RING_LENGTH, dtype=torch.int32, pin_memory=True)
        self._checksums = memoryview(ring.numpy()).cast("B").cast("I")
        self._ring_address = ring.data_ptr()

        # A handler that this GPU or compiler gets wrong would otherwise fail the first request.
        sample = torch.arange(1000, device=device)
        fingerprint([sample], self._ring_address, False)
        if zlib.adler32(sample.cpu().numpy()) != self._checksums[0]:
            raise UnsupportedError("the GPU and the host disagree on a checksum")

    def record_checksums(self, tensors: Sequence[Any]) -> int:
        """Call once for each step. Returns the `first_index` for `verify_checksums`."""
        first_index = self._next_index if self._next_index + len(tensors) <= _RING_LENGTH else 0
        self._next_index = first_index + len(tensors)
        for start in range(0, len(tensors), MAX_OUTPUT_COUNT):
            batch = [each.contiguous() for each in tensors[start : start + MAX_OUTPUT_COUNT]]
            self._fingerprint(batch, self._ring_address + 4 * (first_index + start), start == 0)
        return first_index

    def verify_checksums(self, first_index: int, arrays: Sequence[Any]) -> list[int]:
        """Returns the checksums. `arrays` are copies of the tensors in pageable memory, which no
        kernel can write.
        """
        checksums = [zlib.adler32(array) for array in arrays]
        if checksums != self._checksums[first_index : first_index + len(arrays)].tolist():
            torch.cuda.synchronize()  # shows the fault, so that the step is retried
            raise OutputDamagedError("a step's output does not match its checksum")
        return checksums
