"""The requests and results of a scan, which are the same on a GPU and in host memory."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from jit_handlers.layout import PAGE_BYTES, SPAN_BYTES, SPAN_PAGES

Words = NDArray[np.uint64]
Operator = Literal["delta", "compare", "restore", "dense", "shadow", "listed", "audit"]

FINGERPRINT_BYTES = 16
DATA, FINGERPRINTS, SIZE, SHADOW = range(4)  # the columns of a table of spans, as in `struct span`

# The default secret of the XXH3 specification.
_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
    "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
    "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)


def compute_host_fingerprint(page: bytes | NDArray[np.uint8], seed: int) -> Words:
    high, low = divmod(xxhash.xxh3_128_intdigest(memoryview(page), seed), 1 << 64)
    return np.array([low, high], np.uint64)


def derive_keys(seed: int) -> dict[str, object]:
    """Returns the fields of `struct keys`."""
    words = np.frombuffer(_SECRET, np.uint64) + np.array([seed, -seed % 2**64] * 12, np.uint64)
    offsets = {"last_secret": 121, "merge_low": 11, "merge_high": 117}
    return {
        "seed": seed,
        "secret": words.tolist(),
        "zero": compute_host_fingerprint(bytes(PAGE_BYTES), seed).tolist(),
        **{
            name: np.frombuffer(words, np.uint64, 8, offset).tolist()
            for name, offset in offsets.items()
        },
    }


def create_span_table(data: int, size: int, fingerprints: int, shadow: int = 0) -> Words:
    """Returns the spans of one contiguous range. Only the last may be short."""
    span_indices = np.arange(-(-size // SPAN_BYTES), dtype=np.uint64)[:, None]
    strides = [SPAN_BYTES, SPAN_PAGES * FINGERPRINT_BYTES, 0, SPAN_BYTES if shadow else 0]
    table = np.array([data, fingerprints, SPAN_BYTES, shadow], np.uint64)
    table = table + span_indices * np.array(strides, np.uint64)
    table[-1:, SIZE] = (size - 1) % SPAN_BYTES + 1
    return table


class Specialization(NamedTuple):
    """What a handler may assume about its spans. Each specialization is compiled separately."""

    alignment: int  # 1, 2, 4 or 16
    has_full_spans: bool  # all are aligned to 16, and none is short

    @classmethod
    def of(cls, spans: Words) -> "Specialization":
        address_bits = int(np.bitwise_or.reduce(spans[:, DATA]))
        alignment = next(candidate for candidate in (16, 4, 2, 1) if address_bits % candidate == 0)
        return cls(alignment, alignment == 16 and bool((spans[:, SIZE] == SPAN_BYTES).all()))


class Pass(NamedTuple):
    """One operator over a run of spans. `listed` takes the pages that the scan's pools mark."""

    operator: Operator
    first_span: int
    span_count: int
    specialization: Specialization


class Pool(NamedTuple):
    """A paged KV pool: `planes` rows of `blocks` blocks. As in `struct pool`."""

    first_span: int
    planes: int
    blocks: int
    block_bytes: int
    flags: int  # a byte for each entry; not zero if its block is dirty
    entries: int
    table: int  # each entry's block, or 0 if entry i is block i
    table_width: int  # 4 or 8


@dataclass(frozen=True)
class Changes:
    """The result of one scan. Page numbers are relative to its first span."""

    pages: Words
    fingerprints: Words
    zeroed: Words
    overflow_counts: NDArray[np.uint32] | None  # by span, if the staging buffer overflowed
    audit_failure_page: int | None = None  # a page that `audit` found changed


class Memory(Protocol):
    """A GPU's memory or the host's. Work on it runs in order, and has finished after `wait`."""

    def use_context(self, stream: int | None = None) -> AbstractContextManager[object]: ...
    def allocate(self, size: int) -> int: ...
    def free(self, address: int) -> None: ...
    def clear(self, address: int, size: int) -> None: ...
    def copy(self, target: int, source: int, size: int) -> None: ...
    def upload(self, address: int, array: NDArray[Any]) -> None: ...
    def record_event(self) -> None: ...
    def wait_for_event(self) -> None: ...
    def wait_for_all(self) -> None: ...
    def close(self) -> None: ...


class Scanner(Protocol):
    """Finds changed pages. It updates the fingerprints of staged pages, not of overflowed ones."""

    capacity: int
    zero_fingerprint: Words
    pages: NDArray[np.uint8]  # the host's staging buffer

    def start(self, spans: Words, passes: Sequence[Pass], pools: Sequence[Pool] = ()) -> None: ...
    def collect(self) -> Changes: ...
    def scan(self, operator: Operator, spans: Words) -> Changes: ...
    def drain(self, changes: Changes) -> NDArray[np.uint8]: ...
    def restore(self, spans: Words, sources: Words) -> tuple[int, int]:
        """Rewrites each page that differs from its fingerprint and has an address in `sources`,
        which has a row for each span. Returns how many, and how many of those still differ.
        """
