"""KV is tied to the weights' contents. SGLang is a fake, since few platforms can install it."""

import importlib
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

from concordia.integrations.huggingface.code_digest import compute_code_digest
from concordia.parity.kv import KVStore, Layout, identify_weights
from tests.support.stores import ALL_CHUNKS, CHUNK_TOKENS, TOKENS, WIDTH, FakeCache, run_on_ranks

PAGE = torch.arange(50, dtype=torch.float32)
BACKEND_MODULE = "concordia.integrations.sglang"


@pytest.mark.filterwarnings("ignore:the KV in")
def test_store_does_not_rebuild_kv_of_other_weights(tmp_path):
    def open_store(weight):
        weights = identify_weights([torch.full((4,), weight)])
        return KVStore(
            tmp_path, Layout(weights, torch.bfloat16, (CHUNK_TOKENS, WIDTH), CHUNK_TOKENS)
        )

    with open_store(1.0) as store:
        store.request("a", FakeCache(0)).seal(TOKENS)
    with open_store(2.0) as store:
        cache = FakeCache(1)
        assert cache.recover_and_verify(store.request("a", cache)).recomputed == ALL_CHUNKS
    with open_store(1.0) as store:
        cache = FakeCache(0)
        cache.bits.zero_()
        assert cache.recover_and_verify(store.request("a", cache)).rebuilt == ALL_CHUNKS


def test_weight_digest_covers_all_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def identify_shards(*values):
        def identify_shard(rank, store, cache, request):
            return identify_weights([torch.tensor(values[rank])], store._context.group)

        return run_on_ranks(tmp_path, 2, identify_shard)

    digests = [identify_shards(*values) for values in [(1, 2), (1, 2), (1, 3), (2, 1)]]
    assert digests[0] == digests[1] and len(set(digests)) == 3


class HiCacheStorage:
    def register_mem_pool_host(self, pool):
        self.mem_pool_host = pool


@pytest.fixture
def fake_sglang(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    for commit in ("a" * 40, "b" * 40):
        (snapshot := tmp_path / "hub/models--maker--tiny/snapshots" / commit).mkdir(parents=True)
        (snapshot / "config.json").write_text("{}")
    module = SimpleNamespace(HiCacheStorage=HiCacheStorage, HiCacheStorageConfig=object)
    monkeypatch.setitem(sys.modules, "sglang.srt.mem_cache.hicache_storage", module)
    sys.modules.pop(BACKEND_MODULE, None)
    yield
    sys.modules.pop(BACKEND_MODULE, None)


def attach_backend(state_dir, **options):
    config = SimpleNamespace(
        model_name="tiny",
        extra_config={"state_dir": str(state_dir), **options},
        **dict.fromkeys(["unified_suffixes", "unified_pool_plans", "kv_sharded_store"]),
        **dict.fromkeys(["tp_rank", "pp_rank", "attn_cp_rank", "dp_rank", "is_mla_model"], 0),
        **dict.fromkeys(["tp_size", "pp_size", "attn_cp_size", "dcp_size"], 1),
    )
    backend = importlib.import_module(BACKEND_MODULE).ConcordiaStorage(config, {})
    pool = SimpleNamespace(layout="page_first", page_size=1, get_dummy_flat_data_page=PAGE.clone)
    backend.register_mem_pool_host(pool)
    return backend


class FakeScheduler:
    def __init__(self, state_dir, weight, commit="a" * 40, **options):
        model = torch.nn.ParameterList([torch.full((4,), weight)])
        self.tp_worker = SimpleNamespace(model_runner=SimpleNamespace(model=model))
        self.model_config = SimpleNamespace(model_path="maker/tiny", revision=commit)
        self.backend = attach_backend(state_dir, **options)

    def record_weight_version_change(self, new_version):
        self.weight_version = new_version


@pytest.mark.parametrize("changes", [{"weight": 2.0}, {"weight": 1.0, "commit": "b" * 40}])
def test_sglang_pages_are_tied_to_the_weights(fake_sglang, tmp_path, changes):
    backend = FakeScheduler(tmp_path, 1.0).backend
    assert backend.set("a", PAGE)
    backend.close()
    with pytest.warns(RuntimeWarning, match="is not used, since it differs in weights"):
        backend = FakeScheduler(tmp_path, **changes).backend
    assert not backend.exists("a")
    backend.close()
    backend = FakeScheduler(tmp_path, 1.0).backend
    assert torch.equal(backend.get("a"), PAGE)
    backend.close()


def test_sglang_backend_stops_after_a_weight_update(fake_sglang, tmp_path):
    scheduler = FakeScheduler(tmp_path, 1.0)
    backend = scheduler.backend
    assert backend.set("a", PAGE)
    with pytest.warns(RuntimeWarning, match="weights were updated"):
        scheduler.record_weight_version_change(new_version="2")
    assert scheduler.weight_version == "2"
    assert (backend.exists("a"), backend.get("a"), backend.set("b", PAGE)) == (False, None, False)
    backend.close()
    backend = FakeScheduler(tmp_path, 1.0).backend
    assert (backend.exists("a"), backend.exists("b")) == (True, False)
    backend.close()


def test_sglang_backend_without_a_scheduler_needs_a_revision(fake_sglang, tmp_path):
    with pytest.raises(ValueError, match="cannot tell which weights"):
        attach_backend(tmp_path)
    attach_backend(tmp_path, revision="1").close()


def test_sglang_batch_is_evicted_from_its_end(fake_sglang, tmp_path):
    backend = FakeScheduler(tmp_path, 1.0, budget="1.1m").backend
    old_keys, new_keys = ([f"{name}{index}" for index in range(100)] for name in "ab")
    assert backend.batch_set(old_keys, [PAGE] * 100) and backend.batch_set(new_keys, [PAGE] * 100)
    kept_keys = list(filter(backend.exists, old_keys))
    backend.close()
    assert 0 < len(kept_keys) < 100 and kept_keys == old_keys[: len(kept_keys)]


@pytest.mark.parametrize("call", ["extension.function", "function"])
def test_code_digest_covers_compiled_extensions(tmp_path, monkeypatch, call):
    def compute_digest(content, name):
        extension, function = ModuleType("extension"), [].append
        extension.__file__ = str(tmp_path / f"{name}.so")
        (tmp_path / f"{name}.so").write_bytes(content)
        monkeypatch.setitem(sys.modules, "extension", extension)
        extension.function, function.__module__ = function, "extension"
        namespace = {"extension": extension, "function": function}
        exec(f"def forward(self, x): return {call}(x)", namespace)
        model_class = type("Model", (torch.nn.Module,), {"forward": namespace["forward"]})
        return compute_code_digest(model_class())

    assert compute_digest(b"1", "a") == compute_digest(b"1", "b") != compute_digest(b"2", "c")
