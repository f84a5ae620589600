"""Transfers of records through the ring of pinned slots, on simulated streams."""

import numpy as np
import pytest
import torch

from concordia.record_cache import pinned_ring, record_transfer
from concordia.record_cache.archive import Archive, compute_digest
from concordia.record_cache.pinned_ring import SLOT_COUNT, PinnedRing
from concordia.record_cache.record_transfer import RecordTransfer
from tests.fakes.lazy_streams import LazyStreams
from tests.support.stores import ALL_CHUNKS, TOKENS, create_recovery_task

SLOT_BYTES = 512


@pytest.fixture(params=range(3))
def streams(request, monkeypatch):
    monkeypatch.setattr(pinned_ring, "SLOT_BYTES", SLOT_BYTES)
    monkeypatch.setattr(
        record_transfer, "_create_ring", lambda buffer: PinnedRing(buffer.device, len(buffer))
    )
    return LazyStreams(monkeypatch, request.param)


@pytest.mark.parametrize("size", [100, 3 * SLOT_BYTES, 40_001])
def test_records_of_any_size_survive_a_round_trip(streams, tmp_path, size):
    records = torch.from_numpy(np.random.default_rng(size).integers(0, 256, (12, size), np.uint8))
    archive, loaded = Archive(tmp_path, {}, size), torch.zeros_like(records)
    with torch.inference_mode():
        transfer = RecordTransfer(archive, torch.device("cpu"))
        for index, record in enumerate(records):
            transfer.get_buffer().copy_(record, non_blocking=True)
            transfer.send(compute_digest(index))
        read_results = transfer.prefetch((compute_digest(index), size) for index in range(12))
        for target, _ in zip(loaded, read_results, strict=True):
            target.copy_(transfer.get_buffer(), non_blocking=True)
    streams.get_current_stream().synchronize()
    archive.close()
    assert torch.equal(loaded, records)
    assert streams.pinned_bytes == SLOT_COUNT * min(size, SLOT_BYTES)


def test_a_failed_upload_raises_before_its_target_is_used(streams):
    ring = PinnedRing(torch.device("cpu"), SLOT_BYTES)
    ring.start_upload(np.zeros(SLOT_BYTES, np.float32), torch.zeros(SLOT_BYTES, dtype=torch.uint8))
    with pytest.raises(TypeError, match="Cannot cast"):
        ring.join_stream()


@pytest.mark.parametrize("rank_count", [2, 4])
def test_the_kv_store_seals_and_rebuilds_through_the_ring(
    streams, run_on_ranks, monkeypatch, rank_count
):
    def get_buffer(transfer):  # operators on a CPU do not wait for the current stream
        buffer = original(transfer)
        streams.get_current_stream().synchronize()
        return buffer

    def run_recovery(rank, store, cache, request):
        request.seal(TOKENS)
        return create_recovery_task(0, 1)(rank, store, cache, request)

    original = RecordTransfer.get_buffer
    monkeypatch.setattr(RecordTransfer, "get_buffer", get_buffer)
    assert run_on_ranks(rank_count, run_recovery).rebuilt == ALL_CHUNKS
