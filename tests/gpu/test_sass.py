"""SASS hooks. When these pass on an architecture, add it to `TESTED_ARCHITECTURES`."""

from functools import partial

import pytest

from jit_handlers.device import cu
from sass_patch.hooks import Control
from tools.benchmark.workloads import sass
from tools.benchmark.workloads.gpu import THREAD_COUNT, Gpu

pytestmark = pytest.mark.isolated
each_level = pytest.mark.parametrize("level", sass.LEVELS)


@each_level
def test_hooks_keep_results(level):
    gpu = Gpu()
    for name in "predicates", "callee", "divergent":
        sass.compare_results(gpu, name, level)


@pytest.mark.requires("torch")
def test_hooks_keep_pytorchs_results(harness):
    processes = [
        harness.start_function(str(level), partial(sass.run_torch_kernels, level))
        for level in (None, *sass.LEVELS)
    ]
    assert len({process.get_result()[0] for process in processes}) == 1


@each_level
def test_a_failed_assert_is_reported(level):
    """The call needs the stack pointer, which hooks use for themselves."""
    gpu = Gpu()
    gpu.launch(sass.load_kernel(gpu, "predicates", level), 1, gpu.allocate(4 * THREAD_COUNT), 999)
    assert cu.cuCtxSynchronize()[0] == cu.CUresult.CUDA_ERROR_ASSERT


def test_long_blocks_pause_and_resume():
    sass.pause_long_blocks(Gpu())


@each_level
def test_short_blocks_pause_and_resume(level):
    sass.pause_short_blocks(Gpu(), level)


@pytest.mark.parametrize("name", ["hang_at_barrier", "hang_on_flag"])
def test_a_hang_ends_in_a_trap(name):
    gpu = Gpu()
    block_count = 8 * gpu.sm_count  # every thread that the GPU can hold
    output = gpu.allocate(4 * block_count * THREAD_COUNT)
    gpu.launch(sass.load_kernel(gpu, name, "all"), block_count, output)
    gpu.end_hang(Control.END)
