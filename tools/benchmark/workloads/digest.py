"""The digest by which two runs' logits are compared."""

import hashlib
from typing import Any


def compute_digest(tensor: Any) -> str:
    parts = (part.cpu().numpy().tobytes() for part in tensor.float().split(1))
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
