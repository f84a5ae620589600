"""Step retry with vLLM's GPU worker, model runner, sampler and Triton kernels, on the host."""

from . import host_cuda  # isort: skip

from random import Random

import pytest
import torch
from concordia_retry import scrubber

from .host_gpu import HostGpu
from .host_server import SEED_COUNT, Server, write_model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    write_model(directory := tmp_path_factory.mktemp("model"))
    gpu = HostGpu()
    with pytest.MonkeyPatch.context() as monkeypatch, host_cuda.HostCudaMode():
        monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "0")
        gpu.install(monkeypatch)
        server = Server(directory, gpu)
        assert gpu.is_enabled, gpu.disabled_reason
        server.expected_tokens, server.expected_logprobs = server.serve_requests()
        yield server


def test_steps_leave_no_new_tensor_and_no_false_mismatch(server, monkeypatch):
    gpu = server.gpu
    baseline_count = len(gpu.baselines)
    monkeypatch.setattr(scrubber, "PERIOD_SECONDS", 0.001)
    server.assert_same_outputs()
    assert gpu.gap_reasons == []
    assert (len(gpu.baselines), gpu.repairs, gpu.retries) == (baseline_count, [], [])


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_faults_that_overwrite_all_memory_change_no_output(server, seed):
    gpu, random = server.gpu, Random(seed)
    gpu.retries.clear()
    gpu.random.seed(seed)
    for _ in range(3):
        gpu.add_hook("kernel", gpu.inject_fault, random.randrange(10, 90))
    server.assert_same_outputs()
    assert len(gpu.retries) == 3


def test_a_flipped_weight_bit_is_repaired(server, monkeypatch):
    monkeypatch.setattr(scrubber, "PERIOD_SECONDS", 0.001)
    server.gpu.repairs.clear()
    model = server.core.model_executor.driver_worker.worker.model_runner.get_model()
    list(model.parameters())[-1].data.view(torch.int32)[7, 3] ^= 1 << 29
    server.assert_same_outputs()
    assert server.gpu.repairs == ["the weights"]
