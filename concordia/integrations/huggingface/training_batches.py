"""What identifies a loop's batches, and lets a resumed loop load the same ones again."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from concordia.integrations.huggingface.identity import (
    TensorDescriber,
    compute_digest,
    describe_tensor,
)
from concordia.parity.store.checksums import UnidentifiableError


class BatchFetch(NamedTuple):
    """The random state before batch `number` was loaded, since loading can draw from it."""

    number: int
    random_state: dict[str, Any]


@dataclass
class DataDigest:
    """Covers the first epoch's batches, as far as a resumed loop can load the same ones again.

    That ends at the first batch after batch 0 whose loading draws from the global generators, since
    a resumed loop skips the loop bodies, which draw from them too.
    """

    batch_count: int = 0
    digest: str = ""

    def add_batch(self, batch_digest: str | None) -> None:
        self.batch_count += 1
        self.digest = compute_digest([self.digest, batch_digest])


def compute_batch_digest(batch: object, describer: TensorDescriber = describe_tensor) -> str | None:
    try:
        batch_digest = compute_digest(batch)
    except UnidentifiableError:  # sparse or jagged: it can still be trained on
        return None
    return (
        batch_digest if describer is describe_tensor else compute_digest(batch, describer=describer)
    )
