"""The vLLM connector, under a fake engine that makes vLLM's calls in vLLM's order."""

import hashlib
import importlib
import logging
import os
import pickle
import shutil
import sys
import time
from functools import reduce
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.conftest import ROOT
from tests.support.stores import flip_bit_in_logs

BLOCK, CHUNK, POOL, LAYERS = 4, 8, 64, ("a", "b")
PROMPT = list(range(100, 135))  # four chunks and three tokens


class FakeConnectorBase:
    def __init__(self, config, role, cache):
        self._vllm_config, self._kv_cache_config = config, cache

    def bind_kv_cache_manager(self, manager):
        self.bind_gpu_block_pool(None)

    def bind_connector_metadata(self, metadata):
        self._metadata = metadata

    def _get_connector_metadata(self):
        return self._metadata


class FullAttentionManager:
    pass


@pytest.fixture(autouse=True)
def fake_vllm(monkeypatch):
    kinds = "HandshakeMetadata", "Metadata", "WorkerMetadata"
    base = SimpleNamespace(
        KVConnectorBase_V1=FakeConnectorBase, **{f"KVConnector{kind}": object for kind in kinds}
    )
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0"))
    monkeypatch.setitem(sys.modules, "vllm.logger", SimpleNamespace(init_logger=logging.getLogger))
    monkeypatch.setitem(
        sys.modules, "vllm.distributed.kv_transfer.kv_connector.v1", SimpleNamespace(base=base)
    )
    yield
    for name in [name for name in sys.modules if name.startswith("concordia.integrations.vllm")]:
        del sys.modules[name]


def create_config(directory, ranks, rank, changes):
    backend = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: "FLASH"))
    config = SimpleNamespace(
        kv_transfer_config=SimpleNamespace(
            kv_role="kv_both",
            kv_load_failure_policy="recompute",
            kv_connector_extra_config={"state_dir": str(directory), "chunk_tokens": CHUNK - 1},
        ),
        model_config=SimpleNamespace(
            model="maker/tiny",
            model_weights="",
            revision=SimpleNamespace(resolved="abc"),
            hf_config=SimpleNamespace(to_json_string=lambda use_diff: "{}"),
            dtype=torch.bfloat16,
            quantization=None,
            quantization_config=None,
            max_model_len=4096,
            is_prefix_caching_supported=True,
        ),
        parallel_config=SimpleNamespace(
            rank=rank,
            world_size=ranks,
            tensor_parallel_size=ranks,
            pipeline_parallel_size=1,
            data_parallel_index=0,
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
        ),
        cache_config=SimpleNamespace(prefix_caching_hash_algo="sha256", cache_dtype="auto"),
        load_config=SimpleNamespace(load_format="auto"),
        compilation_config=SimpleNamespace(static_forward_context=dict.fromkeys(LAYERS, backend)),
        speculative_config=None,
        weight_transfer_config=None,
    )
    for path, value in changes.items():
        path = path.replace("options.", "kv_transfer_config.kv_connector_extra_config.")
        *parents, name = path.split(".")
        parent = reduce(getattr, parents, config)
        if isinstance(parent, dict):
            parent[name] = value
        else:
            setattr(parent, name, value)
    return config


def compute_kv(tokens, rank):
    """The last token's KV in each layer, which depends on all before it."""
    bits = np.random.default_rng([rank, *tokens]).integers(-(2**15), 2**15, (2, 3, 16), "i2")
    return torch.from_numpy(bits)


class FakeRunner:
    def __init__(self, connector, kv_caches, weight):
        self._model = torch.nn.Linear(2, 2, bias=False)
        self._model.weight.data.fill_(weight)
        connector.register_kv_caches(kv_caches)

    def get_model(self):
        return self._model

    def reload_weights(self, scale):
        self._model.weight.data.mul_(scale)


class FakeEngine:
    """A kernel's blocks are half the scheduler's, and layers are interleaved in one pool."""

    def __init__(
        self, directory, ranks=2, changes=None, manager=FullAttentionManager, groups=1, weight=1
    ):
        connector = importlib.import_module("concordia.integrations.vllm").ConcordiaConnector
        group = SimpleNamespace(
            kv_cache_specs={"a": SimpleNamespace(block_size=BLOCK, tokens_per_state=1)}
        )
        cache = SimpleNamespace(kv_cache_groups=[group] * groups)
        configs = [create_config(directory, ranks, rank, changes or {}) for rank in range(ranks)]
        self.scheduler = connector(configs[0], "scheduler", cache)
        self.coordinator = SimpleNamespace(single_type_managers=[manager()])
        if hasattr(FakeConnectorBase, "bind_kv_cache_manager"):
            self.scheduler.bind_kv_cache_manager(self)
        else:  # vLLM 0.26
            self.kv_cache_manager = self
            self.scheduler.bind_gpu_block_pool(None)
        self.workers = [connector(config, "worker", cache) for config in configs]
        self.pools = torch.zeros(ranks, 2 * POOL, len(LAYERS), BLOCK // 2, 3, 16, dtype=torch.int16)
        self.runners = []
        for worker, pool in zip(self.workers, self.pools.view(torch.bfloat16), strict=True):
            layers = pool.permute(1, 0, 3, 2, 4)
            self.runners.append(FakeRunner(worker, dict(zip(LAYERS, layers, strict=True)), weight))
        stored_chunks = {
            position: worker.get_handshake_metadata()
            for position, worker in enumerate(self.workers)
        }
        self.scheduler.set_xfer_handshake_metadata_pp_aware(
            pickle.loads(pickle.dumps(stored_chunks))
        )
        self._random, self.save_count = np.random.default_rng(0), 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connector in (self.scheduler, *self.workers):
            connector.shutdown()

    def reset_prefix_cache(self):
        return True

    def get_block_ids(self, name):
        return (self._blocks,)

    def serve(self, prompt, decode_count=0, cached_count=0, load_limit=None, **fields):
        """Returns the count of tokens not computed. vLLM's cache has the first `cached_count`."""
        self.pools.zero_()
        self._blocks = self._random.permutation(POOL).tolist()
        self._tokens = tokens = [*prompt, *range(decode_count)]
        params = SimpleNamespace(skip_reading_prefix_cache=False)
        defaults = {"mm_features": [], "lora_request": None, "sampling_params": params}
        request = SimpleNamespace(request_id="r", num_tokens=len(prompt), **defaults | fields)
        self._update_hashes(request, len(prompt))
        for position in range(
            cached_count
        ):  # other requests share these, so a load must leave them
            self._get_slot(position).fill_(7)
        matched, is_async = self.scheduler.get_num_new_matched_tokens(request, cached_count)
        assert is_async == (matched > 0) and cached_count + matched < len(prompt)
        matched = matched if load_limit is None else load_limit
        self.scheduler.update_state_after_alloc(request, None, matched)
        start = cached_count + matched
        if matched:
            self._step({})
            assert all(worker.get_finished(set()) == (None, {"r"}) for worker in self.workers)
            failed_blocks = set().union(
                *(each.get_block_ids_with_load_errors() for each in self.workers)
            )
            start = min([start, *(BLOCK * self._blocks.index(block) for block in failed_blocks)])
            assert not any(
                self._get_slot(position).any()
                for position in range(cached_count + matched, len(tokens))
            )
        assert all((self._get_slot(position) == 7).all() for position in range(cached_count))
        self._compute(range(cached_count))
        request.num_computed_tokens = start
        while (position := request.num_computed_tokens) < len(tokens):
            stop = max(position + 1, min(position + 11, len(prompt)))
            self._update_hashes(
                request, max(position, len(prompt))
            )  # the step's own token is not known yet
            self._step({"r": stop - position}, range(position, stop))
            request.num_computed_tokens = stop
        assert self.scheduler.request_finished(request, self._blocks) == (False, None)
        assert all(
            torch.equal(self._get_slot(position), self._get_expected_kv(position))
            for position in range(len(tokens))
        )
        return start

    def _update_hashes(self, request, known_count):
        stops = range(BLOCK, known_count + 1, BLOCK)
        request.block_hashes = [
            hashlib.sha256(bytes(self._tokens[:position])).digest() for position in stops
        ]

    def _get_slot(self, position):
        half, offset = divmod(position % BLOCK, BLOCK // 2)
        return self.pools[:, 2 * self._blocks[position // BLOCK] + half, :, offset]

    def _get_expected_kv(self, position):
        return torch.stack(
            [compute_kv(self._tokens[: position + 1], rank) for rank in range(len(self.pools))]
        )

    def _compute(self, positions):
        for position in positions:
            self._get_slot(position).copy_(self._get_expected_kv(position))

    def _step(self, scheduled, positions=()):
        plan = self.scheduler.build_connector_meta(SimpleNamespace(num_scheduled_tokens=scheduled))
        self.save_count += len(plan.saves)
        self._compute(positions)
        for worker in self.workers:
            worker.bind_connector_metadata(pickle.loads(pickle.dumps(plan)))
            worker.start_load_kv(None)
            worker.wait_for_save()
        reports = list(filter(None, (each.build_connector_worker_meta() for each in self.workers)))
        merged = reduce(lambda first, second: first.aggregate(second), reports) if reports else None
        self.scheduler.update_connector_output(SimpleNamespace(kv_connector_worker_meta=merged))


@pytest.fixture
def warm_directory(tmp_path):
    """A state directory in which an earlier engine has saved PROMPT."""
    with FakeEngine(tmp_path) as engine:
        assert engine.serve(PROMPT, decode_count=14) == 0
    return tmp_path


def test_next_engine_computes_only_what_is_new(warm_directory):
    with FakeEngine(warm_directory) as engine:
        assert engine.serve(PROMPT) == 4 * CHUNK
        assert engine.serve(PROMPT[: 4 * CHUNK]) == 3 * CHUNK
        assert engine.serve([*PROMPT, *range(14)]) == 6 * CHUNK  # decoded tokens too
        assert engine.save_count == 0
        assert engine.serve([*PROMPT[:20], 1, *PROMPT[21:]]) == 2 * CHUNK
        assert engine.serve([*PROMPT[:20], 1, *PROMPT[21:]]) == 4 * CHUNK
        assert engine.save_count == 2


def test_log_without_parent_keys_is_loaded_whole(tmp_path):
    shutil.copytree(ROOT / "tests/states/vllm-format-1", tmp_path, dirs_exist_ok=True)
    with FakeEngine(tmp_path) as engine:
        assert (engine.serve(PROMPT), engine.save_count) == (4 * CHUNK, 0)


def test_load_writes_only_the_blocks_that_it_was_given(warm_directory):
    with FakeEngine(warm_directory) as engine:
        assert engine.serve(PROMPT, cached_count=3 * BLOCK) == 4 * CHUNK
        assert engine.serve(PROMPT, cached_count=BLOCK, load_limit=4 * BLOCK) == 5 * BLOCK
        assert engine.serve(PROMPT, load_limit=0) == 0


def test_chunk_that_is_damaged_on_one_rank_is_computed_and_saved_again(warm_directory):
    flip_bit_in_logs(warm_directory, compute_kv(PROMPT[:18], 1)[0, 0].numpy().tobytes())
    with FakeEngine(warm_directory) as engine:
        with pytest.warns(RuntimeWarning, match="damaged"):
            assert engine.serve(PROMPT) == 2 * CHUNK
        assert engine.save_count == 1
        assert engine.serve(PROMPT) == 4 * CHUNK


def test_scheduler_is_notified_of_evictions(tmp_path):
    with FakeEngine(tmp_path, 1, {"options.budget": "1.1m"}) as engine:
        prompts = [[first, *PROMPT] for first in range(45)]
        assert not any(map(engine.serve, prompts))
        assert engine.serve(prompts[-1]) == 4 * CHUNK
        assert engine.serve(prompts[0], load_limit=0) == 0
        assert engine.save_count == 4 * 46


def test_every_chunk_that_eviction_leaves_can_be_loaded(tmp_path):
    budget = {"options.budget": "1.1m"}
    prompts = [[first, *range(100, 220)] for first in range(12)]
    with FakeEngine(tmp_path, 1, budget) as engine:
        assert not any(map(engine.serve, prompts))
    with FakeEngine(tmp_path, 1, budget) as engine:
        chunk_count = len(engine.workers[0].get_handshake_metadata().keys)
        assert chunk_count < 12 * 15 and chunk_count % 15
        loaded_counts = [engine.serve(prompt) for prompt in reversed(prompts)]
    assert sum(loaded_counts) == chunk_count * CHUNK


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("model_config.revision.resolved", "def"),
        ("model_config.hf_config.to_json_string", lambda use_diff: '{"rope_theta": 5}'),
        ("model_config.quantization", "fp8"),
        ("model_config.max_model_len", 8192),
        ("cache_config.cache_dtype", "fp8_e5m2"),
        ("load_config.load_format", "dummy"),
        ("options.revision", "2"),
    ],
)
def test_kv_is_keyed_by_the_configuration(warm_directory, path, value):
    with (
        pytest.warns(RuntimeWarning, match="is not used"),
        FakeEngine(warm_directory, changes={path: value}) as engine,
    ):
        assert engine.serve(PROMPT) == 0


REVISION_ONLY = {"model_config.model_weights": "s3://bucket/tiny", "options.revision": "1"}


@pytest.mark.parametrize(
    "changes",
    [
        REVISION_ONLY,
        {"model_config.model": str(ROOT / "tests/states/format-1")},
        {"load_config.load_format": "dummy"},
    ],
    ids=["revision", "local files", "dummy loader"],
)
def test_kv_is_tied_to_the_parameters_without_a_hub_commit(tmp_path, changes):
    def serve_prompt(weight):
        with FakeEngine(tmp_path, changes=changes, weight=weight) as engine:
            return engine.serve(PROMPT)

    assert serve_prompt(1) == 0
    with pytest.warns(RuntimeWarning, match="is not used, since it differs in parameters$"):
        assert serve_prompt(2) == 0
    assert serve_prompt(1) == 4 * CHUNK


def test_log_without_a_parameter_digest_is_named_and_kept(tmp_path, monkeypatch):
    connector = importlib.import_module("concordia.integrations.vllm.connector")
    get_identity = connector.compute_identity

    def get_old_identity(*arguments):
        return {key: item for key, item in get_identity(*arguments).items() if key != "parameters"}

    with monkeypatch.context() as patch:
        patch.setattr(connector, "compute_identity", get_old_identity)
        with FakeEngine(tmp_path, 1, REVISION_ONLY) as engine:
            engine.serve(PROMPT)
    (old_path,) = tmp_path.iterdir()
    with (
        pytest.warns(RuntimeWarning, match=f"{old_path.name}' is not used, .* in parameters$"),
        FakeEngine(tmp_path, 1, REVISION_ONLY) as engine,
    ):
        assert engine.serve(PROMPT) == 0
    assert (old_path / "concordia.log").exists()


def test_parameters_that_cannot_be_hashed_need_a_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(FakeRunner, "get_model", lambda self: torch.nn.Linear(2, 2, device="meta"))
    with pytest.raises(ValueError, match="option revision"):
        FakeEngine(tmp_path, 1, {"load_config.load_format": "dummy"})
    with FakeEngine(tmp_path, 1, REVISION_ONLY) as engine:
        assert engine.serve(PROMPT) == 0


def test_kv_is_tied_to_the_files_of_a_local_model_and_adapter(tmp_path):
    model, adapter = tmp_path / "model", tmp_path / "adapter"
    lora = SimpleNamespace(lora_path=str(adapter), load_inplace=False)

    def rewrite(directory, text):
        directory.mkdir(exist_ok=True)
        (directory / "weights").write_text(text)

    def restart():
        return FakeEngine(tmp_path / "state", 1, {"model_config.model": str(model)})

    def serve_after_restart():
        with restart() as engine:
            return engine.serve(PROMPT), engine.serve(PROMPT, lora_request=lora)

    rewrite(model, "1")
    rewrite(adapter, "1")
    assert [serve_after_restart(), serve_after_restart()] == [(0, 0), (32, 32)]
    with restart() as engine:
        assert engine.serve(PROMPT, lora_request=lora) == 32
        rewrite(adapter, "22")
        assert [engine.serve(PROMPT, lora_request=lora) for _ in range(2)] == [0, 0]
    assert serve_after_restart() == (32, 0)
    with restart() as engine:  # it loaded the old files, and first uses them after the change
        time.sleep(0.05)
        rewrite(adapter, "333")
        assert engine.serve(PROMPT, lora_request=lora) == 0
    assert serve_after_restart() == (32, 0)
    rewrite(model, "22")
    assert serve_after_restart() == (0, 0)


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize("is_reloaded", [True, False])
@pytest.mark.parametrize("first_prompt", [PROMPT, PROMPT[::-1]], ids=["load", "save"])
def test_kv_is_neither_loaded_nor_saved_once_weights_change(
    warm_directory, scale, is_reloaded, first_prompt
):
    with FakeEngine(warm_directory) as engine:
        if is_reloaded:
            engine.runners[1].reload_weights(scale)
        else:
            engine.runners[1].get_model().weight.data.mul_(scale)
            assert engine.reset_prefix_cache()
        expected = 4 * CHUNK if scale == 1 else 0
        assert engine.serve(first_prompt) == (expected if first_prompt == PROMPT else 0)
        assert engine.serve(PROMPT) == expected
        engine.serve(PROMPT[::-1])
    with FakeEngine(warm_directory) as engine:
        assert (engine.serve(PROMPT), engine.serve(PROMPT[::-1])) == (4 * CHUNK, expected)


def test_unsupported_requests_bypass_the_connector(warm_directory):
    with FakeEngine(warm_directory) as engine:
        assert (
            engine.serve(PROMPT, sampling_params=SimpleNamespace(skip_reading_prefix_cache=True))
            == 0
        )
        remote = SimpleNamespace(lora_path="maker/adapter", load_inplace=False)
        for fields in {"mm_features": ["an image"]}, {"lora_request": remote}:
            assert engine.serve([*PROMPT, *PROMPT], **fields) == 0
        assert engine.scheduler.reset_cache()
        assert engine.serve([*PROMPT, *PROMPT]) == 0
        assert engine.save_count == 0


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("kv_transfer_config.kv_load_failure_policy", "fail", "recompute"),
        ("kv_transfer_config.kv_role", "kv_producer", "kv_both"),
        ("options.bugdet", 1, "not ..bugdet"),
        ("options.chunk_tokens", 0, "chunk_tokens"),
        ("cache_config.prefix_caching_hash_algo", "xxhash", "sha256"),
        ("model_config.is_prefix_caching_supported", False, "prefix caching"),
        ("model_config.revision", "main", "which weights"),
        ("model_config.model_weights", "s3://bucket/tiny", "which weights"),
        ("parallel_config.decode_context_parallel_size", 2, "context parallelism"),
        ("speculative_config", SimpleNamespace(), "speculative"),
        ("weight_transfer_config", SimpleNamespace(), "weight transfer"),
    ],
)
def test_unsupported_settings_are_rejected_at_start_up(tmp_path, path, value, message):
    with pytest.raises(ValueError, match=message):
        FakeEngine(tmp_path, changes={path: value})


def test_other_attention_is_refused_at_the_start(tmp_path):
    with pytest.raises(ValueError, match="one KV cache group"):
        FakeEngine(tmp_path, groups=2)
    with pytest.raises(ValueError, match="not SlidingWindowManager"):
        FakeEngine(tmp_path, manager=type("SlidingWindowManager", (FullAttentionManager,), {}))


@pytest.mark.parametrize("environment", [{}, {"PYTHONHASHSEED": "3"}])
def test_a_release_that_binds_no_cache_manager_gets_a_fixed_hash_seed(
    tmp_path, monkeypatch, environment
):
    monkeypatch.delattr(FakeConnectorBase, "bind_kv_cache_manager")
    monkeypatch.setattr(os, "environ", dict(environment))
    for expected_count in (0, 4 * CHUNK):
        with FakeEngine(tmp_path) as engine:
            assert engine.serve(PROMPT) == expected_count
    assert os.environ["PYTHONHASHSEED"] == environment.get("PYTHONHASHSEED", "random")
