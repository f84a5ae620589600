"""The kernels of sass.cu and of PyTorch, with SASS hooks."""

import ctypes
import hashlib
import mmap
import re
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from jit_handlers.device import cu
from sass_patch import fatbin
from sass_patch.elf import Elf
from sass_patch.hooks import Control, Level, patch
from tools.benchmark.workloads.gpu import THREAD_COUNT, Gpu, compile_cubin
from tools.machine import measure_seconds

SOURCE = Path(__file__).with_suffix(".cu").read_text()
LEVELS: tuple[Level, ...] = ("entry", "all")
_TORCH_FILES = re.compile(
    rb"_(SoftMax|layer_norm_kernel|ReduceSumProdKernel|Sort|Indexing|ActivationSiluKernel"
    rb"|BinaryMulKernel|cutlassF_f16_aligned)_cu"
)
# Images that fatbin wrappers point into, and PyTorch objects whose destructors fail after a trap.
_retained: list[Any] = []


@cache
def compile_source(architecture: int) -> bytes:
    return compile_cubin(SOURCE, architecture)


def load_kernel(gpu: Gpu, name: str, level: Level | None = None) -> Any:
    image = compile_source(gpu.architecture)
    if level:
        patched = patch(image, gpu.architecture, gpu.control_address, level, untried=True)
        declined = next(report.declined for report in patched.kernels if report.name == name)
        assert not declined, f"{name}: {declined}"
        image = patched.image
    return gpu.load(image, name)


def compare_results(gpu: Gpu, name: str, level: Level) -> float:
    """Returns the hooked time over the plain time. The run is long enough to take every path."""
    block_count, rounds = 20 * gpu.sm_count, 1000 if name == "predicates" else 4000
    word_count, times, results = block_count * THREAD_COUNT, [], []
    for kernel in load_kernel(gpu, name), load_kernel(gpu, name, level):
        output = gpu.allocate(4 * word_count)
        times.append(gpu.time_kernel(kernel, block_count, output, rounds))
        results.append(gpu.read_results(output, word_count))
    assert results[0].any() and (results[0] == results[1]).all(), f"{name} differs with hooks"
    return times[1] / times[0]


def _run_with_pause(gpu: Gpu, kernel: Any, *launch: int) -> list[int]:
    """Returns the GPU's times of writing PAUSE and RUN."""
    controller, times = load_kernel(gpu, "pause_others"), gpu.allocate(16)
    gpu.launch(controller, 1, gpu.control_address, times, thread_count=1, stream=gpu.side_stream)
    gpu.launch(kernel, *launch)
    return list(gpu.read_results(times, 2, np.int64))


def pause_long_blocks(gpu: Gpu) -> tuple[int, int]:
    """Returns the nanoseconds to stop and to resume."""
    baseline, hooked = load_kernel(gpu, "long_blocks"), load_kernel(gpu, "long_blocks", "all")
    block_count = 5 * gpu.sm_count  # all resident at once, with space for pause_others
    word_count = block_count * THREAD_COUNT
    expected, actual, stops = (gpu.allocate(4 * word_count) for _ in range(3))
    gpu.time_kernel(baseline, block_count, expected, stops, 50_000)
    gpu.time_kernel(hooked, 1, actual, stops, 1)  # a first launch may wait for other kernels
    pause_ns, run_ns = _run_with_pause(gpu, hooked, block_count, actual, stops, 50_000)
    stopped, resumed = gpu.read_results(stops, 2 * block_count, np.int64).reshape(-1, 2).T
    is_equal = gpu.read_results(expected, word_count) == gpu.read_results(actual, word_count)
    assert is_equal.all(), "the results differ after a pause"
    assert stopped.max() >= pause_ns and resumed.min() >= run_ns, "a block ran through the pause"
    return stopped.max() - pause_ns, resumed.max() - run_ns


def pause_short_blocks(gpu: Gpu, level: Level) -> tuple[int, int]:
    """Returns the nanoseconds to stop and to resume."""
    hooked, block_count = load_kernel(gpu, "short_blocks", level), 1 << 24
    output = gpu.allocate(8 * block_count)
    gpu.time_kernel(hooked, 1, output)  # a first launch may wait for other kernels
    pause_ns, run_ns = _run_with_pause(gpu, hooked, block_count, output)
    timestamps = gpu.read_results(output, block_count, np.int64)
    is_after = timestamps >= run_ns
    assert timestamps.all() and is_after.any(), "the kernel ended before the pause did"
    stop_ns = timestamps[~is_after].max() - pause_ns
    assert 0 <= stop_ns < (run_ns - pause_ns) / 2, f"it stopped {stop_ns} ns after PAUSE"
    return stop_ns, timestamps[is_after].min() - run_ns


def _hook_library(gpu: Gpu, path: Path, level: Level) -> None:
    """Points a loaded library's fatbin wrappers at hooked copies."""
    with path.open("rb") as file:
        library = Elf(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
    names = [library.get_section_name(index) for index in range(len(library.sections))]
    wrappers = library.get_section(names.index(".nvFatBinSegment"))
    base = ctypes.c_size_t.from_address(ctypes.CDLL(str(path))._handle).value  # link_map.l_addr
    for offset in range(0, int(wrappers["size"]), 24):
        pointer = ctypes.c_size_t.from_address(base + int(wrappers["address"]) + offset + 8)
        size = 16 + ctypes.c_size_t.from_address(pointer.value + 8).value
        image = ctypes.string_at(pointer.value, size)
        for entry in fatbin.select_entries(fatbin.list_entries(image), gpu.architecture)[:1]:
            with entry.open_payload() as cubin:
                is_used = _TORCH_FILES.search(cubin, 0, len(cubin) // 8)  # the names come first
            if is_used:
                patched = patch(image, gpu.architecture, gpu.control_address, level, untried=True)
                _retained.append(patched.image)
                pointer.value = np.frombuffer(_retained[-1], np.uint8).ctypes.data


def run_torch_kernels(level: Level | None) -> tuple[str, float]:
    """Returns a digest, and the seconds of a graph of small kernels. It destroys the context."""
    gpu = Gpu()
    import torch
    from torch.nn import attention, functional

    if level:
        _hook_library(gpu, Path(torch.__file__).parent / "lib/libtorch_cuda.so", level)
    torch.manual_seed(0)
    large, small = torch.randn(2048, 4096).cuda(), torch.randn(1, 4096).cuda()
    order = torch.randperm(2048).cuda()

    def run_layer(x: Any) -> Any:
        return functional.silu(functional.layer_norm(x, (4096,))) * x.softmax(1) * x.sum(1, True)

    heads = large.half().view(1, 8, 16384, 64)
    with attention.sdpa_kernel(attention.SDPBackend.EFFICIENT_ATTENTION):
        outputs = [functional.scaled_dot_product_attention(heads, heads, heads)]
    outputs += run_layer(large), run_layer(small), large.sort()[1], large.index_select(0, order)
    digest = hashlib.sha256(b"".join(each.cpu().numpy().tobytes() for each in outputs))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(200):
            run_layer(small)
    times = [measure_seconds(lambda: (graph.replay(), torch.cuda.synchronize())) for _ in range(40)]

    if level:  # equal digests prove nothing unless the hooks are present
        _retained.append(dict(locals()))
        gpu.write_word(gpu.control_address, Control.END)
        graph.replay()
        for _ in range(50):
            if (status := cu.cuCtxSynchronize()[0]) == cu.CUresult.CUDA_SUCCESS:
                graph.replay()
        assert status == cu.CUresult.CUDA_ERROR_LAUNCH_FAILED, f"after END: {status.name}"
    return digest.hexdigest(), median(times)
