"""The KV store's bytes are as docs/kv.md gives them."""

import hashlib
import itertools
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

from concordia.log import PAGE, LogTooNew, StateDirectory, manifest
from concordia.parity.kv import KVStore
from concordia.parity.store.fingerprint import compute_fingerprint
from tests.support.stores import (
    ALL_CHUNKS,
    CHUNK_TOKENS,
    LAYOUT,
    TOKENS,
    FakeCache,
    create_recovery_task,
)


def test_format_is_as_documented_and_a_newer_one_is_refused(tmp_path):
    def compute_sha256(text):
        return hashlib.sha256(text.encode())

    cache = FakeCache(0)
    with KVStore(tmp_path, LAYOUT) as store:
        store.request("a", cache, adapter="b", salt="c").seal(TOKENS[:CHUNK_TOKENS])
    descriptor = (
        '{"identity":{"axes":"","code":"copies","dtype":"torch.bfloat16","model":"tiny",'
        '"rank":0,"ranks":1,"shape":[3,1001],"tokens":3},"size":6518}'
    )
    seed = compute_sha256('["a","b","c"]').hexdigest()
    shard = cache.read(0, CHUNK_TOKENS).view(torch.uint8).view(-1)
    header = compute_sha256(f'["{seed}",[0,1,2]]').digest() + struct.pack("<Q", 1)
    record = (
        compute_fingerprint(shard).numpy().tobytes().ljust(512, b"\0") + shard.numpy().tobytes()
    )
    with StateDirectory(tmp_path / f"kv-{compute_sha256(descriptor).hexdigest()[:32]}") as state:
        pages = bytearray(3 * PAGE)
        state.log.read(np.arange(3, dtype=np.uint64), pages)
        assert pages == header.ljust(PAGE, b"\0") + record.ljust(2 * PAGE, b"\0")
        assert state.manifest.meta.items() >= {"kv": 1, "slots": 1}.items()
        state.commit(manifest.encode("[]", '{"kv":2}'))
    with pytest.raises(LogTooNew, match="format 2"):
        KVStore(tmp_path, LAYOUT)


@pytest.mark.parametrize(("rank_count", "lost"), [(3, (0, 2)), (1, (0,))])
def test_format_1_state_is_rebuilt(run_on_ranks, tmp_path, rank_count, lost):
    shutil.copytree(Path(__file__).parents[2] / "states/kv-format-1", tmp_path, dirs_exist_ok=True)
    assert run_on_ranks(rank_count, create_recovery_task(*lost)).rebuilt == ALL_CHUNKS


@pytest.mark.parametrize("size", [1, 4096, 4097, (1 << 20) + 5])
def test_fingerprint_is_as_documented(size):
    data = original = np.random.default_rng(size).bytes(size)
    for level in itertools.count():
        stream = hashlib.shake_256(f"concordia kv print {level}".encode()).digest(16384)
        keys = np.frombuffer(stream, "<i8").reshape(2, 1024)
        rows = np.frombuffer(data + bytes(-len(data) % 4096), "<i4").reshape(-1, 1024)
        data = (rows @ keys.T).tobytes()
        if len(rows) == 1:
            break
    actual = compute_fingerprint(torch.frombuffer(bytearray(original), dtype=torch.uint8))
    assert actual.numpy().tobytes() == data
