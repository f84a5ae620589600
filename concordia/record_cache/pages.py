"""Hashes records as log pages without the GIL, so that the engine's thread is not blocked."""

import numpy as np
from numpy.typing import NDArray

from concordia.log import PAGE
from jit_handlers.scans import Words, create_span_table

Bytes = NDArray[np.uint8]


def round_up_to_pages(size: int) -> int:
    return size + -size % PAGE


class Hasher:
    """For contiguous arrays of up to `size` bytes, on one thread at a time."""

    def __init__(self, seed: int, size: int) -> None:
        from jit_handlers.host import HostScanner  # numba is slow to import

        self._scanner = HostScanner(seed, round_up_to_pages(size) // PAGE)
        self.split_into_pages(np.zeros(1, np.uint8))  # compiles now, not in a request

    def split_into_pages(self, data: Bytes) -> tuple[Words, Bytes]:
        """Returns the pages' fingerprints, and a padded copy that is valid until the next call."""
        stored_fingerprints = np.empty((round_up_to_pages(len(data)) // PAGE, 2), np.uint64)
        changes = self._scanner.scan("dense", _create_spans(data, stored_fingerprints))
        return changes.fingerprints, self._scanner.drain(changes)

    def matches(self, pages: Bytes, fingerprints: Words) -> bool:
        stored_fingerprints = fingerprints ^ self._scanner.zero_fingerprint
        return not len(
            self._scanner.scan("compare", _create_spans(pages, stored_fingerprints)).pages
        )


def _create_spans(data: Bytes, stored_fingerprints: Words) -> Words:
    return create_span_table(data.ctypes.data, len(data), stored_fingerprints.ctypes.data)
