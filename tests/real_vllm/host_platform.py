"""Makes vLLM take `host_cuda` for a GPU. Import it before vLLM."""

import sys
from types import ModuleType

import torch

from tests.fakes.host_cuda import create_mapped_view, custom_operators


def _install_platform():
    for name in "_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C":  # they need a driver
        sys.modules[f"vllm.{name}"] = ModuleType(name)
    from vllm.utils import torch_utils

    def register_operator(op_name, op_func, *arguments, **keywords):
        custom_operators[f"vllm::{op_name}"] = op_func
        register_in_torch(op_name, op_func, *arguments, **keywords)

    register_in_torch = torch_utils.direct_register_custom_op
    torch_utils.direct_register_custom_op = register_operator
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class HostPlatform(NonNvmlCudaPlatform):
        dist_backend, dispatch_key = "gloo", "CPU"

    vllm.platforms._current_platform = HostPlatform()
    torch.ops._C.get_cuda_view_from_cpu_tensor = create_mapped_view
    torch.ops._C.silu_and_mul = None  # looked up, although the native operators run
    for name in "scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported":
        setattr(torch.ops._C, f"cutlass_{name}", lambda _: False)

    from vllm.triton_utils import tl, tldevice
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker import gpu_worker

    tldevice.log1p = lambda value: tl.log(1 + value)  # the interpreter has no libdevice
    gpu_worker.kernel_warmup = lambda *_, **__: None  # it compiles kernels of other models
    topk_topp_sampler.HAS_TRITON = False  # that kernel's launch asks for its register count


_install_platform()
