"""PTX hooks and mid-kernel checkpoints."""

import time

import numpy as np
import pytest

from examples import resume_kernel
from ptx_rewriter import Control, checkpointable, instrument, parse
from ptx_rewriter.parser import parse_variables
from tools.benchmark.workloads import ptx
from tools.benchmark.workloads.gpu import Gpu, compile_ptx
from tools.harness import create_python_command

pytestmark = pytest.mark.isolated


def compare_runs(gpu, source, name, size, block_count, create_arguments, **shape):
    """Runs a kernel plain, hooked, and hooked after being paused at its entry."""
    hooked, results = instrument(source, gpu.control_address).ptx, []
    for text, command in (source, Control.RUN), (hooked, Control.RUN), (hooked, Control.PAUSE):
        kernel, output = gpu.load(text, name), gpu.allocate(size)
        gpu.write_word(gpu.control_address, command)
        gpu.launch(kernel, block_count, *create_arguments(output), **shape)
        if command == Control.PAUSE:
            time.sleep(0.02)
            is_paused = gpu.is_running() and not any(gpu.download(output, size))
            gpu.write_word(gpu.control_address, Control.RUN)
            assert is_paused, f"{name} ran while paused"
        results.append(gpu.read_results(output, size // 4))
    assert np.unique(results[0]).size > 1000, f"{name} did no work"
    assert all((each == results[0]).all() for each in results), f"{name} differs with hooks"


def test_hooks_keep_results():
    gpu, source = Gpu(), ptx.compile_source()
    compare_runs(gpu, source, "mixed_state", 4 << 18, 1024, lambda x: [x, 300], shared_bytes=1024)
    compare_runs(gpu, source, "fused", 4 << 18, 1024, lambda output: [output])


@pytest.mark.requires("triton")
@pytest.mark.parametrize("name", ["softmax", "layer_norm", "attention"])
def test_hooks_keep_tritons_results(name):
    from tests.gpu.programs.triton_kernels import compile_kernel

    gpu, block_count = Gpu(), 128
    data = np.random.default_rng(0).standard_normal(block_count * 4096, np.float32).tobytes()
    input_address, (source, shape) = gpu.upload(data), compile_kernel(name)
    module = parse(source)
    unused = [0] * (len(parse_variables(module, *module.kernels[0].parameter_span)) - 2)  # scratch
    compare_runs(
        gpu, source, name, len(data), block_count, lambda x: [input_address, x, *unused], **shape
    )


def test_kernels_pause_and_resume():
    ptx.measure_pauses()


@pytest.mark.parametrize("name", ["hang_at_barrier", "hang_in_spin"])
def test_a_hang_ends_in_a_trap(name):
    gpu = Gpu()
    gpu.launch(ptx.load_hooked(gpu, name), 64 * gpu.sm_count, gpu.allocate(16))
    gpu.end_hang(Control.END)


def test_a_kernel_is_checkpointed_many_times():
    """More blocks than fit at once, threads that exit early, and buffers that move every time."""
    gpu, block_count, rounds, size = Gpu(), 2048, 200_000, 4 << 19
    output, kernel = gpu.allocate(size), gpu.load(ptx.compile_source(), "mixed_state")
    seconds = gpu.time_kernel(kernel, block_count, output, rounds, shared_bytes=1024)
    expected = gpu.download(output, size)
    programs = [checkpointable(ptx.compile_source(each), "mixed_state") for each in (80, 90)]
    resume_kernels = [gpu.load(program.ptx, program.resume_kernel) for program in programs]
    kernel = gpu.load(programs[0].ptx, programs[0].kernel)
    results, saved = bytes(size), bytes(programs[0].state_size(block_count, 256, 1024))
    pending_counts = []
    for step in range(1, 6):
        output, state, request = map(gpu.upload, (results, saved, bytes(4)))
        gpu.launch(kernel, block_count, output, rounds, state, request, shared_bytes=1024)
        if step < 5:
            time.sleep(seconds / 5)
            gpu.write_word(request, 1)
        gpu.synchronize()
        results, saved = gpu.download(output, size), gpu.download(state, len(saved))
        pending_counts.append(programs[0].pending(saved))
        kernel = resume_kernels[step % 2]
    assert pending_counts[0] and not pending_counts[-1], pending_counts
    assert np.array_equal(np.frombuffer(results, "u4"), np.frombuffer(expected, "u4"))


def test_a_kernel_resumes_in_a_new_process_from_another_target(harness):
    def run_example(action, *flags):
        arguments = action, harness.directory / "state.npz", f"--rounds={rounds}", *flags
        command = create_python_command(resume_kernel.__name__, *arguments)
        return harness.start(action, command).read_line().decode()

    gpu, block_count = Gpu(), resume_kernel.BLOCKS
    kernel = gpu.load(compile_ptx(resume_kernel.SOURCE, 80), "chaos")
    output = gpu.allocate(4 * block_count * resume_kernel.THREADS)
    rounds = gpu.calibrate_rounds(ptx.LONG_KERNEL_SECONDS, kernel, block_count, output)
    expected = run_example("run")
    report = run_example("save", f"--after={ptx.LONG_KERNEL_SECONDS / 2}")
    assert report == f"{block_count} of {block_count} blocks stopped"
    assert run_example("resume", "--arch=90") == expected
