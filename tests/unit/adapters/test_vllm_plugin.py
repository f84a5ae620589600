"""Which engines get step retry, and the plug-in's start and end."""

import gc
import sys
import weakref
from types import SimpleNamespace as Namespace

import concordia_vllm
import pytest
import torch
from concordia_retry import outputs, shim
from concordia_retry.errors import UnsupportedError

from tests.fakes.vllm.core import (
    GIB,
    Core,
    create_spec,
    install_modules,
)
from tests.fakes.vllm.runner import RUNNER_MODULE, AsyncOutput
from tests.fakes.vllm.server import Server


def create_groups(*specs):
    return [Namespace(kv_cache_spec=spec) for spec in specs]


def check_exact_replay(server, gpu, expected, reason):
    assert server.finish_requests() == expected
    assert reason in gpu.disabled_reason
    assert not (gpu.is_enabled or gpu.baselines)
    assert sys.modules[RUNNER_MODULE].AsyncOutput is AsyncOutput


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("parallel_config.data_parallel_size", 2, "data parallelism"),
        ("parallel_config.distributed_executor_backend", "ray", "the ray executor"),
        ("model_config.runner_type", "pooling", "pooling"),
        ("model_config.is_multimodal_model", True, "multimodal"),
        ("model_config.is_hybrid", True, "hybrid"),
        ("model_config.is_attention_free", True, "attention-free"),
        ("model_config.is_diffusion", True, "diffusion"),
        ("model_config.enable_prompt_embeds", True, "prompt embeddings"),
        ("model_config.logits_processors", ["module:Class"], "logits processors"),
        ("speculative_config", Namespace(), "speculative decoding"),
        ("kv_transfer_config", Namespace(), "connector"),
        ("ec_transfer_config", Namespace(), "connector"),
        ("offload_config.uva.cpu_offload_gb", 0.5, "weights in host memory"),
        ("offload_config.prefetch.offload_group_size", 4, "weights in host memory"),
        ("scheduler_config.get_scheduler_cls", lambda: dict, "custom scheduler"),
        ("use_v2_model_runner", False, "VLLM_USE_V2_MODEL_RUNNER=1"),
        ("cache_config.calculate_kv_scales", True, "--calculate-kv-scales"),
        ("aux_output_config", Namespace(enabled=True), "auxiliary outputs"),
        ("attention_config.hisparse_config", Namespace(), "HiSparse"),
        ("attention_config.backend", "FLASHINFER", "FLASHINFER"),
        ("model_config.return_sampling_mask", True, "--return-sampling-mask"),
        ("watermark_config", Namespace(), "watermarking"),
        ("kv_cache_groups", create_groups(create_spec("MLAAttentionSpec")), "MLAAttentionSpec"),
        ("kv_cache_groups", create_groups(create_spec(), create_spec(block_size=8)), "2 page"),
        ("kv_cache_groups", create_groups(create_spec(padding_bytes=16)), "page of 80 bytes"),
        ("kv_cache_groups", [], "0 page shapes"),
        ("offload_config", None, "the adapter failed: AttributeError"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_feature_gets_exact_replay(start_server, gpu, expected, path, value, reason):
    check_exact_replay(start_server({path: value}), gpu, expected, reason)


def test_another_allocator_gets_exact_replay(start_server, gpu, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    check_exact_replay(start_server(), gpu, expected, "cudaMallocAsync")


@pytest.mark.parametrize("name", ["compile_kv_handler", "save_baseline"])
def test_a_failure_at_startup_gets_exact_replay(start_server, gpu, expected, monkeypatch, name):
    def fail_call(_):
        raise UnsupportedError(f"{name} failed")

    monkeypatch.setattr(shim, name, fail_call)
    check_exact_replay(start_server(), gpu, expected, f"{name} failed")


def test_a_handler_that_gives_wrong_checksums_gets_exact_replay(
    start_server, gpu, expected, monkeypatch
):
    monkeypatch.setattr(outputs, "zlib", Namespace(adler32=lambda _: 0))
    check_exact_replay(start_server(), gpu, expected, "disagree on a checksum")


@pytest.mark.parametrize("version", ["0.25.1", "0.27.0", "0.260.0", "1.26.0", "dev"])
def test_an_unsupported_version_gets_exact_replay(start_server, gpu, expected, version):
    check_exact_replay(start_server(version=version), gpu, expected, f"not {version}")


def test_a_build_without_a_hooked_method_gets_exact_replay(
    start_server, gpu, expected, monkeypatch
):
    monkeypatch.delattr(Core, "shutdown")
    check_exact_replay(start_server(), gpu, expected, "shutdown")


@pytest.mark.parametrize(
    ("version", "group"),
    [
        ("0.26.1rc1.dev3+cu130", Namespace(kv_cache_spec=create_spec("SlidingWindowSpec"))),
        ("0.36.0", Namespace(kv_cache_specs={"layer": create_spec("AttentionSpec")})),
    ],
)
def test_supported_versions_get_step_retry(start_server, gpu, version, group):
    changes = {"kv_cache_groups": [group], "aux_output_config": Namespace(enabled=False)}
    start_server(changes, version)
    assert (gpu.is_enabled, gpu.disabled_reason, len(gpu.baselines)) == (True, None, 1)


def test_the_plugin_does_nothing_without_the_shim(monkeypatch):
    module = install_modules(monkeypatch, "0.26.0")
    concordia_vllm.register_plugin()
    assert module.EngineCore.step is Core.step
    assert "concordia_vllm.plugin" not in sys.modules


def test_shutdown_releases_the_engine_and_a_second_gets_exact_replay(start_server, gpu, expected):
    server = start_server()
    server.run_steps(2)
    server.core.shutdown()
    assert "shut down" in gpu.disabled_reason
    runner = weakref.ref(server.runner)
    gpu.fault_callbacks.clear()
    gpu.baselines.clear()
    del server
    gc.collect()
    assert runner() is None
    check_exact_replay(Server(gpu), gpu, expected, "more than one vLLM engine")


def test_a_deleted_engine_is_freed_and_the_process_gets_exact_replay(start_server, gpu):
    server = start_server()
    server.run_steps(2)
    runner = weakref.ref(server.runner)
    gpu.fault_callbacks.clear()
    del server
    gc.collect()
    assert runner() is None
    assert "deleted" in gpu.disabled_reason
    assert sys.modules[RUNNER_MODULE].AsyncOutput is AsyncOutput


def test_two_live_engines_both_get_exact_replay(start_server, gpu, expected):
    first = start_server()
    first.run_steps(2)
    gpu.baselines.clear()
    second = Server(gpu)
    check_exact_replay(second, gpu, expected, "more than one vLLM engine")
    gpu.add_hook("forward", gpu.inject_fault)
    assert first.finish_requests() == expected
    assert not (gpu.baselines or gpu.gap_reasons or gpu.refusals)


@pytest.mark.parametrize(
    ("requested_gib", "expected_gib"), [(40, 40), (75, 75), (76, 75), (78, 76)]
)
def test_the_memory_budget_leaves_headroom(start_server, requested_gib, expected_gib):
    server = start_server({"cache_config.requested_bytes": requested_gib * GIB})
    wrapper = server.executor.driver_worker
    assert wrapper.requested_bytes == expected_gib * GIB
    assert wrapper.vllm_config.snapshot.free_memory == 78 * GIB


def test_a_memory_budget_that_plain_vllm_accepts_is_reduced_to_fit(start_server):
    """78 GiB are free, and 79.5 GiB would be without the standby and the checkpoint engine."""
    server = start_server({"cache_config.requested_bytes": int(79.5 * GIB)})
    assert server.executor.driver_worker.requested_bytes == 77.5 * GIB


def test_a_memory_budget_that_plain_vllm_rejects_is_rejected(start_server):
    with pytest.raises(ValueError, match="not free"):
        start_server({"cache_config.requested_bytes": 80 * GIB})
