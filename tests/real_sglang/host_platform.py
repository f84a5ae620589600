"""Makes SGLang take `host_cuda` for a GPU, with attention and graphs. Import it first."""

from tests.fakes import host_graph, host_cuda  # noqa: F401  # isort: skip

import os
import sys
from itertools import pairwise
from types import ModuleType

import torch

from tests.fakes.host_gpu import HostGpu

GPU = HostGpu()
os.environ |= {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",  # else it looks for a route to a public address
    "SGLANG_ENABLE_WAR_BARRIER": "1",  # the default on a GPU
    "TORCHDYNAMO_DISABLE": "1",
}


def _attend(output, query, keys, values, page_table, lengths, query_starts, scale):
    for index, (start, stop) in enumerate(pairwise(query_starts.tolist())):
        length = int(lengths[index])
        pages = page_table[index, : -(-length // keys.shape[1])].long()
        key, value = (each[pages].flatten(0, 1)[:length].transpose(0, 1) for each in (keys, values))
        mask = torch.ones(stop - start, length, dtype=torch.bool).tril(length - (stop - start))
        output[start:stop] = torch.nn.functional.scaled_dot_product_attention(
            query[start:stop].transpose(0, 1), key, value, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def _attend_to_cache(q, k_cache, v_cache, out=None, **options):
    """Stands for FlashAttention 3."""
    output = torch.empty_like(q) if out is None else out
    names = "page_table", "cache_seqlens", "cu_seqlens_q", "softmax_scale"
    GPU.launch_kernel(_attend, output, q, k_cache, v_cache, *map(options.get, names))
    return output


def _install_module(name, **attributes):
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(attributes)


def _install_platform():
    from sglang.srt import platforms
    from sglang.srt.platforms.cuda import CudaSRTPlatform

    class HostPlatform(CudaSRTPlatform):
        def get_torch_distributed_backend_str(self):
            return "gloo"

    platforms._current_platform = HostPlatform()
    torch.cuda.CUDAGraph, torch.cuda.graph = host_graph.Graph, host_graph.capture_graph
    torch.cuda.graph_pool_handle = lambda: (0, 1)
    from sglang.kernels.ops.attention import flash_attention_v3
    from sglang.kernels.ops.memory import small_field_copy
    from sglang.srt.layers.attention import attention_registry
    from sglang.srt.layers.rotary_embedding import base

    base._is_cpu, small_field_copy._KERNEL_OK = True, False  # else they ask for compiled kernels
    attention_registry.get_device_capability = lambda: (9, 0)
    flash_attention_v3.flash_attn_with_kvcache = _attend_to_cache
    _install_module("sgl_kernel", merge_state_v2=None)
    _install_module("sgl_fa3", get_scheduler_metadata=None)
    _install_module(
        "sglang.srt.model_executor.runner_backend_utils.weak_ref_tensor",
        weak_ref_tensors=lambda tensors: tensors,
    )


_install_platform()
