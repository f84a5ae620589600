"""The closed-form split of a recovery between recomputed and rebuilt chunks. See docs/kv.md."""

from concordia.record_cache.archive import MAX_PENDING


def compute_recompute_count(
    chunk_count: int,
    recompute_seconds: float,
    rebuild_seconds: float,
    read_seconds: float,
    log_count: float,
) -> int:
    """Returns how many of `chunk_count` rebuildable chunks should be recomputed instead.

    Times are per chunk. The device either recomputes or rebuilds, while `log_count` logs each read
    one record per `read_seconds`, up to MAX_PENDING records ahead. If a rebuild is faster than a
    recomputation, only the device's idle time is worth filling with recomputation.
    """
    if recompute_seconds <= rebuild_seconds:
        return chunk_count
    read_interval = read_seconds / log_count
    idle_seconds = read_interval - rebuild_seconds  # per rebuild
    overlap_seconds = min(recompute_seconds, MAX_PENDING * read_seconds)  # per recomputation
    if idle_seconds <= 0 or recompute_seconds >= overlap_seconds + read_interval:
        return 0
    # Solves count * overlap_seconds = (chunk_count - count) * idle_seconds.
    return int(chunk_count * idle_seconds / (overlap_seconds + idle_seconds))
