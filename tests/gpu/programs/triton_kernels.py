"""Triton kernels, each of whose blocks works on 4,096 floats. As a program, it prints a digest."""

import hashlib

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def softmax(source, target):
    offsets = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    scaled = tl.load(source + offsets) * 1.7
    powers = tl.exp(scaled - tl.max(scaled, 0))
    tl.store(target + offsets, powers / tl.sum(powers, 0))


@triton.jit
def layer_norm(source, target):
    offsets = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    row = tl.load(source + offsets)
    centred = row - tl.sum(row, 0) / 4097
    tl.store(target + offsets, centred * tl.rsqrt(tl.sum(centred * centred, 0) / 4097 + 1e-5))


@triton.jit
def attention(source, target):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    query = tl.load(source + tl.program_id(0) * 4096 + tile).to(tl.float16)
    total = tl.zeros((64, 64), tl.float32)
    for other in range(tl.num_programs(0)):
        keys = tl.load(source + other * 4096 + tile).to(tl.float16)
        scores = tl.dot(query, keys) * 0.3
        weights = tl.exp(scores - tl.max(scores, 1)[:, None])
        total = total * 0.9 + tl.dot(weights.to(tl.float16), keys)
    tl.store(target + tl.program_id(0) * 4096 + tile, total)


def compile_kernel(name):
    """Returns its PTX, and the keyword arguments of `Gpu.launch`."""
    source = ASTSource(globals()[name], {"source": "*fp32", "target": "*fp32"})
    kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    shape = {"thread_count": 32 * kernel.metadata.num_warps, "shared_bytes": kernel.metadata.shared}
    return kernel.asm["ptx"], shape


def main():
    import torch

    torch.manual_seed(0)
    source = torch.randn(256, 4096).cuda()
    target, digest = torch.empty_like(source), hashlib.sha256()
    for kernel in (softmax, layer_norm, attention):
        for _ in range(200):  # over many periods, so that some hooks read the control word
            kernel[(len(source),)](source, target)
        digest.update(target.cpu().numpy().tobytes())
    print(digest.hexdigest(), flush=True)


if __name__ == "__main__":
    main()
