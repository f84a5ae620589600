"""The HiCache back end, made by SGLang's own factory. It runs where SGLang is installed."""

import multiprocessing
import os
import signal

import pytest
import torch

hicache = pytest.importorskip("sglang.srt.mem_cache.hicache_storage")
factory = pytest.importorskip("sglang.srt.mem_cache.storage.backend_factory")

KEYS = [f"{number:064x}" for number in range(6)]
BITS = torch.randint(-(2**15), 2**15, (6, 5000), generator=torch.Generator().manual_seed(0)).short()


class Pool:
    layout, page_size = "page_first", 16

    def get_dummy_flat_data_page(self):
        return torch.zeros(5000, dtype=torch.bfloat16)


def attach_backend(directory, **changes):
    fields = {
        "tp_rank": 0,
        "tp_size": 2,
        "pp_rank": 0,
        "pp_size": 1,
        "attn_cp_rank": 0,
        "attn_cp_size": 1,
        "is_mla_model": False,
        "enable_storage_metrics": False,
        "is_page_first_layout": True,
        "model_name": "tiny-dtype_bfloat16",
        "extra_config": {
            "backend_name": "concordia",
            "module_path": "concordia.integrations.sglang",
            "class_name": "ConcordiaStorage",
            "state_dir": str(directory),
            "budget": "64MiB",
            "revision": "1",
        },
    }
    config = hicache.HiCacheStorageConfig(**fields | changes)
    backend = factory.StorageBackendFactory.create_backend("dynamic", config, Pool())
    backend.register_mem_pool_host(Pool())
    backend.register_mem_host_pool_v2(Pool(), hicache.PoolName.KV)
    backend.on_host_pools_registered()
    return backend


def save_and_die(directory):
    assert attach_backend(directory).batch_set(KEYS[:4], list(BITS[:4].view(torch.bfloat16)))
    os.kill(os.getpid(), signal.SIGKILL)


def test_pages_outlive_a_killed_engine(tmp_path):
    engine = multiprocessing.get_context("fork").Process(target=save_and_die, args=(tmp_path,))
    engine.start()
    engine.join()
    assert engine.exitcode == -signal.SIGKILL
    backend = attach_backend(tmp_path)
    assert backend.batch_exists(KEYS) == 4
    targets = [Pool().get_dummy_flat_data_page() for _ in KEYS]
    pages = backend.batch_get(KEYS, targets)
    assert pages[4:] == [None, None]
    assert torch.equal(torch.stack(pages[:4]).view(torch.int16), BITS[:4])
    assert torch.equal(backend.get(KEYS[2]).view(torch.int16), BITS[2])
    backend.clear()
    assert backend.batch_exists(KEYS) == 0
    backend.close()


@pytest.mark.parametrize("changes", [{"tp_rank": 1}, {"tp_size": 4}, {"model_name": "other"}])
def test_pages_are_tied_to_their_model_and_rank(tmp_path, changes):
    first, second = attach_backend(tmp_path), attach_backend(tmp_path, **changes)
    assert first.set(KEYS[0], BITS[0].view(torch.bfloat16))
    assert not second.exists(KEYS[0])
    first.close()
    second.close()


def test_unsupported_settings_are_rejected_at_start_up(tmp_path):
    with pytest.raises(ValueError, match="unified keys"):
        attach_backend(tmp_path, unified_suffixes=["x"])
    backend = attach_backend(tmp_path)
    with pytest.raises(ValueError, match="not the pool mamba"):
        backend.register_mem_host_pool_v2(Pool(), hicache.PoolName.MAMBA)
    backend.close()
